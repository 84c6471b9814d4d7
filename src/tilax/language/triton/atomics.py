"""Atomic updates of Refs.

Each updates `ref[idx]` element by element and returns the old values. Repeated indices all count. Lanes where `mask`
is false touch no memory, and yield zero.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.access import bind_access, select_view, stretched
from tilax.language.views import view_primitive

atomic_p = view_primitive("tilax_atomic", reads=[0], writes=[0])  # Its values are (mask, (value, expected)).


def atomic_add(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Add `val` to `ref[idx]` atomically, and return the old values."""
    return _update("add", x_ref_or_view, idx, val, mask)


def atomic_max(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Raise `ref[idx]` to at least `val` atomically, and return the old values."""
    return _update("max", x_ref_or_view, idx, val, mask)


def atomic_min(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Lower `ref[idx]` to at most `val` atomically, and return the old values."""
    return _update("min", x_ref_or_view, idx, val, mask)


def atomic_and(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Do `ref[idx] &= val` atomically, and return the old values."""
    return _update("and", x_ref_or_view, idx, val, mask)


def atomic_or(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Do `ref[idx] |= val` atomically, and return the old values."""
    return _update("or", x_ref_or_view, idx, val, mask)


def atomic_xor(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Do `ref[idx] ^= val` atomically, and return the old values."""
    return _update("xor", x_ref_or_view, idx, val, mask)


def atomic_xchg(x_ref_or_view: Any, idx: Any, val: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Write `val` to `ref[idx]` atomically, and return the old values."""
    return _update("xchg", x_ref_or_view, idx, val, mask)


def atomic_cas(ref: Any, cmp: ArrayLike, val: ArrayLike) -> jax.Array:
    """Write `val` to a scalar Ref if it holds `cmp`, and return what it held."""
    view = select_view("atomic_cas", ref, None)
    if view.shape or jnp.ndim(cmp) or jnp.ndim(val):
        raise SpecError.here(
            "atomic_cas works on scalars.",
            cause=f"The Ref has shape {tuple(view.shape)}, `cmp` {jnp.shape(cmp)} and `val` {jnp.shape(val)}.",
            fix="Select one element with ref.at[idx].",
        )
    return _update("cas", view, None, val, None, cmp)


def _update(
    kind: str, ref: Any, idx: Any, val: ArrayLike, mask: ArrayLike | None, cmp: ArrayLike | None = None
) -> jax.Array:
    view = select_view(f"atomic_{kind}", ref, idx)
    is_bitwise = kind in ("and", "or", "xor")
    if not (jnp.issubdtype(view.dtype, jnp.integer) or (jnp.issubdtype(view.dtype, jnp.floating) and not is_bitwise)):
        raise SpecError.here(
            f"atomic_{kind} cannot update a Ref of dtype {view.dtype}.",
            cause=f"It works on integers{'' if is_bitwise else ' and real floats'}.",
            fix="Give the Ref such a dtype, and convert after the call.",
        )
    operands = _operand("val", val, view), None if cmp is None else _operand("cmp", cmp, view)
    return bind_access(atomic_p, view, mask, operands, kind=kind)


def _operand(name: str, value: ArrayLike, view: Any) -> jax.Array:
    given = jax.typeof(value).dtype
    if jnp.issubdtype(given, jnp.inexact) and jnp.issubdtype(view.dtype, jnp.integer):
        raise SpecError.here(
            f"`{name}` does not match the Ref that it updates.",
            cause=f"It has dtype {given}, and the Ref holds {view.dtype}.",
            fix=f"Use {name}.astype(ref.dtype).",
        )
    return stretched(name, jnp.asarray(value, view.dtype), view)
