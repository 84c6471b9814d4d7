"""Vector clocks for threads, warps and their asynchronous work.

A clock has an entry for each thread or warp that it has heard of, and one for each queue of work that ends in order,
such as a thread's `wgmma` calls. Only a wait for that work raises the entry of a queue, and barriers pass it on.
"""

import enum
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tilax.backends.checker.places import Place
from tilax.errors import Location
from tilax.ir.ops import FenceKind, GpuCopyKind

Clock: TypeAlias = dict[int, int]
Moment: TypeAlias = tuple[int, int]  # An entry of a clock, and the least value that it has from then on.
Verb: TypeAlias = Literal["read", "write", "update"]
WorkKind: TypeAlias = GpuCopyKind | Literal["product", "tmem load", "tmem store"]

WARPS = 4
ENTRIES = 32  # For each thread or warp.
ORDERED = 16  # Added to a queue of work on TMEM, for a second entry that only `orders_tensor_core` passes on.


class Queue(enum.IntEnum):
    """The entries after an actor's own time."""

    COMMITTED = 1  # Its time, as of the last `commit_smem` that came after it.
    SENT = 2  # Groups of copies to GMEM that have read their sources.
    LANDED = 3
    FETCHED = 4
    WGMMA = 5
    TCGEN05 = 6
    TCGEN05_A = 7  # Products that have read their left operand.
    TMEM_LOAD = 8
    TMEM_STORE = 9


_QUEUE_OF: dict[WorkKind, Queue] = {
    "grouped fetch": Queue.FETCHED,
    "wgmma": Queue.WGMMA,
    "tcgen05": Queue.TCGEN05,
    "product": Queue.TCGEN05,
    "tmem load": Queue.TMEM_LOAD,
    "tmem store": Queue.TMEM_STORE,
}
# For each wait, the queue whose work it counts, and the entries that it raises.
_AWAITED: dict[str, tuple[Queue, tuple[int, ...]]] = {
    "wait_smem_to_gmem": (Queue.LANDED, (Queue.SENT, Queue.LANDED)),
    "wait_smem_to_gmem_read": (Queue.LANDED, (Queue.SENT,)),
    "wait_gmem_to_smem": (Queue.FETCHED, (Queue.FETCHED,)),
    "wgmma_wait": (Queue.WGMMA, (Queue.WGMMA,)),
    "wait_load_tmem": (Queue.TMEM_LOAD, (Queue.TMEM_LOAD, Queue.TMEM_LOAD + ORDERED)),
    "commit_tmem": (Queue.TMEM_STORE, (Queue.TMEM_STORE, Queue.TMEM_STORE + ORDERED)),
    "tcgen05 read": (Queue.TCGEN05, (Queue.TCGEN05_A, Queue.TCGEN05_A + ORDERED)),
    "tcgen05": (Queue.TCGEN05, (Queue.TCGEN05, Queue.TCGEN05 + ORDERED, Queue.TCGEN05_A, Queue.TCGEN05_A + ORDERED)),
}


def sees(clock: Clock, moment: Moment) -> bool:
    return clock.get(moment[0], 0) >= moment[1]


def merge(clock: Clock, other: Clock) -> None:
    for entry, time in other.items():
        if time > clock.get(entry, 0):
            clock[entry] = time


@dataclass(eq=False, slots=True)
class Work:
    """An asynchronous operation. "tcgen05" is a copy to TMEM here, and "product" is `tcgen05_mma`."""

    kind: WorkKind
    end: Moment | None  # None if it is in no queue, and arrives at a barrier.
    awaited: list[Moment] = field(default_factory=list)  # The waits for that arrival.
    arrival: str = ""  # Its barrier and phase, for reports.

    def is_over(self, clock: Clock) -> bool:
        return sees(clock, self.end) if self.end else any(sees(clock, wait) for wait in self.awaited)


@dataclass(eq=False)
class Thread:
    """What lasts from one `warp_map` to the next."""

    first_entry: int  # Its own entries come first, then those of each warp.
    index: int
    block: int
    cluster: object
    issued: dict[int, int] = field(default_factory=dict)  # How much each queue has been given.
    warps: list["Actor"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Access:
    verb: Verb
    loc: Location | None
    place: Place
    thread: Thread
    issue: Moment
    work: Work | None
    end: Moment | None  # None if only the arrival of its work tells.
    alias: str = ""  # The buffer that it names, if that is another one of a `RefUnion`.

    def is_over(self, clock: Clock) -> bool:
        if self.end:
            return clock.get(self.end[0], 0) >= self.end[1]
        return self.work is not None and self.work.is_over(clock)


class Actor:
    """A thread, or one of its warps. As on a GPU, a thread's work joins the queues of its first warp."""

    def __init__(self, thread: Thread, warp: int | None = None) -> None:
        self.thread = thread
        self.entry = thread.first_entry + ENTRIES * (0 if warp is None else 1 + warp)
        self.warps = range(WARPS) if warp is None else range(warp, warp + 1)
        self.clock: Clock = {self.entry: 1}
        self._queues = [thread.first_entry + ENTRIES * (1 + n) for n in self.warps]
        self._fenced: Clock = {}  # The clock at the latest "order_tensor_core".
        self._is_known = False  # Whether another may have heard of the present time.

    def now(self) -> Moment:
        if self._is_known:
            self.clock[self.entry] += 1
            self._is_known = False
        return self.entry, self.clock[self.entry]

    def publish(self) -> Clock:
        """The clock, for another to merge. Arrivals with nothing between them share a time."""
        self._is_known = True
        return dict(self.clock)

    def without_tensor_core(self, clock: Clock) -> Clock:
        """What a barrier that lacks `orders_tensor_core` passes on of `clock`."""
        return self._fenced | {entry: time for entry, time in clock.items() if entry % ENTRIES < ORDERED}

    def fork(self) -> list["Actor"]:
        thread = self.thread
        thread.warps = thread.warps or [Actor(thread, n) for n in range(WARPS)]
        clock = self.publish()
        for warp in thread.warps:
            merge(warp.clock, clock)
        return thread.warps

    def join(self) -> None:
        for warp in self.thread.warps:
            merge(self.clock, warp.publish())

    def issue(self, kind: WorkKind) -> Work:
        issued = self.thread.issued
        if kind == "send":  # It is in the open group, which is the next to be counted.
            entry = self._queues[0] + Queue.LANDED
            return Work(kind, (entry, issued.get(entry, 0) + 1))
        if kind not in _QUEUE_OF:
            return Work(kind, None)
        entry = self._queues[0] + _QUEUE_OF[kind]
        issued[entry] = issued.get(entry, 0) + 1
        return Work(kind, (entry, issued[entry]))

    def fence(self, kind: FenceKind, count: int) -> None:
        if kind == "commit_smem":
            own = {entry + Queue.COMMITTED: time for entry, time in self.publish().items() if entry % ENTRIES == 0}
            merge(self.clock, own)
        elif kind == "order_tensor_core":
            self._fenced = dict(self.clock)
        elif kind == "commit_group":
            for entry in (queues + Queue.LANDED for queues in self._queues):
                self.thread.issued[entry] = self.thread.issued.get(entry, 0) + 1
        else:
            merge(self.clock, self.ended(kind, count))

    def ended(self, wait: str, count: int = 0) -> Clock:
        """What a wait for all but the last `count` of this actor's work makes known."""
        counted, raised = _AWAITED[wait]
        return {
            queues + entry: ended
            for queues in self._queues
            if (ended := self.thread.issued.get(queues + counted, 0) - count) > 0
            for entry in raised
        }
