"""Sharing a long reduction among several programs, where there would otherwise be too few.

A nest becomes one that leaves partial totals in scratch, and one that combines them and goes on. The reduction is a
`Reduce`, the contracted axis of a `Dot`, or a loop that only accumulates. Sound when the later nest needs nothing from
the earlier but the totals and what it can compute again. Sums are reordered, in a way that depends on shapes alone.
As in any other order, terms near the largest float may then overflow before they cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilax.analysis.axes import Part, operand_parts, reduces, space
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, dtypes, functions, ops, traverse
from tilax.ir.builder import like
from tilax.ir.functions import Combiner
from tilax.passes.rewriter import is_repeatable, needed_by
from tilax.tiling.chunks import Chunk, pad
from tilax.tiling.dimensions import ProgramBody, op_costs, trip_count
from tilax.tiling.nests import map_nests, nested
from tilax.tiling.partials import MOST_PARTIAL_BYTES, combine_parts, even_share, neutral, power_of_two_within, slot
from tilax.tiling.split_dimensions import cut_program, most_programs
from tilax.tiling.totals import accumulations

LEAST_PART = 2**18  # The work that repays a part, in lanes of elementwise ops.
_PARTIAL_WORK = 64  # Each element of a partial total must stand for this much work.
_MOST_ROUNDS = 3  # A reduction may need an earlier one, as a variance needs the mean.
_ROW = 64


@dataclass(frozen=True, slots=True)
class _Total:
    result: Value
    combiner: Combiner
    start: Value | None


@dataclass(frozen=True, slots=True)
class _Plan:
    before: Sequence[Op]  # Runs once for each program, ahead of the parts.
    parts: int
    part: Block  # Takes the number of a part, and yields its share of each total.
    totals: Sequence[_Total]
    after: Sequence[Op]  # Holds the ops that made the totals, to mark their places.
    shared_work: float
    repeated_work: float


def share_reductions(kernel: Kernel, programs: int, *, least_part: int = LEAST_PART) -> Kernel:
    """Act on each parallel nest that could not be cut into `programs` otherwise.

    With no `least_part`, it does so whatever the cost.
    """
    for _ in range(_MOST_ROUNDS):
        shared = map_nests(kernel, Sharer(kernel, programs, least_part).share)
        if shared is kernel:
            break
        kernel = shared
    return kernel


class Sharer:
    def __init__(self, kernel: Kernel, programs: int, least_part: int) -> None:
        self._kernel, self._programs, self._least_part = kernel, programs, least_part

    def share(self, nest: list[ops.For]) -> list[Op] | None:
        """What takes the place of a nest, if sharing pays."""
        body, count = Block(ops=nest[-1].body.ops), math.prod(map(trip_count, nest))
        if not 0 < count < self._programs or not all((loop.upper - loop.lower).is_constant for loop in nest):
            return None
        work, seen = _work(body.ops), effects(body.ops)
        if work < 2 * self._least_part or seen.synchronises or seen.prints:
            return None
        if (available := most_programs(body, count, self._programs)) >= self._programs:
            return None

        def most_parts(results: Sequence[Value]) -> int:
            least = max(self._least_part, _PARTIAL_WORK * sum(x.size for x in results))
            repaid = work / least if self._least_part else math.inf
            fitting = MOST_PARTIAL_BYTES / (count * sum(x.size * x.dtype.itemsize for x in results))
            return power_of_two_within(min(repaid, fitting, 2 * self._programs / count))

        # Repeating work only pays where a machine would otherwise be left nearly idle.
        allowed = work * (1 if available < 4 else 0.15)
        for plan in self._plans(body.ops, most_parts):
            if not self._least_part or (plan.repeated_work <= allowed and 4 * plan.shared_work >= work):
                return _emit(nest, plan)
        return None

    def _plans(self, body: Sequence[Op], most_parts: Callable[[Sequence[Value]], int]) -> Iterator[_Plan]:
        loops = [op for op in body if isinstance(op, ops.For) and op.inits]
        if loop := max(loops, key=lambda op: _work([op]), default=None):
            yield from self._loop_plans(body, loop, min(trip_count(loop), most_parts(loop.results)))
        axes = [(op, axis) for op in body for axis in range(len(space(op))) if reduces(op, axis)]
        extents = dict.fromkeys((space(op)[axis], axis) for op, axis in sorted(axes, key=lambda x: -_work([x[0]])))
        for extent, position in sorted(extents, key=lambda x: x[1])[:4]:
            group = {op: axis for op, axis in axes if (space(op)[axis], axis) == (extent, position)}
            yield from _tile_plans(body, group, extent, most_parts)

    def _loop_plans(self, body: Sequence[Op], loop: ops.For, parts: int) -> Iterator[_Plan]:
        if parts < 2 or (combiners := accumulations(loop)) is None or not self._has_separate_trips(loop):
            return
        earlier, later = body[: body.index(loop)], body[body.index(loop) + 1 :]
        b = Builder(loop.loc)

        def part(number: Value) -> tuple[Value, ...]:
            lower, upper = (loop.lower + x for x in even_share(b, loop.upper - loop.lower, parts, number))
            inits = tuple(neutral(b, kind, x.shape, x.dtype) for kind, x in zip(combiners, loop.inits, strict=True))
            results = like(loop.results)
            b.emit(replace(loop, results=results, lower=lower, upper=upper, inits=inits))
            return results

        block = b.block(like([loop.counter]), part)
        totals = [_Total(*total) for total in zip(loop.results, combiners, loop.inits, strict=True)]
        for_part = _again(earlier, traverse.free_values(block), [*earlier, loop])
        for_later = _again(earlier, [*loop.inits, *traverse.free_values(Block(ops=tuple(later)))], [*earlier, loop])
        if for_part is not None and for_later is not None:
            block = replace(block, ops=(*for_part, *block.ops))
            before = [op for op in earlier if not is_repeatable(op) or isinstance(op, ops.Assert)]
            before = _in_order(earlier, [*before, *needed_by(earlier, traverse.free_values(Block(ops=tuple(before))))])
            if stages := _with_scratch(body, before, block.ops, [*for_later, loop, *later], marker=loop):
                block, repeated = replace(block, ops=tuple(stages[1])), parts * _work(for_part) + _work(for_later)
                yield _Plan(stages[0], parts, block, totals, stages[2], _work([loop]), repeated)

    def _has_separate_trips(self, loop: ops.For) -> bool:
        written = effects([loop]).writes - traverse.scratch(loop)
        facts, groups = Facts.throughout(self._kernel.body), accesses([loop])
        return all(is_partitioned(loop, groups[buffer], defined_in(loop), facts) for buffer in written)


def _tile_plans(
    body: Sequence[Op], group: dict[Op, int], extent: int, most_parts: Callable[[Sequence[Value]], int]
) -> Iterator[_Plan]:
    """Cut all that does not wait for a total along the reduced axis. A store stands in for each operand meanwhile."""
    early, heads, late = _around(body, group)
    if not heads:
        return
    parts = min(extent, most_parts([op.result for op in heads]))
    unit = _ROW if extent >= parts * _ROW else 1
    size = -(-extent // (parts * unit)) * unit
    totals = [
        _Total(op.result, "add", op.acc) if isinstance(op, ops.Dot) else _Total(op.result, op.combiner, None)
        for op in heads
    ]
    wanted = [*traverse.free_values(Block(ops=tuple(late))), *(total.start for total in totals if total.start)]
    if size >= extent or (again := _again(early, wanted, early)) is None:
        return
    terms: dict[Op, list[Part]] = {op: (operand_parts(op, group[op]) or [])[:2] for op in heads}
    stand_ins = {term: Buffer("terms", term[0].shape, term[0].dtype) for op in heads for term in terms[op]}
    stores = [ops.Store(buffer, Window.whole(buffer.shape), value) for (value, _), buffer in stand_ins.items()]
    if not (stages := _with_scratch(body, [*early, *stores], _in_order(body, [*again, *heads, *late]))):
        return
    origins = {(buffer, axis) for (_, axis), buffer in stand_ins.items()}
    program = ProgramBody(Block(ops=tuple(stages[0])), 1, preferred=origins)
    for dimension in program.dimensions:
        if origins <= set(dimension.origins):
            number = Value((), dtypes.INDEX)
            chunk = Chunk(extent, size, Affine.of(number) * size)
            b, cut = Builder(), {}
            for op in cut_program(program.body, dimension, chunk):
                if isinstance(op, ops.Store) and op.buffer in stand_ins.values():
                    cut[op.buffer] = op.value
                else:
                    b.emit(op)
            shares = []
            for head, total in zip(heads, totals, strict=True):
                b.loc = head.loc
                fill = functions.identity(total.combiner, total.result.dtype)
                chunks = [pad(b, cut[stand_ins[term]], term[1] or 0, chunk, fill) for term in terms[head]]
                if isinstance(head, ops.Dot):
                    shares.append(b.dot(chunks[0], chunks[1], head.result.dtype, precision=head.precision))
                else:
                    shares.append(b.reduce(head.combiner, chunks[0], head.axes))
            block = Block((number,), tuple(b.ops), tuple(shares))
            repeated = program.work({dimension: size}) - program.work({}) + _work(again)
            yield _Plan((), -(-extent // size), block, totals, stages[1], _work([*early, *heads]), repeated)


def _around(body: Sequence[Op], group: dict[Op, int]) -> tuple[list[Op], list[ops.Reduce | ops.Dot], list[Op]]:
    """The ops that wait for none of `group`, those of it that wait for no other, and the rest."""
    early: list[Op] = []
    heads: list[ops.Reduce | ops.Dot] = []
    late: list[Op] = []
    waiting: set[Value] = set()
    behind = effects([])
    for op in body:
        own = effects([op])
        is_held = not own.commutes_with(behind) or (behind.asserts and not isinstance(op, ops.Constant))
        if is_held or not waiting.isdisjoint(traverse.free_values(op)):
            late.append(op)
            behind.reads |= own.reads
            behind.writes |= own.writes
            behind.asserts |= own.asserts
        elif isinstance(op, ops.Reduce | ops.Dot) and op in group:
            heads.append(op)
        else:
            early.append(op)
            continue
        waiting.update(traverse.results(op))
    return early, heads, late


def _again(earlier: Sequence[Op], values: Sequence[Value], done: Sequence[Op]) -> list[Op] | None:
    """The ops of `earlier` that make `values`, if they give the same once those of `done` have run."""
    needed = needed_by(earlier, values)
    seen = effects(needed)
    return None if seen.writes or seen.reads & effects(done).writes else needed


def _in_order(body: Sequence[Op], chosen: Sequence[Op]) -> list[Op]:
    return list(filter(set(chosen).__contains__, body))


def _with_scratch(body: Sequence[Op], *stages: Sequence[Op], marker: Op | None = None) -> list[list[Op]] | None:
    """Give each stage the scratch that it touches, unless two touch the same. `marker` is only a place in a stage."""
    allocations = [op for op in body if isinstance(op, ops.Allocate)]
    touched = [accesses(op for op in stage if op is not marker) for stage in stages]
    if any(sum(op.buffer in buffers for buffers in touched) > 1 for op in allocations):
        return None
    return [
        [*(op for op in allocations if op.buffer in buffers), *(op for op in stage if not isinstance(op, ops.Allocate))]
        for stage, buffers in zip(stages, touched, strict=True)
    ]


def _work(body: Sequence[Op]) -> float:
    return sum(op_costs(Block(ops=tuple(body))).values())


def _emit(nest: list[ops.For], plan: _Plan) -> list[Op]:
    b = Builder(nest[0].loc)
    position = [Affine.of(loop.counter) - loop.lower for loop in nest]
    shape = (*map(trip_count, nest), plan.parts)
    partials = {
        total.result: (total, b.allocate("partials", shape + total.result.shape, total.result.dtype, zeroed=False))
        for total in plan.totals
    }

    def part(number: Value) -> None:
        b.ops += plan.part.ops
        for share, (_, buffer) in zip(plan.part.yields, partials.values(), strict=True):
            b.store(buffer, slot([*position, Affine.of(number)], share.shape), share)

    def finish() -> None:
        for op in plan.after:
            if partials.keys().isdisjoint(traverse.results(op)):
                b.emit(op)
                continue
            for total, buffer in map(partials.__getitem__, traverse.results(op)):
                result = total.result
                start = total.start or neutral(b, total.combiner, (), result.dtype)
                combined = combine_parts(b, total.combiner, b.broadcast(start, result.shape), buffer, position)
                b.emit(ops.Reindex(result, combined, Window.whole(result.shape)))

    parts = ops.For((), Affine(), Affine.of(plan.parts), (), b.block(plan.part.params, part), Order.PARALLEL)
    for stage in (plan.before, [parts], b.block((), finish).ops):
        if stage:
            b.ops += traverse.clone(Block(ops=(nested(nest, tuple(stage)),))).ops
    return b.ops
