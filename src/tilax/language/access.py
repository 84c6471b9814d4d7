"""Slices, and masked reads and writes of Refs. Unmasked ones are JAX's own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import ArgumentTypeError, SpecError
from tilax.language.views import bind_views, view_primitive

Slice: Any = type(jax.ds(0, 1))

load_p = view_primitive("tilax_load", reads=[0])  # Its values are the mask and `other`.
swap_p = view_primitive("tilax_swap", writes=[0])  # Its values are the mask and what is stored.


def ds(start: Any, size: Any = None, stride: int | None = None) -> Any:
    """`size` elements from `start`, `stride` apart. `start` may be traced. `ds(n)` is `ds(0, n)`, `ds(None)` is `:`."""
    if _jax.is_ref(start) or _jax.is_ref(size):
        cause, fix = "Its start and its size are integers.", "Read it first, as in pl.ds(ref[0], size) or ref[...]."
        raise ArgumentTypeError.here("pl.ds is given a Ref that was not read.", cause=cause, fix=fix)
    if size is None:
        return slice(None) if start is None else jax.ds(0, _as_scalar(start), stride)
    start = jnp.asarray(start) if jax.export.is_symbolic_dim(start) else start
    return jax.ds(_as_scalar(start), _as_scalar(size), stride)


def _as_scalar(x: Any) -> Any:
    """Triton takes an array of one element, such as `ref[ds(i, 1)]`, for that element."""
    return x.reshape(()) if isinstance(x, jax.Array | np.ndarray) and x.ndim and x.size == 1 else x


dslice = ds


def load(
    x_ref_or_view: Any,
    idx: Any,
    *,
    mask: ArrayLike | None = None,
    other: ArrayLike | None = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> jax.Array:
    """Read `ref[idx]`. Lanes where `mask` is false touch no memory, and yield `other`, or zero without it."""
    view = select_view("load", x_ref_or_view, idx)
    if other is not None:
        other = stretched("other", jnp.asarray(other).astype(view.dtype), view)
    return bind_access(load_p, view, mask, other, volatile=volatile)


def swap(
    x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None, eviction_policy: str | None = None
) -> jax.Array:
    """Write `ref[idx]` where `mask` is true, and return what those lanes held."""
    view = select_view("store", x_ref_or_view, idx)
    given = jax.typeof(val)
    adapts = given.weak_type and _kind(given.dtype) == _kind(view.dtype)
    if given.shape != tuple(view.shape) or not (adapts or given.dtype == view.dtype):
        raise SpecError.here(
            "The value does not match the Ref that it is stored in.",
            cause=f"The value is {given.dtype}{list(given.shape)}, and the Ref takes {view.dtype}{list(view.shape)}.",
            fix="A store neither broadcasts nor converts. Use jnp.broadcast_to and .astype.",
        )
    return bind_access(swap_p, view, mask, jnp.asarray(val, view.dtype))


def store(
    x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None, eviction_policy: str | None = None
) -> None:
    """Write `ref[idx]`. Lanes where `mask` is false touch no memory."""
    swap(x_ref_or_view, idx, val, mask=mask)


def load_view(
    ref: Any,
    *,
    mask: ArrayLike | None = None,
    other: ArrayLike | None = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> jax.Array:
    """Read a whole view, such as `ref.at[idx]`. Lanes where `mask` is false yield `other`, or zero without it."""
    return load(ref, None, mask=mask, other=other, volatile=volatile)


def store_view(ref: Any, val: ArrayLike, *, mask: ArrayLike | None = None, eviction_policy: str | None = None) -> None:
    """Write a whole view, such as `ref.at[idx]`. Lanes where `mask` is false touch no memory."""
    swap(ref, None, val, mask=mask)


def _kind(dtype: Any) -> list[bool]:
    return [jnp.issubdtype(dtype, kind) for kind in (jnp.integer, jnp.floating, jnp.complexfloating)]


def select_view(function: str, ref: Any, idx: Any) -> Any:
    if not _jax.is_ref(ref):
        raise ArgumentTypeError.here(
            f"{function} takes a Ref.",
            cause=f"It was given a value of type {type(ref).__name__}.",
            fix="Select part of a Ref with ref.at[idx]; ref[idx] reads it.",
        )
    return ref if idx is None else ref.at[idx]


def stretched(name: str, x: jax.Array, view: Any) -> jax.Array:
    shape = tuple(view.shape)
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise SpecError.here(
            f"`{name}` does not broadcast to the lanes that are accessed.",
            cause=f"It has shape {x.shape}, and the access has shape {shape}.",
            fix=f"Give it the size of the access along each axis, or 1 where it is constant, as in {name}[:, None].",
        )
    return jnp.broadcast_to(x, shape)


def bind_access(primitive: Primitive, view: Any, mask: ArrayLike | None, value: Any, **params: Any) -> jax.Array:
    if mask is not None:
        mask = stretched("mask", jnp.asarray(mask).astype(np.bool_), view)
    result = jax.core.ShapedArray(view.shape, view.dtype)
    return bind_views(primitive, [view], (mask, value), results=(result,), **params)[0]
