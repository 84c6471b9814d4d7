"""Array of structures to structure of arrays, and back: transposes between short rows in memory and long ones.

    %t: [3, 3, 64] = transpose (load @x[l0, l1, l2])      =>      one transpose of [64, 9] into @tile

The short axes that end a window are a record, whose fields are adjacent in memory. A few fields are accessed with
their stride in one nest, where shuffles can serve them all. More are transposed in squares, as if they were one axis.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from tilax.analysis.inequalities import in_worst_lane
from tilax.analysis.windows import injective, window_values
from tilax.backends.cpu.expand import Position
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Extent, Region, Transpose
from tilax.backends.cpu.vector_costs import FEW_FIELDS, LANES, long_axes, moved_last, permuted
from tilax.ir import Affine, Buffer, Lane, Value, Window, lane, lanes, ops

_FEWEST_RECORDS = LANES


def _permutation(op: ops.Reindex) -> dict[int, int] | None:
    """For each long axis of the source, that of the result, if the view only permutes them."""
    places = {index: axis for axis, index in enumerate(lanes(op.result.shape)) if not index.is_constant}
    found = {axis: places.get(op.window.index[axis], -1) for axis in long_axes(op.source.shape)}
    is_whole = op.window.is_total and all(op.source.shape[a] == op.result.shape[b] for a, b in found.items())
    return found if found and is_whole and sorted(found.values()) == long_axes(op.result.shape) else None


def _fields(buffer: Buffer, window: Window, axis: int) -> int | None:
    """How many there are in the records that lane `axis` counts, if they are worth the care."""
    region, fields = Region(buffer, window.index), 1
    inner = [n for n in long_axes(window.shape) if n > axis]
    for n in reversed(inner):
        if region.stride(n) != fields:
            return None
        fields *= window.shape[n]
    if not inner or window.shape[axis] < _FEWEST_RECORDS or window.shape[inner[-1]] >= LANES:
        return None
    if window.mask is not None or any(value.shape for value in window_values(window)):
        return None
    if fields <= FEW_FIELDS:
        return fields if region.stride(axis) == fields else None
    return fields if buffer.dtype.itemsize == 4 else None


def _at(index: Sequence[Affine], position: Sequence[Affine]) -> tuple[Affine, ...]:
    return tuple(x.substitute(lambda atom: position[atom.axis] if isinstance(atom, Lane) else atom) for x in index)


def load_records(scope: Scope, op: ops.Reindex) -> bool:
    """Lower a view that makes each field of loaded records a row, and say whether it is one."""
    load, order = scope.sources.get(op.source), _permutation(op)
    if not isinstance(load, ops.Load) or order is None:
        return False
    axis, shape = max(order, key=order.__getitem__), op.source.shape
    if (fields := _fields(load.buffer, load.window, axis)) is None:
        return False
    rows = Value(permuted(shape, axis), op.source.dtype)
    target = scope.temporary(rows.shape, rows.dtype)
    into = Window(shape, permuted(lanes(shape), axis))

    def square(outer: Position) -> None:
        source = Region(load.buffer, _at(load.window.index, (*outer, lane(0), *[Affine()] * (len(shape) - axis - 1))))
        last = max(long_axes(shape)) - 1
        index = (*outer, *(lane(1) if n == last else Affine() for n in range(axis, len(shape) - 1)), lane(2))
        scope.emit(Transpose(Region(target, index), source, Extent(shape[axis]), fields, shape[axis]))

    _move(scope, ops.Store(target, into, op.source), load.window, axis, fields, square)
    scope.define(rows, target)
    scope.define(op.result, replace(op, source=rows, window=replace(op.window, index=permuted(op.window.index, axis))))
    return True


def store_records(scope: Scope, op: ops.Store) -> bool:
    """Lower a store that makes records of the rows of a tile, and say whether it is one. Its buffer is released."""
    view, shape = scope.sources.get(op.value), op.window.shape
    if not isinstance(view, ops.Reindex) or op.value.shape != shape or not (order := _permutation(view)):
        return False
    axis = order[max(order)]
    if (fields := _fields(op.buffer, op.window, axis)) is None or not injective(op.window):
        return False
    rows, back = Value(permuted(shape, axis), op.value.dtype), permuted(lanes(shape), axis)
    positions = [lanes(rows.shape)[moved_last(len(shape), axis).index(n)] for n in range(len(shape))]
    held = scope.temporary(rows.shape, rows.dtype)
    scope.sources[rows] = ops.Reindex(rows, op.value, Window(rows.shape, tuple(positions)))
    scope.assign(held, rows, rows.shape)
    records = Value(shape, rows.dtype)
    scope.sources[records] = ops.Load(records, held, Window(shape, back))

    def square(outer: Position) -> None:
        inner = [Affine()] * (len(shape) - axis - 1)
        last = max(long_axes(shape)) - axis - 1
        source = Region(held, (*outer, *inner[:last], lane(0), *inner[last + 1 :], lane(1)))
        target = Region(op.buffer, _at(op.window.index, (*outer, lane(1), *inner[:last], lane(2), *inner[last + 1 :])))
        scope.emit(Transpose(target, source, Extent(fields), shape[axis], fields))

    _move(scope, replace(op, value=records), op.window, axis, fields, square)
    return True


def _move(
    scope: Scope, store: ops.Store, window: Window, axis: int, fields: int, square: Callable[[Position], None]
) -> None:
    """Do `store`. `window` is that on the records, and `square` transposes those at one position of the outer axes."""
    shape = window.shape
    if fields <= FEW_FIELDS:
        nest = scope.expander(shape[: axis + 1])
        for field in itertools.product(*map(range, shape[axis + 1 :])):
            position = (*nest.here, *map(Affine.of, field))
            place = replace(nest.window(store.window, position), shape=nest.shape)
            nest.store(store.buffer, place, nest.element(store.value, position))
        scope.emit(nest.finish())
    elif window.is_total:
        scope.for_each(shape[:axis], square)
    else:
        tests = [scope.holds(in_worst_lane(guard, shape)) for guard in window.guards]
        is_whole = reduce(lambda a, b: scope.apply("and", a, b), tests)
        scope.branch(is_whole, lambda: scope.for_each(shape[:axis], square), lambda: scope.write(store))
