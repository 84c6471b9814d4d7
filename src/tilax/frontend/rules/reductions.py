"""Reductions and cumulative operations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax.frontend.converter import Converter, Equation, expansion, rule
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
def _reduce(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.reshape(cx.reduce(_combiner(eq.name, x.dtype), x, eq.params["axes"]), eq.output.shape)


@rule(_REDUCTIONS, kinds=["empty"])
def _reduce_nothing(cx: Converter, eq: Equation, x: Bundle) -> Value:
    dtype = eq.output.dtype
    return cx.constant(functions.identity(_combiner(eq.name, dtype), dtype), dtype)


@rule("cumsum cumprod cummax cummin")
def _cumulative(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.cumulative(_combiner(eq.name, x.dtype), x, eq.params["axis"], eq.params["reverse"])


@expansion("argmax")
def _argmax(x: jax.Array, *, axes: tuple[int], index_dtype: Any, **_: Any) -> jax.Array:
    return _first_position(x, jnp.max(x, axes, keepdims=True), axes[0], index_dtype)


@expansion("argmin")
def _argmin(x: jax.Array, *, axes: tuple[int], index_dtype: Any, **_: Any) -> jax.Array:
    return _first_position(x, jnp.min(x, axes, keepdims=True), axes[0], index_dtype)


def _first_position(x: jax.Array, extreme: jax.Array, axis: int, dtype: Any) -> jax.Array:
    """If there is a NaN, it is the extreme."""
    positions = lax.broadcasted_iota(dtype, x.shape, axis)
    return jnp.min(jnp.where((x == extreme) | jnp.isnan(x), positions, x.shape[axis] - 1), axis)
