"""A float32 dot of a few rows, whose right operand is never packed: it is read or computed straight into registers.

    %w = convert (load @w[%pages[l0], l1])         thin multiply @y = @x, with the element (k, column):
    %y = dot (load @x), %w                   =>      yield convert @w[@pages[k], column]

Each element meets so few rows that a copy would cost as much as the products, and memory would stand idle during those.
"""

from tilax.backends.cpu.dot_formats import FLOAT32
from tilax.backends.cpu.dot_operands import Matrix, left_operand, rows_of_words
from tilax.backends.cpu.expand import Position
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Extent, Region, ThinMultiply
from tilax.backends.cpu.strides import Strides, integer_constants, is_vector
from tilax.ir import Block, Buffer, lane, ops

_TALLEST = 8
_BAND = 8  # Rows that are read side by side. Long ones fall in the same sets of a cache, which have about so many ways.
_MOST_REPEATED_OPS = 64  # Each vector of a register tile has its own copy of the code.


def is_read_in_runs(element: Block) -> bool:
    """Whether a load's index is computed but linear in runs, which only a nest can read without a gather."""
    strides = Strides(integer_constants(list(element.ops)))
    for op in element.ops:
        strides.learn(op)
    offsets = (Region(op.buffer, op.window.index).offset for op in element.ops if isinstance(op, ops.Load))
    return any(any(map(is_vector, x.values)) and strides.of_sum(x, 2) is not None for x in offsets)


def lower_thin_dot(scope: Scope, op: ops.Dot, *, along_k: bool) -> None:
    *batch, rows, columns = op.result.shape
    if along_k and columns < rows:
        _lower_transposed(scope, op)
        return
    out = scope.destination(op.result, [op.acc] if op.acc else [], [op.lhs, op.rhs])
    if op.acc:
        scope.assign(out, op.acc, op.result.shape)
    needed = Extent(columns, scope.demand.limit(op.result, len(batch) + 1))

    def multiply(at: Position) -> None:
        left, right = Matrix.whole(op.lhs, at), Matrix.whole(op.rhs, at)
        _multiply(scope, out, left, right, needed, along_k=along_k, accumulate=op.acc is not None)

    scope.for_each(batch, multiply)
    scope.define(op.result, out)


def _lower_transposed(scope: Scope, op: ops.Dot) -> None:
    """A few columns are a few rows of the transpose. Each sum has the same products in the same order."""
    *batch, rows, columns = op.result.shape
    turned = scope.temporary((*batch, columns, rows), op.result.dtype)

    def multiply(at: Position) -> None:
        left, right = Matrix.whole(op.rhs, at).transpose(), Matrix.whole(op.lhs, at).transpose()
        _multiply(scope, turned, left, right, Extent(rows), along_k=True, accumulate=False)

    scope.for_each(batch, multiply)
    out = scope.temporary(op.result.shape, op.result.dtype)
    nest = scope.expander(op.result.shape, any_order=True)
    total = nest.load(turned, nest.pointing((*nest.here[:-2], nest.here[-1], nest.here[-2])))
    nest.store(out, nest.target(nest.here), nest.apply("add", nest.element(op.acc), total) if op.acc else total)
    scope.emit(nest.finish())
    scope.define(op.result, out)


def _multiply(
    scope: Scope, out: Buffer, left: Matrix, right: Matrix, columns: Extent, *, along_k: bool, accumulate: bool
) -> None:
    rows, depth, lanes = left.rows.size, left.columns.size, scope.isa.lanes
    if along_k:
        lhs, rhs = rows_of_words(scope, left, FLOAT32), right.transpose().computed(scope.sources)
        band, vectors = lanes, columns.size
    else:
        lhs, rhs = left_operand(scope, left, FLOAT32, reused=True), right.computed(scope.sources)
        band, vectors = min(depth, _BAND), columns.size // lanes
    tile = _register_tile(rows, min(vectors, _MOST_REPEATED_OPS // max(1, len(rhs.ops))), scope.isa)
    target = Region(out, (*left.batch, lane(0), lane(1)))
    scope.emit(ThinMultiply(target, lhs, rhs, rows, columns, depth, along_k, band, tile, accumulate))


def _register_tile(rows: int, vectors: int, isa: Isa) -> tuple[int, int]:
    """The sums take up to three quarters of the registers. Each group of rows reads the right operand again."""
    sums = isa.registers * 3 // 4
    height = rows
    if rows > _TALLEST:
        heights = range(4, max(4, min(_TALLEST, sums // 2)) + 1)
        height = min(heights, key=lambda n: (n + 0.5) * -(-rows // n))
    widths = (n for n in (4, 2) if n <= vectors and n * height <= sums and n * (height + 1) < isa.registers)
    return height, next(widths, 1)
