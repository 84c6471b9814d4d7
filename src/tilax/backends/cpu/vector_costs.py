"""A cost model: the time that an op takes when vectors run along one of its axes, in plain vector instructions.

It knows shapes and strides, and nothing of the machine, since what it decides may change the order of a sum. So it
counts on narrow vectors. What pays for those pays for wider ones.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

from tilax.analysis.axes import space
from tilax.ir import Lane, Op, Shape, Value, Window, dtypes, linearize, ops

_Item = TypeVar("_Item")

LANES = 8
_PART_VECTOR = 1.5  # The last vector of a row, if it needs a mask.
_SCALAR = 0.6  # More of these run at once, and they stay in registers.
_ACROSS_LANES = 12  # Combining the floats of one vector, and storing the result. Integers take half.
_SCAN = 10
_TRANSPOSE = 9  # It is a pass of its own, in which no arithmetic hides the wait for memory.
_GATHER = 20
_SCATTER = 28
_FAR = 256  # Lanes this far apart evict each other from the cache.
FEW_FIELDS = 4  # Up to this stride, shuffles take the place of a gather.
_ATOMIC_LANE = 4
_DOT_CALL = 120
_FUNCTIONS = {"div": 8, "sqrt": 8, "rsqrt": 12, "rem": 16, "max": 2, "min": 2, "floor": 2, "ceil": 2, "round_even": 2}
_PLAIN = frozenset("add sub mul neg abs eq ne lt le and or xor not shl shr sar select convert bitcast".split())  # noqa: SIM905
_LONG_FUNCTION = 20


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, n in enumerate(shape) if n > 1]


def vector_axis(shape: Shape, last: int | None = None) -> int | None:
    """The axis that vectors span, once axis `last` has been moved to the end."""
    return last if last is not None and shape and shape[last] > 1 else max(long_axes(shape), default=None)


def vectors(shape: Shape, axis: int | None) -> float:
    if axis is None:
        return _SCALAR
    whole, rest = divmod(shape[axis], LANES)
    return math.prod(shape) // shape[axis] * (whole + _PART_VECTOR * bool(rest))


def moved_last(rank: int, last: int | None) -> list[int]:
    """The permutation that makes `last` the last axis."""
    return sorted(range(rank), key=lambda axis: axis == last)


def permuted(items: Sequence[_Item], last: int | None) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in moved_last(len(items), last))


def stride(window: Window, axis: int, source: Shape, last: int | None = None) -> int | None:
    """How far apart the lanes along `axis` are in a source whose axis `last` was moved, or None if data decides."""
    offset = linearize(permuted(window.index, last), permuted(source, last))
    return None if offset.without_lanes().varies_along(axis) else offset.coefficient(Lane(axis))


def access_cost(shape: Shape, axis: int | None, step: int | None, *, writes: bool = False) -> float:
    """Of reading or writing lanes that are `step` elements apart."""
    if axis is None or step == 1 or (step == 0 and not writes):
        return vectors(shape, axis)
    if step is not None and 0 < abs(step) <= FEW_FIELDS:
        return vectors(shape, axis) * (abs(step) + 2 + 2 * writes)
    is_far = step is not None and abs(step) >= _FAR
    return math.prod(shape) / LANES * (_SCATTER if writes else _GATHER) * (1 + is_far)


def transpose_cost(tile: Value, was: int | None, will_be: int | None) -> float:
    """Of making a tile contiguous along another axis."""
    shape, size = tile.shape, tile.dtype.itemsize
    if was == will_be or was is None or will_be is None:
        return 0
    if min(shape[was], shape[will_be]) >= LANES and size <= 4:
        return (_TRANSPOSE + 4 * (size < 4)) * max(vectors(shape, was), vectors(shape, will_be))
    along = max(was, will_be, key=shape.__getitem__)
    fields = math.prod(shape[along + 1 :]) if along == min(was, will_be) else math.prod(shape[:along])
    if fields > FEW_FIELDS and size == 4:
        return _TRANSPOSE * vectors(shape, along) * (LANES * vectors((fields,), 0) / fields)
    return access_cost(shape, along, fields, writes=along == was)


def arithmetic_cost(op: Op, last: int | None = None) -> float:
    """Of an op that has no window and no blocks."""
    shape = space(op)
    axis = vector_axis(shape, last)
    count = vectors(shape, axis)
    match op:
        case ops.Elementwise():
            each = 1 if op.function in _PLAIN else _FUNCTIONS.get(op.function, _LONG_FUNCTION)
            is_double = axis is not None and 64 in (dtypes.bits(op.result.dtype), dtypes.bits(op.operands[-1].dtype))
            return (count if each == 1 else max(count, 1)) * each * (1 + is_double)
        case ops.Reduce() if axis in op.axes:
            return count + op.result.size * _ACROSS_LANES / (1 if dtypes.is_float(op.result.dtype) else 2)
        case ops.Cumulative() if axis == op.axis:
            return math.prod(shape) * _ATOMIC_LANE if op.reverse else count * _SCAN
        case ops.Concatenate() if axis == op.axis:
            return sum(_piece_cost(piece.shape, op.axis, shape[op.axis]) for piece in op.operands)
        case ops.Reduce() | ops.Cumulative() | ops.Concatenate() | ops.Assert():
            return 2 * count
        case ops.Reshape():
            keeps_rows = axis is not None and (last is not None or op.source.shape[-1:] == shape[-1:])
            return 0 if keeps_rows else count + vectors(op.source.shape, vector_axis(op.source.shape))
        case ops.Dot():
            return 3 * count if last is not None else _dot_cost(op)
        case ops.Atomic():
            return math.prod(shape) * _ATOMIC_LANE
    return count if isinstance(op, ops.Index) else 0


def _piece_cost(shape: Shape, axis: int, row: int) -> float:
    """Of storing a piece of each row. One of a single lane is a column."""
    return 2 * vectors(shape, axis) if shape[axis] > 1 else access_cost(shape, vector_axis(shape), row, writes=True)


def _dot_cost(op: ops.Dot) -> float:
    *batch, rows, columns, depth = space(op)
    if columns < LANES:
        return math.prod(batch) * rows * columns * (3 * vectors((depth,), 0) + _ACROSS_LANES)
    return math.prod(batch) * (_DOT_CALL + (rows + 2) * depth * vectors((columns,), 0))
