"""Serialisation: the members of a fork run one after another, each to its end.

fork                                        store @tile, %x
thread 0: await @ready; load @tile    =>    load @tile
thread 1: store @tile, %x; arrive @ready
"""

import graphlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tilax.analysis.effects import facts_of
from tilax.analysis.facts import Facts
from tilax.ir import Block, Builder, Kernel, Op, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, Rewriter
from tilax.passes.threads.count_phases import is_pause
from tilax.passes.threads.deadlock import check_wait
from tilax.passes.threads.members import Root, Seat, conflicts, in_order, may_overlap, parting, replace_roots, seats
from tilax.passes.threads.rehearsal import Step, rehearse

_Edge: TypeAlias = tuple[ops.Fork, int, int]  # A member that must run before another.
_Orders: TypeAlias = dict[Op, list[int]]


def drop_rehearsed_waits(kernel: Kernel) -> Kernel:
    """Sound if a rehearsal ends, and the new order keeps each two accesses that may conflict as they were in it."""

    def change(b: Builder, root: Root) -> Replacement:
        seated = seats(root.op)
        if not any(isinstance(op, ops.TEAMWORK) for op in seated):
            return None
        rivals = conflicts(seated, facts_of(kernel.body))
        cases = rehearse(kernel, root, rivals, locate=False)
        if cases is None or (orders := _sorted(set().union(*(_edges(x.steps, rivals, seated) for x in cases)))) is None:
            return None
        remark("done", "The threads never need to wait, so their barriers are dropped.", root.op.loc)
        b.ops += _Serialiser(orders, seated, is_rehearsed=True).run(Block(ops=(root.op,))).ops
        return ()

    return replace_roots(kernel, change)


def _edges(steps: Sequence[Step], rivals: dict[Op, list[Op]], seated: dict[Op, Seat]) -> set[_Edge]:
    """Each access follows those that conflict with it and have run since their common fork began."""
    edges, latest = set[_Edge](), dict[Op, int]()
    for time, (op, *_) in enumerate(steps):
        for other in rivals.get(op, ()):
            if other in latest and (edge := parting(seated[other], seated[op])) and latest[other] > latest[edge[0]]:
                edges.add(edge)
        latest[op] = time
    return edges


def _sorted(edges: Iterable[_Edge]) -> _Orders | None:
    """An order of the members of each fork that has edges, or None if they form a cycle."""
    graphs: dict[Op, graphlib.TopologicalSorter[int]] = {}
    for fork, earlier, later in sorted(edges, key=lambda edge: edge[1:]):
        if fork not in graphs:
            graphs[fork] = graphlib.TopologicalSorter(dict.fromkeys(range(len(fork.members)), ()))
        graphs[fork].add(later, earlier)
    try:
        return {fork: list(graph.static_order()) for fork, graph in graphs.items()}
    except graphlib.CycleError:
        return None


def run_in_turn(kernel: Kernel) -> Kernel:
    """Sound if "may signal what another awaits" has no cycle: a wait that is then short would never have ended."""

    def change(b: Builder, root: Root) -> Replacement:
        seated, facts = seats(root.op), facts_of(kernel.body)
        waits = [op for op in seated if isinstance(op, ops.Wait)]
        is_alone = len({seat for op, seat in seated.items() if isinstance(op, ops.TEAMWORK)}) <= 1
        if any(isinstance(op, ops.Team) for op in seated) or any(map(is_pause, waits)):
            return None
        if any(is_shared(kernel, op) for op in waits) and not is_alone:
            return None
        edges = (parting(seated[x], seated[op]) for op in waits for x in _rivals(op, seated, facts))
        if (orders := _sorted(filter(None, edges))) is None:
            return None
        if waits and not is_alone:
            remark("done", "The threads run one after another, each after those that it waits for.", root.op.loc)
        shared = {op for op in seated if isinstance(op, ops.COUNTING) and is_shared(kernel, op)}
        b.ops += _Serialiser(orders, seated, kept=shared).run(Block(ops=(root.op,))).ops
        return ()

    return replace_roots(kernel, change)


def check_own_waits(kernel: Kernel) -> Kernel:
    """A wait that only its own member can end becomes an assert, so that it does not cut that member's code."""

    def change(b: Builder, root: Root) -> Replacement:
        seated, facts = seats(root.op), facts_of(kernel.body)

        def is_own(wait: ops.Wait) -> bool:
            teams = [crew for crew, _ in seated[wait] if isinstance(crew, ops.Team)]
            if is_pause(wait) or is_shared(kernel, wait) or (teams and wait.buffer not in traverse.scratch(teams[-1])):
                return False
            return not any(parting(seated[x], seated[wait]) for x in _rivals(wait, seated, facts))

        own: set[Op] = {op for op in seated if isinstance(op, ops.Wait) and is_own(op)}
        watched = {op.buffer for op in seated if isinstance(op, ops.Wait | ops.Load) and op not in own}
        unwatched = {op.buffer for op in own if isinstance(op, ops.Wait)} - watched
        own |= {op for op in seated if isinstance(op, ops.Signal) and op.buffer in unwatched}
        if not own:
            return None
        b.ops += _Serialiser(None, seated, kept=seated.keys() - own).run(Block(ops=(root.op,))).ops
        return ()

    return replace_roots(kernel, change)


def is_shared(kernel: Kernel, op: ops.Signal | ops.Wait) -> bool:
    """Whether another device may reach its semaphore."""
    return kernel.blocks_on(op) and op.buffer.space == "semaphore" and not is_pause(op)


def _rivals(wait: ops.Wait, seated: Iterable[Op], facts: Facts) -> list[Op]:
    """The ops that may change the count that `wait` reads. Two waits that both take from it must keep their order."""

    def changes(op: Op) -> bool:
        takes = isinstance(op, ops.Wait) and op is not wait and facts.constant(op.taken) != 0
        return takes or isinstance(op, ops.Signal | ops.Store)

    on_buffer: list[Any] = [op for op in seated if getattr(op, "buffer", None) is wait.buffer and changes(op)]
    return [op for op in on_buffer if may_overlap(op.window, wait.window, facts)]


class _Serialiser(Rewriter):
    """Dissolves forks, unless `orders` is None. The signals and waits that are not `kept` become counters, or go."""

    def __init__(
        self, orders: _Orders | None, seated: dict[Op, Seat], kept: Iterable[Op] = (), *, is_rehearsed: bool = False
    ) -> None:
        super().__init__()
        self._orders, self._seated, self._kept, self._is_rehearsed = orders, seated, set(kept), is_rehearsed
        self._original: Op | None = None  # Of the op whose blocks were last rewritten.

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        rewritten = self.rewrite_block(block)
        self._original = op
        return rewritten

    def rewrite(self, op: Op) -> Replacement:
        if isinstance(op, ops.Fork) and self._orders is not None:
            if self._is_rehearsed and self._original not in self._orders:
                return None  # Its members are independent.
            order = self._orders.get(self._original or op, range(len(op.members)))
            return in_order(self, [op.members[n] for n in order])
        if not isinstance(op, ops.TEAMWORK) or isinstance(op, ops.Attach) or op in self._kept:
            return None
        if isinstance(op, ops.Wait) and not self._is_rehearsed:
            check_wait(self, op, self._seated[op])
        elif isinstance(op, ops.Signal) and not self._is_rehearsed:
            self.store(op.buffer, op.window, self.apply("add", self.load(op.buffer, op.window), op.amount))
        return ()
