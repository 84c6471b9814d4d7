"""Checking one member's accesses and scopes: the rules about memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tilax.backends.checker import places
from tilax.backends.checker.gpu import overlays, reports
from tilax.backends.checker.gpu.clocks import Access, Actor, Queue, Verb, Work, WorkKind, sees
from tilax.backends.checker.gpu.clusters import Cluster, Issue, Position
from tilax.backends.checker.gpu.counters import Counter
from tilax.backends.checker.gpu.histories import History, conflict
from tilax.backends.checker.gpu.launch import Launch
from tilax.backends.checker.machine import Watcher
from tilax.backends.checker.places import Place
from tilax.backends.checker.shadow import UNWRITTEN
from tilax.backends.checker.undefined import Origin
from tilax.backends.checks import Response
from tilax.backends.interpreter import windows
from tilax.backends.interpreter.machine import Memory
from tilax.errors import KernelError, Location
from tilax.ir import Buffer, ops, traverse
from tilax.ir.numerics import Array

_IN_SMEM = ("smem", "barrier")


@dataclass
class _Leavings:
    """What a scope has left in the block's SMEM."""

    is_collective: bool
    histories: list[History] = field(default_factory=list)
    barriers: list[tuple[Buffer, dict[int, Counter]]] = field(default_factory=list)


class MemoryWatcher(Watcher):
    def __init__(self, memory: Memory, launch: Launch, rank: int) -> None:
        super().__init__(memory, launch.shadow, rank)
        self.launch = launch
        team = launch.shadow.kernel.team
        self.place = Place(team.name(rank) if team and team.devices > 1 else "")
        self.histories: dict[Buffer, History] = {}
        self.counters: dict[Buffer, dict[int, Counter]] = {}  # By offset, from their first use on.
        self.actor: Actor | None = None  # None outside the threads, where only the compiler's own ops run.
        self.cluster = Cluster()
        self.block = 0
        self.latest: Work | None = None
        self.collective: Issue | None = None  # The latest work, if it is a collective copy.
        self._copy_at_hand: ops.Copy | None = None
        self._private: set[Buffer] = set()
        self._left: list[_Leavings] = []
        self._races: list[tuple[Response, Callable[[], KernelError]]] = []

    def separate(self) -> None:
        """Turn a shallow copy of a member into a member of a team within it."""
        self.values, self.marks = dict(self.values), dict(self.marks)
        self.memory, self.memory_marks = dict(self.memory), dict(self.memory_marks)
        self.histories, self.counters = dict(self.histories), dict(self.counters)
        self._private, self._left, self._carried = set(), [], []

    def allocate(self, buffer: Buffer) -> None:
        self._private.add(buffer)
        if buffer.space in ("barrier", "semaphore") or buffer in self.shadow.roles.semaphores:
            self.counters[buffer] = {}
        elif buffer in self.shadow.roles.raced or buffer in self.launch.accumulators:
            self.histories[buffer] = History(buffer)
        if buffer.space == "scratch":  # An accumulator or a global, which start as zeros in this dialect.
            self.memory[buffer].fill(0)
            self.memory_marks[buffer].fill(0)

    def renew(self, op: ops.Renew) -> None:
        buffer, zero = op.buffer, np.zeros((), np.int32)
        if buffer.space in _IN_SMEM:
            self._check_left(op.loc, is_collective=True)
        is_scratch = buffer in self.shadow.roles.scratch
        contents = self.shadow.garbage(buffer.dtype) if is_scratch else np.zeros((), buffer.dtype)
        windows.write(self.memory[buffer], op.window, contents, self.values)
        if is_scratch:
            windows.write(self.memory_marks[buffer], op.window, zero + UNWRITTEN, self.values)
        if buffer in self.histories:
            windows.write(self.histories[buffer].numbers, op.window, zero, self.values)
        self._forget_counts(op)

    def _forget_counts(self, op: ops.Renew | ops.Access) -> None:
        if counters := self.counters.get(op.buffer):
            for offset in windows.locate(op.buffer.shape, op.window, self.values)[1].tolist():
                counters.pop(offset, None)

    # Accesses.

    def copy(self, op: ops.Copy) -> None:
        if self.actor is None or op.kind in ("async", "sync", "block"):
            self._moves_block = op.kind == "block"
        else:
            is_product = op.kind == "tcgen05" and _is_product(op)
            self.latest = self.actor.issue("product" if is_product else op.kind)
            self._copy_at_hand, self.collective = op, None
        self.run(op.body)
        self._copy_at_hand, self._moves_block = None, False

    def record(self, op: ops.Access) -> None:
        if not isinstance(op, ops.Load):
            self.launch.changes += 1
            self._forget_counts(op)
        actor, history = self.actor, self.histories.get(op.buffer)
        if actor is None or history is None:
            return
        access = self._describe(op, actor)
        numbers = windows.read(history.numbers, op.window, None, self.values)

        def elements(chosen: list[int]) -> str:
            return self._elements(op, np.isin(numbers, chosen))

        rivals = self._compare(history, numbers, access, elements)
        windows.write(history.numbers, op.window, history.after(numbers, access, actor.clock), self.values)
        if op.buffer.space == "smem" and (owner := self._owner(op)) != self.block:
            self.cluster.visits.append((access, op.buffer.name, owner))
        if isinstance(op, ops.Load):
            return
        if self._copy_at_hand and self._copy_at_hand.blocks:
            self._note_collective(self._copy_at_hand, op, access, rivals)
        for own, other in self.launch.overlaps.get(op.buffer, ()):
            offsets = overlays.overwritten(own, windows.locate(op.buffer.shape, op.window, self.values)[1], other)
            self._overwrite(other.buffer, offsets, replace(access, verb="write", alias=op.buffer.name))

    def _describe(self, op: ops.Access, actor: Actor) -> Access:
        verb: Verb = "read" if isinstance(op, ops.Load) else "write" if isinstance(op, ops.Store) else "update"
        copy, now, work = self._copy_at_hand, actor.now(), None
        if copy is not None:
            work = self.latest
        elif op.buffer.space == "tmem":
            kind: WorkKind = "tmem load" if verb == "read" else "tmem store"
            work = actor.issue(kind)
        if work and work.kind == "send" and verb == "read" and op.buffer.space != "smem":
            verb = "update"  # It begins a loop of compare-and-swap.
        end = work.end if work else now
        if copy and work and end:
            if work.kind == "send" and op.buffer.space == "smem":
                end = end[0] - Queue.LANDED + Queue.SENT, end[1]
            elif work.kind == "product" and op in self.launch.left_operands(copy):
                end = end[0] - Queue.TCGEN05 + Queue.TCGEN05_A, end[1]
        return Access(verb, op.loc or (copy or op).loc, self.place, actor.thread, now, work, end)

    def _compare(
        self, history: History, numbers: Array, access: Access, elements: Callable[[list[int]], str]
    ) -> list[Access]:
        """Report a race with any earlier access to these elements, and return those accesses."""
        assert self.actor is not None
        clock, rivals = self.actor.clock, history.rivals(numbers, access.verb)
        for earlier, chosen in rivals.items():
            if reason := conflict(earlier, access, clock, history.buffer):
                response = self.checks.copies if access.work or earlier.work else self.checks.races
                if response != "ignore":
                    facts = access, earlier, elements(chosen), reason, clock, self.launch.latest_doubt(clock)
                    self._races.append((response, functools.partial(reports.race, *facts)))
        if access.end is not None:  # Otherwise its arrival comes next, and the report names that barrier.
            self.report_races()
        return list(rivals)

    def report_races(self) -> None:
        while self._races:
            response, fault = self._races.pop(0)
            self.shadow.respond(response, fault())

    def _owner(self, op: ops.Access) -> int:
        owners = op.buffer.owners
        return windows.scalar(op.window.index[owners.index("block")], self.values) if "block" in owners else self.block

    def _note_collective(self, copy: ops.Copy, op: ops.Access, access: Access, overwritten: list[Access]) -> None:
        assert self.actor is not None
        *_, load = (x for x in traverse.walk(copy.body) if isinstance(x, ops.Load))
        self.collective = Issue(
            tuple(map(int, self.all(copy.blocks))),
            Position.of(load, self.values),
            Position.of(op, self.values),
            access,
            dict(self.actor.clock),
            overwritten,
        )

    def _overwrite(self, buffer: Buffer, offsets: Array, access: Access) -> None:
        """A write to one group of a `RefUnion` is a write of garbage to the others."""
        if not offsets.size or (history := self.histories.get(buffer)) is None:
            return
        numbers = history.numbers.reshape(-1)[offsets]
        self._compare(history, numbers, access, lambda some: places.elements(buffer, offsets[np.isin(numbers, some)]))
        history.numbers.reshape(-1)[offsets] = history.after(numbers, access, {})
        origin = Origin("stale", spoiled_by=access.loc)
        self.memory_marks[buffer].reshape(-1)[offsets] = self.shadow.mark(origin)

    # Scopes.

    def scope(self, op: ops.Scope) -> None:
        buffers = [buffer for buffer in op.buffers if buffer.space in _IN_SMEM]
        is_pipelines = not op.buffers  # A warp-specialised one, which has its SMEM for the whole kernel here.
        is_collective = is_pipelines or not self._private.issuperset(op.buffers)
        if op.is_entry:
            if buffers or is_pipelines:
                self._check_left(op.loc, is_collective)
        elif self.actor is not None and not (is_collective and self.actor.thread.index):
            histories = [self.histories[buffer] for buffer in buffers if buffer in self.histories]
            barriers = [(buffer, self.counters[buffer]) for buffer in buffers if buffer in self.counters]
            self._left.append(_Leavings(is_collective, histories, barriers))

    def _check_left(self, loc: Location | None, is_collective: bool) -> None:
        """The first thread answers for a collective scope, once all have met at the entry of the next."""
        if self.actor is None:
            return
        is_alone = self.cluster.threads == 1
        due = [left for left in self._left if is_collective or is_alone or not left.is_collective]
        self._left = [left for left in self._left if not any(left is x for x in due)]
        for left in due:
            for history in left.histories:
                numbers = history.numbers[self.block] if "block" in history.buffer.owners else history.numbers
                self.launch.report(
                    reports.left_running(self.place, loc, access, history.buffer.name, self.actor.clock)
                    for access in history.rivals(numbers, "write")
                    if access.work and sees(self.actor.clock, access.issue) and not access.is_over(self.actor.clock)
                )
            for buffer, counters in left.barriers:
                self.launch.report(
                    reports.left_barrier(self.place, loc, counter)
                    for offset, counter in counters.items()
                    if self.block_of(buffer, offset) == self.block and not counter.is_settled(self.actor.clock)
                )

    def block_of(self, buffer: Buffer, offset: int) -> int:
        return offset * buffer.shape[0] // buffer.size if buffer.owners == ("block",) else self.block


def _is_product(op: ops.Copy) -> bool:
    """Work that reads nothing is the part of a product that clears its accumulator."""
    kinds = {type(inner) for inner in traverse.walk(op.body)}
    return ops.Dot in kinds or ops.Load not in kinds
