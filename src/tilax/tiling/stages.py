"""Gathering reductions and effects into loops over chunks, which compute their operands as they go.

Sound where no recipe is blocked. An op only moves down, past pure ops and past loads of what it does not write.
An assert does not move at all, since the ops that follow it may rely on it to stay in range.
The uncut operands stay where they were, for dead code removal to take.

A sum of `exp(x - max(x))` joins the loop that finds the maximum, as an online softmax. `Rescaling` says when that
keeps a finite sum finite. Any other sum waits for a loop of its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilax.analysis.axes import Part, operand_parts, reduces, space
from tilax.analysis.recompute import Dataflow, Recipe
from tilax.ir import Affine, Block, Buffer, Builder, DType, Op, Value, dtypes, functions, ops, traverse
from tilax.ir.builder import like
from tilax.tiling.chunks import Chunk, emit_chunk, pad
from tilax.tiling.reductions import Rescaling, Total, find_rescaling, find_total


@dataclass(frozen=True, slots=True, eq=False)
class Sink:
    """Where the chunks of a dimension end up: in a total, or in an effect."""

    op: Op
    axis: int
    size: int
    total: Total | None
    recipe: Recipe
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


def make_sink(flow: Dataflow, op: Op, axis: int, size: int) -> Sink:
    if isinstance(op, ops.Reduce | ops.Dot) and reduces(op, axis):
        total = find_total(flow, op, axis)
        return Sink(op, axis, size, total, flow.recipe(total.terms, total.place, axis))
    return Sink(op, axis, size, None, flow.recipe(operand_parts(op, axis) or [], op, axis))


def emit_stages(flow: Dataflow, block: Block, sinks: Mapping[Op, Sink]) -> Block:
    """Replace each op in `sinks`, at any depth, by its share of a loop."""
    builder, stage = Builder(), _Stage(flow)
    for op in block.ops:
        if sink := sinks.get(op):
            if not stage.join(sink):
                stage = stage.emit(builder)
                stage.add(sink)
            if isinstance(sink.op, ops.Assert):
                stage = stage.emit(builder)
        elif isinstance(op, ops.PURE) or (isinstance(op, ops.Load) and not op.volatile):
            if isinstance(op, ops.Load) and op.buffer in stage.writes:
                stage = stage.emit(builder)
            if not stage.defer(op):
                builder.emit(op)
        else:
            stage = stage if isinstance(op, ops.Allocate) else stage.emit(builder)
            builder.emit(traverse.map_blocks(op, lambda inner: emit_stages(flow, inner, sinks)))
    stage.emit(builder)
    return replace(block, ops=tuple(builder.ops))


@dataclass(slots=True)
class _Stage:
    """One loop in the making, and the ops that wait for its results."""

    flow: Dataflow
    sinks: list[Sink] = field(default_factory=list)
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

    def add(self, sink: Sink) -> None:
        self.sinks.append(sink)
        self.reads |= sink.recipe.reads
        self.writes |= sink.writes
        self.waiting.update(traverse.results(sink.place))

    def join(self, sink: Sink) -> bool:
        if not self.sinks or sink.cut != self.sinks[0].cut or isinstance(sink.op, ops.Assert):
            return False
        if sink.writes & (self.reads | self.writes) or sink.recipe.reads & self.writes:
            return False
        if not self.waiting.isdisjoint(sink.recipe.whole):
            sink = replace(sink, rescaling=self.rescaling(sink))
            if sink.rescaling is None:
                return False
        if sink.start in self.waiting:
            return False
        self.add(sink)
        return True

    def rescaling(self, sink: Sink) -> Rescaling | None:
        """How a sum can join the loop that finds the maximum on which it depends."""
        for peak in self.sinks:
            found = sink.total and peak.total and find_rescaling(self.flow, sink.total, peak.total)
            if found and self.waiting.isdisjoint(self.flow.recipe(found.factors, sink.place, sink.axis).whole):
                return found
        return None

    def emit(self, builder: Builder) -> "_Stage":
        """Emit the loop, and return the next stage."""
        if self.sinks:
            with builder.at(self.sinks[0].op.loc):
                _Loop(builder, self.flow, self.sinks).emit(self.later)
        builder.ops += self.later
        return _Stage(self.flow)


class _Loop:
    def __init__(self, builder: Builder, flow: Dataflow, sinks: Sequence[Sink]) -> None:
        self.builder = builder
        self.flow = flow
        self.sinks = sinks
        self.totals = {sink.total: sink for sink in sinks if sink.total}
        self.parts: dict[Part, Value] = {}
        self.extent, self.size = sinks[0].cut
        self.count = -(-self.extent // self.size)

    def part(self, value: Value, axis: int | None) -> Value:
        return self.parts.get((value, None), value) if axis is None else self.parts[value, axis]

    def emit(self, later: list[Op]) -> None:
        b = self.builder
        inits = [self.first(total, sink.start) for total, sink in self.totals.items()]
        b.loop(0, self.count, self.step, inits)
        results = []
        for total, sink in self.totals.items():
            results.append(total.result)
            if total.start and not sink.start:
                # The start must not be rescaled, so it is added in its old place, once it is known.
                results[-1] = like([total.result])[0]
                ready = next((n + 1 for n, op in enumerate(later) if total.start in traverse.results(op)), 0)
                later.insert(ready, ops.Elementwise(total.result, "add", (total.start, results[-1]), loc=b.loc))
        b.ops[-1] = traverse.with_results(b.ops[-1], tuple(results))

    def first(self, total: Total, start: Value | None) -> Value:
        shape, dtype = total.result.shape, total.result.dtype
        b = self.builder
        return b.broadcast(start or b.constant(functions.identity(total.combiner, dtype), dtype), shape)

    def step(self, counter: Value, *carried: Value) -> list[Value]:
        b, chunk = self.builder, Chunk(self.extent, self.size, Affine.of(counter) * self.size)
        before = dict(zip(self.totals, carried, strict=True))
        after: dict[Total, Value] = {}
        for sink in self.sinks:
            total, rescaling = sink.total, sink.rescaling
            if rescaling and (rescaling.peak.result, None) not in self.parts:
                self.parts[rescaling.peak.result, None] = self.finite(after[rescaling.peak], counter)
            for op, axis in sink.recipe.steps:
                if (traverse.results(op)[0], axis) not in self.parts:
                    self.parts |= emit_chunk(b, op, axis, chunk, self.part)
            with b.at(sink.op.loc):
                if total is None:
                    emit_chunk(b, sink.op, sink.axis, chunk, self.part)
                    continue
                so_far, terms = before[total], [self.part(*term) for term in total.terms]
                if rescaling:
                    so_far = b.apply("mul", so_far, self.decay(rescaling, before[rescaling.peak], counter))
                if rescaling and rescaling.headroom:
                    terms[0] = self.scaled_down(total.terms[0], rescaling.headroom, counter)
                after[total] = self.accumulate(total, chunk, so_far, terms)
        return list(after.values())

    def is_early(self, counter: Value) -> Value:
        """Whether more chunks follow, so that the maximum may still rise."""
        return self.builder.holds(self.count - 2 - Affine.of(counter))

    def finite(self, peak: Value, counter: Value) -> Value:
        """The maximum so far, to subtract. Leading chunks may be all -inf, which gives NaN only if the rest are too."""
        b = self.builder
        is_empty = b.apply("and", b.apply("eq", peak, -math.inf), self.is_early(counter))
        return b.select(is_empty, b.constant(0, peak.dtype), peak)

    def decay(self, rescaling: Rescaling, old_peak: Value, counter: Value) -> Value:
        """What brings the sum so far to the scale of this chunk's terms."""
        b, dtype = self.builder, old_peak.dtype
        has_begun = b.holds(Affine.of(counter) - 1)
        rise = b.apply("sub", old_peak, self.part(rescaling.peak.result, None))
        if rescaling.is_masked:
            # The mask may hide a lane of +inf, after which the maximum stays put, and `inf - inf` is NaN.
            is_stuck = b.apply("and", b.apply("eq", old_peak, math.inf), has_begun)
            rise = b.select(is_stuck, b.constant(0, dtype), rise)
        elif rescaling.peak.start and not rescaling.start:
            # A maximum that starts at +inf makes every weight 0. The plain sum never subtracts it from itself.
            rise = b.select(b.apply("eq", old_peak, math.inf), b.constant(0, dtype), rise)
        decay = b.apply(rescaling.exponential, rise)
        if not rescaling.headroom:
            return decay
        # The first step scales the start down and the last scales the sum up, so that no work is left around the loop.
        undo = b.select(has_begun, b.constant(2.0**rescaling.headroom, dtype), b.constant(1, dtype))
        return b.apply("mul", decay, b.apply("mul", undo, self.scale(rescaling.headroom, counter, dtype)))

    def scale(self, headroom: int, counter: Value, dtype: DType) -> Value:
        b = self.builder
        return b.select(self.is_early(counter), b.constant(2.0**-headroom, dtype), b.constant(1, dtype))

    def scaled_down(self, term: Part, headroom: int, counter: Value) -> Value:
        """A chunk of terms at the scale of the sum. A power of two changes no digit, short of underflow."""
        b, (value, axis) = self.builder, term
        op = self.flow.definitions[value]
        is_rounded = isinstance(op, ops.Elementwise) and op.function == "convert" and value.dtype not in dtypes.COMPUTE
        wide = self.part(traverse.operands(op)[0] if is_rounded else value, axis)
        wide = b.convert(wide, dtypes.widened(wide.dtype))  # A float16 has no exponents to spare.
        return b.convert(b.apply("mul", wide, self.scale(headroom, counter, wide.dtype)), value.dtype)

    def accumulate(self, total: Total, chunk: Chunk, so_far: Value, terms: Sequence[Value]) -> Value:
        b, op = self.builder, total.op
        fill = functions.identity(total.combiner, so_far.dtype)
        axes = [axis for _, axis in total.terms if axis is not None]
        terms = [pad(b, term, axis, chunk, fill) for term, axis in zip(terms, axes, strict=True)]
        if isinstance(op, ops.Dot):
            return b.dot(terms[0], terms[1], so_far.dtype, so_far, op.precision)
        return b.apply(op.combiner, so_far, b.reduce(op.combiner, terms[0], op.axes))
