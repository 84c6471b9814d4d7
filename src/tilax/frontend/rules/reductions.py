"""Reductions and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax import _jax
from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.frontend.rules.ordered import has_order, in_order
from tilax.frontend.values import Bundle
from tilax.ir import DType, Value, dtypes, functions
from tilax.ir.functions import Combiner

_COMBINERS: dict[str, Combiner] = {
    "sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor",
}  # fmt: skip
_ON_BOOLS: dict[Combiner, Combiner] = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_REDUCTIONS = " ".join(f"reduce_{name}" for name in _COMBINERS)


def _combiner(name: str, dtype: DType) -> Combiner:
    combiner = _COMBINERS[name.removeprefix("reduce_").removeprefix("cum")]
    return _ON_BOOLS.get(combiner, combiner) if dtype == dtypes.BOOL else combiner


@rule(_REDUCTIONS)
def _reduce(cx: Converter, eq: Equation, x: Value) -> Item:
    if eq.name == "reduce_sum" and has_order(eq):
        return in_order(cx, eq, [x])
    return cx.reshape(cx.reduce(_combiner(eq.name, x.dtype), x, eq.params["axes"]), eq.output.shape)


@rule(_REDUCTIONS, kinds=["empty"])
def _reduce_nothing(cx: Converter, eq: Equation, x: Bundle) -> Value:
    dtype = eq.output.dtype
    return cx.constant(functions.identity(_combiner(eq.name, dtype), dtype), dtype)


@rule("cumsum cumprod cummax cummin")
def _cumulative(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.cumulative(_combiner(eq.name, x.dtype), x, eq.params["axis"], eq.params["reverse"])


def _first_extreme(extreme: Callable[..., jax.Array], x: jax.Array, *, axes: tuple[int], **params: Any) -> jax.Array:
    """If there is a NaN, it is the extreme."""
    best, (axis,) = extreme(x, axes, keepdims=True), axes
    positions = lax.broadcasted_iota(params["index_dtype"], x.shape, axis)
    return jnp.min(jnp.where((x == best) | jnp.isnan(x), positions, x.shape[axis] - 1), axis)


expansion("argmax")(functools.partial(_first_extreme, jnp.max))
expansion("argmin")(functools.partial(_first_extreme, jnp.min))


@expansion("cumlogsumexp")
def _cumulative_logsumexp(x: jax.Array, *, axis: int, reverse: bool, **_: Any) -> jax.Array:
    total = x.astype(dtypes.widened(x.dtype))
    for distance in (2**n for n in range((x.shape[axis] - 1).bit_length())):
        shift = (-distance, distance, 0) if reverse else (distance, -distance, 0)
        config = [shift if k == axis else (0, 0, 0) for k in range(x.ndim)]
        total = jnp.logaddexp(total, lax.pad(total, jnp.array(-jnp.inf, total.dtype), config))
    return total.astype(x.dtype)


def for_each(function: Callable[..., Any], shape: Sequence[int]) -> Callable[..., Any]:
    """`function`, mapped over leading axes of this shape."""
    for _ in shape:
        function = jax.vmap(function)
    return function


def map_elements(*arrays: jax.Array, jaxpr: Any) -> list[jax.Array]:
    """Apply a jaxpr of scalars to each element of arrays of one shape."""
    return for_each(lambda *scalars: jax.core.eval_jaxpr(*_jax.open_jaxpr(jaxpr), *scalars), arrays[0].shape)(*arrays)


@expansion("reduce", kinds=["plain", "empty", "complex"])
def reduce_with(*operands: jax.Array, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> list[jax.Array]:
    """The operands are the arrays, then their initial values. Neighbours combine in rounds, keeping their order."""
    arrays, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = arrays[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in dimensions]
    n, result_shape = math.prod(shape[axis] for axis in dimensions), [shape[axis] for axis in kept]
    starts = [jnp.broadcast_to(init, result_shape) for init in inits]
    if n == 0:
        return starts
    rows = [x.transpose(*kept, *sorted(dimensions)).reshape(*result_shape, n) for x in arrays]
    while n > 1:
        sides = [lax.slice_in_dim(x, first, n - n % 2, 2, x.ndim - 1) for first in (0, 1) for x in rows]
        pairs = zip(map_elements(*sides, jaxpr=jaxpr), rows, strict=True)
        rows = [jnp.concatenate([paired, x[..., n - n % 2 :]], -1) for paired, x in pairs]
        n -= n // 2
    return map_elements(*starts, *(x[..., 0] for x in rows), jaxpr=jaxpr)
