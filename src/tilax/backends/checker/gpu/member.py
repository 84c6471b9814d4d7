"""One member of a GPU kernel's teams, as a coroutine that stops at its waits."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilax.backends.checker import places
from tilax.backends.checker.gpu import reports
from tilax.backends.checker.gpu.clocks import Actor
from tilax.backends.checker.gpu.clusters import Cluster, Position
from tilax.backends.checker.gpu.counters import WHOLE, Arrival, Counter, Wait
from tilax.backends.checker.gpu.memory import MemoryWatcher
from tilax.backends.checker.gpu.turns import PAUSE, Obstacle, Turns, Waiter, together
from tilax.backends.checker.places import Place
from tilax.backends.interpreter import windows
from tilax.errors import KernelError
from tilax.ir import Block, Op, dtypes, ops, traverse
from tilax.ir.numerics import Array

# A loop that polls and also changes something, such as a count of its tries, may be about to give up. It is taken to be
# stuck after this many tries in which no one has arrived, signalled or got past a wait.
MOST_IDLE_POLLS = 10_000

Results = Generator[Obstacle, None, list[Array]]


class Member(MemoryWatcher):
    _polls = 0
    _polled: Callable[[], str] = str  # Says what the latest poll was for.

    # Control.

    def perform(self, block: Block, arguments: Sequence[Array] = ()) -> Results:
        """`run`, for a block that may have to stop."""
        self.receive(block.params)
        self.values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            if isinstance(op, ops.For | ops.While | ops.If):
                results = (yield from self._control(op)) if op in self.launch.stopping else self.control(op)
                self.values.update(zip(op.results, results, strict=True))
            elif op in self.launch.stopping:
                yield from self._stop_at(op)
            else:
                self.execute(op)
        self.hand_on(block.yields)
        return self.all(block.yields)

    def _control(self, op: ops.For | ops.While | ops.If) -> Results:
        self.enter(op)
        if isinstance(op, ops.If):
            results = yield from self.perform(op.then if self.values[op.condition] else op.otherwise)
        elif isinstance(op, ops.While):
            results = yield from self._repeat(op)
        else:
            results = self.all(op.inits)
            for count in self.counts(op):
                results = yield from self.perform(op.body, [np.array(count, dtypes.INDEX), *results])
        self.leave(op)
        return results

    def _repeat(self, op: ops.While) -> Results:
        launch, again, carried = self.launch, self.values[op.condition], self.all(op.inits)
        while again:
            before, changes, polls = carried, launch.changes, self._polls
            again, *carried = yield from self.perform(op.body, carried)
            has_polled = self._polls != polls
            launch.idle_polls += has_polled
            is_same = launch.changes == changes and all(map(np.array_equal, before, carried))
            if again and (is_same or (has_polled and launch.idle_polls > MOST_IDLE_POLLS)):
                yield self._stuck(op, has_polled, is_same)
        return carried

    def _stuck(self, op: ops.While, has_polled: bool, is_same: bool) -> Obstacle:
        """If the last trip changed nothing, the next would do the same, until someone else does change something."""
        launch, changes = self.launch, self.launch.changes

        def is_cleared() -> bool:
            return launch.changes != changes if is_same else launch.idle_polls <= MOST_IDLE_POLLS

        def waiters() -> list[Waiter]:
            deed = f"polls in a loop for {self._polled()}" if has_polled else "repeats a loop in which nothing changes"
            return [Waiter(f"{self.place} {deed}:", op.loc)]

        return Obstacle(is_cleared, waiters)

    def _stop_at(self, op: Op) -> Turns:
        match op:
            case ops.Team():
                yield from self._team(op)
            case ops.Await():
                if op.result is not None:
                    self.values[op.result] = np.array(True)
                    yield PAUSE
                for counter, _ in self._counters_at(op):
                    yield from self._await(op, counter)
            case ops.Wait():
                if op.name:  # One without only lets the others run, as every poll does here.
                    for counter, offset in self._counters_at(op):
                        yield from self._wait(op, counter, self.memory[op.buffer].reshape(-1)[offset : offset + 1])
            case ops.Load():
                yield PAUSE
                self._read_semaphore(op)
            case _:
                self.execute(op)

    def execute(self, op: Op) -> None:
        if isinstance(op, ops.PURE):
            super().execute(op)
            return
        match op:
            case ops.Arrive():
                self._arrive(op)
            case ops.Signal():
                self._signal(op)
            case ops.Fence() if self.actor:
                self.actor.fence(op.kind, op.count)
            case ops.Scope():
                self.scope(op)
            case ops.Renew():
                self.renew(op)
            case ops.Overlay():
                pass
            case ops.Print() | ops.HostCall() | ops.GridStep():
                self.launch.changes += isinstance(op, ops.HostCall)
                results = self.launch.once(lambda: self._effect(op))
                self.values.update(zip(traverse.results(op), results, strict=True))
            case _:
                super().execute(op)
                if isinstance(op, ops.Allocate):
                    self.allocate(op.buffer)

    def _effect(self, op: Op) -> list[Array]:
        super().execute(op)
        return self.all(traverse.results(op))

    def locate_fault(self, fault: KernelError) -> None:
        fault.args = (f"{fault}\nThis happened in {self.place}.",)

    # Teams.

    def _team(self, op: ops.Team) -> Turns:
        is_cluster = op.level == "block" or (op.level == "thread" and self.cluster not in self.launch.clusters)
        if is_cluster:
            threads = next(x.size for x in traverse.walk(op) if isinstance(x, ops.Team) and x.level == "thread")
            blocks = op.size if op.level == "block" else 1
            self.cluster = Cluster(threads, dict.fromkeys(range(blocks), threads))
            self.launch.clusters.append(self.cluster)
        warps = self.actor.fork() if self.actor else []
        yield from together([self._member(op, n, warps) for n in range(op.size)])
        if self.actor:
            self.actor.join()
        if is_cluster:
            self.launch.end_cluster(self.cluster)

    def _member(self, op: ops.Team, index: int, warps: list[Actor]) -> Turns:
        member = copy.copy(self)
        member.separate()
        member.place = self._place_of(op, index)
        if op.level == "block":
            member.block = index
        elif op.level == "thread":
            member.actor = Actor(self.launch.new_thread(index, self.block, self.cluster))
        elif op.level == "warp":
            member.actor = warps[index]
        yield from member.perform(op.body, [np.array(index, dtypes.INT32)])
        if op.level == "thread" and member.actor:
            self.cluster.end_thread(self.block, member.actor.clock)

    def _place_of(self, op: ops.Team, index: int) -> Place:
        place = self.place
        if op.level in ("vmap", "grid"):
            axis = None if op.level == "vmap" else sum(axis is not None for axis, _ in place.steps)
            return replace(place, steps=(*place.steps, (axis, index)))
        return Place(f"{op.level} {index}" + f" of {place}" * bool(place.member or place.steps))

    # Barriers and semaphores.

    def _counters_at(
        self, op: ops.Arrive | ops.Await | ops.Signal | ops.Wait | ops.Load
    ) -> Iterator[tuple[Counter, int]]:
        """Those of the active lanes, with their offsets."""
        buffer, barrier = op.buffer, getattr(op, "barrier", None)
        counters = self.counters[buffer]
        for offset in windows.locate(buffer.shape, op.window, self.values)[1].tolist():
            if offset not in counters:
                named = replace(buffer, name=barrier.name) if barrier else buffer
                name = places.elements(named, np.array([offset])).removesuffix("[...]")
                counters[offset] = counter = Counter(name, barrier)
                if barrier is None:  # It may hold a count from an earlier kernel.
                    count = int(self.memory[buffer].flat[offset])
                    counter.arrive(Arrival(count, {0: 0}, 0, Place("an earlier kernel"), None))
                    self.launch.semaphores.append(counter)
                elif barrier.is_users:
                    self.cluster.barriers.append(counter)
            yield counters[offset], offset

    def _arrive(self, op: ops.Arrive) -> None:
        actor, launch = self.actor, self.launch
        assert actor is not None
        if op.cause == "landed" and (issue := self.collective):
            self.collective = None
            launch.report(self.cluster.issue(issue, Position.of(op, self.values), launch.latest_doubt()))
        for counter, offset in self._counters_at(op):
            clock, is_late = actor.publish(), op.cause in ("tcgen05", "tcgen05 read")
            if op.cause and is_late:
                clock |= actor.ended(op.cause)
            if op.barrier.is_users and not op.barrier.orders_tensor_core:
                clock = actor.without_tensor_core(clock)
            if landing := self.latest if op.cause == "landed" else None:
                landing.arrival = counter.describe_phase()
            counter.arrive(
                Arrival(1 if op.is_half else WHOLE, clock, actor.entry, self.place, op.loc, landing, is_late)
            )
            if op.is_half and (block := self.block_of(op.buffer, offset)) != self.block:
                self.cluster.leaders[op.buffer, self.block] = block
            launch.advance()
        self.report_races()

    def _await(self, op: ops.Await, counter: Counter) -> Turns:
        assert self.actor is not None
        warps = [(self.actor.thread.first_entry, warp) for warp in self.actor.warps]
        phases = sorted({counter.awaited.get(warp, 0) for warp in warps})
        needed = (phases[-1] + 1) * counter.phase

        def describe() -> str:
            leader = None if counter.total else self.cluster.leaders.get((op.buffer, self.block))
            return reports.awaited(counter, phases[-1], leader)

        if op.result is not None and not self._test(counter, needed):
            self.values[op.result] = np.array(False)
            self._polls, self._polled = self._polls + 1, describe
            return
        yield from self._block(op, lambda: counter.total >= needed, describe)
        for phase in phases:
            self._learn(op, counter, (phase + 1) * counter.phase)
        for warp in warps:
            counter.awaited[warp] = counter.awaited.get(warp, 0) + 1
        self.launch.advance()

    def _test(self, counter: Counter, needed: int) -> bool:
        """A first test fails wherever it could, so that a kernel which trusts to luck is caught under any schedule."""
        actor = self.actor
        assert actor is not None
        is_first = counter.tested.get(actor.entry) != needed
        counter.tested[actor.entry] = needed
        if counter.total < needed:
            return False
        if is_first and not self.launch.once(lambda: counter.is_known(actor, needed)):
            self.launch.changes += 1
            return False
        return True

    def _block(self, op: Op, is_cleared: Callable[[], bool], describe: Callable[[], str]) -> Turns:
        if not is_cleared():
            yield Obstacle(is_cleared, lambda: [Waiter(f"{self.place} waits for {describe()}:", op.loc)])

    def _learn(self, op: Op, counter: Counter, needed: int) -> None:
        if self.actor is not None:
            launch = self.launch
            wait = Wait(launch.waits, self.actor.now(), needed, counter.covering(needed), self.place, op.loc)
            counter.wait(self.actor, wait, launch.findings.doubts.get(wait.number))
            launch.waits += 1

    def _signal(self, op: ops.Signal) -> None:
        amount = self.values[op.amount]
        for counter, offset in self._counters_at(op):
            clock, entry = (self.actor.publish(), self.actor.entry) if self.actor else ({0: 0}, 0)
            counter.arrive(Arrival(int(amount), clock, entry, self.place, op.loc))
            self.memory[op.buffer].reshape(-1)[offset : offset + 1] += amount
            self.launch.advance()

    def _wait(self, op: ops.Wait, counter: Counter, count: Array) -> Turns:
        needed, taken = int(self.values[op.needed]), self.values[op.taken]
        yield from self._block(
            op,
            lambda: not (count.item() - needed) & 2**31,  # Counts wrap.
            lambda: f"a count of {needed} on {counter.name}, which holds {count.item()}",
        )
        count -= taken
        if self.actor is not None:
            self._learn(op, counter, counter.needed_by(self.actor, needed))
            counter.take(self.actor.now(), int(taken))
        if needed > 0:
            self.launch.advance()

    def _read_semaphore(self, op: ops.Load) -> None:
        """To see a count is to have waited for it."""
        self.execute(op)
        counts = {counter: int(self.memory[op.buffer].flat[offset]) for counter, offset in self._counters_at(op)}
        for counter, count in counts.items():
            if self.actor is not None and count > 0:
                self._learn(op, counter, counter.needed_by(self.actor, count))
        self._polls += 1
        self._polled = lambda: ", and ".join(f"{x.name}, which holds {count}" for x, count in counts.items())
