"""Split-K: choosing a long reduction to share among several programs, where there would otherwise be too few.

It is a loop that only accumulates, an axis of a `Reduce`, or the contracted axis of a `Dot`. Sound as `partials` is.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from tilax.analysis.axes import reduces, space
from tilax.analysis.effects import effects
from tilax.ir import Block, Kernel, Op, Value, traverse
from tilax.ir.remarks import remark
from tilax.tiling.axis_graph import Cuts, Dimension
from tilax.tiling.cut import cut
from tilax.tiling.dimensions import ProgramBody, total_work, trip_count
from tilax.tiling.nests import map_nests
from tilax.tiling.partials import MOST_PARTIAL_BYTES, Partials, heaviest_loop, power_of_two_within
from tilax.tiling.roots import Total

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
        shared = map_nests(kernel, lambda nest: share_program(ProgramBody.of(nest), policy))
        if shared is kernel:
            break
        kernel = shared
    return kernel


def share_program(program: ProgramBody, policy: Sharing) -> list[Op] | None:
    """What takes the place of its nest, if sharing pays."""
    nest = program.nest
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
    least_shared, most_work = (work / 4, work * (2 if available < 4 else 1.15)) if policy.least_part else (0, math.inf)
    for cuts in _reductions(program, most_parts, least_shared):
        if nests := cut(program, cuts, into=Partials(least_shared, most_work, policy.as_tile)):
            return nests
    remark("missed", f"The work makes only {available} programs, and has no reduction worth sharing.", nest[0].loc)
    return None


def _reductions(program: ProgramBody, most_parts: Callable[[Sequence[Value]], int], least: float) -> Iterator[Cuts]:
    """The cuts to try: of the heaviest loop, and then of each reduced axis that `least` work leads to."""
    body = program.body
    if (loop := heaviest_loop(body.ops)) and (parts := min(trip_count(loop), most_parts(loop.results))) > 1:
        yield {Dimension(trip_count(loop), {}, loop=loop): -(-trip_count(loop) // parts)}
    reduced = [(op, axis) for op in body.ops for axis in range(len(space(op))) if reduces(op, axis)]
    groups: dict[tuple[int, int], dict[Op, int]] = {}
    for op, axis in sorted(reduced, key=lambda x: (x[1], -total_work([x[0]]))):
        groups.setdefault((space(op)[axis], axis), {})[op] = axis
    for (extent, _), group in list(groups.items())[:_MOST_AXES]:
        if total_work(_not_waiting(body, group)) < least:
            continue
        dimension = program.graph.dimension_through(group)
        roots = {root.op: root for root in dimension.roots}
        reductions = {root.op for root in dimension.roots if isinstance(root, Total)}
        ready = [roots[op] for op in _not_waiting(body, reductions) if op in roots]
        totals = [root.result for root in ready if isinstance(root, Total)]
        if totals and (parts := min(extent, most_parts(totals))) > 1:
            unit = _ROW if extent >= parts * _ROW else 1
            unblocked = tuple(root for root in ready if not root.slice.blocked)
            yield {replace(dimension, roots=unblocked): -(-extent // (parts * unit)) * unit}


def _not_waiting(body: Block, reductions: Container[Op]) -> Iterator[Op]:
    """The ops that need the result of none of the `reductions`."""
    waiting: set[Value] = set()
    for op in body.ops:
        waits = not waiting.isdisjoint(traverse.free_values(op) if traverse.blocks(op) else traverse.operands(op))
        if waits or op in reductions:
            waiting.update(traverse.results(op))
        if not waits:
            yield op
