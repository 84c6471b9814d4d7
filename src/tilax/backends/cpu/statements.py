"""The form that C is printed from: the IR's scalar and control ops, with every tile op replaced by these statements."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilax.backends.cpu.dot_formats import DotFormat
from tilax.ir import Affine, Block, Buffer, Kernel, Lane, Op, Shape, Value, Window, linearize, ops, traverse
from tilax.ir.functions import Combiner
from tilax.ir.verifier import verify_scopes

PACKED = "packed"  # The name of a buffer that holds the panels of a `Multiply`.
_UNKNOWN_TRIPS = 64
_LANES = 16


@dataclass(frozen=True)
class Region:
    """Elements of a buffer, indexed by the lanes of the statement that names them."""

    buffer: Buffer
    index: tuple[Affine, ...]

    @cached_property
    def offset(self) -> Affine:
        return linearize(self.index, self.buffer.shape)

    @cached_property
    def start(self) -> Affine:
        return self.offset.without_lanes()

    def stride(self, axis: int) -> int:
        return self.offset.coefficient(Lane(axis))


@dataclass(frozen=True, slots=True)
class Extent:
    """The size of an axis. Its lanes from `limit` on are dead, and must not be read."""

    size: int
    limit: Affine | None = None

    def guards(self, position: Affine) -> tuple[Affine, ...]:
        return () if self.limit is None else (self.limit - 1 - position,)


class LoopNest(Op):
    """Loops over `shape` in row-major order, skipping the points where a guard is negative.

    Each point runs `ops`, one element of each. A value's shape tells which loops it depends on, and the last loop runs
    a vector at a time unless `scalar`. No axis has size 1.
    """

    shape: Shape
    guards: tuple[Affine, ...]
    ops: tuple[Op, ...]
    scalar: bool = False


class Fold(Op):
    """Within a nest: combines `value` over every axis from `axis` on, and stores the result."""

    buffer: Buffer
    window: Window
    value: Value
    combiner: Combiner
    axis: int


class Scan(Op):
    """Within a nest: combines `value` with its earlier elements along the last axis."""

    result: Value
    value: Value
    combiner: Combiner


class Choice(ops.Elementwise):
    """Within a nest: a select whose condition is known to be true just where all of `guards` hold."""

    guards: tuple[Affine, ...]


class Prefetch(Op):
    """Within a nest: a hint that the element at `offset` will be read. That may be outside the buffer."""

    buffer: Buffer
    offset: Affine


class BeginRun(Op):
    """Within a nest: each row is cut into runs of lanes, and `result` is the first lane of one.

    The ops from here to `EndRun` are scalar, and happen once for each run. Those after it are the vector loop.
    """

    result: Value


class EndRun(Op):
    """The run stops at lane `end`, or with the row.

    `general` does what the vector loop does, in any lanes. It may be used in place of runs that are too short.
    """

    end: Value
    general: Block | None


class Multiply(Op):
    """`out = lhs @ rhs`, or `out += lhs @ rhs`.

    The lanes are (row, k) in `lhs` and (row, column) in `out`, whose rows have room for whole vectors. In `rhs` they
    are (word along k, panel), and a panel's `tile[1]` columns are adjacent.
    """

    out: Region
    lhs: Region
    rhs: Region
    rows: Extent
    columns: Extent
    words: int
    format: DotFormat
    tile: tuple[int, int]  # The rows and columns of `out` that stay in registers.
    accumulate: bool
    diagonal: Affine | None = None  # Where the dead columns start, in terms of the row.
    # If given, zeros at the end of the left operand's rows are skipped as long as the right operand is finite, which
    # changes no bit. This holds whether it is: 1, 0, or -1 until the question comes up.
    finite: Buffer | None = None


class ThinMultiply(Op):
    """`out = lhs @ rhs`, or `out += lhs @ rhs`, in float32, where `rhs` is computed on its way into registers.

    `rhs` yields one element, as the ops of a nest do. Its lanes are (column, k) if vectors run `along_k`, and else
    (k, column). The lanes are (row, k) in `lhs` and (row, column) in `out`.
    """

    out: Region
    lhs: Region
    rhs: Block
    rows: int
    columns: Extent
    depth: int
    along_k: bool
    band: int  # How much of lane 0 of `rhs` is taken at a time. Each such stretch of k is summed on its own.
    tile: tuple[int, int]  # The rows of `out` that stay in registers, and the vectors for each.
    accumulate: bool


class Transpose(Op):
    """`target[r // panel, c, r % panel] = source[r, c] ^ flip`, on 32-bit words. Both have contiguous rows."""

    target: Region
    source: Region
    rows: Extent
    columns: int
    panel: int
    flip: int = 0


class Swap(Op):
    """Exchanges the contents of two buffers of one type, by exchanging their addresses."""

    first: Buffer
    second: Buffer


class Show(Op):
    """Prints a line. Each tile in it is a whole buffer."""

    text: tuple[str | Value | Buffer, ...]


class Strips(Op):
    """A strip-mined loop: runs all of `body` on each `step` rows in turn. `local` buffers hold only those rows."""

    rows: int
    step: int
    local: tuple[Buffer, ...]
    body: Block


def blocks(statement: Op) -> tuple[Block, ...]:
    if isinstance(statement, EndRun):
        return (statement.general,) if statement.general else ()
    if isinstance(statement, ThinMultiply):
        return (statement.rhs,)
    return (statement.body,) if isinstance(statement, Strips) else traverse.blocks(statement)


def is_effect(op: Op) -> bool:
    """Whether an op of a nest happens at every point, and not just in the loops that its result depends on."""
    return isinstance(op, ops.Store | ops.Atomic | ops.Assert | Fold | Scan | Prefetch)


def map_expressions(op: Op, change: Callable[[Affine], Affine]) -> Op:
    """Change every expression in which an op of a nest speaks of lanes."""
    match op:
        case ops.Load() | ops.Store() | ops.Atomic() | Fold():
            return replace(op, window=op.window.map_expressions(change))
        case ops.Index():
            return replace(op, expression=change(op.expression))
        case Choice():
            return replace(op, guards=tuple(map(change, op.guards)))
        case Prefetch():
            return replace(op, offset=change(op.offset))
    return op


def live_ops(body: Sequence[Op], needed: set[Value], replacement: Callable[[Op], list[Op]]) -> list[Op]:
    """Dead code elimination in a nest. It works backwards, and asks for the `replacement` only of ops that are live."""
    kept: list[Op] = []
    for op in reversed(body):
        if is_effect(op) or isinstance(op, EndRun) or traverse.results(op)[0] in needed:
            for part in reversed(replacement(op)):
                kept.append(part)
                needed.update(traverse.operands(part))
    return kept[::-1]


def walk(root: Block | Op) -> Iterator[Op]:
    """Every statement at any depth, and the ops within nests."""
    for statement in root.ops if isinstance(root, Block) else (root,):
        yield statement
        if isinstance(statement, LoopNest):
            yield from walk(Block(ops=statement.ops))
        for block in blocks(statement):
            yield from walk(block)


def accesses(root: Block | Op) -> Iterator[tuple[Region, bool]]:
    """What `root` touches, and whether it writes there. A region with no index is any part of its buffer."""
    for op in walk(root):
        match op:
            case ops.Load() | ops.Store() | ops.Atomic() | Fold():
                yield Region(op.buffer, op.window.index), not isinstance(op, ops.Load)
            case Multiply():
                yield from ((op.out, True), (op.lhs, False), (Region(op.rhs.buffer, ()), False))
                yield from [(Region(op.finite, ()), False)] if op.finite else []
            case ThinMultiply():
                yield from ((op.out, True), (op.lhs, False))
            case Transpose():
                yield from ((Region(op.target.buffer, ()), True), (Region(op.source.buffer, ()), False))
            case Swap():
                yield from ((Region(buffer, ()), True) for buffer in (op.first, op.second))
            case Show():
                yield from ((Region(part, ()), False) for part in op.text if isinstance(part, Buffer))


def swapped_groups(block: Block) -> dict[Buffer, list[Buffer]]:
    """For each buffer that is swapped, all those with which it may come to trade places, and itself."""
    groups: dict[Buffer, list[Buffer]] = {}
    for op in walk(block):
        if isinstance(op, Swap):
            group = list(dict.fromkeys(x for buffer in (op.first, op.second) for x in groups.get(buffer, [buffer])))
            groups.update(dict.fromkeys(group, group))
    return groups


def operands(statement: Op) -> list[Value]:
    """The scalars that `statement` itself uses."""
    used = traverse.operands(statement)
    if isinstance(statement, Multiply | ThinMultiply | Transpose):
        for part in traverse.fields(statement).values():
            if isinstance(part, Region):
                used += part.offset.values
            elif isinstance(part, Extent) and part.limit is not None:
                used += part.limit.values
    return used


def uses(root: Op) -> Iterator[Buffer | Value]:
    """The buffers and the scalars that `root` uses at any depth, whether or not it defines them."""
    yield from (region.buffer for region, _ in accesses(root))
    for op in walk(root):
        yield from operands(op)
        yield from (value for block in blocks(op) for value in block.yields)


def cycles(root: Block | Op) -> int:
    """A rough count, to tell the work that repays a call or a thread from the work that does not."""
    match root:
        case Block():
            return sum(map(cycles, root.ops))
        case LoopNest():
            one_by_one = root.scalar or any(isinstance(op, ops.Atomic) for op in root.ops)
            first = next((n for n, op in enumerate(root.ops) if isinstance(op, EndRun)), 0)
            return 1 + first + math.prod(root.shape) * (len(root.ops) - first) // (1 if one_by_one else _LANES)
        case Multiply():
            return root.rows.size * root.columns.size * root.words // (2 * _LANES)
        case ThinMultiply():
            return (root.rows + len(root.rhs.ops)) * root.columns.size * root.depth // _LANES
        case Transpose():
            return root.rows.size * root.columns // 4
        case ops.For() if root.trips.is_constant:
            return max(0, root.trips.constant) * cycles(root.body)
        case ops.For() | ops.While():
            return _UNKNOWN_TRIPS * cycles(root.body)
    return max(map(cycles, blocks(root)), default=1)


def verify(kernel: Kernel) -> None:
    """Each value is defined before it is used. C would read a variable that is not yet set without a word."""

    def scopes(statement: Op) -> tuple[Block, ...]:
        return (Block(ops=statement.ops),) if isinstance(statement, LoopNest) else blocks(statement)

    verify_scopes(kernel.name, kernel.body, operands=operands, blocks=scopes)


def bounded(nest: LoopNest, guards: tuple[Affine, ...]) -> LoopNest:
    """Make loop bounds of those `guards` that are linear in the lanes, and drop them from the nest's accesses."""
    inner = {value for op in nest.ops for value in traverse.results(op)}  # A tile of one element is a scalar here.
    bounds = tuple(guard for guard in guards if guard.without_lanes().is_scalar and inner.isdisjoint(guard.values))

    def unguarded(op: Op) -> Op:
        if not isinstance(op, ops.Access):
            return op
        return replace(op, window=replace(op.window, guards=tuple(g for g in op.window.guards if g not in bounds)))

    return replace(nest, guards=nest.guards + bounds, ops=tuple(map(unguarded, nest.ops))) if bounds else nest
