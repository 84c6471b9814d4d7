"""Split-K: the trips of a loop that only accumulates become programs, whose partial totals meet in a fixed order.

    %t = for %i in 0 .. 4096, %sum = %start          parallel for %p in 0 .. 64
      yield add %sum, (load @x[%i])           =>       store @partials[%p], (the sum for 64 of the %i)
    store @o, %t                                     store @o, %start + the sum of @partials, in order

What comes before and after the loop gets a nest of its own. Sound when no trip touches what another writes. Sums are
reordered, in a way that depends on shapes alone. As in any other order, terms near the largest float may then overflow
before they cancel.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects, facts_of
from tilax.ir import Affine, Block, Buffer, Builder, DType, Op, Order, Shape, Value, Window, dtypes, ops, traverse
from tilax.ir.builder import like
from tilax.ir.functions import Combiner, identity
from tilax.ir.remarks import remark
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.tiling.axis_graph import Cuts
from tilax.tiling.chunks import next_power_of_two
from tilax.tiling.dimensions import ProgramBody, total_work, trip_count
from tilax.tiling.handover import Handover, is_constant, slot
from tilax.tiling.nests import as_kernel, nested
from tilax.tiling.strip_mine import strip_mine

MOST_PARTIAL_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class Partials:
    """The terms on which a reduction is cut into partials."""

    least_shared: float  # The work that the parts must do between them.
    most_work: float  # What one program may become, since each part repeats what leads up to the reduction.
    as_tile: bool  # Whether the partials meet in one `Reduce`, and not in a loop.


def split_reduction(program: ProgramBody, cuts: Cuts, into: Partials) -> list[Op]:
    """The nests for what precedes the reduction, for its parts and for the rest, or none if it cannot be shared."""
    ((dimension, size),) = cuts.items()
    if dimension.loop:
        # Trips are dealt out evenly, and a power of two of parts suits most machines.
        parts = min(dimension.extent, next_power_of_two(-(-dimension.extent // size)))
        return _share_loop(program, dimension.loop, parts, into)
    # An axis is cut into a loop first, with a trip for each part.
    body = remove_dead_code(as_kernel(strip_mine(program, cuts).ops)).body
    own = {op.counter for op in program.body.ops if isinstance(op, ops.For)}
    loop = heaviest_loop(op for op in body.ops if isinstance(op, ops.For) and op.counter not in own)
    return _share_loop(replace(program, body=body), loop, trip_count(loop), into) if loop else []


def heaviest_loop(body: Iterable[Op]) -> ops.For | None:
    """Of those that carry values."""
    loops = (op for op in body if isinstance(op, ops.For) and op.inits)
    return max(loops, key=lambda loop: total_work([loop]), default=None)


def _share_loop(program: ProgramBody, loop: ops.For, parts: int, into: Partials) -> list[Op]:
    if total_work([loop]) < into.least_shared:
        return []
    nest, body = program.nest, program.body
    allocations = [op for op in body.ops if isinstance(op, ops.Allocate)]
    rest = [op for op in body.ops if not isinstance(op, ops.Allocate)]
    earlier, later = rest[: rest.index(loop)], rest[rest.index(loop) + 1 :]
    touched = [accesses(stretch) for stretch in (earlier, [loop], later)]
    if any(sum(op.buffer in buffers for buffers in touched) > 1 for op in allocations):
        return []
    if (combiners := _accumulations(loop)) is None or not _has_separate_trips(nested(nest, body.ops), loop):
        return []
    b = Builder(loop.loc)
    position = [Affine.of(outer.counter) - outer.lower for outer in nest]
    partials = [Buffer("partials", (*map(trip_count, nest), parts, *x.shape), x.dtype) for x in loop.results]

    def part(number: Value) -> None:
        lower, upper = (loop.lower + x for x in even_share(b, loop.trips, parts, number))
        inits = tuple(neutral(b, kind, x.shape, x.dtype) for kind, x in zip(combiners, loop.inits, strict=True))
        b.emit(replace(loop, results=(shares := like(loop.results)), lower=lower, upper=upper, inits=inits))
        for share, buffer in zip(shares, partials, strict=True):
            b.store(buffer, slot([*position, Affine.of(number)], share.shape), share)

    def finish() -> None:
        for carry, combiner, buffer in zip(loop.carries, combiners, partials, strict=True):
            total = combine_parts(b, combiner, carry.init, buffer, position, as_tile=into.as_tile)
            b.emit(ops.Reindex(carry.result, total, Window.whole(total.shape)))
        b.ops += later

    written = effects([*earlier, loop]).writes | traverse.scratch(body)
    handover = Handover((op for op in earlier if is_constant(op, written)), nest)
    defined = {value for op in earlier for value in traverse.results(op)}

    def alone(*stretch: Op) -> tuple[Op, ...]:
        return remove_dead_code(as_kernel([*allocations, *stretch])).body.ops

    one_part, ending = b.block(like([loop.counter]), part), b.block((), finish)
    for_part, for_ending = (handover.fetch(traverse.free_values(x), defined.__contains__) for x in (one_part, ending))
    passed = [store.buffer for store in handover.stores.values()]
    if sum(buffer.size * buffer.dtype.itemsize for buffer in passed) > MOST_PARTIAL_BYTES:
        return []
    before, after = alone(*earlier, *handover.stores.values()), alone(*for_ending, *ending.ops)
    one_part = replace(one_part, ops=alone(*for_part, *one_part.ops))
    if total_work([*before, loop, *after]) + parts * total_work(for_part) > into.most_work:
        return []
    remark("done", f"A reduction is shared among {parts} programs, whose totals meet in order.", loop.loc)
    b.ops += (ops.Allocate(buffer, zeroed=False) for buffer in (*passed, *partials))
    all_parts = ops.For((), Affine(), Affine.of(parts), (), one_part, Order.PARALLEL)
    for stretch in filter(None, (before, [all_parts], after)):
        b.ops += traverse.clone(Block(ops=(nested(nest, stretch),))).ops
    return b.ops


def _has_separate_trips(nest: Op, loop: ops.For) -> bool:
    if not (written := effects([loop]).writes - traverse.scratch(loop)):
        return True
    facts, groups = facts_of(Block(ops=(nest,))), accesses([loop])
    return all(is_partitioned(loop, groups[buffer], defined_in(loop), facts) for buffer in written)


def _accumulations(loop: ops.For) -> list[Combiner] | None:
    """How each carried value grows, if each is only ever combined with terms that depend on none of them."""
    everything = list(traverse.walk(loop))
    uses = Counter(value for op in everything for value in traverse.operands(op))
    uses.update(value for op in everything for block in traverse.blocks(op) for value in block.yields)
    found = []
    for number in range(len(loop.inits)):
        match list(_combiners(loop, number, uses)):
            case ["mul"] if dtypes.is_float(loop.inits[number].dtype):
                return None  # In another order, a product may overflow.
            case [combiner] if combiner in get_args(Combiner):
                found.append(cast(Combiner, combiner))
            case _:
                return None
    return found


def _combiners(loop: ops.For, number: int, uses: Counter[Value]) -> set[str | None]:
    """The functions on the way from a carried value to its next. None stands for any other use."""
    total = loop.carried[number]
    found: set[str | None] = set()
    for op in loop.body.ops:
        if uses[total] != 1:
            return {None}
        match op:
            case ops.Elementwise() if total in op.operands and op.result.shape == total.shape:
                found.add("add" if op.function == "sub" and op.operands[0] is total else op.function)
                total = op.result
            case ops.Dot() if op.acc is total and op.result.shape == total.shape:
                found.add("add")
                total = op.result
            case ops.For() if total in op.inits:
                found |= _combiners(op, op.inits.index(total), uses)
                total = op.results[op.inits.index(total)]
    return found if uses[total] == 1 and loop.body.yields[number] is total else {None}


def neutral(builder: Builder, combiner: Combiner, shape: Shape, dtype: DType) -> Value:
    """A tile that changes nothing, not even the sign of a zero."""
    is_sum = combiner == "add" and dtypes.is_float(dtype)
    return builder.full(shape, -0.0 if is_sum else identity(combiner, dtype), dtype)


def combine_parts(
    builder: Builder,
    combiner: Combiner,
    start: Value,
    partials: Buffer,
    position: Sequence[Affine] = (),
    *,
    as_tile: bool = False,
) -> Value:
    """Combine `start` with each tile along the axis of `partials` that follows `position`."""
    if as_tile:
        parts = builder.load(partials, slot(position, partials.shape[len(position) :]))
        return builder.apply(combiner, start, builder.reshape(builder.reduce(combiner, parts, [0]), start.shape))

    def step(part: Value, total: Value) -> list[Value]:
        return [builder.apply(combiner, total, builder.load(partials, slot((*position, Affine.of(part)), start.shape)))]

    return builder.loop(0, partials.shape[len(position)], step, [start])[0]


def even_share(builder: Builder, count: Affine, parts: int, part: Value) -> tuple[Affine, Affine]:
    """The bounds of one of `parts` ranges that together make up `0 .. count`."""
    if count.is_constant and count.constant % parts == 0:
        start = Affine.of(part) * (count.constant // parts)
        return start, start + count.constant // parts
    total = builder.apply("max", builder.index(count), 0)
    ends = (builder.apply("mul", builder.index(Affine.of(part) + n), total) for n in (0, 1))
    lower, upper = (Affine.of(builder.apply("div", end, parts)) for end in ends)
    return lower, upper


def power_of_two_within(limit: float) -> int:
    """Such a number of parts shares out evenly on most machines."""
    return 1 << max(1, int(limit)).bit_length() - 1
