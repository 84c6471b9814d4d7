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

from tilax.analysis.axes import Part, keeps_apart, operand_parts, reduces, space
from tilax.analysis.recompute import Dataflow, Recipe
from tilax.ir import Affine, Block, Buffer, Builder, DType, Op, Shape, Value, dtypes, functions, ops, traverse
from tilax.ir.builder import like
from tilax.tiling.chunks import Chunk, Cutter, pad, padded_size
from tilax.tiling.online_softmax import Rescaling, find_rescaling
from tilax.tiling.totals import Total, find_total


@dataclass(frozen=True, slots=True, eq=False)
class Root:
    """Where the chunks of a dimension end up: in a total, or in an effect."""

    op: Op
    axis: int
    size: int
    total: Total | None
    slice: Recipe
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
        return Root(op, axis, size, total, flow.recipe(total.terms, total.place, axis))
    return Root(op, axis, size, None, flow.recipe(operand_parts(op, axis) or [], op, axis))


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
        for peak in self.roots:
            found = root.total and peak.total and find_rescaling(self.flow, root.total, peak.total)
            if found and self.waiting.isdisjoint(self.flow.recipe(found.factors, root.place, root.axis).whole):
                return found
        return None

    def emit(self, builder: Builder) -> "_Group":
        """Emit the loop, and return the next group."""
        if self.roots:
            with builder.at(self.roots[0].op.loc):
                _Loop(builder, self.flow, self.roots).emit(self.later)
        builder.ops += self.later
        return _Group(self.flow)


class _Loop:
    def __init__(self, builder: Builder, flow: Dataflow, roots: Sequence[Root]) -> None:
        self.builder = builder
        self.flow = flow
        self.roots = roots
        self.totals = {root.total: root for root in roots if root.total}
        self.extent, self.size = roots[0].cut
        self.count = -(-self.extent // self.size)

    def emit(self, later: list[Op]) -> None:
        b = self.builder
        inits = [self.first(total, root.start) for total, root in self.totals.items()]
        b.loop(0, self.count, self.step, inits)
        results = []
        for total, root in self.totals.items():
            results.append(total.result)
            if total.start and not root.start:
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
        self.cutter = cutter = Cutter(b, chunk)
        before = dict(zip(self.totals, carried, strict=True))
        after: dict[Total, Value] = {}
        for root in self.roots:
            total, rescaling = root.total, root.rescaling
            if rescaling and (rescaling.peak.result, None) not in self.cutter.parts:
                self.cutter.parts[rescaling.peak.result, None] = self.finite(after[rescaling.peak], counter)
            for op, axis in root.slice.steps:
                cutter.cut(op, axis)
            with b.at(root.op.loc):
                if total is None:
                    cutter.cut(root.op, root.axis)
                    continue
                so_far, terms = before[total], [self.cutter.part(*term) for term in total.terms]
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
        rise = b.apply("sub", old_peak, self.cutter.part(rescaling.peak.result, None))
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
        wide = self.cutter.part(traverse.operands(op)[0] if is_rounded else value, axis)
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
