"""Index expressions, and the elements that a window selects."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tilax.errors import InternalError
from tilax.ir import Affine, Lane, Shape, Value, Window
from tilax.ir.numerics import Array

Values: TypeAlias = Mapping[Value, Array]


def scalar(expression: Affine, values: Values) -> int:
    """An expression without tiles, at lane 0."""
    terms = (n * int(values[atom]) for atom, n in expression.terms if isinstance(atom, Value))
    return expression.constant + sum(terms)


def tile(expression: Affine, shape: Shape, values: Values) -> Array:
    """An expression in a shape that stretches to `shape`: as int64, or as Python integers where that could wrap."""
    terms = [(_positions(atom, shape) if isinstance(atom, Lane) else values[atom], n) for atom, n in expression.terms]
    bound = abs(expression.constant) + sum(abs(n) * max(1, int(x.max()), -int(x.min())) for x, n in terms)
    dtype = np.int64 if bound < 2**63 else object
    return np.asarray(sum((x.astype(dtype) * n for x, n in terms), expression.constant), dtype)


def _positions(lane: Lane, shape: Shape) -> Array:
    return np.arange(shape[lane.axis]).reshape([-1 if axis == lane.axis else 1 for axis in range(len(shape))])


def _is_strided(expression: Affine) -> bool:
    return not any(value.shape for value in expression.values)


def read(source: Array, window: Window, other: Array | None, values: Values) -> Array:
    """A new tile that holds the window's elements, with `other` or zero in inactive lanes."""
    box = _box(source, window, values)
    if box is not None and box.view.shape == window.shape:
        return box.view.copy()
    result = np.zeros(window.shape, source.dtype)
    if other is not None:
        result[...] = other
    if box is not None:
        result[box.lanes] = box.view
    else:
        active, offsets = locate(source.shape, window, values)
        result[active] = source.reshape(-1)[offsets]
    return result


def write(target: Array, window: Window, value: Array, values: Values) -> None:
    value = np.broadcast_to(value, window.shape)
    box = _box(target, window, values)
    if box is not None and not _may_overlap(box.view):
        box.view[...] = value[box.lanes]
    else:
        active, offsets = locate(target.shape, window, values)
        distinct, last = np.unique(offsets[::-1], return_index=True)
        target.reshape(-1)[distinct] = value[active][::-1][last]


def active_lanes(window: Window, values: Values) -> Array:
    active = np.ones(window.shape, bool)
    if window.mask is not None:
        active &= values[window.mask]
    for guard in window.guards:
        active &= tile(guard, window.shape, values) >= 0
    return active


def locate(source_shape: Shape, window: Window, values: Values) -> tuple[Array, Array]:
    """Which lanes are active, and the offset in the source of each such lane, in row-major order."""
    active = active_lanes(window, values)
    offsets = np.zeros(np.count_nonzero(active), np.int64)
    if offsets.size:
        for axis, (expression, size) in enumerate(zip(window.index, source_shape, strict=True)):
            positions = np.broadcast_to(tile(expression, window.shape, values), window.shape)[active]
            _check_range(positions.min(), positions.max(), axis, source_shape)
            offsets = offsets * size + positions.astype(np.int64)
    return active, offsets


def _check_range(lowest: int, highest: int, axis: int, shape: Shape) -> None:
    if lowest < 0 or highest >= shape[axis]:
        position = lowest if lowest < 0 else highest
        raise InternalError(f"an active lane is out of range: index {position} on axis {axis} of {list(shape)}")


class _Box(NamedTuple):
    """The active lanes where they form a box, and a view of their elements."""

    lanes: tuple[slice, ...]
    view: Array


def _box(source: Array, window: Window, values: Values) -> _Box | None:
    """The fast form of a window that has one: nothing is gathered, and some lane is active."""
    spans = _active_spans(window, values)
    if spans is None or not all(spans) or not all(map(_is_strided, window.index)):
        return None
    offset, strides = 0, [0] * len(spans)
    for axis, expression in enumerate(window.index):
        steps = expression.lanes
        first = scalar(expression, values) + sum(n * spans[lane].start for lane, n in steps.items())
        reaches = [n * (len(spans[lane]) - 1) for lane, n in steps.items()]
        lowest, highest = first + sum(min(n, 0) for n in reaches), first + sum(max(n, 0) for n in reaches)
        _check_range(lowest, highest, axis, source.shape)
        offset += first * source.strides[axis]
        for lane, n in steps.items():
            strides[lane] += n * source.strides[axis] if len(spans[lane]) > 1 else 0
    view = np.ndarray(tuple(map(len, spans)), source.dtype, source.reshape(-1).view(np.uint8), offset, strides)
    return _Box(tuple(slice(span.start, span.stop) for span in spans), view)


def _active_spans(window: Window, values: Values) -> list[range] | None:
    if window.mask is not None and not values[window.mask].all():
        return None
    spans = [range(n) for n in window.shape]
    for guard in window.guards:
        if not _is_strided(guard) or len(guard.lanes) > 1:
            return None
        slack = scalar(guard, values)
        if not guard.lanes and slack < 0:
            return None
        for axis, n in guard.lanes.items():
            start, stop = spans[axis].start, spans[axis].stop
            spans[axis] = range(max(start, -(slack // n)), stop) if n > 0 else range(start, min(stop, slack // -n + 1))
    return spans


def _may_overlap(view: Array) -> bool:
    covered = view.itemsize
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False
