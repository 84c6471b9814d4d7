"""Following values that mean nothing through the pure ops.

Beside each tile that holds one lies a tile of marks: 0 for a lane that is defined, and otherwise the number of an
`Origin`. A lane is marked only if its value depends on a marked lane, so a `where` that drops them clears the marks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from tilax.analysis.windows import window_values
from tilax.backends.checker.places import NOWHERE, Place
from tilax.backends.interpreter import tiles, windows
from tilax.errors import Location
from tilax.ir import Op, Value, Window, dtypes, ops, traverse
from tilax.ir.numerics import Array

Marks: TypeAlias = Mapping[Value, Array]
Kind: TypeAlias = Literal["unwritten", "leftover", "nan", "smem", "tmem", "stale"] | ops.UndefinedKind
CLEAN: Array = np.zeros((), np.int32)
ALL_BITS = 2**64 - 1


@dataclass(frozen=True, slots=True)
class Origin:
    kind: Kind
    what: str = ""  # The elements read, or the operation.
    loc: Location | None = None  # None until the user's code reads it.
    place: Place = NOWHERE
    stored_by: Location | None = None  # The latest store that passed it on.
    stored_at: Place = NOWHERE
    spoiled_by: Location | None = None  # The write to another group of a RefUnion.
    bits: int = ALL_BITS  # Those of the lane that mean nothing.


def of_window(window: Window, marks: Marks) -> Array:
    """The marks of whatever decides which element a lane is, and whether it is active."""
    return _worst([marks.get(value, CLEAN) for value in window_values(window)])


def of_read(source: Array | None, window: Window, other: Value | None, values: windows.Values, marks: Marks) -> Array:
    """The marks of a window on a tile or buffer whose own marks are `source`."""
    spare, deciding = marks.get(other, CLEAN) if other else CLEAN, of_window(window, marks)
    if source is not None and not deciding.any():
        return windows.read(source, window, spare, values)
    if not (deciding.any() or spare.any()):
        return CLEAN
    found = spare if source is None else windows.read(source, window, spare, values)
    active = windows.active_lanes(window, values)
    unsure = marks.get(window.mask, CLEAN) if window.mask else CLEAN
    return np.maximum(np.where(active, np.maximum(deciding, CLEAN if source is None else found), spare), unsure)


def of_result(op: Op, values: windows.Values, marks: Marks) -> Array:
    """The marks of a pure op's result, in a shape that stretches to its own."""

    def whole(value: Value) -> Array:
        return np.broadcast_to(marks.get(value, CLEAN), value.shape)

    match op:
        case ops.Elementwise():
            return _elementwise(op, values, marks)
        case ops.Reindex():
            return of_read(np.array(whole(op.source), order="C"), op.window, op.other, values, marks)
        case ops.Reshape():
            return whole(op.source).reshape(op.result.shape)
        case ops.Concatenate():
            return np.concatenate(list(map(whole, op.operands)), op.axis)
        case ops.Reduce():
            return tiles.reduce("max", whole(op.source), op.axes)
        case ops.Cumulative():
            return tiles.cumulative("max", whole(op.source), op.axis, op.reverse)
        case ops.Dot():
            rows, columns = whole(op.lhs).max(-1, keepdims=True), whole(op.rhs).max(-2, keepdims=True)
            if dtypes.is_integer(op.lhs.dtype):
                rows = rows * _meets(whole(op.lhs) > 0, (values[op.rhs] != 0) | (whole(op.rhs) > 0))
                columns = columns * _meets(values[op.lhs] != 0, whole(op.rhs) > 0)
            return _worst([rows, columns, marks.get(op.acc, CLEAN) if op.acc else CLEAN])
    return _worst([marks.get(value, CLEAN) for value in traverse.operands(op)])


def _elementwise(op: ops.Elementwise, values: windows.Values, marks: Marks) -> Array:
    given = [marks.get(value, CLEAN) for value in op.operands]
    if op.function == "select":
        return np.maximum(given[0], np.where(values[op.operands[0]], given[1], given[2]))
    found = _worst(given)
    # A float times zero stays marked, as the garbage may be NaN or infinite.
    if op.function in ("and", "or", "mul") and not dtypes.is_float(op.result.dtype):
        for value, own in zip(op.operands, given, strict=True):
            decides = (~values[value] if op.function == "or" else values[value]) == 0
            found = np.where(decides & (own == 0), 0, found)
    return found


def _meets(lhs: Array, rhs: Array) -> Array:
    return np.asarray(lhs.astype(np.float32) @ rhs.astype(np.float32) > 0)


def _worst(marks: list[Array]) -> Array:
    found = CLEAN
    for each in marks:
        found = each if found is CLEAN else found if each is CLEAN else np.maximum(found, each)
    return found
