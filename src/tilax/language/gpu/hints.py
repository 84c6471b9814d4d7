"""Calls that differ from plain JAX only in how a GPU would carry them out."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from tilax.errors import SpecError
from tilax.language.views import require_ref

T = TypeVar("T")
Axes: TypeAlias = int | Sequence[int] | None


def layout_cast(x: T, new_layout: Any) -> T:
    """A hint that returns `x`."""
    return x


def print_layout(fmt: str, x: Any) -> None:
    """Does nothing: an array has no layout here."""


def load(src: Any, idx: Any = ..., *, layout: Any = None, optimized: bool = True) -> jax.Array:
    """`src[idx]`, by default all of it. `layout` and `optimized` are hints."""
    require_ref("load", src)
    return src[idx]


def store(dst: Any, value: Any, *, optimized: bool = True) -> None:
    """`dst[...] = value`. `optimized` is a hint."""
    require_ref("store", dst)
    dst[...] = value


def broadcasted_iota(dtype: DTypeLike, shape: Sequence[int], dimension: int, *, layout: Any = None) -> jax.Array:
    """`lax.broadcasted_iota`. `layout` is a hint."""
    return lax.broadcasted_iota(dtype, tuple(shape), dimension)


def _reduce(function: Callable[..., jax.Array], x: Any, axis: Axes, keepdims: bool) -> jax.Array:
    x = jnp.asarray(x)
    return function(x, axis, keepdims=keepdims).astype(x.dtype)


def sum(x: Any, axis: Axes = None, keepdims: bool = False, *, accumulator_ilp: int | None = None) -> jax.Array:
    """`jnp.sum`, in the dtype of `x`. `accumulator_ilp` is a hint."""
    return _reduce(jnp.sum, x, axis, keepdims)


def prod(x: Any, axis: Axes = None, keepdims: bool = False, *, accumulator_ilp: int | None = None) -> jax.Array:
    """`jnp.prod`, in the dtype of `x`. `accumulator_ilp` is a hint."""
    return _reduce(jnp.prod, x, axis, keepdims)


def max(x: Any, axis: Axes = None, keepdims: bool = False, *, accumulator_ilp: int | None = None) -> jax.Array:
    """`jnp.max`. `accumulator_ilp` is a hint."""
    return _reduce(jnp.max, x, axis, keepdims)


def min(x: Any, axis: Axes = None, keepdims: bool = False, *, accumulator_ilp: int | None = None) -> jax.Array:
    """`jnp.min`. `accumulator_ilp` is a hint."""
    return _reduce(jnp.min, x, axis, keepdims)


def set_max_registers(n: int, *, action: str) -> None:
    """A hint: the thread would raise or lower its share of the registers to `n`."""
    if action not in ("increase", "decrease"):
        fix = 'Choose "increase" or "decrease".'
        raise SpecError.here("set_max_registers has an unknown action.", cause=f"It is {action!r}.", fix=fix)


def griddepcontrol_wait() -> None:
    """A hint. A kernel starts only when those before it have ended."""


def griddepcontrol_launch_dependents() -> None:
    """A hint. The next kernel starts only when this one has ended."""


def async_prefetch(
    ref: Any,
    *,
    collective_axes: Hashable | Sequence[Hashable] | None = None,
    leader_tracked: Any = None,
    predicate: Any = None,
) -> None:
    """A hint that `ref` will soon be copied."""
    require_ref("async_prefetch", ref)
