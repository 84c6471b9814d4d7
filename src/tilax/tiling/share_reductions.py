"""Split-K: sharing a long reduction among several programs, where there would otherwise be too few.

    %t = for %i in 0 .. 4096, %sum = %start          parallel for %p in 0 .. 64
      yield add %sum, (load @x[%i])           =>       store @partials[%p], (the sum for 64 of the %i)
    store @o, %t                                     store @o, %start + the sum of @partials, in order

The reduction is a loop that only accumulates. A `Reduce`, or the contracted axis of a `Dot`, is strip-mined into one
first. What comes before and after the loop gets a nest of its own. Sound when no trip touches what another writes.
Sums are reordered, in a way that depends on shapes alone. As in any other order, terms near the largest float may then
overflow before they cancel.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilax.analysis.axes import reduces, space
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects, facts_of
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.tiling.dimensions import ProgramBody, total_work, trip_count
from tilax.tiling.handover import Handover, is_constant, slot
from tilax.tiling.nests import as_kernel, map_nests, nested
from tilax.tiling.partials import MOST_PARTIAL_BYTES, combine_parts, even_share, neutral, power_of_two_within
from tilax.tiling.strip_mine import follow_axis, is_root, make_root, strip_mine
from tilax.tiling.totals import accumulations

_PARTIAL_WORK = 64  # Each element of a partial total must stand for this much work.
_MOST_ROUNDS = 3  # A reduction may need an earlier one, as a variance needs the mean.
_MOST_AXES = 4
_ROW = 64


@dataclass(frozen=True, slots=True)
class Sharing:
    """A backend's policy."""

    available: Callable[[ProgramBody], int]  # How many programs it would make of a nest without sharing.
    enough: int  # With fewer, a reduction is shared,
    most: int  # among up to this many.
    least_part: int  # The work that repays a part, in lanes of elementwise ops. With 0, no cost is too high.
    as_tile: bool = False  # Whether the partials meet in one `Reduce`, and not in a loop.
    overhead: int = 0  # The work that one more nest costs. Programs that each do less gain nothing.


def share_reductions(kernel: Kernel, policy: Sharing) -> Kernel:
    for _ in range(_MOST_ROUNDS):
        shared = map_nests(kernel, partial(share_nest, policy=policy))
        if shared is kernel:
            break
        kernel = shared
    return kernel


def share_nest(nest: list[ops.For], policy: Sharing) -> list[Op] | None:
    """What takes the place of a nest, if sharing pays."""
    program = ProgramBody(Block(ops=nest[-1].body.ops), math.prod(map(trip_count, nest)))
    if not 0 < program.count < policy.enough or not all(loop.trips.is_constant for loop in nest):
        return None
    work, seen = program.work({}), effects(nest[:1])
    if work < 2 * policy.least_part or seen.synchronises or seen.prints:
        return None
    available = policy.available(program)
    if available >= policy.enough or work * program.count < policy.overhead * available:
        return None

    def most_parts(totals: Sequence[Value]) -> int:
        least = max(policy.least_part, _PARTIAL_WORK * sum(x.size for x in totals))
        repaid = work / least if policy.least_part else math.inf
        fitting = MOST_PARTIAL_BYTES / (program.count * sum(x.size * x.dtype.itemsize for x in totals))
        return power_of_two_within(min(repaid, fitting, policy.most / program.count))

    # Repeating work only pays where a machine would otherwise be left nearly idle.
    allowed = work * (2 if available < 4 else 1.15)
    least_shared = work / 4 if policy.least_part else 0
    own_loops = {op.counter for op in program.body.ops if isinstance(op, ops.For)}
    for body in _with_reduction_loops(program.body, most_parts, least_shared):
        loops = [op for op in body.ops if isinstance(op, ops.For) and op.inits]
        loops = [loop for loop in loops if body is program.body or loop.counter not in own_loops]
        loop = max(loops, key=lambda op: total_work([op]), default=None)
        if loop is None or (parts := min(trip_count(loop), most_parts(loop.results))) < 2:
            continue
        if shared := _share_loop(nest, body, loop, parts, policy.as_tile):
            nests, work_in_all = shared
            if not policy.least_part or (work_in_all <= allowed and total_work([loop]) >= least_shared):
                remark("done", f"A reduction is shared among {parts} programs, whose totals meet in order.", loop.loc)
                return nests
    remark("missed", f"The work makes only {available} programs, and has no reduction worth sharing.", nest[0].loc)
    return None


def _with_reduction_loops(body: Block, most_parts: Callable[[Sequence[Value]], int], least: float) -> Iterator[Block]:
    """The body as it is, and then with each reduced axis that `least` work leads to strip-mined, a trip for a part."""
    yield body
    reduced = [(op, axis) for op in body.ops for axis in range(len(space(op))) if reduces(op, axis)]
    groups: dict[tuple[int, int], dict[Op, int]] = {}
    for op, axis in sorted(reduced, key=lambda x: (x[1], -total_work([x[0]]))):
        groups.setdefault((space(op)[axis], axis), {})[op] = axis
    for (extent, _), group in list(groups.items())[:_MOST_AXES]:
        if total_work(_not_waiting(body, group)) < least:
            continue
        flow = Dataflow(body)
        axes, _ = follow_axis(flow, group.items())
        totals = {op: traverse.results(op)[0] for op, axis in axes.items() if reduces(op, axis)}
        ready = [op for op in _not_waiting(body, totals) if op in axes and is_root(op, axes[op])]
        results = [totals[op] for op in ready if op in totals]
        if not results or (parts := min(extent, most_parts(results))) < 2:
            continue
        unit = _ROW if extent >= parts * _ROW else 1
        roots = (make_root(flow, op, axes[op], size=-(-extent // (parts * unit)) * unit) for op in ready)
        mined = strip_mine(flow, body, {root.place: root for root in roots if not root.slice.blocked})
        yield remove_dead_code(as_kernel(mined.ops)).body


def _not_waiting(body: Block, reductions: Container[Op]) -> Iterator[Op]:
    """The ops that need the result of none of the `reductions`."""
    waiting: set[Value] = set()
    for op in body.ops:
        waits = not waiting.isdisjoint(traverse.free_values(op) if traverse.blocks(op) else traverse.operands(op))
        if waits or op in reductions:
            waiting.update(traverse.results(op))
        if not waits:
            yield op


def _share_loop(
    nest: list[ops.For], body: Block, loop: ops.For, parts: int, as_tile: bool
) -> tuple[list[Op], float] | None:
    """The nests for what precedes the loop, for its parts and for the rest. Also the work that one program becomes."""
    allocations = [op for op in body.ops if isinstance(op, ops.Allocate)]
    rest = [op for op in body.ops if not isinstance(op, ops.Allocate)]
    earlier, later = rest[: rest.index(loop)], rest[rest.index(loop) + 1 :]
    touched = [accesses(stretch) for stretch in (earlier, [loop], later)]
    if any(sum(op.buffer in buffers for buffers in touched) > 1 for op in allocations):
        return None
    if (combiners := accumulations(loop)) is None or not _has_separate_trips(nested(nest, body.ops), loop):
        return None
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
            total = combine_parts(b, combiner, carry.init, buffer, position, as_tile=as_tile)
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
        return None
    before, after = alone(*earlier, *handover.stores.values()), alone(*for_ending, *ending.ops)
    one_part = replace(one_part, ops=alone(*for_part, *one_part.ops))
    b.ops += (ops.Allocate(buffer, zeroed=False) for buffer in (*passed, *partials))
    all_parts = ops.For((), Affine(), Affine.of(parts), (), one_part, Order.PARALLEL)
    for stretch in filter(None, (before, [all_parts], after)):
        b.ops += traverse.clone(Block(ops=(nested(nest, stretch),))).ops
    return b.ops, total_work([*before, loop, *after]) + parts * total_work(for_part)


def _has_separate_trips(nest: Op, loop: ops.For) -> bool:
    if not (written := effects([loop]).writes - traverse.scratch(loop)):
        return True
    facts, groups = facts_of(Block(ops=(nest,))), accesses([loop])
    return all(is_partitioned(loop, groups[buffer], defined_in(loop), facts) for buffer in written)
