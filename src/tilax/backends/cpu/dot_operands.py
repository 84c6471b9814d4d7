"""Puts a dot's operands where the micro-kernels can read them.

Packing is an ordinary nest, so whatever computes an operand (a conversion, a scale, a mask) is fused into it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilax.backends.cpu.demand import upper_limits
from tilax.backends.cpu.dot_formats import DotFormat
from tilax.backends.cpu.expand import Expander, Position, Source, anywhere
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import PACKED, Extent, Region, Transpose, bounded
from tilax.ir import Affine, Block, Buffer, DType, Lane, Value, dtypes, lane, ops

_COMPACT_BYTES = 32 << 10
_CONFLICTING_BYTES = 2048  # Columns that lie a multiple of this apart fall in the same few sets of a cache.


@dataclass(frozen=True)
class Matrix:
    """A rectangle of a tile's last two axes."""

    value: Value
    batch: Position
    origin: tuple[Affine, Affine]
    rows: Extent
    columns: Extent
    transposed: bool = False

    @staticmethod
    def whole(value: Value, batch: Position | None = None) -> "Matrix":
        """Without a `batch` it stands for any matrix of the tile, so that what holds of it holds of all."""
        *sizes, rows, columns = value.shape
        if batch is None:
            batch = anywhere(sizes)
        return Matrix(value, batch, (Affine(), Affine()), Extent(rows), Extent(columns))

    def transpose(self) -> "Matrix":
        flipped = not self.transposed
        return replace(self, origin=self.origin[::-1], rows=self.columns, columns=self.rows, transposed=flipped)

    def element(self, nest: Expander, row: Affine, column: Affine, dtype: DType) -> Value:
        at = (self.origin[0] + row, self.origin[1] + column)
        return nest.convert(nest.element(self.value, self.batch + (at[::-1] if self.transposed else at)), dtype)

    def reads(self, sources: Mapping[Value, Source]) -> list[Region]:
        """What is loaded to compute an element, with rows in lane 0 and columns in lane 1."""
        nest = self._nest(sources)
        self.element(nest, lane(0), lane(1), self.value.dtype)
        return [Region(op.buffer, op.window.index) for op in nest.ops if isinstance(op, ops.Load)]

    def computed(self, sources: Mapping[Value, Source]) -> Block:
        """The ops that give an element in float32, with rows in lane 0 and columns in lane 1."""
        nest = self._nest(sources)
        element = self.element(nest, lane(0), lane(1), dtypes.FLOAT32)
        return Block(ops=tuple(nest.ops), yields=(element,))

    def sole_load(self, scope: Scope, dtype: DType) -> ops.Load | None:
        """The load that gives an element, if nothing else goes into one."""
        nest = self._nest(scope.sources)
        return nest.sole_load(self.element(nest, lane(0), lane(1), dtype))

    def _nest(self, sources: Mapping[Value, Source]) -> Expander:
        return Expander(sources, (max(2, self.rows.size), max(2, self.columns.size)), None, any_order=False)

    def in_memory(self, scope: Scope, dtype: DType) -> Region | None:
        """Where the elements are, if the rows that matter can be read as they lie."""
        load = self.sole_load(scope, dtype)
        if load and load.window.mask is None and set(load.window.guards) <= set(self.rows.guards(lane(0))):
            return Region(load.buffer, load.window.index)
        return None

    def is_column_major(self, sources: Mapping[Value, Source]) -> bool:
        """Whether something is read along the rows, with columns that are far apart or gathered."""
        offsets = (region.offset for region in self.reads(sources) if region.stride(0) == 1)
        return any(abs(x.coefficient(Lane(1))) > 1 or x.without_lanes().varies_along(1) for x in offsets)

    def nonzero_rows(self, scope: Scope) -> int:
        """How many rows come before those that are known to be padding."""
        load = self.sole_load(scope, self.value.dtype)
        if load is None or load.other is not None:
            return self.rows.size
        cuts = [n.constant for axis, n in upper_limits(load.window.guards) if axis == 0 and n.is_constant]
        return max(1, min([self.rows.size, *cuts]))


def left_operand(scope: Scope, matrix: Matrix, format: DotFormat, reused: bool) -> Region:
    """Elements are broadcast one word at a time, so any layout serves that keeps a word together."""
    if format.group > 1:
        return rows_of_words(scope, matrix, format)
    if region := matrix.in_memory(scope, format.element):
        is_strided = region.stride(0) == 1 and region.stride(1) * format.element.itemsize % _CONFLICTING_BYTES == 0
        if not (is_strided and reused and matrix.rows.limit is None):
            return region
    elif not matrix.is_column_major(scope.sources):
        return _stored(scope, matrix, format)
    copy = _stored(scope, replace(matrix, rows=Extent(matrix.rows.size)).transpose(), format)
    return Region(copy.buffer, copy.index[::-1])


def right_operand(scope: Scope, matrix: Matrix, format: DotFormat, panel: int, reused: bool) -> Region:
    depth, columns = matrix.rows.size, matrix.columns.size
    region = matrix.in_memory(scope, format.element)
    readable = format.group == 1 and columns % format.lanes(scope.isa) == 0
    if region and readable and region.stride(1) == 1 and (_is_compact(region, depth, panel) or not reused):
        by_panel = (e.substitute(lambda a: lane(1) * panel if a == Lane(1) else a) for e in region.index)
        return Region(region.buffer, tuple(by_panel))
    words = -(-depth // format.group)
    padding = words * panel * format.word.itemsize % _CONFLICTING_BYTES == 0  # Panels are filled side by side.
    packed = scope.allocate(PACKED, (-(-columns // panel), words + padding, panel), format.word, zeroed=False)
    if matrix.is_column_major(scope.sources) and format.word == dtypes.UINT32:
        source = rows_of_words(scope, matrix.transpose(), format)
        target = Region(packed, (lane(0), lane(1), lane(2)))
        scope.emit(Transpose(target, source, matrix.columns, words, panel, format.flip))
    else:
        whole, rest = divmod(depth, format.group)
        for start, count, group in ((0, whole, format.group), (whole, 1, rest)):
            if count and group:
                _pack(scope, matrix, format, packed, start, count, group)
    return Region(packed, (lane(1), lane(0), Affine()))


def _is_compact(region: Region, depth: int, panel: int) -> bool:
    """Whether these rows suit the cache as well as a packed copy would."""
    return region.stride(0) <= panel or depth * region.stride(0) * region.buffer.dtype.itemsize <= _COMPACT_BYTES


def rows_of_words(scope: Scope, matrix: Matrix, format: DotFormat) -> Region:
    """Find or store `matrix` in row-major order, each row padded with zeros to whole words."""
    region = matrix.in_memory(scope, format.element)
    if region and region.stride(1) == 1 and not matrix.columns.size % format.group:
        return region
    return _stored(scope, matrix, format)


def _stored(scope: Scope, matrix: Matrix, format: DotFormat) -> Region:
    rows, length = matrix.rows.size, matrix.columns.size
    padding = -length % format.group
    buffer = scope.temporary((rows, length + padding), format.element)
    nest = scope.expander((rows, length))
    nest.store(buffer, nest.target(nest.here), matrix.element(nest, nest.here[0], nest.here[1], format.element))
    scope.emit(bounded(nest.finish(), matrix.rows.guards(nest.here[0])))
    if padding:
        nest = scope.expander((rows, padding))
        nest.store(buffer, nest.target((nest.here[0], nest.here[1] + length)), nest.constant(0, format.element))
        scope.emit(nest.finish())
    return Region(buffer, (lane(0), lane(1)))


def _pack(scope: Scope, matrix: Matrix, format: DotFormat, packed: Buffer, start: int, count: int, group: int) -> None:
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
    if format.flip:
        word = nest.apply("xor", word, format.flip)
    nest.store(packed, nest.target((panel, k + start, within)), word)
    overhang = (matrix.columns.size - 1 - column,) if matrix.columns.size % width else ()
    scope.emit(bounded(nest.finish(), overhang + matrix.columns.guards(column)))
