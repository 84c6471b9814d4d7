"""Gather and scatter. Both describe a window on their operand, whose lanes are those of the result or the updates."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from tilax.frontend.converter import Converter, Equation, rule
from tilax.frontend.rules.reductions import map_elements
from tilax.frontend.rules.shapes import clamped
from tilax.frontend.values import Array, Bundle
from tilax.ir import Affine, Lane, Shape, Value, Window, dtypes, lanes, ops

_ATOMICS: dict[str, ops.AtomicKind] = {"scatter-add": "add", "scatter-max": "max", "scatter-min": "min"}


def _window(
    cx: Converter, source: Shape, indices: Array, shape: Shape, sizes: Shape, numbers: Sequence[Any], *, clips: bool
) -> Window:
    """Slices of `sizes` that start at `indices`. One that leaves `source` is moved back, or else is inactive.

    `numbers` are JAX's dimension numbers, whose fields have the same order for a gather and a scatter.
    """
    slice_axes, dropped, indexed, source_batch, indices_batch = numbers
    position = lanes(shape)
    batch_axes = [axis for axis in range(len(shape)) if axis not in slice_axes]
    index = [Affine()] * len(source)
    kept = [axis for axis in range(len(source)) if axis not in (*dropped, *source_batch)]
    for axis, lane_axis in zip(kept, slice_axes, strict=True):
        index[axis] = position[lane_axis]
    for axis, batch in zip(source_batch, indices_batch, strict=True):
        index[axis] = position[batch_axes[batch]]
    tests = []
    for n, axis in enumerate(indexed):
        assert isinstance(indices, Value)
        start = _component(cx, indices, n, batch_axes, len(shape))
        last = source[axis] - sizes[axis]
        index[axis] += clamped(cx, start, last)
        if not clips:
            tests += [cx.apply("le", 0, start), cx.apply("le", start, min(last, dtypes.limits(start.dtype)[1]))]
    mask = functools.reduce(functools.partial(cx.apply, "and"), tests) if tests else None
    return Window(shape, tuple(index), mask=mask)


def _component(cx: Converter, indices: Value, n: int, batch_axes: Sequence[int], rank: int) -> Value:
    """Entry `n` of each vector in a compact array of indices, spread over `batch_axes`."""
    if indices.shape:
        sizes = dict(zip(batch_axes, indices.shape[:-1], strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in range(rank))
        index = (*(lanes(shape)[axis] for axis in batch_axes), Affine.of(n if indices.shape[-1] > 1 else 0))
        indices = cx.reindex(indices, Window(shape if math.prod(shape) > 1 else (), index))
    return cx.convert(indices, dtypes.widened(indices.dtype))


@rule("gather", kinds=["plain", "empty"], compact=True)
def _gather(cx: Converter, eq: Equation, x: Array, indices: Array) -> Value:
    source, fills = eq.inputs[0].shape, eq.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill = cx.constant(eq.params["fill_value"] if fills else 0, eq.output.dtype)
    if isinstance(x, Bundle):
        return fill
    numbers, sizes = eq.params["dimension_numbers"], eq.params["slice_sizes"]
    window = _window(cx, source, indices, eq.output.shape, sizes, numbers, clips=not fills)
    index = tuple(i if n > 1 else Affine() for i, n in zip(window.index, x.shape, strict=False))
    return cx.reindex(x, replace(window, index=index), fill if fills else None)


@rule("scatter scatter-add scatter-sub scatter-mul scatter-max scatter-min", kinds=["plain", "empty"], compact=True)
def _scatter(cx: Converter, eq: Equation, x: Value, indices: Array, updates: Array) -> Value:
    if isinstance(updates, Bundle):
        return x
    source, shape, numbers = eq.output.shape, eq.inputs[2].shape, eq.params["dimension_numbers"]
    slice_axes, dropped, _, source_batch, indices_batch = numbers
    lengths = (shape[axis] for axis in slice_axes)
    sizes = tuple(1 if axis in (*dropped, *source_batch) else next(lengths) for axis in range(len(source)))
    window = _window(cx, source, indices, shape, sizes, numbers, clips=eq.params["mode"] == lax.GatherScatterMode.CLIP)
    batch_axes = [axis for axis in range(len(shape)) if axis not in slice_axes]
    # Lanes can meet at one element only if they differ along these axes.
    repeats = [axis for n, axis in enumerate(batch_axes) if n not in indices_batch and shape[axis] > 1]
    x, updates = cx.broadcast(x, source), cx.broadcast(updates, shape)
    # Where a slice fills its axis the start is 0, and only the mask tells the batch elements apart.
    has_one_mask = window.mask is None or not window.mask.shape
    if not repeats and has_one_mask and not any(value.shape for i in window.index for value in i.values):
        return _update_box(cx, eq, x, window, updates)

    held = dtypes.INT32 if x.dtype == dtypes.BOOL else dtypes.widened(x.dtype)
    memory = cx.allocate("scattered", source, held, zeroed=False)
    cx.store(memory, None, cx.convert(x, held))

    def update(place: Window, values: Value, axes: Sequence[int]) -> None:
        if not axes:
            old = cx.convert(cx.load(memory, place), x.dtype)
            cx.store(memory, place, cx.convert(_combine(cx, eq, old, values), held))
        else:
            cx.loop(0, shape[axes[0]], lambda i: update(*_layer(cx, place, values, axes[0], i), axes[1:]))

    if eq.name in _ATOMICS and repeats and not eq.params["unique_indices"]:
        cx.emit(ops.Atomic(None, _ATOMICS[eq.name], memory, window, cx.convert(updates, held)))
    else:
        update(window, updates, [] if eq.params["unique_indices"] or eq.params["update_jaxpr"] is None else repeats)
    return cx.convert(cx.load(memory), x.dtype)


def _combine(cx: Converter, eq: Equation, old: Value, new: Value) -> Value:
    if eq.params["update_jaxpr"] is None:
        return new
    types = [jax.core.ShapedArray(old.shape, old.dtype)] * 2
    return cx.expand(map_elements, types, [old, new], jaxpr=eq.params["update_jaxpr"])[0]


def _update_box(cx: Converter, eq: Equation, x: Value, window: Window, updates: Value) -> Value:
    """A scatter of one box needs no memory: each element looks up its own update."""
    index, guards = [Affine()] * len(window.shape), []
    for position, target in zip(lanes(x.shape), window.index, strict=True):
        offset, length = position - target.without_lanes(), 1
        for axis in target.lanes:
            index[axis], length = offset, window.shape[axis]
        guards += [offset, length - 1 - offset]
    inverse = Window(x.shape, tuple(index), tuple(guards), window.mask)
    if eq.params["update_jaxpr"] is None:
        return cx.reindex(updates, inverse, x)
    return cx.select(cx.active(inverse), _combine(cx, eq, x, cx.reindex(updates, inverse)), x)


def _layer(cx: Converter, window: Window, values: Value, axis: int, position: Value) -> tuple[Window, Value]:
    """The lanes of a window, and of its values, at one position along `axis`."""

    def thin(shape: Shape) -> Shape:
        return (*shape[:axis], 1, *shape[axis + 1 :])

    def cut(tile: Value) -> Value:
        if not tile.shape or tile.shape[axis] == 1:
            return tile
        return cx.slice(tile, [position if k == axis else 0 for k in range(len(tile.shape))], thin(tile.shape))

    index = tuple(i.substitute(lambda atom: atom if isinstance(atom, Lane) else cut(atom)) for i in window.index)
    return Window(thin(window.shape), index, mask=window.mask and cut(window.mask)), cut(values)
