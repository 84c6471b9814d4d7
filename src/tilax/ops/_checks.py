"""Checks of the arguments of the ops."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

FLOATS = ("float32", "bfloat16", "float16")


def floats(op: str, name: str, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.name not in FLOATS:
        raise TypeError(f"{op} does not take {x.dtype} for {name}. Convert it to one of {', '.join(FLOATS)}.")
    return x


def floats_of_one_dtype(op: str, **given: ArrayLike) -> list[jax.Array]:
    arrays = {name: floats(op, name, x) for name, x in given.items()}
    if len({x.dtype for x in arrays.values()}) > 1:
        found = ", ".join(f"{name} is {x.dtype}" for name, x in arrays.items())
        raise TypeError(f"{op} takes arrays of one dtype, but {found}. Convert them with .astype.")
    return list(arrays.values())


def integers(op: str, name: str, x: ArrayLike, shape: Sequence[int | str]) -> jax.Array:
    """`x` as int32."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op} takes integers for {name}, not {x.dtype}.")
    check_shape(op, name, x, shape)
    return x.astype(jnp.int32)


def check_shape(op: str, name: str, x: jax.Array, shape: Sequence[int | str]) -> None:
    """A string in `shape` names an axis of any size."""
    if x.ndim != len(shape) or any(not isinstance(n, str) and n != m for n, m in zip(shape, x.shape, strict=True)):
        raise ValueError(f"{op} takes {name} of shape [{', '.join(map(str, shape))}], not {list(x.shape)}.")


def check_heads(op: str, query_heads: int, key_heads: int) -> None:
    if query_heads and (not key_heads or query_heads % key_heads):
        raise ValueError(f"{op} takes a multiple of its {key_heads} key heads as query heads, not {query_heads}.")
