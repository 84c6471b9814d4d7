"""Sorting networks, and the largest elements."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.frontend.rules.bits import total_order
from tilax.ir import Value, dtypes

_MAX_PICKED = 8  # Up to here, picking maxima one by one always beats a sort.
_PICKS_A_PASS = 4  # What one pass of the sorting network costs.


def _ranking(keys: Sequence[jax.Array], axis: int) -> jax.Array:
    """The positions that put integer keys in lexicographic order, ties in their own.

    It is a bitonic network whose comparators all point one way, so it needs no padding to a power of two.
    """
    shape = keys[0].shape
    n, place = shape[axis], lax.iota(np.int32, shape[axis])

    def exchange(columns: list[jax.Array], flipped_bits: jax.Array) -> list[jax.Array]:
        partner = jnp.where(place ^ flipped_bits < n, place ^ flipped_bits, place)
        others = [jnp.take(x, partner, axis, mode="clip") for x in columns]
        is_less = others[-1] < columns[-1]
        for theirs, own in zip(others[-2::-1], columns[-2::-1], strict=True):
            is_less = (theirs < own) | ((theirs == own) & is_less)
        swaps = is_less == lax.broadcast_in_dim(place < partner, shape, [axis])
        return [lax.select(swaps, theirs, own) for theirs, own in zip(others, columns, strict=True)]

    def merge(level: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
        def step(k: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
            return exchange(columns, jnp.where(k == 0, (2 << level) - 1, 1 << (level - k)).astype(np.int32))

        return lax.fori_loop(np.int32(0), level + 1, step, columns)

    columns = [*keys, lax.broadcasted_iota(np.int32, shape, axis)]
    return lax.fori_loop(np.int32(0), np.int32((n - 1).bit_length()), merge, columns)[-1]


def _sort_keys(x: jax.Array) -> list[jax.Array]:
    """Zeros are equal, and every NaN comes last."""
    if x.dtype.kind == "c":
        return _sort_keys(x.real) + _sort_keys(x.imag)
    if dtypes.is_float(x.dtype):
        x = x.astype(dtypes.widened(x.dtype))
        x = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
    return [total_order(x)]


@expansion("sort", kinds=["plain", "complex", "key"])
def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> list[jax.Array]:
    order = _ranking([key for x in arrays[:num_keys] for key in _sort_keys(x)], dimension)
    return [jnp.take_along_axis(x, order.astype(np.uint32), dimension, mode="clip") for x in arrays]


def _picking(key: jax.Array, count: int, axis: int) -> jax.Array:
    """The positions of the `count` least keys, each found as the least that comes after the one before."""
    place, (lowest, highest) = lax.broadcasted_iota(np.int32, key.shape, axis), dtypes.limits(key.dtype)

    def pick(n: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        least, position, order = state
        is_free = (key > least) | ((key == least) & (place > position))
        least = jnp.where(is_free, key, np.array(highest, key.dtype)).min(axis, keepdims=True)
        position = jnp.where(is_free & (key == least), place, key.shape[axis]).min(axis, keepdims=True)
        return least, position, jnp.where(lax.broadcasted_iota(np.int32, order.shape, axis) == n, position, order)

    one, many = ((*key.shape[:axis], n, *key.shape[axis + 1 :]) for n in (1, count))
    state: tuple[jax.Array, ...] = (
        jnp.full(one, lowest, key.dtype),
        jnp.full(one, -1, np.int32),
        jnp.zeros(many, np.int32),
    )
    return lax.fori_loop(np.int32(0), np.int32(count), pick, state)[-1]


@expansion("top_k")
def _top_k(x: jax.Array, *, k: int, axis: int, largest: bool = True, **_: Any) -> tuple[jax.Array, jax.Array]:
    """The `k` largest or smallest elements, and their positions."""
    axis %= x.ndim
    key = ~total_order(x) if largest else total_order(x)
    levels = (x.shape[axis] - 1).bit_length()
    if k > max(_MAX_PICKED, min(x.shape[axis] // 8, _PICKS_A_PASS * levels**2 // 2)):
        order = lax.slice_in_dim(_ranking([key], axis), 0, k, axis=axis)
    else:
        order = _picking(key, k, axis)
    return jnp.take_along_axis(x, order.astype(np.uint32), axis, mode="clip"), order


@rule("approx_top_k")
def _approximate_top_k(cx: Converter, eq: Equation, x: Value) -> list[Item]:
    """The answer is exact."""
    axis = eq.params["reduction_dimension"]
    return cx.expand(_top_k, eq.inputs, [x], k=eq.output.shape[axis], axis=axis, largest=eq.params["is_max_k"])
