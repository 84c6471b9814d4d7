"""Atomic updates of a whole view in SMEM or GMEM. They return nothing, and order nothing."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.access import bind_access
from tilax.language.gpu.memory import GMEM, SMEM, bit_width, require_space
from tilax.language.triton.atomics import atomic_p
from tilax.language.views import describe

ATOMIC_KINDS = ("add", "min", "max", "and", "or", "xor")
REDUCTIONS = (*ATOMIC_KINDS, "smin", "smax", "umin", "umax", "inc", "dec")


def require_reduction(function: str, kind: Any, dtype: Any, kinds: Collection[str]) -> None:
    if kind not in kinds:
        fix = f"Use one of {', '.join(map(repr, kinds))}."
        raise SpecError.here(f"{function} has no such reduction.", cause=f"It was given {kind!r}.", fix=fix)
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    if kind in ("inc", "dec"):
        fits, types = dtype == np.uint32, "uint32"
    elif kind in ("add", "min", "max"):
        fits, types = is_integer or jnp.issubdtype(dtype, jnp.floating), "integers and real floats"
    else:
        fits, types = is_integer, "integers"
    if not fits or bit_width(dtype) < 8:
        raise SpecError.here(
            f"{function} cannot apply {kind!r} to a Ref of dtype {dtype}.",
            cause=f"It works on {types}, of 8 bits or more.",
            fix="Give the Ref such a dtype, and convert after the call.",
        )


def combine(kind: str, view: Any, value: jax.Array) -> None:
    """Apply one of `REDUCTIONS` to each element of `view`, atomically."""
    if kind[1:] in ("min", "max") and kind[0] == ("s" if jnp.issubdtype(view.dtype, jnp.signedinteger) else "u"):
        kind = kind[1:]
    if kind in ATOMIC_KINDS:
        bind_access(atomic_p, view, None, (value, None), kind=kind)
        return

    # The IR has no such atomic, so each lane swaps in its result until no one has got there first.
    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pending, expected = state
        found = bind_access(atomic_p, view, pending, (_combined(kind, expected, value), expected), kind="cas")
        return pending & (found != expected), found

    lax.while_loop(lambda state: state[0].any(), attempt, (jnp.ones(value.shape, np.bool_), jnp.zeros_like(value)))


def _combined(kind: str, old: jax.Array, value: jax.Array) -> jax.Array:
    if kind == "inc":
        return jnp.where(old >= value, 0, old + 1)
    if kind == "dec":
        return jnp.where((old == 0) | (old > value), value, old - 1)
    compared = np.dtype(f"{'u' * (kind[0] == 'u')}int{bit_width(old.dtype)}")
    is_less = lax.bitcast_convert_type(value, compared) < lax.bitcast_convert_type(old, compared)
    return jnp.where(is_less == (kind[1:] == "min"), value, old)


def _update(kind: str, ref: Any, val: ArrayLike) -> None:
    require_space(f"atomic_{kind}", ref, SMEM, GMEM)
    require_reduction(f"atomic_{kind}", kind, ref.dtype, ATOMIC_KINDS)
    given = jax.typeof(val)
    adapts = given.weak_type and jnp.issubdtype(given.dtype, jnp.floating) <= jnp.issubdtype(ref.dtype, jnp.floating)
    if given.shape != tuple(ref.shape) or not (adapts or given.dtype == ref.dtype):
        raise SpecError.here(
            f"The value of atomic_{kind} does not match its Ref.",
            cause=f"The value is {describe(given)}, and the Ref takes {describe(ref)}.",
            fix="An atomic neither broadcasts nor converts. Use jnp.broadcast_to and .astype.",
        )
    combine(kind, ref, jnp.asarray(val, ref.dtype))


def atomic_add(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Do `ref[...] += val` atomically for each element."""
    _update("add", ref, val)


def atomic_max(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Raise each element of `ref` to at least `val`, atomically."""
    _update("max", ref, val)


def atomic_min(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Lower each element of `ref` to at most `val`, atomically."""
    _update("min", ref, val)


def atomic_and(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Do `ref[...] &= val` atomically for each element."""
    _update("and", ref, val)


def atomic_or(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Do `ref[...] |= val` atomically for each element."""
    _update("or", ref, val)


def atomic_xor(ref: Any, val: ArrayLike, *, optimized: bool = True) -> None:
    """Do `ref[...] ^= val` atomically for each element."""
    _update("xor", ref, val)
