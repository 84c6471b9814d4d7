"""Whether a jaxpr is linear in its operands, by abstract interpretation.

JAX's transposition raises for `sin(g)` or `g * g`, but drops the constant of `g + 1` or `where(c, g, 1)` in silence.
This finds those constants. A function is linear if it passes here and JAX can also transpose it.
"""

import enum
import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.tracing.jaxprs import called_jaxpr, run


class _Term(enum.Flag):
    """The kinds of term that a value may hold. Zero has none."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    OTHER = 4


_PRODUCTS = {"mul", "dot_general", "conv_general_dilated", "ragged_dot_general"}
KEEP_ZERO = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type", "copy", "stop_gradient"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "pad", "rev"),
}


def is_linear(closed: _jax.ClosedJaxpr) -> bool:
    """Whether each result is zero, or linear in the operands with no constant term."""
    given = [_Term.LINEAR] * len(closed.in_avals)
    outputs = {aval.dtype for aval in closed.out_avals}
    return all(term in (_Term.ZERO, _Term.LINEAR) for term in _results(closed, given, outputs))


def _results(closed: Any, given: Sequence[_Term], outputs: Collection[Any]) -> list[_Term]:
    def terms(items: Sequence[Any]) -> list[_Term]:
        return [x if isinstance(x, _Term) else _of_array(x) for x in items]

    return terms(run(closed, given, lambda eqn, operands: _equation(eqn, terms(operands), outputs)))


def _of_array(x: Any) -> _Term:
    is_known = not isinstance(x, jax.core.Tracer) and jnp.issubdtype(jax.typeof(x).dtype, jnp.number)
    return _Term.ZERO if is_known and not np.any(np.asarray(x)) else _Term.CONSTANT


def _join(terms: Iterable[_Term]) -> _Term:
    return functools.reduce(operator.or_, terms, _Term.ZERO)


def _varies(*terms: _Term) -> bool:
    return bool(_join(terms) & (_Term.LINEAR | _Term.OTHER))


def _equation(eqn: _jax.Eqn, given: list[_Term], outputs: Collection[Any]) -> list[_Term]:
    name = eqn.primitive.name
    if (called := called_jaxpr(eqn)) is not None:
        return _results(called, given, outputs)
    if name == "cond" and not _varies(given[0]):
        branches = [_results(branch, given[1:], outputs) for branch in eqn.params["branches"]]
        return list(map(_join, zip(*branches, strict=True)))
    if name == "scan":
        split, count = _jax.scan_counts(eqn.params)
        while True:
            found, carried = _results(eqn.params["jaxpr"], given, outputs), given[split : split + count]
            if (widened := [a | b for a, b in zip(carried, found, strict=False)]) == carried:
                return [*carried, *found[count:]]
            given = [*given[:split], *widened, *given[split + count :]]
    return [_primitive(eqn, given, outputs)] * len(eqn.outvars)


def _primitive(eqn: _jax.Eqn, given: list[_Term], outputs: Collection[Any]) -> _Term:
    name = eqn.primitive.name
    if any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*eqn.invars, *eqn.outvars)):
        return _Term.OTHER
    if name in _PRODUCTS and _Term.ZERO in given[:2]:
        return _Term.ZERO
    if name in _PRODUCTS and _Term.CONSTANT in given[:2]:
        return given[1] if given[0] is _Term.CONSTANT else given[0]
    if name == "div" and not _varies(given[1]):
        return given[0]
    if name == "select_n" and not _varies(given[0]):
        return _join(given[1:])
    if not _varies(*given):
        return _join(given) if name in KEEP_ZERO else _Term.CONSTANT
    if name in _PRODUCTS or not all(_keeps_values(var.aval.dtype, outputs) for var in eqn.outvars):
        return _Term.OTHER
    # Integers that do not vary are positions. A gather's filler is a term too, unless it is the NaN of a bad index.
    pairs = zip(eqn.invars, given, strict=True)
    summed = [term for var, term in pairs if _varies(term) or jnp.issubdtype(var.aval.dtype, jnp.inexact)]
    filler = eqn.params.get("fill_value")
    return _join(summed if filler is None or np.isnan(filler) else [*summed, _of_array(filler)])


def _keeps_values(dtype: Any, outputs: Collection[Any]) -> bool:
    """Rounding to an integer or to 8 bits is quantisation, which is not linear. The results' own types are exempt."""
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and (dtype.itemsize > 1 or dtype in outputs)
