"""Strip-mining and loop fusion: reductions and effects become loops over chunks, which rematerialise their operands.

    %x: [4096] = load @x[l0]             %t = for %i in 0 .. 16, %sum = 0
    %y = mul %x, %x                =>      %x: [256] = load @x[l0 + 256*%i]
    %t = reduce 'add', %y                  yield add %sum, (reduce 'add', (mul %x, %x))

Each such op is a root, and its backward slice is what each trip computes again. Sound where no slice is blocked, but
for the order of sums. An op only moves down, past pure ops and past loads of what it does not write. An assert does not
move, since what follows may rely on it to stay in range. The uncut operands are left for dead code removal to take.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilax.analysis.axes import keeps_apart, operand_parts, reduces, space
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.rematerialise import ChunkSlice, chunk_slice
from tilax.ir import Affine, Block, Buffer, Builder, Op, Shape, Value, functions, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.tiling.chunks import Chunk, Cutter, pad, padded_size
from tilax.tiling.online_softmax import Rescaler, Rescaling, find_rescaling
from tilax.tiling.totals import Total, find_total


@dataclass(frozen=True, slots=True, eq=False)
class Root:
    """Where the chunks of a dimension end up: in a total, or in an effect."""

    op: Op
    axis: int
    size: int
    total: Total | None
    slice: ChunkSlice
    rescaling: Rescaling | None = None

    @property
    def place(self) -> Op:
        return self.total.place if self.total else self.op

    @property
    def cut(self) -> tuple[int, int]:
        return space(self.op)[self.axis], self.size

    @property
    def writes(self) -> set[Buffer]:
        return {self.op.buffer} if isinstance(self.op, ops.Access) else set()

    @property
    def start(self) -> Value | None:
        return self.rescaling.start if self.rescaling else self.total.start if self.total else None


def is_root(op: Op, axis: int) -> bool:
    return isinstance(op, ops.Store | ops.Atomic | ops.Assert) or reduces(op, axis)


def tile_shape(op: Op) -> Shape:
    """The shape of what an op makes, or of the lanes of its effect."""
    return op.result.shape if isinstance(op, ops.Reduce | ops.Dot) else space(op)


def follow_axis(
    flow: Dataflow, start: Iterable[tuple[Op, int]], least_tile: float = 0, most_total: float = math.inf
) -> tuple[dict[Op, int], int]:
    """The ops that an axis is tied to, with its place in each, and the number of uses that still need a whole tile.

    An operand of under `least_tile` lanes does not draw its other users in. No total has over `most_total` lanes.
    """
    axes: dict[Op, int] = {}
    pending, misses = list(start), 0
    while pending:
        op, axis = pending.pop()
        parts = operand_parts(op, axis)
        is_too_large = reduces(op, axis) and padded_size(tile_shape(op)) > most_total
        if op in axes or parts is None or is_too_large or not _keeps_order(op, axis):
            misses += axes.get(op) != axis
            continue
        axes[op] = axis
        for value, n in parts:
            source = flow.definitions.get(value)
            if n is not None and isinstance(source, (*ops.PURE, ops.Load)) and padded_size(value.shape) >= least_tile:
                pending.append((source, n))
        for result in () if is_root(op, axis) else traverse.results(op):
            for user in flow.users[result]:
                tied = [n for n in range(len(space(user))) if (result, axis) in (operand_parts(user, n) or ())]
                pending += [(user, n) for n in tied[:1]]
                misses += not tied
    return axes, misses


def _keeps_order(op: Op, axis: int) -> bool:
    """Whether chunks along `axis`, one after another, have the effect that the op's lanes have in row-major order."""
    leads = all(n == 1 for n in space(op)[:axis])
    if isinstance(op, ops.Store | ops.Atomic):
        return not ops.synchronises(op) and (leads or keeps_apart(op.window, axis))
    return leads if isinstance(op, ops.Assert) else not ops.synchronises(op)


def make_root(flow: Dataflow, op: Op, axis: int, size: int) -> Root:
    if isinstance(op, ops.Reduce | ops.Dot) and reduces(op, axis):
        total = find_total(flow, op, axis)
        return Root(op, axis, size, total, chunk_slice(flow, total.terms, total.place, axis))
    return Root(op, axis, size, None, chunk_slice(flow, operand_parts(op, axis) or [], op, axis))


def strip_mine(flow: Dataflow, block: Block, roots: Mapping[Op, Root]) -> Block:
    """Replace each op in `roots`, at any depth, by its share of a loop."""
    builder, group = Builder(), _Group(flow)
    for op in block.ops:
        if root := roots.get(op):
            if not group.join(root):
                group = group.emit(builder)
                group.add(root)
            if isinstance(root.op, ops.Assert):
                group = group.emit(builder)
        elif isinstance(op, ops.PURE) or (isinstance(op, ops.Load) and not op.volatile):
            if isinstance(op, ops.Load) and op.buffer in group.writes:
                group = group.emit(builder)
            if not group.defer(op):
                builder.emit(op)
        else:
            group = group if isinstance(op, ops.Allocate) else group.emit(builder)
            builder.emit(traverse.map_blocks(op, lambda inner: strip_mine(flow, inner, roots)))
    group.emit(builder)
    return replace(block, ops=tuple(builder.ops))


@dataclass(slots=True)
class _Group:
    """One loop in the making, and the ops that wait for its results."""

    flow: Dataflow
    roots: list[Root] = field(default_factory=list)
    later: list[Op] = field(default_factory=list)
    waiting: set[Value] = field(default_factory=set)
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)

    def defer(self, op: Op) -> bool:
        if self.waiting.isdisjoint(traverse.operands(op)):
            return False
        self.later.append(op)
        self.waiting.update(traverse.results(op))
        self.reads.update([op.buffer] if isinstance(op, ops.Load) else [])
        return True

    def add(self, root: Root) -> None:
        self.roots.append(root)
        self.reads |= root.slice.reads
        self.writes |= root.writes
        self.waiting.update(traverse.results(root.place))

    def join(self, root: Root) -> bool:
        if not self.roots or root.cut != self.roots[0].cut or isinstance(root.op, ops.Assert):
            return False
        if root.writes & (self.reads | self.writes) or root.slice.reads & self.writes:
            return False
        if not self.waiting.isdisjoint(root.slice.whole):
            root = replace(root, rescaling=self.rescaling(root))
            if root.rescaling is None:
                return False
        if root.start in self.waiting:
            return False
        self.add(root)
        return True

    def rescaling(self, root: Root) -> Rescaling | None:
        """How a sum can join the loop that finds the maximum on which it depends."""
        totals = [other.total for other in self.roots if other.total]
        for peak in totals:
            found = root.total and find_rescaling(self.flow, root.total, peak, totals)
            if found and self.waiting.isdisjoint(chunk_slice(self.flow, found.factors, root.place, root.axis).whole):
                remark("done", "This sum shares a loop with its maximum, as an online softmax.", root.op.loc)
                return found
        remark("missed", "This needs the total of an earlier loop, so it computes its terms again.", root.op.loc)
        return None

    def emit(self, b: Builder) -> "_Group":
        """Emit the loop and what waits for it, and return the next group."""
        if self.roots:
            with b.at(self.roots[0].op.loc):
                self.emit_loop(b)
        b.ops += self.later
        return _Group(self.flow)

    def emit_loop(self, b: Builder) -> None:
        extent, size = self.roots[0].cut
        remark("done", f"An axis of {extent} lanes is cut into a loop over chunks of {size}.", b.loc)
        starts = {root.total: root.start for root in self.roots if root.total}
        inits = [b.broadcast(start or _identity(b, total), total.result.shape) for total, start in starts.items()]
        b.loop(0, -(-extent // size), partial(self.emit_trip, b), inits)
        results = []
        for total, start in starts.items():
            results.append(total.result)
            if total.start and not start:
                # The start must not be rescaled, so it is added in its old place, once it is known.
                results[-1] = like([total.result])[0]
                ready = next((n + 1 for n, op in enumerate(self.later) if total.start in traverse.results(op)), 0)
                self.later.insert(ready, ops.Elementwise(total.result, "add", (total.start, results[-1]), loc=b.loc))
        b.ops[-1] = traverse.with_results(b.ops[-1], tuple(results))

    def emit_trip(self, b: Builder, counter: Value, *carried: Value) -> list[Value]:
        extent, size = self.roots[0].cut
        cutter = Cutter(b, Chunk(extent, size, Affine.of(counter) * size))
        before = dict(zip((root.total for root in self.roots if root.total), carried, strict=True))
        rescaler = Rescaler(cutter, counter, before, self.later)
        for root in self.roots:
            total, rescaling = root.total, root.rescaling
            if rescaling:
                rescaler.prepare(rescaling)
            for op, axis in root.slice.steps:
                if rescaling and op is rescaling.term.weight.op:
                    rescaler.cut_weight(rescaling)  # The exponent as it was spelt is now dead code.
                cutter.cut(op, axis)
            with b.at(root.op.loc):
                if total is None:
                    cutter.cut(root.op, root.axis)
                    continue
                so_far, terms = before[total], [cutter.part(*term) for term in total.terms]
                if rescaling:
                    so_far = b.apply("mul", so_far, rescaler.decay(rescaling))
                if rescaling and rescaling.headroom:
                    term = total.terms[0]
                    terms[0] = rescaler.scaled_down(self.flow.definitions[term[0]], term, rescaling.headroom)
                rescaler.after[total] = _accumulate(cutter, total, so_far, terms)
        return list(rescaler.after.values())


def _identity(b: Builder, total: Total) -> Value:
    return b.constant(functions.identity(total.combiner, total.result.dtype), total.result.dtype)


def _accumulate(cutter: Cutter, total: Total, so_far: Value, terms: Sequence[Value]) -> Value:
    b, op = cutter.builder, total.op
    fill = functions.identity(total.combiner, so_far.dtype)
    axes = [axis for _, axis in total.terms if axis is not None]
    terms = [pad(b, term, axis, cutter.chunk, fill) for term, axis in zip(terms, axes, strict=True)]
    if isinstance(op, ops.Dot):
        return b.dot(terms[0], terms[1], so_far.dtype, so_far, op.precision)
    return b.apply(op.combiner, so_far, b.reduce(op.combiner, terms[0], op.axes))
