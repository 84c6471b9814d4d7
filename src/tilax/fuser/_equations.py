"""Tracing a fusion to a flat list of equations, and running parts of that list."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.fuser._marks import CUSTOM, find_mark, mark_p, marking
from tilax.language.elementwise import is_elementwise
from tilax.tracing.jaxprs import arguments, called_jaxpr, read, variables

Apply = Callable[[_jax.Eqn, list[Any]], Sequence[Any]]


def type_of(aval: _jax.Aval) -> Any:
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def scope_of(eqn: _jax.Eqn) -> Any:
    """Gives new equations the names of `eqn`, by which `fuse` knows where they came from."""
    names = str(eqn.source_info.name_stack)
    return jax.named_scope(names) if names else nullcontext()


def run(closed: Any, args: Sequence[Any], apply: Apply) -> list[Any]:
    values, (jaxpr, _) = arguments(closed, args), _jax.open_jaxpr(closed)
    run_some(jaxpr.eqns, values, apply)
    return read(values, jaxpr.outvars)


def run_some(eqns: Iterable[_jax.Eqn], values: dict[Any, Any], apply: Apply) -> None:
    for eqn in eqns:
        if eqn.primitive is not mark_p:
            values.update(zip(eqn.outvars, apply(eqn, read(values, eqn.invars)), strict=True))


def rebind(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
    """Apply an equation. A custom fusion keeps its mark only if something will look for it."""
    if CUSTOM not in marking.value and find_mark(CUSTOM, eqn):
        return run(eqn.params["jaxpr"], operands, rebind)
    return _jax.bind_equation(eqn, operands)


def needed(eqns: Sequence[_jax.Eqn], results: Iterable[Any], known: Collection[Any] = ()) -> list[_jax.Eqn]:
    """The equations that write something, or that lead from `known` to `results`."""
    live, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if (eqn.effects and eqn.primitive.name != "get") or any(v in live and v not in known for v in eqn.outvars):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def retrace(closed: _jax.ClosedJaxpr, apply: Apply) -> _jax.ClosedJaxpr:
    return jax.make_jaxpr(lambda *args: run(closed, args, apply))(*closed.in_avals)


def trace_fusion(
    function: Callable[..., Any], args: Any, kwargs: Any, *, keep_derivatives: bool = False
) -> tuple[_jax.ClosedJaxpr, Any]:
    """The function as simple ops, with no inner calls but custom fusions, and the types of its results."""

    def simplify(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        name, called = eqn.primitive.name, called_jaxpr(eqn)
        if called is not None and not find_mark(CUSTOM, eqn) and not (keep_derivatives and name.startswith("custom_")):
            with scope_of(eqn):
                return run(called, operands, simplify)
        if name in ("stack", "unstack"):
            with scope_of(eqn):
                return _restack(name, operands, eqn.params["axis"])
        if _is_constant_index(eqn, operands):
            with jax.ensure_compile_time_eval():
                return [np.asarray(x)[()] for x in _jax.bind_equation(eqn, operands)]
        return _jax.bind_equation(eqn, operands)

    with marking((CUSTOM,)):
        closed, types = jax.make_jaxpr(lambda a, k: function(*a, **k), return_shape=True)(args, kwargs)
        return retrace(closed, simplify), types


def _restack(name: str, operands: list[Any], axis: int) -> Sequence[Any]:
    if name == "stack":
        return [lax.concatenate([lax.expand_dims(x, (axis,)) for x in operands], axis)]
    return [lax.squeeze(x, (axis,)) for x in lax.split(operands[0], [1] * operands[0].shape[axis], axis)]


def _is_constant_index(eqn: _jax.Eqn, operands: list[Any]) -> bool:
    """JAX wraps even a constant start of a slice in the arithmetic for negative indices."""
    if (
        not is_elementwise(eqn)
        or eqn.primitive.name == "pvary"
        or any(isinstance(x, jax.core.Tracer) for x in operands)
    ):
        return False
    aval = eqn.outvars[0].aval
    return not aval.shape and (aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer))
