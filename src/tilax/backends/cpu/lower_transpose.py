"""A view that moves the contiguous axis, as transposes of squares in registers rather than as gathers."""

from tilax.backends.cpu.expand import Position, anywhere
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Extent, Region, Transpose
from tilax.ir import Affine, DType, Lane, Value, dtypes, lane, lanes, ops

_NARROWEST = 8


def moved_axes(op: ops.Reindex) -> tuple[int, int] | None:
    """The result's axis that was contiguous and the one that will be, if they are worth a transpose."""
    shape, source = op.result.shape, op.source
    axes = {index: axis for axis, index in enumerate(lanes(shape)) if shape[axis] > 1}
    order = [axes.get(index) for index, n in zip(op.window.index, source.shape, strict=True) if n > 1]
    if not op.window.is_total or source.size != op.result.size or set(order) != set(axes.values()) or not order:
        return None
    was, will_be = order[-1], max(axes.values())
    assert was is not None
    fits_a_word = source.dtype.itemsize == 4 or dtypes.bits(source.dtype) in (8, 16)
    is_wide = min(shape[was], shape[will_be]) >= _NARROWEST
    return (was, will_be) if was != will_be and fits_a_word and is_wide else None


def lower_transpose(scope: Scope, op: ops.Reindex, was: int, will_be: int) -> None:
    shape, dtype = op.result.shape, op.result.dtype
    words = op.source
    raw = dtype if dtype == dtypes.BOOL else dtypes.integer(dtypes.bits(dtype), signed=False)
    if dtype.itemsize < 4:
        words = _cast(scope, "convert", _cast(scope, "bitcast", op.source, raw), dtypes.UINT32)
    target = scope.temporary(shape, words.dtype)

    def placed(others: Position, column: Affine, row: Affine) -> Position:
        return tuple(column if axis == was else row if axis == will_be else x for axis, x in enumerate(others))

    def source(others: Position) -> Region | None:
        nest, position = scope.expander((shape[will_be], shape[was])), placed(others, lane(1), lane(0))
        index = [e.substitute(lambda a: position[a.axis] if isinstance(a, Lane) else a) for e in op.window.index]
        load = nest.sole_load(nest.element(words, index))
        if load and load.window.is_total and Region(load.buffer, load.window.index).stride(1) == 1:
            return Region(load.buffer, load.window.index)
        return None

    def matrix(others: Position) -> None:
        region, rows = source(others), shape[will_be]
        assert region is not None
        scope.emit(Transpose(Region(target, placed(others, lane(1), lane(2))), region, Extent(rows), shape[was], rows))

    if source(anywhere(shape)) is None:
        scope.move(words)
    scope.for_each([1 if axis in (was, will_be) else n for axis, n in enumerate(shape)], matrix)
    if words is op.source:
        scope.define(op.result, target)
    else:
        scope.define(moved := Value(shape, words.dtype), target)
        scope.define(op.result, ops.Elementwise(op.result, "bitcast", (_cast(scope, "convert", moved, raw),)))


def _cast(scope: Scope, function: str, x: Value, dtype: DType) -> Value:
    result = Value(x.shape, dtype)
    scope.define(result, ops.Elementwise(result, function, (x,)))
    return result
