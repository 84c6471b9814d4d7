"""The TPU dialect's ways to pack, unpack and round, as plain JAX. They also work outside kernels."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from tilax.errors import SpecError


def bitcast(x: jax.Array, ty: DTypeLike, dim: int = -2) -> jax.Array:
    """The same bits in another type. Neighbours along `dim` share a wider element, the first in its low bits."""
    ty = jax.dtypes.canonicalize_dtype(ty)
    old, new = _width(x.dtype), _width(ty)
    axis = dim + x.ndim if dim < 0 else dim
    if not max(x.ndim - 2, 0) <= axis < x.ndim or x.shape[axis] * old % new:
        raise SpecError.here(
            f"{x.dtype}{list(x.shape)} cannot be bitcast to {ty} along dim={dim}.",
            cause="`dim` must be one of the last two axes, and hold a whole number of the new elements.",
            fix="Reshape the array, or pass dim=-1.",
        )
    if old == new:
        return lax.bitcast_convert_type(x, ty)
    if old < new:
        count = new // old
        pieces = [lax.slice_in_dim(x, min(n, x.shape[axis]), None, count, axis) for n in range(count)]
        return _field(_joined(pieces), 0, ty)
    words = _word(x)
    spread = (*x.shape[: axis + 1], old // new, *x.shape[axis + 1 :])
    words = jnp.broadcast_to(jnp.expand_dims(words, axis + 1), spread)
    fields = _field(words, lax.broadcasted_iota(words.dtype, spread, axis + 1) * new, ty)
    return fields.reshape(*x.shape[:axis], x.shape[axis] * old // new, *x.shape[axis + 1 :])


def pack_elementwise(xs: Sequence[jax.Array], *, packed_dtype: DTypeLike) -> jax.Array:
    """Narrow each array to `packed_dtype`, and pack them into unsigned words of the old width, `xs[0]` lowest."""
    types = {(x.shape, x.dtype) for x in xs}
    if len(types) != 1 or len(xs) * _width(packed_dtype) != _width(xs[0].dtype):
        raise SpecError.here(
            f"pack_elementwise cannot fill a word with these arrays as {np.dtype(packed_dtype)}.",
            cause=f"It was given {', '.join(f'{x.dtype}{list(x.shape)}' for x in xs) or 'none'}.",
            fix="Pass arrays of one shape and dtype, as many as the ratio of the two widths.",
        )
    _check_packing(packed_dtype, xs[0].dtype)
    return _joined([x.astype(packed_dtype) for x in xs]).astype(_unsigned(_width(xs[0].dtype)))


def unpack_elementwise(x: jax.Array, *, index: int, packed_dtype: DTypeLike, unpacked_dtype: DTypeLike) -> jax.Array:
    """Take field `index` of each word, counted from the low bits, and widen it to `unpacked_dtype`."""
    _check_packing(packed_dtype, unpacked_dtype)
    count = _width(x.dtype) // _width(packed_dtype)
    if _width(x.dtype) != _width(unpacked_dtype) or not 0 <= index < count:
        raise SpecError.here(
            f"unpack_elementwise cannot take field {index} as {np.dtype(unpacked_dtype)}.",
            cause=f"A word of {x.dtype} has {_width(x.dtype)} bits, and {count} fields of {np.dtype(packed_dtype)}.",
            fix="Count fields from 0, and unpack to a type as wide as the words.",
        )
    return _field(_word(x), index * _width(packed_dtype), packed_dtype).astype(unpacked_dtype)


def split_bits(x: jax.Array, bitwidths: Sequence[int]) -> tuple[jax.Array, ...]:
    """Split bytes into int2 and int4 fields, lowest first."""
    if _width(x.dtype) != 8 or not bitwidths or not set(bitwidths) <= {2, 4} or sum(bitwidths) > 8:
        raise SpecError.here(
            "split_bits splits bytes into fields of 2 and 4 bits.",
            cause=f"It was given {x.dtype} and the widths {tuple(bitwidths)}.",
            fix="Pass an 8-bit array, and widths that add up to 8 at most.",
        )
    starts = itertools.accumulate(bitwidths, initial=0)
    return tuple(_field(_word(x), start, f"int{width}") for width, start in zip(bitwidths, starts, strict=False))


def join_bits(*, two_bits: jax.Array | None = None, four_bits: jax.Array | None = None) -> jax.Array:
    """Join fields into int8, with `four_bits` lowest and the unused bits zero."""
    given = {width: x for width, x in ((4, four_bits), (2, two_bits)) if x is not None}
    if len({x.shape for x in given.values()}) != 1 or any(_width(x.dtype) != width for width, x in given.items()):
        raise SpecError.here(
            "join_bits takes a 2-bit array, a 4-bit array or both.",
            cause=f"It was given {', '.join(f'{x.dtype}{list(x.shape)}' for x in given.values()) or 'neither'}.",
            fix="Pass int2 as two_bits and int4 as four_bits, with one shape.",
        )
    return _joined(list(given.values())).astype(np.int8)


def pack_fp6(fp6_in_8b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Bits 5 and 4 of each byte as int2, and bits 3 to 0 as int4."""
    four_bits, two_bits = split_bits(fp6_in_8b, (4, 2))
    return two_bits, four_bits


def unpack_fp6(two_bits: jax.Array, four_bits: jax.Array) -> jax.Array:
    """Undo `pack_fp6`."""
    return join_bits(two_bits=two_bits, four_bits=four_bits)


def stochastic_round(x: jax.Array, random_bits: jax.Array, *, target_dtype: DTypeLike) -> jax.Array:
    """Round to one of the two neighbours in `target_dtype`, each the more often the nearer it is."""
    are_floats = jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(target_dtype, jnp.floating)
    if not are_floats or (random_bits.shape, random_bits.dtype) != (x.shape, np.uint32):
        bits = jax.typeof(random_bits).str_short()
        raise SpecError.here(
            f"stochastic_round cannot round {x.dtype}{list(x.shape)} to {np.dtype(target_dtype)}.",
            cause=f"It rounds floats to floats, with a uint32 for each. The bits are {bits}.",
            fix="Draw them with pltpu.stateful_bits(x.shape, jnp.uint32).",
        )
    x = x if _width(x.dtype) >= 32 else x.astype(np.float32)
    nearest = x.astype(target_dtype)
    # The code of a float grows with its magnitude, so the neighbour on the other side of `x` is one code away.
    code, rounded = _word(nearest), nearest.astype(x.dtype)
    other = _field(jnp.where(abs(rounded) < abs(x), code + 1, code - 1), 0, target_dtype)
    if not np.signbit(np.array(-0.0).astype(target_dtype).astype(np.float32)):
        other = jnp.where((rounded == 0) & (x < 0), -other, other)  # This type's zero has no sign to pass on.
    # The chance is NaN, which no draw is below, where `x` or its nearest is not finite.
    chance = (x - rounded) / (other.astype(x.dtype) - rounded)
    draw = (random_bits >> 8).astype(x.dtype) * 2.0**-24
    return jnp.where(draw < chance, other, nearest)


def _check_packing(packed: DTypeLike, unpacked: DTypeLike) -> None:
    if not any(jnp.issubdtype(packed, kind) and jnp.issubdtype(unpacked, kind) for kind in (jnp.integer, jnp.floating)):
        raise SpecError.here(
            f"{np.dtype(unpacked)} cannot be packed as {np.dtype(packed)}.",
            cause="Packing narrows floats to floats, and integers to integers.",
            fix="Convert with .astype first.",
        )


def _width(dtype: DTypeLike) -> int:
    return jax.dtypes.itemsize_bits(np.dtype(dtype))


def _unsigned(width: int) -> Any:
    return np.dtype(f"uint{width}")


def _word(x: jax.Array, width: int = 32) -> jax.Array:
    """The bits of `x`, in an unsigned integer of `width` bits or more."""
    own = _width(x.dtype)
    return lax.bitcast_convert_type(x, _unsigned(own)).astype(_unsigned(max(own, width)))


def _field(words: jax.Array, start: Any, dtype: DTypeLike) -> jax.Array:
    """The value of type `dtype` whose lowest bit is bit `start` of each word."""
    return lax.bitcast_convert_type((words >> start).astype(_unsigned(_width(dtype))), dtype)


def _joined(fields: Sequence[jax.Array]) -> jax.Array:
    """Words that hold `fields`, the first in the low bits."""
    *starts, total = itertools.accumulate((_width(x.dtype) for x in fields), initial=0)
    words = (_word(x, max(total, 32)) << start for x, start in zip(fields, starts, strict=True))
    return functools.reduce(operator.or_, words)
