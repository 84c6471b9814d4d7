"""A dot as statements: cut to fit the cache, its operands packed, then multiplied.

Only `dot_summation` may choose the order of a sum from the rows, the columns or the layout. All else may depend on
them, and so on how a program was cut for threads, as long as it changes no bit.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilax.backends.cpu import dot_formats
from tilax.backends.cpu.dot_formats import DotFormat
from tilax.backends.cpu.dot_operands import Matrix, left_operand, right_operand
from tilax.backends.cpu.expand import Expander, Position, Source
from tilax.backends.cpu.lower_scans import reduce_into, reduce_summation
from tilax.backends.cpu.lower_thin_dot import is_read_in_runs, lower_thin_dot
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Extent, Multiply, Region
from tilax.ir import Affine, Buffer, Lane, Value, dtypes, lane, ops

_PACKED_BYTES = 512 << 10  # The packed right operand should stay in a core's own cache.
_DEEPEST_WORDS = 512  # The left operand's rows of a register tile should stay in L1.
_STREAMED_WORDS = 32
_NARROWEST = 8  # With fewer columns, vectors run better along k.
_THIN = 2  # With no more rows, packing costs more than the multiplication.
_FEW = 8  # With no more rows, reading a large right operand costs more than the multiplication.
_STREAMED_ROWS = 16  # With no more rows, a packed right operand would be used too little to repay a place in the cache.
_INNER_ROWS = 16  # With no more rows, a right operand that lies along k is not worth transposing.
_DEPTH_PER_ROW = 8  # With less, summing the lanes of each result costs more than transposing the right operand.
_LONG_ROW = 256
_SWEPT_ROWS = 4  # Of the right operand, read side by side. Each is a stream for the processor to prefetch.


class Layouts(NamedTuple):
    """Where each tile is, and the buffers that the kernel writes."""

    sources: Mapping[Value, Source]
    changing: set[Buffer]


def dot_summation(op: ops.Dot, layouts: Callable[[], Layouts]) -> ops.Summation:
    """The fastest way to walk `op`. Only a dot of few rows or columns needs to know how its operands lie."""
    *_, rows, columns = op.result.shape
    along_k = (*op.result.shape, op.lhs.shape[-1])
    is_float32 = op.result.dtype == dtypes.FLOAT32
    if 1 < columns <= _FEW and is_float32 and min(rows, op.lhs.shape[-1]) >= _DEPTH_PER_ROW * _FEW:
        lhs, sources = Matrix.whole(op.lhs), layouts().sources
        if lhs.transpose().is_column_major(sources) and not is_read_in_runs(lhs.computed(sources)):
            return "inner"
    if columns < _NARROWEST:
        return reduce_summation(along_k, [len(along_k) - 1])
    if rows > max(_STREAMED_ROWS, _INNER_ROWS, _FEW, _THIN):
        return "blocked"
    rhs, sources = Matrix.whole(op.rhs), layouts().sources
    if rhs.is_column_major(sources):
        is_thin = is_float32 and rows <= _INNER_ROWS and op.lhs.shape[-1] >= _DEPTH_PER_ROW * rows
        if is_thin and not is_read_in_runs(rhs.transpose().computed(sources)):
            return "inner"
        return reduce_summation(along_k, [len(along_k) - 1]) if rows <= _THIN else "blocked"
    if is_float32 and rows <= _FEW and not is_read_in_runs(element := rhs.computed(sources)):
        # With nothing to compute and hardly a row, only memory counts, and a sweep streams it best.
        return "swept" if rows <= _THIN and len(element.ops) == 1 else "outer"
    if rows <= _THIN or (rows <= _FEW and dtypes.is_float(op.result.dtype) and _has_long_rows(op.rhs, layouts())):
        return "swept"
    return "streamed" if rows <= _STREAMED_ROWS else "blocked"


def _has_long_rows(value: Value, layouts: Layouts) -> bool:
    """Whether the tile is read from an input whose rows are long, however few of their elements it takes."""
    inputs = {x.buffer for x in layouts.sources.values() if isinstance(x, ops.Load)} - layouts.changing
    return any(x.buffer in inputs and x.stride(0) >= _LONG_ROW for x in Matrix.whole(value).reads(layouts.sources))


def lower_dot(scope: Scope, op: ops.Dot) -> None:
    batch = op.result.shape[:-2]
    summation = op.summation or dot_summation(op, lambda: Layouts(scope.sources, scope.placement.changing))
    format = dot_formats.choose(op.lhs.dtype, op.result.dtype, scope.isa)
    if summation in ("inner", "outer"):
        lower_thin_dot(scope, op, along_k=summation == "inner")
    elif summation == "swept":
        _lower_as_sweep(scope, op)
    elif summation in ("serial", "lanes"):
        _lower_as_reduction(scope, op, summation)
    elif format is None:
        is_turned = Matrix.whole(op.rhs).is_column_major(scope.sources)
        _lower_as_reduction(scope, op, "lanes" if is_turned else "serial")
    else:
        out = scope.destination(op.result, [op.acc] if op.acc else [], [op.lhs, op.rhs])
        if op.acc:
            scope.assign(out, op.acc, op.result.shape)
        scope.for_each(batch, lambda position: _multiply(scope, op, format, out, position, summation == "streamed"))
        scope.define(op.result, out)


def _lower_as_sweep(scope: Scope, op: ops.Dot) -> None:
    """Read the right operand once, where it lies, and add a few of its rows at a time to every row of the result."""
    *batch, rows, columns = op.result.shape
    depth, dtype = op.lhs.shape[-1], op.result.dtype
    scope.materialize(op.lhs)
    out = scope.destination(op.result, [op.acc] if op.acc else [], [op.lhs, op.rhs])
    scope.assign(out, op.acc or scope.constant(0, dtype), op.result.shape)
    whole, rest = divmod(depth, _SWEPT_ROWS)
    for start, count, group in ((0, whole, _SWEPT_ROWS), (depth - rest, 1, rest)):
        if not (count and group):
            continue
        nest = scope.expander((*batch, count, columns))
        *outer, step, column = nest.here
        ks = [step + start + n * count for n in range(group)]  # Far apart, so that each stream is long.
        rights = [nest.convert(nest.element(op.rhs, (*outer, k, column)), dtype) for k in ks]
        for row in map(Affine.of, range(rows)):
            window = nest.target((*outer, row, column))
            total = nest.load(out, window)
            for k, right in zip(ks, rights, strict=True):
                left = nest.convert(nest.element(op.lhs, (*outer, row, k)), dtype)
                total = nest.apply("add", total, nest.apply("mul", left, right))
            nest.store(out, window, total)
        scope.emit(nest.finish())
    scope.define(op.result, out)


def _lower_as_reduction(scope: Scope, op: ops.Dot, summation: ops.Summation) -> None:
    *batch, rows, columns = op.result.shape
    depth, dtype = op.lhs.shape[-1], op.result.dtype
    along_k = summation == "lanes" or columns < _NARROWEST
    if columns > 1 and not (along_k and scope.placement.is_cheap(op.lhs)):
        scope.materialize(op.lhs)
    if rows > 1 and not scope.placement.is_cheap(op.rhs):
        scope.materialize(op.rhs)

    def product(nest: Expander, at: Position) -> Value:
        k, column = at[-2:][::-1] if along_k else at[-2:]
        lhs, rhs = nest.element(op.lhs, (*at[:-2], k)), nest.element(op.rhs, (*at[:-3], k, column))
        return nest.apply("mul", nest.convert(lhs, dtype), nest.convert(rhs, dtype))

    out = scope.temporary(op.result.shape, dtype)
    shape = (*batch, rows, columns, depth) if along_k else (*batch, rows, depth, columns)
    reduce_into(scope, out, shape, [len(shape) - 2 + along_k], "add", summation, product, keep=False)
    if op.acc:
        nest = scope.expander(op.result.shape)
        window = nest.target(nest.here)
        nest.store(out, window, nest.apply("add", nest.element(op.acc), nest.load(out, window)))
        scope.emit(nest.finish())
    scope.define(op.result, out)


def _in_chunks(scope: Scope, start: int, stop: int, size: int, body: Callable[[Affine, int], None]) -> None:
    whole, rest = divmod(stop - start, size)
    if whole:
        scope.for_each([whole], lambda at: body(at[0] * size + start, size))
    if rest:
        body(Affine.of(stop - rest), rest)


def _even_chunk(total: int, most: int, multiple: int) -> int:
    count = -(-total // most)
    return -(-total // (count * multiple)) * multiple


def _multiply(scope: Scope, op: ops.Dot, format: DotFormat, out: Buffer, batch: Position, streamed: bool) -> None:
    rows, columns = (Extent(op.result.shape[n], scope.demand.limit(op.result, n)) for n in (len(batch), len(batch) + 1))
    diagonal = scope.demand.limit(op.result, len(batch) + 1, rising_with=len(batch))
    if diagonal is not None:  # To a `Multiply`, the row is lane 0.
        diagonal = diagonal.substitute(lambda atom: lane(0) if isinstance(atom, Lane) else atom)
    depth = max(Matrix.whole(op.lhs).transpose().nonzero_rows(scope), Matrix.whole(op.rhs).nonzero_rows(scope))
    tile = dot_formats.register_tile(columns.size, format.lanes(scope.isa), scope.isa)
    deepest = scope.isa.choices.dot_depth or _DEEPEST_WORDS
    packed_bytes = scope.isa.choices.dot_panel_kib << 10 or _PACKED_BYTES
    reused = rows.size > 2 * tile[0]
    # With few rows the right operand streams from memory, so it is best taken a few of its own rows at a time.
    # Each chunk is summed on its own, so their length must not depend on what a cut changes, as `depth` may.
    padded_depth = op.lhs.shape[-1]
    most_words = _STREAMED_WORDS if streamed and padded_depth >= deepest else deepest
    deep = _even_chunk(padded_depth, most_words * format.group, 16 * format.group)
    wide = _even_chunk(columns.size, max(1, packed_bytes // (min(deep, depth) * format.element.itemsize)), tile[1])

    def block(column: Affine, width: Extent, accumulate: bool, k: Affine, length: int) -> None:
        rhs = Matrix(op.rhs, batch, (k, column), Extent(length), width)
        packed = right_operand(scope, rhs, format, tile[1], reused)
        left = Matrix(op.lhs, batch, (Affine(), k), rows, Extent(length))
        lhs = left_operand(scope, left, format, width.size > tile[1])
        target = Region(out, (*batch, lane(0), lane(1) + column))
        words = -(-length // format.group)
        edge = None if diagonal is None else diagonal - column
        finite = None
        may_skip = format.word == dtypes.UINT32 and dtypes.is_float(format.element) and lhs.stride(1) == 1
        if may_skip and op.lhs in scope.placement.masked and words >= 4 * scope.isa.lanes:
            finite = scope.allocate("finite", (), dtypes.INT32, zeroed=False)
            scope.assign(finite, scope.constant(-1, dtypes.INT32), ())
        scope.emit(Multiply(target, lhs, packed, rows, width, words, format, tile, accumulate, edge, finite))

    def band(column: Affine, size: int) -> None:
        width = Extent(size, None if columns.limit is None else columns.limit - column)
        first = 0 if op.acc else min(deep, depth)
        if first:
            block(column, width, False, Affine(), first)
        _in_chunks(scope, first, depth, deep, functools.partial(block, column, width, True))

    _in_chunks(scope, 0, columns.size, wide, band)
