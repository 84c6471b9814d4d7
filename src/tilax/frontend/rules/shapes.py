"""Operations that move elements without changing them."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.frontend.values import Array, Bundle, parts
from tilax.ir import Affine, Shape, Value, Window, dtypes, lane, lanes


@rule("iota")
def _iota(cx: Converter, eq: Equation) -> Value:
    axis, dtype = eq.params["dimension"], eq.output.dtype
    shape = tuple(n if k == axis else 1 for k, n in enumerate(eq.output.shape))
    counted_in = dtypes.widened(dtype) if dtypes.is_integer(dtype) else dtypes.INT32
    return cx.convert(cx.index(lanes(shape)[axis], shape, counted_in), dtype)


@rule("broadcast_in_dim broadcast_to", compact=True)
def _broadcast(cx: Converter, eq: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    rank = len(eq.output.shape)
    axes = eq.params.get("broadcast_dimensions", range(rank - len(x.shape), rank))
    sizes = dict(zip(axes, x.shape, strict=True))
    return cx.broadcast(x, tuple(sizes.get(axis, 1) for axis in range(rank)), axes)


@rule("transpose", compact=True)
def _transpose(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.transpose(x, eq.params["permutation"]) if x.shape else x


@rule("reshape squeeze", compact=True)
def _reshape(cx: Converter, eq: Equation, x: Value) -> Value:
    if not x.shape:
        return x
    x = cx.broadcast(x, eq.inputs[0].shape)
    if eq.name == "reshape" and eq.params["dimensions"] is not None:
        x = cx.transpose(x, eq.params["dimensions"])
    return cx.reshape(x, eq.output.shape)


def _select(cx: Converter, x: Value, shape: Shape, index: Sequence[Affine]) -> Value:
    """A window on a compact array whose axes stay in place. Axes along which it is constant stay compact."""
    if not x.shape:
        return x
    compact = tuple(n if size > 1 else 1 for n, size in zip(shape, x.shape, strict=True))
    return cx.reindex(x, Window(compact, tuple(i if n > 1 else Affine() for i, n in zip(index, x.shape, strict=True))))


@rule("slice", compact=True)
def _slice(cx: Converter, eq: Equation, x: Value) -> Value:
    shape = eq.output.shape
    steps = zip(lanes(shape), eq.params["start_indices"], eq.params["strides"] or [1] * len(shape), strict=True)
    return _select(cx, x, shape, [position * int(stride) + start for position, start, stride in steps])


@rule("rev", compact=True)
def _reverse(cx: Converter, eq: Equation, x: Value) -> Value:
    shape, axes = eq.output.shape, eq.params["dimensions"]
    return _select(cx, x, shape, [shape[k] - 1 - i if k in axes else i for k, i in enumerate(lanes(shape))])


def clamped(cx: Converter, start: Value, last: int) -> Affine:
    """XLA moves a dynamic window back into its array."""
    if (known := 0 if last == 0 else cx.known(start)) is not None:
        return Affine.of(min(max(known, 0), last))
    start = cx.convert(start, dtypes.widened(start.dtype))
    return Affine.of(cx.apply("min", cx.apply("max", start, 0), min(last, dtypes.limits(start.dtype)[1])))


@rule("dynamic_slice", compact=True)
def _dynamic_slice(cx: Converter, eq: Equation, x: Value, *starts: Value) -> Value:
    shape = eq.output.shape
    steps = zip(lanes(shape), starts, eq.inputs[0].shape, shape, strict=True)
    return _select(cx, x, shape, [position + clamped(cx, start, size - n) for position, start, size, n in steps])


def _overlay(cx: Converter, x: Value, starts: Sequence[Affine], shape: Shape, background: Value) -> Value:
    """A tile of `shape` with `x` at `starts`, and `background` elsewhere."""
    index = tuple(position - start for position, start in zip(lanes(shape), starts, strict=True))
    guards = tuple(
        guard
        for i, start, n, size in zip(index, starts, x.shape, shape, strict=True)
        if n != size or start != Affine()
        for guard in (i, n - 1 - i)
    )
    return cx.reindex(x, Window(shape, index, guards), background)


@rule("dynamic_update_slice", kinds=["plain", "empty"])
def _dynamic_update_slice(cx: Converter, eq: Equation, x: Value, update: Array, *starts: Value) -> Value:
    if isinstance(update, Bundle):
        return x
    places = [clamped(cx, start, size - n) for start, size, n in zip(starts, x.shape, update.shape, strict=True)]
    return _overlay(cx, update, places, x.shape, x)


@rule("pad", kinds=["plain", "empty"])
def _pad(cx: Converter, eq: Equation, x: Array, fill: Value) -> Value:
    if isinstance(x, Bundle):
        return fill
    config = eq.params["padding_config"]
    for axis, (_, _, interior) in enumerate(config):
        if interior and x.shape[axis] > 1:
            # Give each element a new axis to hold the gap after it. The last gap is cut off, or is padding anyway.
            before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            spaced = (*before, n, int(interior) + 1, *after)
            index = tuple(i for k, i in enumerate(lanes(spaced)) if k != axis + 1)
            x = cx.reindex(x, Window(spaced, index, (-lane(axis + 1),)), fill)
            x = cx.reshape(x, (*before, n * spaced[axis + 1], *after))
    return _overlay(cx, x, [Affine.of(low) for low, _, _ in config], eq.output.shape, fill)


@rule("concatenate", kinds=["plain", "empty"])
def _concatenate(cx: Converter, eq: Equation, *operands: Array) -> Value:
    return cx.concatenate([part for x in operands for part in parts(x)], eq.params["dimension"])


@expansion("split", kinds=["plain", "empty"])
def _split(x: jax.Array, *, sizes: Sequence[int], axis: int, **_: Any) -> list[jax.Array]:
    ends = [0, *itertools.accumulate(map(int, sizes))]
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in itertools.pairwise(ends)]


@expansion("stack", kinds=["plain", "empty"])
def _stack(*arrays: jax.Array, axis: int, **_: Any) -> jax.Array:
    return lax.concatenate([jnp.expand_dims(x, axis) for x in arrays], axis)


@expansion("unstack")
def _unstack(x: jax.Array, *, axis: int, **_: Any) -> list[jax.Array]:
    return [lax.index_in_dim(x, n, axis, keepdims=False) for n in range(x.shape[axis])]


@rule("tile", compact=True)
def _tile(cx: Converter, eq: Equation, x: Value) -> Item:
    for axis, size in enumerate(x.shape):
        if size > 1 and (copies := eq.output.shape[axis] // size) > 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            axes = [k + (k >= axis) for k in range(len(x.shape))]
            x = cx.reshape(cx.broadcast(x, (*before, copies, size, *after), axes), (*before, copies * size, *after))
    return x
