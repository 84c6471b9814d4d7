"""Making programs of the large stretches of work that lie outside parallel loops, so that they can be cut.

Always sound: a stretch becomes a parallel loop of one trip, and values pass in and out through scratch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from tilax.analysis.effects import effects
from tilax.ir import Affine, Block, Builder, Kernel, Op, Order, Value, Window, dtypes, ops, traverse
from tilax.passes.rewriter import holds_parallel_loop
from tilax.tiling.dimensions import op_costs
from tilax.tiling.share_reductions import LEAST_PART, Sharer
from tilax.tiling.split_dimensions import is_parallel, most_programs

_HANDOVER_WORK = 8  # The work that repays copying an element in or out.
_MOST_ATTEMPTS = 32  # Each analyses a stretch anew.


def outline_programs(kernel: Kernel, programs: int, *, least_part: int = LEAST_PART) -> Kernel:
    """Only a stretch that can be cut, or whose reduction can be shared among `programs`, is made one."""
    outliner = _Outliner(kernel, programs, least_part)
    body = outliner.block(kernel.body)
    return replace(kernel, body=body) if outliner.changed else kernel


class _Outliner:
    def __init__(self, kernel: Kernel, programs: int, least_part: int) -> None:
        self.changed = False
        self._sharer = Sharer(kernel, programs, least_part)
        self._least_part = least_part
        self._attempts = _MOST_ATTEMPTS
        self._definitions = traverse.definitions(kernel.body)
        self._stable = set(kernel.inputs) - set(kernel.outputs)  # Buffers from which a load can be repeated.

    def block(self, block: Block) -> Block:
        done: list[Op] = []
        rest = list(block.ops)
        for is_mixed, group in groupby(block.ops, holds_parallel_loop):
            stretch = list(group)
            del rest[: len(stretch)]
            if is_mixed:
                done += (op if is_parallel(op) else traverse.map_blocks(op, self.block) for op in stretch)
            else:
                done += self._place(stretch, Block((), tuple(rest), block.yields))
        return replace(block, ops=tuple(done))

    def _place(self, stretch: Sequence[Op], later: Block) -> Sequence[Op]:
        """Outline all of `stretch`, or else what lies on either side of its heaviest loop or reduction."""
        work = {op: sum(op_costs(Block(ops=(op,))).values()) for op in stretch}
        if sum(work.values()) <= 4 * self._least_part or not self._attempts or effects(stretch).synchronises:
            return stretch
        self._attempts -= 1
        if (outlined := self._outline(stretch, later, sum(work.values()))) is not None:
            return outlined
        if len(stretch) == 1:
            return [traverse.map_blocks(stretch[0], self.block)]
        scratch = [op for op in stretch if isinstance(op, ops.Allocate)]
        rest = [op for op in stretch if not isinstance(op, ops.Allocate)]
        seams = [(work[op], n + 1) for n, op in enumerate(rest[:-1]) if _mixes_lanes(op) or traverse.blocks(op)]
        seams += [(work[op], n) for n, op in enumerate(rest) if n and traverse.blocks(op)]
        if not seams:
            return [*scratch, *self._place(rest, later)] if scratch else stretch
        _, seam = max(seams)
        first = self._place(rest[:seam], replace(later, ops=(*rest[seam:], *later.ops)))
        return [*scratch, *first, *self._place(rest[seam:], later)]

    def _outline(self, stretch: Sequence[Op], later: Block, work: float) -> list[Op] | None:
        outside, kept = Builder(stretch[0].loc), effects(later.ops)
        outside.ops += (op for op in stretch if isinstance(op, ops.Allocate) and op.buffer in kept.reads | kept.writes)
        inner = tuple(op for op in stretch if op not in outside.ops)
        defined = {value for op in inner for value in traverse.results(op)}
        handed: list[ops.Load] = []

        def hand_over(value: Value, writer: Builder) -> ops.Load:
            buffer = outside.allocate("shared", value.shape, value.dtype, zeroed=False)
            writer.store(buffer, None, value)
            handed.append(ops.Load(value, buffer, Window.whole(value.shape), loc=outside.loc))
            return handed[-1]

        def provide(values: Iterable[Value], writer: Builder, is_missing: set[Value] | None) -> list[Op]:
            """Ops that define `values` on the other side. That lacks `is_missing`, or with None all tiles."""
            made: dict[Value, Op] = {}

            def need(value: Value) -> None:
                if value not in made and (bool(value.shape) if is_missing is None else value in is_missing):
                    op = self._definitions[value] if self._is_free(value) else hand_over(value, writer)
                    for operand in traverse.operands(op):
                        need(operand)
                    made[value] = op

            for value in values:
                need(value)
            return list(made.values())

        inside = Builder(outside.loc)
        inside.ops += [*provide(traverse.free_values(Block(ops=inner)), outside, None), *inner]
        handed_in = len(handed)
        after = provide(traverse.free_values(later), inside, defined)
        body = traverse.clone(Block((Value((), dtypes.INDEX),), tuple(inside.ops)))
        loop = ops.For((), Affine(), Affine.of(1), (), body, Order.PARALLEL, loc=outside.loc)
        if _HANDOVER_WORK * sum(load.result.size for load in handed[:handed_in]) > work or not (
            most_programs(Block(ops=body.ops), 1, 2) > 1 or self._sharer.share([loop])
        ):
            return None
        self.changed = True
        self._definitions |= {load.result: load for load in handed[handed_in:]}
        self._stable.update(load.buffer for load in handed[handed_in:])
        return [*outside.ops, loop, *after]

    def _is_free(self, value: Value) -> bool:
        """Whether making it again costs no more than loading it."""
        op = self._definitions.get(value)
        if isinstance(op, ops.Load):
            return op.buffer in self._stable and not op.volatile
        return isinstance(op, ops.Constant | ops.Index | ops.Reindex)


def _mixes_lanes(op: Op) -> bool:
    return isinstance(op, ops.Reduce | ops.Dot | ops.Cumulative | ops.Store)
