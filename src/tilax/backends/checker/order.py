"""Which earlier accesses are sure to have happened before the present one.

Accesses are numbered as they run. Those of a member's earlier steps along an open parallel axis are a range of numbers.
Those of another member are ordered by a vector clock, which signals carry. Those of a copy are ordered by its wait.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from tilax.backends.checker.places import Place
from tilax.errors import Location
from tilax.ir.ops import CopyEnd


@dataclass(eq=False, slots=True)
class InFlight:
    """An asynchronous copy, with the member and the time of each wait for its end, or for the end of its reads."""

    landed: list[tuple[int, int]] = field(default_factory=list)
    sent: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Event:
    verb: Literal["read", "write", "update"]  # The last is atomic.
    loc: Location | None
    place: Place
    rank: int
    copy: InFlight | None


@dataclass(slots=True)
class ParallelLoop:
    axis: int | None  # None for a vmap.
    began: int
    step_began: int
    has_acquired: bool = False  # Whether this step may hold a lock, or have seen another's flag.


@dataclass(slots=True)
class _Signal:
    amount: int
    clock: dict[int, int]
    ends: list[tuple[int, int]] | None  # Of a copy.


class EventLog:
    """What the members of a team share."""

    def __init__(self) -> None:
        self.events = [Event("read", None, Place(), 0, None)]  # Number 0 stands for no access.
        self.signals: dict[Hashable, deque[_Signal]] = {}

    @property
    def now(self) -> int:
        return len(self.events)


class Timeline:
    """What one member knows."""

    def __init__(self, history: EventLog, rank: int) -> None:
        self.history, self.rank = history, rank
        self.clock: dict[int, int] = {}  # For each other member, the time before which its events are seen.
        self.loops: list[ParallelLoop] = []
        self.copy: InFlight | None = None  # The one that is making accesses.
        self._latest = InFlight()
        self._has_acquired = False

    def begin_copy(self) -> None:
        self.copy = self._latest = InFlight()

    def signal(self, semaphore: Hashable, amount: int, meaning: CopyEnd | None) -> None:
        ends = {"landed": self._latest.landed, "sent": self._latest.sent, None: None}[meaning]
        signal = _Signal(amount, {**self.clock, self.rank: self.history.now}, ends)
        self.history.signals.setdefault(semaphore, deque()).append(signal)

    def wait(self, semaphore: Hashable, needed: int, taken: int) -> None:
        """Signals are taken in the order in which they came."""
        queue, time = self.history.signals.get(semaphore, deque()), self.history.now
        self.history.events.append(self.history.events[0])  # Sets what follows apart from an earlier signal.
        for signal in queue:
            if needed <= 0 < signal.amount:
                break
            needed -= signal.amount
            for rank, seen in signal.clock.items():
                self.clock[rank] = max(seen, self.clock.get(rank, 0))
            if signal.ends is not None and needed >= 0:
                signal.ends.append((self.rank, time))
        while queue and queue[0].amount <= taken:
            taken -= queue.popleft().amount
        if queue:
            queue[0].amount -= taken

    def acquire(self) -> None:
        """The kernel orders its programs itself from here on, in a way that the checker does not follow."""
        self._has_acquired = True
        for loop in self.loops:
            loop.has_acquired = True

    def conflict(self, number: int) -> ParallelLoop | Literal["copy", "member"] | None:
        """What lets access `number` run at the same time as the present one."""
        event = self.history.events[number]
        if (copy := event.copy) is not None and copy is not self.copy:
            ends = copy.landed + copy.sent if event.verb == "read" else copy.landed
            if not any(self._sees(*end) for end in ends):
                return "copy"
        elif not (self._sees(event.rank, number) or self._has_acquired):
            return "member"
        for loop in self.loops if event.rank == self.rank else ():
            if loop.began <= number < loop.step_began and not loop.has_acquired:
                return loop
        return None

    def _sees(self, rank: int, time: int) -> bool:
        return rank == self.rank or time < self.clock.get(rank, 0)
