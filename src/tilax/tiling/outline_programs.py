"""Outlining: a large stretch of work outside any parallel loop becomes a program, so that it can be cut.

    %y = exp (load @x)               parallel for _ in 0 .. 1
    %t = reduce 'add', %y      =>      store @passed, (reduce 'add', (exp (load @x)))
    print %t                         print (load @passed)

Always sound: the loop has one trip, and values pass in and out as `handover` says.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from tilax.analysis.effects import accesses, effects, holds_parallel_loop, is_parallel
from tilax.ir import Affine, Block, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.remarks import collected_remarks, remark
from tilax.ir.rewrite import update
from tilax.tiling.dimensions import ProgramBody, total_work
from tilax.tiling.handover import Handover, is_constant
from tilax.tiling.share_reductions import Sharing, share_program

_HANDOVER_WORK = 8  # The work that repays copying an element in or out.
_MOST_ATTEMPTS = 32  # Each analyses a stretch anew.
_MOST_ANALYSED = 2000  # Ops in all attempts, beyond the kernel's own length.


def outline_programs(kernel: Kernel, policy: Sharing) -> Kernel:
    """Only a stretch that the backend would cut, or whose reduction it would share, is made one."""
    return update(kernel, body=_Outliner(kernel, policy).block(kernel.body))


class _Outliner:
    def __init__(self, kernel: Kernel, policy: Sharing) -> None:
        self._kernel = kernel
        self._policy = policy
        self._attempts = _MOST_ATTEMPTS
        self._budget = _MOST_ANALYSED + traverse.count_ops(kernel.body)

    @property
    def _is_spent(self) -> bool:
        return self._attempts <= 0 or self._budget < 0

    @cached_property
    def _cheap(self) -> list[Op]:
        """The ops that cost no more to repeat than their results do to load."""
        kinds = ops.Constant | ops.Index | ops.Reindex | ops.Load
        written = {*self._kernel.outputs, *effects(self._kernel.body.ops).writes, *traverse.scratch(self._kernel.body)}
        return [op for op in traverse.walk(self._kernel.body) if isinstance(op, kinds) and is_constant(op, written)]

    def block(self, block: Block) -> Block:
        done: list[Op] = []
        end = 0
        for is_mixed, group in groupby(block.ops, holds_parallel_loop):
            stretch = list(group)
            end += len(stretch)
            if is_mixed:
                done += (op if is_parallel(op) else traverse.map_blocks(op, self.block) for op in stretch)
            else:
                done += self._place(stretch, Block((), block.ops[end:], block.yields))
        return update(block, ops=tuple(done))

    def _place(self, stretch: Sequence[Op], later: Block) -> Sequence[Op]:
        """Outline all of `stretch`, or else what lies on either side of its heaviest loop or reduction."""
        if self._is_spent or total_work(stretch) <= 4 * self._policy.least_part or effects(stretch).synchronises:
            return stretch
        self._budget -= traverse.count_ops(Block(ops=tuple(stretch)))
        self._attempts -= 1
        if self._is_spent:
            remark("budget", "The search for serial code that can run in parallel ends here.", stretch[0].loc)
        if (outlined := self._outline(stretch, later)) is not None:
            return outlined
        if len(stretch) == 1:
            return [traverse.map_blocks(stretch[0], self.block)]
        scratch = [op for op in stretch if isinstance(op, ops.Allocate)]
        rest = [op for op in stretch if not isinstance(op, ops.Allocate)]
        seams = [(total_work([op]), n + 1) for n, op in enumerate(rest[:-1]) if _mixes_lanes(op) or traverse.blocks(op)]
        seams += [(total_work([op]), n) for n, op in enumerate(rest) if n and traverse.blocks(op)]
        if not seams:
            return [*scratch, *self._place(rest, later)] if scratch else stretch
        _, seam = max(seams, key=lambda x: (x[0], -abs(2 * x[1] - len(rest))))  # Halving keeps the search short.
        first = self._place(rest[:seam], replace(later, ops=(*rest[seam:], *later.ops)))
        return [*scratch, *first, *self._place(rest[seam:], later)]

    def _outline(self, stretch: Sequence[Op], later: Block) -> list[Op] | None:
        used_later = accesses(later.ops)
        outlasting = [op for op in stretch if isinstance(op, ops.Allocate) and op.buffer in used_later]
        inner = Block(ops=tuple(op for op in stretch if not (isinstance(op, ops.Allocate) and op.buffer in used_later)))
        defined = {value for op in inner.ops for value in traverse.results(op)}
        inward, outward = Handover(self._cheap), Handover(self._cheap)
        before = inward.fetch(traverse.free_values(inner), lambda value: bool(value.shape))
        after = outward.fetch(traverse.free_values(later), defined.__contains__)
        if _HANDOVER_WORK * sum(value.size for value in inward.stores) > total_work(stretch):
            return None
        body = Block((Value((), dtypes.INDEX),), (*before, *inner.ops, *outward.stores.values()))
        loop = ops.For((), Affine(), Affine.of(1), (), body, Order.PARALLEL, loc=stretch[0].loc)
        program = ProgramBody.of([loop])
        with collected_remarks():  # This is only a trial.
            if self._policy.available(program) == 1 and not share_program(program, self._policy):
                return None
        self._cheap[:0] = after[: len(outward.stores)]  # Later stretches can load what this one leaves.
        stores = [*inward.stores.values(), *outward.stores.values()]
        allocations = [*outlasting, *(ops.Allocate(store.buffer, zeroed=False) for store in stores)]
        return [*allocations, *inward.stores.values(), replace(loop, body=traverse.clone(body)), *after]


def _mixes_lanes(op: Op) -> bool:
    return isinstance(op, ops.Reduce | ops.Dot | ops.Cumulative | ops.Store)
