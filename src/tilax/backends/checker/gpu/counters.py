"""The arrivals and waits at one barrier or semaphore, and what any schedule could have made of them.

A run pairs each wait with the arrivals that happened to come first. Afterwards, `doubts` finds the waits that other
arrivals could have satisfied, and works out what they are sure of, after Helmbold, McDowell and Wang's safe orderings.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilax.backends.checker.gpu.clocks import ENTRIES, Actor, Clock, Moment, Queue, Work, merge, sees
from tilax.backends.checker.places import Place
from tilax.errors import Location
from tilax.ir.ops import Barrier

WHOLE = 2  # A barrier counts halves of arrivals.


@dataclass(frozen=True, slots=True)
class Arrival:
    amount: int
    clock: Clock
    entry: int  # Of whoever made it.
    place: Place
    loc: Location | None
    copy: Work | None = None  # Whose landing it is.
    is_late: bool = False  # Whether it waits for the tensor core.

    def follows(self, other: "Arrival") -> bool:
        """Whether `other` has been made by the time that this one is."""
        if other.copy is not None:
            return other.copy is self.copy or other.copy.is_over(self.clock)
        queued = (Queue.TCGEN05, Queue.TCGEN05_A) if other.is_late else ()
        entries = [other.entry, *(entry for entry in other.clock if entry % ENTRIES in queued)]
        return all(self.clock.get(entry, 0) >= other.clock.get(entry, 0) for entry in entries)


@dataclass(frozen=True, slots=True)
class Wait:
    number: int  # Among all the waits of a run.
    moment: Moment
    needed: int  # Counted from the allocation.
    covered: int  # How many arrivals it took to get there.
    place: Place
    loc: Location | None


@dataclass(frozen=True, slots=True)
class Doubt:
    """All that a wait is sure of, whichever arrivals satisfy it."""

    clock: Clock
    copies: frozenset[int]  # The arrivals whose copies must have landed.
    wait: Wait = field(compare=False)
    counter: str = field(compare=False)
    barrier: Barrier | None = field(compare=False)
    rival: Arrival = field(compare=False)


class Counter:
    def __init__(self, name: str, barrier: Barrier | None) -> None:
        self.name, self.barrier = name, barrier
        self.arrivals: list[Arrival] = []
        self.waits: list[Wait] = []
        self.total = 0
        self.phase = WHOLE * barrier.arrivals if barrier else 0  # What each adds to the total.
        self.awaited: dict[tuple[int, int], int] = {}  # How many phases, by thread and warp.
        self.tested: dict[int, int] = {}  # The total that each actor last polled for.
        self._totals: list[int] = []  # After each arrival.
        self._merged: dict[int, int] = {}  # How many arrivals each actor has heard of here.
        self._taken = 0
        self._takers: dict[int, list[tuple[int, int]]] = {}  # When each actor took from a semaphore, and how much.

    def is_settled(self, clock: Clock) -> bool:
        """Whether every arrival that this clock has heard of is part of a phase that someone has awaited."""
        if self.barrier is None or not self.barrier.is_users:
            return True
        rest = self.arrivals[self.covering(self.phase * max(self.awaited.values(), default=0)) :]
        return not any(sees(clock, (arrival.entry, arrival.clock[arrival.entry])) for arrival in rest)

    def describe_phase(self) -> str:
        """That of the next arrival."""
        return f"phase {self.total // self.phase} of {self.name} (num_arrivals={self.phase // WHOLE})"

    def arrive(self, arrival: Arrival) -> None:
        if arrival.amount < 0:
            self.take((arrival.entry, arrival.clock[arrival.entry]), -arrival.amount)
        elif arrival.amount:
            self.total += arrival.amount
            self.arrivals.append(arrival)
            self._totals.append(self.total)

    def take(self, moment: Moment, amount: int) -> None:
        if amount:
            self._taken += amount
            self._takers.setdefault(moment[0], []).append((moment[1], amount))

    def needed_by(self, actor: Actor, count: int) -> int:
        """The total that a wait for `count` on a semaphore is sure of. Only what was taken before it adds."""
        needed = self._taken + count
        if self._takers.keys() <= {actor.entry}:
            return needed
        clock = dict(actor.clock)
        for arrival in self.arrivals[self._merged.get(actor.entry, 0) : self.covering(needed)]:
            merge(clock, arrival.clock)
        for entry, taken in self._takers.items():
            needed -= sum(amount for _, amount in taken[bisect.bisect_left(taken, (clock.get(entry, 0) + 1, 0)) :])
        return needed

    def covering(self, needed: int) -> int:
        return min(bisect.bisect_left(self._totals, needed) + 1, len(self.arrivals)) if needed > 0 else 0

    def is_known(self, actor: Actor, needed: int) -> bool:
        """Whether the actor can tell, without waiting, that the total has been reached."""
        own = Arrival(0, actor.clock, actor.entry, Place(), None)
        return all(map(own.follows, self.arrivals[self._merged.get(actor.entry, 0) : self.covering(needed)]))

    def wait(self, actor: Actor, wait: Wait, doubt: Doubt | None) -> None:
        self.waits.append(wait)
        first = self._merged.get(actor.entry, 0)
        if doubt is None:
            self._merged[actor.entry] = max(first, wait.covered)
            for arrival in self.arrivals[first : wait.covered]:
                merge(actor.clock, arrival.clock)
        else:
            merge(actor.clock, doubt.clock)
        for n in range(first, wait.covered):
            if (copy := self.arrivals[n].copy) is not None and (doubt is None or n in doubt.copies):
                copy.awaited.append(wait.moment)

    def overrun(self) -> tuple[Wait, Arrival] | None:
        """A wait for a phase, and an arrival that can complete the next phase before it."""
        by_actor: dict[int, list[Wait]] = defaultdict(list)
        for wait in self.waits:
            by_actor[wait.moment[0]].append(wait)
        for entry, waits in by_actor.items():
            heard = sorted((arrival.clock.get(entry, 0), n) for n, arrival in enumerate(self.arrivals))
            totals = [0, *itertools.accumulate(self.arrivals[n].amount for _, n in heard)]
            for wait in waits:
                if totals[bisect.bisect_left(heard, (wait.moment[1], 0))] >= wait.needed + self.phase:
                    return wait, self.arrivals[heard[bisect.bisect_left(totals, wait.needed + self.phase) - 1][1]]
        return None

    def doubts(self) -> Iterator[Doubt]:
        waits = sorted(self.waits, key=lambda wait: wait.covered)
        ends = [wait.covered for wait in waits]
        rivals: dict[int, list[int]] = defaultdict(list)
        behind: dict[tuple[int, bool], int] = {}  # How many of the first arrivals an actor's latest one follows.
        for n, arrival in enumerate(self.arrivals):
            known = behind.get((arrival.entry, arrival.is_late), 0)
            while known < n and arrival.follows(self.arrivals[known]):
                known += 1
            behind[arrival.entry, arrival.is_late] = known
            for wait in waits[bisect.bisect_right(ends, known) : bisect.bisect_right(ends, n)]:
                if not sees(arrival.clock, wait.moment):
                    rivals[wait.number].append(n)
        found: dict[tuple[int, ...], tuple[Clock, frozenset[int]] | None] = {}
        for wait in waits:
            has_surplus = wait.covered > 1 and self._totals[wait.covered - 1] > wait.needed
            if wait.number in rivals or has_surplus:
                key = (wait.needed, *rivals[wait.number])
                if key not in found:
                    found[key] = self._sure_of(wait, rivals[wait.number])
                if sure := found[key]:
                    rival = self.arrivals[(rivals[wait.number] or [wait.covered - 1])[0]]
                    yield Doubt(*sure, wait, self.name, self.barrier, rival)

    def _sure_of(self, wait: Wait, rivals: list[int]) -> tuple[Clock, frozenset[int]] | None:
        """What every set of arrivals that is large enough knows, unless that is all that the wait's own did."""
        own = self.arrivals[: wait.covered]
        candidates = own + [self.arrivals[n] for n in rivals]
        assumed: Clock = {}
        for arrival in own:
            merge(assumed, arrival.clock)
        clock = {}
        for entry, time in assumed.items():
            times = sorted((arrival.clock.get(entry, 0), arrival.amount) for arrival in candidates)
            totals = list(itertools.accumulate(amount for _, amount in times))
            clock[entry] = min(time, times[bisect.bisect_left(totals, wait.needed)][0])
        copies = {n for n, arrival in enumerate(own) if arrival.copy is not None}
        landed = {n for n in copies if sum(x.amount for x in candidates if not x.follows(own[n])) < wait.needed}
        return None if (clock, landed) == (assumed, copies) else (clock, frozenset(landed))
