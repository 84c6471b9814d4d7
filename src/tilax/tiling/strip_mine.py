"""Strip-mining and loop fusion: reductions and effects become loops over chunks, which rematerialise their operands.

    %x: [4096] = load @x[l0]             %t = for %i in 0 .. 16, %sum = 0
    %y = mul %x, %x                =>      %x: [256] = load @x[l0 + 256*%i]
    %t = reduce 'add', %y                  yield add %sum, (reduce 'add', (mul %x, %x))

Each such op is a root, and its backward slice is what each trip computes again. Sound where no slice is blocked, but
for the order of sums. An op only moves down, past pure ops and past loads of what it does not write. An assert does not
move, since what follows may rely on it to stay in range. The uncut operands are left for dead code removal to take.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilax.analysis.axes import space
from tilax.analysis.rematerialise import chunk_slice
from tilax.ir import Block, Buffer, Builder, Op, Value, functions, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.tiling.axis_graph import Cuts
from tilax.tiling.chunks import Chunk, Cutter, for_each_chunk, pad
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.online_softmax import Rescaler, Rescaling, find_rescaling
from tilax.tiling.roots import Root, Total


def strip_mine(program: ProgramBody, cuts: Cuts) -> Block:
    """Replace each root of these dimensions, at any depth, by its share of a loop."""
    roots = {root.place: (root, size) for dimension, size in cuts.items() for root in dimension.roots}
    return _in_loops(program.body, roots)


def _in_loops(block: Block, roots: Mapping[Op, tuple[Root, int]]) -> Block:
    builder, group = Builder(), _Group()
    for op in block.ops:
        if op in roots:
            root, size = roots[op]
            if not group.join(root, size):
                group = group.emit(builder)
                group.add(root, size)
            if isinstance(root.op, ops.Assert):
                group = group.emit(builder)
        elif isinstance(op, ops.PURE) or (isinstance(op, ops.Load) and not op.volatile):
            if isinstance(op, ops.Load) and op.buffer in group.writes:
                group = group.emit(builder)
            if not group.defer(op):
                builder.emit(op)
        else:
            group = group if isinstance(op, ops.Allocate) else group.emit(builder)
            builder.emit(traverse.map_blocks(op, lambda inner: _in_loops(inner, roots)))
    group.emit(builder)
    return replace(block, ops=tuple(builder.ops))


@dataclass(slots=True)
class _Group:
    """One loop in the making, and the ops that wait for its results."""

    chunking: tuple[int, int] = (0, 0)  # The extent of the dimension, and the size of its chunks.
    roots: dict[Root, Rescaling | None] = field(default_factory=dict)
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

    def add(self, root: Root, size: int, rescaling: Rescaling | None = None) -> None:
        self.chunking = space(root.op)[root.axis], size
        self.roots[root] = rescaling
        self.reads |= root.slice.reads
        self.writes |= root.writes
        self.waiting.update(traverse.results(root.place))

    def join(self, root: Root, size: int) -> bool:
        if (space(root.op)[root.axis], size) != self.chunking or isinstance(root.op, ops.Assert):
            return False
        if root.writes & (self.reads | self.writes) or root.slice.reads & self.writes:
            return False
        needs_a_total = not self.waiting.isdisjoint(root.slice.whole)
        rescaling = self.rescaling(root) if needs_a_total else None
        if (needs_a_total and not rescaling) or (isinstance(root, Total) and (rescaling or root).start in self.waiting):
            return False
        self.add(root, size, rescaling)
        return True

    def rescaling(self, root: Root) -> Rescaling | None:
        """How a sum can join the loop that finds the maximum on which it depends."""
        totals = [other for other in self.roots if isinstance(other, Total)]
        for peak in totals:
            found = find_rescaling(root, peak, totals) if isinstance(root, Total) else None
            if found and self.waiting.isdisjoint(chunk_slice(root.flow, found.factors, root.place, root.axis).whole):
                remark("done", "This sum shares a loop with its maximum, as an online softmax.", root.op.loc)
                return found
        remark("missed", "This needs the total of an earlier loop, so it computes its terms again.", root.op.loc)
        return None

    def emit(self, b: Builder) -> "_Group":
        """Emit the loop and what waits for it, and return the next group."""
        if self.roots:
            with b.at(next(iter(self.roots)).op.loc):
                self.emit_loop(b)
        b.ops += self.later
        return _Group()

    def emit_loop(self, b: Builder) -> None:
        extent, size = self.chunking
        remark("done", f"An axis of {extent} lanes is cut into a loop over chunks of {size}.", b.loc)
        starts = {root: (rescaling or root).start for root, rescaling in self.roots.items() if isinstance(root, Total)}
        inits = [b.broadcast(start or _identity(b, total), total.result.shape) for total, start in starts.items()]
        for_each_chunk(b, extent, size, partial(self.emit_trip, b), inits)
        results = []
        for total, start in starts.items():
            results.append(total.result)
            if total.start and not start:
                # The start must not be rescaled, so it is added in its old place, once it is known.
                results[-1] = like([total.result])[0]
                ready = next((n + 1 for n, op in enumerate(self.later) if total.start in traverse.results(op)), 0)
                self.later.insert(ready, ops.Elementwise(total.result, "add", (total.start, results[-1]), loc=b.loc))
        b.ops[-1] = traverse.with_results(b.ops[-1], tuple(results))

    def emit_trip(self, b: Builder, chunk: Chunk, *carried: Value) -> list[Value]:
        cutter = Cutter(b, chunk)
        before = dict(zip((root for root in self.roots if isinstance(root, Total)), carried, strict=True))
        rescaler = Rescaler(cutter, before, self.later)
        for root, rescaling in self.roots.items():
            if rescaling:
                rescaler.prepare(rescaling)
            for op, axis in root.slice.steps:
                if rescaling and op is rescaling.term.weight.op:
                    rescaler.cut_weight(rescaling)  # The exponent as it was spelt is now dead code.
                cutter.cut(op, axis)
            with b.at(root.op.loc):
                if not isinstance(root, Total):
                    cutter.cut(root.op, root.axis)
                    continue
                so_far, terms = before[root], [cutter.part(*term) for term in root.terms]
                if rescaling:
                    so_far = b.apply("mul", so_far, rescaler.decay(rescaling))
                if rescaling and rescaling.headroom:
                    terms[0] = rescaler.scaled_down(root, rescaling.headroom)
                rescaler.after[root] = _accumulate(cutter, root, so_far, terms)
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
