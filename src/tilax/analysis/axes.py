"""How the axes of an op are tied to those of its operands."""

import math
from typing import TypeAlias

from tilax.ir import Op, Shape, Value, Window, broadcast_shapes, lane, ops, traverse

Part: TypeAlias = tuple[Value, int | None]  # A chunk of a value along one axis, or with None all of it.


def space(op: Op) -> Shape:
    """The lanes that an op works through. Those of a dot are its result's, and then the contracted axis."""
    match op:
        case ops.Load() | ops.Store() | ops.Atomic():
            return op.window.shape
        case ops.Reduce():
            return op.source.shape
        case ops.Dot():
            return (*op.result.shape, op.lhs.shape[-1])
        case ops.Assert():
            return broadcast_shapes(*(value.shape for value in traverse.operands(op)))
    return traverse.results(op)[0].shape if isinstance(op, ops.PURE) else ()


def reduces(op: Op, axis: int) -> bool:
    """Whether the lanes along this axis of the op's space are combined into one."""
    if isinstance(op, ops.Dot):
        return axis == len(op.result.shape)
    return isinstance(op, ops.Reduce) and axis in op.axes


def along(value: Value, axis: int) -> Part:
    """What a chunk along `axis` needs of an operand that stretches to fit."""
    return value, axis if axis < len(value.shape) and value.shape[axis] > 1 else None


def source_axis(window: Window, source: Shape, axis: int) -> int | None:
    """The axis of the source that lane `axis` walks from end to end, if it moves along no other."""
    moving = [n for n, position in enumerate(window.index) if position.varies_along(axis)]
    if len(moving) == 1 and window.index[moving[0]] == lane(axis) and source[moving[0]] == window.shape[axis]:
        return moving[0]
    return None


def keeps_apart(window: Window, axis: int) -> bool:
    """Whether lanes that differ along `axis` are sure to touch different elements."""
    return any(list(position.lanes) == [axis] and position.without_lanes().is_scalar for position in window.index)


def operand_parts(op: Op, axis: int) -> list[Part] | None:
    """What one chunk of the op's space needs, or None if the op mixes lanes along `axis` other than by reducing them.

    The parts of a Dot, and the source of a Reindex, come in the order of the op's fields.
    """
    match op:
        case ops.Dot():
            rank = len(op.result.shape)
            lhs = {rank: rank - 1, rank - 1: None}.get(axis, axis)
            rhs = {rank: rank - 2, rank - 2: None}.get(axis, axis)
            return [(op.lhs, lhs), (op.rhs, rhs), *([along(op.acc, axis)] if op.acc else [])]
        case ops.Reindex():
            tied = source_axis(op.window, op.source.shape, axis)
            if tied is None and any(position.varies_along(axis) for position in op.window.index):
                return None
            return [(op.source, tied), *(along(value, axis) for value in traverse.operands(op)[1:])]
        case ops.Reshape():
            before, extent = math.prod(op.result.shape[:axis]), op.result.shape[axis]
            shape = op.source.shape
            kept = [n for n in range(len(shape)) if (math.prod(shape[:n]), shape[n]) == (before, extent)]
            return [(op.source, kept[0])] if kept else None
        case ops.Concatenate() | ops.Cumulative() if op.axis == axis:
            return None
        case ops.For() | ops.While() | ops.If() | ops.Print():
            return None
    return [along(value, axis) for value in traverse.operands(op)]
