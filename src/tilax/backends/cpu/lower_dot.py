"""A dot as statements: cut to fit the cache, its operands packed, then multiplied.

Packing is an ordinary nest, so whatever computes an operand (a conversion, a scale, a mask) is fused into it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilax.backends.cpu import dot_formats
from tilax.backends.cpu.dot_formats import DotFormat
from tilax.backends.cpu.expand import Expander, Position
from tilax.backends.cpu.lower_scans import reduce_into
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Multiply, Region, Transpose, bounded
from tilax.ir import Affine, Buffer, DType, Lane, Value, dtypes, lane, ops

_PACKED_BYTES = 512 << 10  # The packed right operand should stay in a core's own cache.
_DEEPEST_WORDS = 512  # The left operand's rows of a register tile should stay in L1.
_NARROWEST = 8  # With fewer columns, vectors run better along k.
_THIN = 2  # With no more rows, packing costs more than the multiplication.


@dataclass(frozen=True)
class _Matrix:
    """A rectangle of a tile's last two axes."""

    value: Value
    batch: Position
    origin: tuple[Affine, Affine]
    shape: tuple[int, int]
    transposed: bool = False

    @property
    def T(self) -> "_Matrix":
        return replace(self, origin=self.origin[::-1], shape=self.shape[::-1], transposed=not self.transposed)

    def element(self, nest: Expander, row: Affine, column: Affine, dtype: DType) -> Value:
        at = (self.origin[0] + row, self.origin[1] + column)
        return nest.convert(nest.element(self.value, self.batch + (at[::-1] if self.transposed else at)), dtype)

    def probe(self, scope: Scope, dtype: DType) -> list[ops.Op]:
        """The ops that compute an element, with rows in lane 0 and columns in lane 1."""
        nest = scope.expander((2, 2))
        self.element(nest, lane(0), lane(1), dtype)
        return nest.ops

    def in_memory(self, scope: Scope, dtype: DType) -> Region | None:
        """Where the elements are, if they can be read as they lie."""
        match self.probe(scope, dtype):
            case [ops.Load() as load] if load.window.is_total:
                return Region(load.buffer, load.window.index)
        return None

    def is_column_major(self, scope: Scope) -> bool:
        loads = [op for op in self.probe(scope, self.value.dtype) if isinstance(op, ops.Load)]
        regions = [Region(load.buffer, load.window.index) for load in loads]
        return any(region.stride(0) == 1 and abs(region.stride(1)) > 1 for region in regions)


def lower_dot(scope: Scope, op: ops.Dot) -> None:
    *batch, rows, columns = op.result.shape
    origin = (Affine(), Affine())
    rhs = _Matrix(op.rhs, (Affine(),) * len(batch), origin, (op.rhs.shape[-2], columns))
    format = dot_formats.choose(op.lhs.dtype, op.result.dtype, scope.isa)
    column_major = rhs.is_column_major(scope)
    if format is None or columns < _NARROWEST or rows <= _THIN:
        _lower_as_reduction(scope, op, along_k=column_major or columns < _NARROWEST)
        return
    out = scope.destination(op.result, [op.acc] if op.acc else [], [op.lhs, op.rhs])
    if op.acc:
        scope.assign(out, op.acc, op.result.shape)
    _for_each(scope, batch, lambda position: _multiply(scope, op, format, out, position, column_major))
    scope.define(op.result, out)


def _lower_as_reduction(scope: Scope, op: ops.Dot, along_k: bool) -> None:
    *batch, rows, columns = op.result.shape
    depth, dtype = op.lhs.shape[-1], op.result.dtype
    if columns > 1:
        scope.materialize(op.lhs)
    if rows > 1 and not scope.placement.is_cheap(op.rhs):
        scope.materialize(op.rhs)

    def product(nest: Expander, at: Position) -> Value:
        k, column = at[-2:][::-1] if along_k else at[-2:]
        lhs, rhs = nest.element(op.lhs, (*at[:-2], k)), nest.element(op.rhs, (*at[:-3], k, column))
        return nest.apply("mul", nest.convert(lhs, dtype), nest.convert(rhs, dtype))

    out = scope.temporary(op.result.shape, dtype)
    shape = (*batch, rows, columns, depth) if along_k else (*batch, rows, depth, columns)
    reduce_into(scope, out, shape, [len(shape) - 2 + along_k], "add", product, keep=False)
    if op.acc:
        nest = scope.expander(op.result.shape)
        window = nest.target(nest.here)
        nest.store(out, window, nest.apply("add", nest.element(op.acc), nest.load(out, window)))
        scope.emit(nest.finish())
    scope.define(op.result, out)


def _for_each(scope: Scope, sizes: list[int], body: Callable[[Position], None], at: Position = ()) -> None:
    if not sizes:
        body(at)
    elif sizes[0] == 1:
        _for_each(scope, sizes[1:], body, (*at, Affine()))
    else:
        scope.loop(0, sizes[0], lambda counter: _for_each(scope, sizes[1:], body, (*at, Affine.of(counter))))


def _in_chunks(scope: Scope, start: int, stop: int, size: int, body: Callable[[Affine, int], None]) -> None:
    whole, rest = divmod(stop - start, size)
    if whole:
        _for_each(scope, [whole], lambda at: body(at[0] * size + start, size))
    if rest:
        body(Affine.of(stop - rest), rest)


def _even_chunk(total: int, most: int, multiple: int) -> int:
    count = -(-total // most)
    return -(-total // (count * multiple)) * multiple


def _multiply(scope: Scope, op: ops.Dot, format: DotFormat, out: Buffer, batch: Position, column_major: bool) -> None:
    rows, columns = op.result.shape[-2:]
    depth = op.lhs.shape[-1]
    tile = dot_formats.register_tile(columns, format.lanes(scope.isa), scope.isa)
    deep = _even_chunk(depth, _DEEPEST_WORDS * format.group, 16 * format.group)
    wide = _even_chunk(columns, _PACKED_BYTES // (deep * format.element.itemsize), tile[1])

    def block(column: Affine, width: int, accumulate: bool, k: Affine, length: int) -> None:
        rhs = _Matrix(op.rhs, batch, (k, column), (length, width))
        packed = _right_operand(scope, rhs, format, tile[1], column_major, reused=rows > 2 * tile[0])
        lhs = _left_operand(scope, _Matrix(op.lhs, batch, (Affine(), k), (rows, length)), format)
        target = Region(out, (*batch, lane(0), lane(1) + column))
        scope.emit(Multiply(target, lhs, packed, rows, width, -(-length // format.group), format, tile, accumulate))

    def band(column: Affine, width: int) -> None:
        first = 0 if op.acc else min(deep, depth)
        if first:
            block(column, width, False, Affine(), first)
        _in_chunks(scope, first, depth, deep, functools.partial(block, column, width, True))

    _in_chunks(scope, 0, columns, wide, band)


def _left_operand(scope: Scope, matrix: _Matrix, format: DotFormat) -> Region:
    """Elements are broadcast one word at a time, so any layout serves that keeps a word together."""
    region = matrix.in_memory(scope, format.element)
    if region and (region.stride(1) == 1 and matrix.shape[1] % format.group == 0):
        return region
    if region and format.group == 1 and not format.flip:
        return region
    return _rows_of_words(scope, matrix, format)


def _rows_of_words(scope: Scope, matrix: _Matrix, format: DotFormat) -> Region:
    """Store `matrix` in row-major order, each row padded with zeros to whole words."""
    rows, length = matrix.shape
    padding = -length % format.group
    buffer = scope.temporary((rows, length + padding), format.element)
    nest = scope.expander(matrix.shape)
    nest.store(buffer, nest.target(nest.here), matrix.element(nest, nest.here[0], nest.here[1], format.element))
    scope.emit(nest.finish())
    if padding:
        nest = scope.expander((rows, padding))
        nest.store(buffer, nest.target((nest.here[0], nest.here[1] + length)), nest.constant(0, format.element))
        scope.emit(nest.finish())
    return Region(buffer, (lane(0), lane(1)))


def _right_operand(
    scope: Scope, matrix: _Matrix, format: DotFormat, panel: int, column_major: bool, reused: bool
) -> Region:
    depth, columns = matrix.shape
    region = matrix.in_memory(scope, format.element)
    if region and format.group == 1 and region.stride(1) == 1 and columns % format.lanes(scope.isa) == 0:
        compact = region.stride(0) <= panel
        if compact or not reused:
            by_panel = (e.substitute(lambda a: lane(1) * panel if a == Lane(1) else a) for e in region.index)
            return Region(region.buffer, tuple(by_panel))
    words = -(-depth // format.group)
    packed = scope.allocate("packed", (-(-columns // panel), words, panel), format.word, zeroed=False)
    if column_major and format.word == dtypes.UINT32:
        source = matrix.T.in_memory(scope, format.element)
        if not (source and source.stride(1) == 1 and depth % format.group == 0):
            source = _rows_of_words(scope, matrix.T, format)
        scope.emit(Transpose(Region(packed, (lane(0), lane(1), lane(2))), source, columns, words, panel, format.flip))
    else:
        whole, rest = divmod(depth, format.group)
        for start, count, group in ((0, whole, format.group), (whole, 1, rest)):
            if count and group:
                _pack(scope, matrix, format, packed, start, count, group)
    return Region(packed, (lane(1), lane(0), Affine()))


def _pack(scope: Scope, matrix: _Matrix, format: DotFormat, packed: Buffer, start: int, count: int, group: int) -> None:
    """Fill `count` words along k, from `start` on, with `group` elements each."""
    panels, _, width = packed.shape
    nest = scope.expander((count, panels, width))
    k, panel, within = nest.here
    column = panel * width + within
    bits = dtypes.bits(format.element)
    parts = []
    for n in range(group):
        element = matrix.element(nest, (k + start) * format.group + n, column, format.element)
        part = nest.convert(nest.bitcast(element, dtypes.integer(bits, signed=False)), format.word)
        parts.append(nest.apply("shl", part, n * bits) if n else part)
    word = functools.reduce(functools.partial(nest.apply, "or"), parts)
    nest.store(
        packed, nest.target((panel, k + start, within)), nest.apply("xor", word, format.flip) if format.flip else word
    )
    columns = matrix.shape[1]
    scope.emit(bounded(nest.finish(), (columns - 1 - column,) if columns % width else ()))
