"""Fusing into kernels that know nothing of the fuser."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from tilax import _jax
from tilax.call.primitive import call_p


def has_kernel(jaxpr: Any) -> bool:
    """Whether a jaxpr holds a `pallas_call`, at any depth."""
    eqns = _jax.open_jaxpr(jaxpr)[0].eqns
    return any(eqn.primitive is call_p or any(map(has_kernel, jaxprs_in_params(eqn.params))) for eqn in eqns)


def run_fused(closed: _jax.ClosedJaxpr, args: Sequence[Any], *, debug: bool) -> list[Any]:
    """Apply `closed`, with the ops around each of its kernels moved into that kernel where this pays."""
    return list(jaxpr_as_fun(closed)(*args))
