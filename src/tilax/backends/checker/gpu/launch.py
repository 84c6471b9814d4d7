"""What all the members of one run share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilax.backends.checker.gpu import overlays
from tilax.backends.checker.gpu.clocks import ENTRIES, WARPS, Clock, Thread, sees
from tilax.backends.checker.gpu.clusters import Cluster
from tilax.backends.checker.gpu.counters import Counter, Doubt
from tilax.backends.checker.shadow import Shadow
from tilax.errors import KernelError
from tilax.ir import Op, ops, traverse

T = TypeVar("T")


@dataclass
class Findings:
    """What one run of a kernel leaves for the next, which takes the same course but trusts its waits less."""

    doubts: dict[int, Doubt] = field(default_factory=dict)  # By the number of the wait.
    outcomes: list[Any] = field(default_factory=list)  # Of whatever might go another way, or must not be repeated.

    def weaken(self, doubts: dict[int, Doubt]) -> bool:
        """Take in a run's doubts, and say whether any is new."""
        new = {number: doubt for number, doubt in doubts.items() if doubt != self.doubts.get(number)}
        self.doubts |= new
        return bool(new)


class Launch:
    def __init__(self, shadow: Shadow, findings: Findings) -> None:
        self.shadow, self.findings = shadow, findings
        self.overlaps = overlays.overlaps(shadow.kernel)
        self.stopping = {op for op in traverse.walk(shadow.kernel.body) if any(map(_may_stop, traverse.walk(op)))}
        products = (op for op in traverse.walk(shadow.kernel.body) if isinstance(op, ops.Copy) and op.kind == "wgmma")
        self.accumulators = {x.buffer for op in products for x in traverse.walk(op) if isinstance(x, ops.Store)}
        self.clusters: list[Cluster] = []  # In progress.
        self.semaphores: list[Counter] = []
        self.doubts: dict[int, Doubt] = {}  # Found by this run.
        self.waits = 0
        self.changes = 0  # To anything that a loop could be waiting for.
        self.idle_polls = 0  # Since the last arrival, signal or wait.
        self._left_operands: dict[ops.Copy, set[Op]] = {}
        self._threads = self._outcomes = 0

    def new_thread(self, index: int, block: int, cluster: Cluster) -> Thread:
        self._threads += 1
        return Thread(self._threads * ENTRIES * (1 + WARPS), index, block, cluster)

    def left_operands(self, product: ops.Copy) -> set[Op]:
        """The ops that make the left operand of a product."""
        if product not in self._left_operands:
            found = self._left_operands[product] = set()
            wanted = set()
            for op in reversed(list(traverse.walk(product.body))):
                if isinstance(op, ops.Dot):
                    wanted.add(op.lhs)
                elif not wanted.isdisjoint(traverse.results(op)):
                    found.add(op)
                    wanted.update(traverse.operands(op))
        return self._left_operands[product]

    def once(self, action: Callable[[], T]) -> T:
        """Only the first run does it. Later ones get the same outcome."""
        outcomes = self.findings.outcomes
        if self._outcomes == len(outcomes):
            outcomes.append(action())
        self._outcomes += 1
        outcome: T = outcomes[self._outcomes - 1]
        return outcome

    def advance(self) -> None:
        self.changes += 1
        self.idle_polls = 0

    def latest_doubt(self, clock: Clock | None = None) -> Doubt | None:
        """The wait to blame for a fault that the first run did not find."""
        doubts = [doubt for number, doubt in sorted(self.findings.doubts.items()) if number < self.waits]
        return next((x for x in reversed(doubts) if clock is None or sees(clock, x.wait.moment)), None)

    def report(self, faults: Iterable[KernelError]) -> None:
        for fault in faults:
            self.shadow.respond(self.shadow.checks.copies, fault)

    def end_cluster(self, cluster: Cluster) -> None:
        self.clusters.remove(cluster)
        self.report(cluster.faults(self.latest_doubt()))
        self.note_doubts(cluster.barriers)

    def note_doubts(self, counters: Iterable[Counter]) -> None:
        self.doubts |= {doubt.wait.number: doubt for counter in counters for doubt in counter.doubts()}


def _may_stop(op: Op) -> bool:
    if isinstance(op, ops.Load):
        return op.buffer.space == "semaphore"
    return isinstance(op, ops.Team | ops.Await | ops.Wait | ops.While)
