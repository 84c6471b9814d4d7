"""Sums and dots that are given a `reduction_order`. JAX breaks its tiled orders down into linear ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.converter import Converter, Equation, Item
from tilax.ir import DType


def has_order(eq: Equation) -> bool:
    """Whether the terms must be added in a given order. The classes of the orders are private to JAX."""
    order = eq.params.get("reduction_order")
    return not (order is None or repr(order) == "unordered" or type(order).__name__ == "Unordered")


def in_order(cx: Converter, eq: Equation, operands: Sequence[Item]) -> list[Item]:
    order = eq.params["reduction_order"]
    if repr(order) != "linear" or eq.name == "ragged_dot_general":
        return cx.leave_to_host(eq, operands, f"with reduction_order={order!r}")
    if eq.name == "reduce_sum":
        return cx.expand(_linear_sum, eq.inputs, operands, axes=eq.params["axes"])
    return cx.expand(_linear_dot, eq.inputs, operands, numbers=eq.params["dimension_numbers"], dtype=eq.output.dtype)


def _add_in_turn(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """The test is not `<`, which would make a counted loop: the running total of one may be shared among threads."""

    def step(state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        n, total = state
        return n + 1, total + term(n)

    return lax.while_loop(lambda state: state[0] != count, step, (np.int64(1), term(0)))[1]


def _terms(x: jax.Array, summed: Sequence[int], batch: Sequence[int] = ()) -> jax.Array:
    """`x` with the summed axes first and as one, then the batch axes, then the rest."""
    kept = [*batch, *(axis for axis in range(x.ndim) if axis not in (*summed, *batch))]
    count = math.prod(x.shape[axis] for axis in summed)
    return x.transpose([*summed, *kept]).reshape(count, *(x.shape[axis] for axis in kept))


def _linear_sum(x: jax.Array, *, axes: Sequence[int]) -> jax.Array:
    terms = _terms(x, axes)
    return _add_in_turn(lambda n: terms[n], len(terms))


def _linear_dot(lhs: jax.Array, rhs: jax.Array, *, numbers: Any, dtype: DType) -> jax.Array:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    left, right = _terms(lhs.astype(dtype), lhs_summed, lhs_batch), _terms(rhs.astype(dtype), rhs_summed, rhs_batch)
    shape = (*left.shape[1:], *right.shape[1 + len(rhs_batch) :])
    if not len(left):
        return jnp.zeros(shape, dtype)
    left_axes = range(left.ndim - 1)
    right_axes = [*range(len(rhs_batch)), *range(left.ndim - 1, len(shape))]

    def product(n: Any) -> jax.Array:
        return lax.broadcast_in_dim(left[n], shape, left_axes) * lax.broadcast_in_dim(right[n], shape, right_axes)

    return _add_in_turn(product, len(left))
