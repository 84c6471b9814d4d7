"""The TPU dialect's ways to move elements, as plain JAX. They also work outside kernels."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from tilax.errors import SpecError

_SIDE = r"(?:[a-zA-Z]|\([a-zA-Z]*\))*"


def roll(
    x: jax.Array, shift: Any, axis: int, *, stride: int | None = None, stride_axis: int | None = None
) -> jax.Array:
    """`jnp.roll`, where `shift` may be traced. Slice `i` of `stride_axis` moves by `shift + i * stride`."""
    if problem := _roll_problem(x.ndim, shift, axis, stride, stride_axis):
        fix = "Count axes from 0, and roll backwards by n with a shift of size - n."
        raise SpecError.here("roll has a bad argument.", cause=problem, fix=fix)
    if stride is None or stride_axis is None or not x.size:
        return jnp.roll(x, shift, axis)
    size = x.shape[axis]
    if jnp.result_type(shift).itemsize < 4:
        shift = jnp.asarray(shift, np.int32)  # `size` would wrap in a narrow type.
    first = jnp.asarray(shift % size, np.int32)
    shifts = lax.broadcasted_iota(np.int32, x.shape, stride_axis) * (stride % size) + first
    sources = (lax.broadcasted_iota(np.int32, x.shape, axis) - shifts) % size
    return jnp.take_along_axis(x, sources, axis, mode="promise_in_bounds")


def _roll_problem(rank: int, shift: Any, axis: int, stride: int | None, stride_axis: int | None) -> str:
    if (stride is None) != (stride_axis is None):
        return "`stride` and `stride_axis` must be given together."
    for name, amount in (("shift", shift), ("stride", stride)):
        if isinstance(amount, int | np.integer) and amount < 0:
            return f"`{name}` is {amount}, and must not be negative."
    for name, given in (("axis", axis), ("stride_axis", stride_axis)):
        if given is not None and not 0 <= given < rank:
            return f"`{name}` is {given}, and the array has {rank} axes."
    return "`axis` and `stride_axis` must differ." if axis == stride_axis else ""


def repeat(x: jax.Array, repeats: int, axis: int) -> jax.Array:
    """Copies of `x`, end to end: `[a, b]` becomes `[a, b, a, b]`. It is not `jnp.repeat`."""
    counts = [1] * x.ndim
    counts[axis] = repeats
    return jnp.tile(x, counts)


def einshape(equation: str, x: jax.Array, assert_is_tile_preserving: bool = False, **sizes: int) -> jax.Array:
    """Split, transpose and merge axes, each named by a letter: `"a(bc)->cab"` with `b=3` takes (2, 12) to (4, 2, 3)."""

    def error(cause: str) -> SpecError:
        fix = 'Name each axis once on each side, as in einshape("a(bc)->cab", x, b=3).'
        return SpecError.here(f"einshape cannot apply {equation!r} to shape {x.shape}.", cause=cause, fix=fix)

    if not (sides := re.fullmatch(f"({_SIDE})->({_SIDE})", equation.replace(" ", ""))):
        raise error("An equation is letters and groups of letters, on both sides of one arrow.")
    before, after = ([group.strip("()") for group in re.findall(r"\(.*?\)|.", side)] for side in sides.groups())
    old, new = "".join(before), "".join(after)
    if len(set(old)) != len(old) or sorted(old) != sorted(new):
        raise error("The two sides do not name the same axes, once each.")
    if len(before) != x.ndim:
        raise error(f"The left side has {len(before)} axes.")
    for group, size in zip(before, x.shape, strict=True):
        unknown = [letter for letter in group if letter not in sizes]
        if len(unknown) > 1:
            raise error(f"The sizes of {' and '.join(unknown)} are unknown.")
        known = math.prod(sizes.get(letter, 1) for letter in group)
        sizes.update(dict.fromkeys(unknown, size // max(known, 1)))
        if math.prod(sizes[letter] for letter in group) != size:
            raise error(f"The sizes given for ({group}) do not make {size}.")
    moved = x.reshape([sizes[letter] for letter in old]).transpose([old.index(letter) for letter in new])
    return moved.reshape([math.prod(sizes[letter] for letter in group) for group in after])


def conv(
    lhs: jax.Array,
    rhs: jax.Array,
    acc: jax.Array | None = None,
    *,
    dimension_numbers: Any,
    window_strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] | None = None,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    window_reversal: Sequence[bool] | None = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`acc + lax.conv_general_dilated(lhs, rhs, ...)`. Strides and dilations default to 1, and padding to 0."""
    numbers = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    window_axes = numbers.rhs_spec[2:]
    if window_reversal is not None:
        rhs = lax.rev(rhs, [axis for axis, flips in zip(window_axes, window_reversal, strict=True) if flips])
    if preferred_element_type is None and acc is not None:
        preferred_element_type = acc.dtype
    result = lax.conv_general_dilated(
        lhs,
        rhs,
        window_strides or [1] * len(window_axes),
        padding or [(0, 0)] * len(window_axes),
        lhs_dilation,
        rhs_dilation,
        numbers,
        feature_group_count,
        batch_group_count,
        precision,
        preferred_element_type,
    )
    return result if acc is None else acc + result
