"""What the blocks of one cluster owe each other: the same collective copies, and SMEM that outlasts its users."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tilax.backends.checker.gpu import reports
from tilax.backends.checker.gpu.clocks import Access, Clock, merge
from tilax.backends.checker.gpu.counters import Counter, Doubt
from tilax.backends.interpreter import windows
from tilax.errors import KernelError
from tilax.ir import Buffer, Window, ops


class Position(NamedTuple):
    """Where a window lies in a block's part of a buffer, or in an operand."""

    buffer: Buffer
    shape: tuple[int, ...]
    starts: tuple[int | bytes, ...]  # All the indices, on an axis that is gathered.
    steps: tuple[tuple[tuple[int, int], ...], ...]

    @staticmethod
    def of(op: ops.Access | ops.Arrive, values: windows.Values) -> "Position":
        window: Window = op.window
        index = window.index[len(op.buffer.owners) :]
        starts = [
            windows.tile(x, window.shape, values).tobytes()
            if any(v.shape for v in x.values)
            else windows.scalar(x, values)
            for x in index
        ]
        return Position(op.buffer, window.shape, tuple(starts), tuple(tuple(x.lanes.items()) for x in index))


@dataclass(slots=True)
class Issue:
    """One block's part in a collective copy."""

    blocks: tuple[int, ...]
    source: Position
    target: Position
    access: Access
    clock: Clock
    overwritten: list[Access]


@dataclass(eq=False)
class Cluster:
    threads: int = 1  # In each block.
    running: dict[int, int] = field(default_factory=dict)  # How many of them each block has left.
    barriers: list[Counter] = field(default_factory=list)
    leaders: dict[tuple[Buffer, int], int] = field(default_factory=dict)  # Who tracks a block's copies.
    visits: list[tuple[Access, str, int]] = field(default_factory=list)  # To a buffer in another block's SMEM.
    _ends: dict[int, Clock] = field(default_factory=dict)  # What the threads of each block knew when they returned.
    _issued: dict[Hashable, int] = field(default_factory=dict)
    _copies: dict[Hashable, list[tuple[Issue, Position]]] = field(default_factory=dict)  # That await some block.

    def end_thread(self, block: int, clock: Clock) -> None:
        self.running[block] -= 1
        merge(self._ends.setdefault(block, {}), clock)

    def issue(self, own: Issue, barrier: Position, doubt: Doubt | None) -> Iterator[KernelError]:
        """The `n`-th copies of the blocks to one place are one copy, whichever of their threads issue them."""
        place = own.blocks, own.target
        n = self._issued[place, own.access.thread.block] = self._issued.get((place, own.access.thread.block), 0) + 1
        self.visits.append((own.access, own.target.buffer.name, own.access.thread.block))  # The others write there.
        others = self._copies.setdefault((place, n), [])
        for other, other_barrier in others:
            if own.source != other.source:
                yield reports.unlike(own.access, other.access, "sources")
            if barrier != other_barrier:
                yield reports.unlike(own.access, other.access, "barriers")
            for issuer, owner in ((own, other), (other, own)):
                for earlier in owner.overwritten:
                    if not earlier.is_over(issuer.clock):
                        block = owner.access.thread.block
                        yield reports.multicast(issuer.access, earlier, own.target.buffer.name, block, doubt)
        others.append((own, barrier))
        if len(others) == len(own.blocks):
            del self._copies[place, n]

    def faults(self, doubt: Doubt | None) -> Iterator[KernelError]:
        """Those that show once the cluster has ended, or can go no further."""
        for (first, _), *rest in self._copies.values():
            issuers = {first.access.thread.block, *(issue.access.thread.block for issue, _ in rest)}
            if missing := [block for block in first.blocks if block not in issuers and not self.running.get(block)]:
                yield reports.lonely(first.access, first.target.buffer.name, missing[0])
        for access, name, block in self.visits:
            if not self.running.get(block) and not access.is_over(self._ends.get(block, {})):
                yield reports.outlived(access, name, block, doubt)
        for counter in self.barriers:
            if found := counter.overrun():
                yield reports.overrun(counter, *found)
