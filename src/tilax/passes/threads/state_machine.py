"""Coroutine lowering: members that wait for each other become state machines, and one loop gives each its turns.

    fork                                  while (someone signalled in the last round)
    thread 0: A; wait @s; B         =>      if %at0 == 0: A; %at0 = 1
    thread 1: C; signal @s                  if %at0 == 1 and @s is ready: B; thread 0 has finished
                                            if thread 1 has not finished: C; add to @s

A turn lasts until a wait that is not ready, so this is one of the team's legal schedules, and a fair one. Each block of
code that holds a wait has a resume point, so loops and branches stay structured. A round with no signal is a deadlock.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilax.analysis.effects import facts_of
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, rewrite
from tilax.passes.threads import deadlock
from tilax.passes.threads.count_phases import is_pause
from tilax.passes.threads.frames import Frames
from tilax.passes.threads.in_turn import is_shared
from tilax.passes.threads.members import Root, Seat, blocks_until, in_order, replace_roots

MOST_IDLE_ROUNDS = 2**20  # In which members only poll, in loops with no bound.
_MOST_TURNS = 2**14  # Of one block in a round, since its threads may signal each other while they poll for another.
_ONE = Window((), ())


def take_turns(kernel: Kernel, *, may_deadlock: bool) -> Kernel:
    def change(b: Builder, root: Root) -> Replacement:
        remark("missed", deadlock.TAKING_TURNS, next(filter(_is_wait, traverse.walk(root.op)), root.op).loc)
        b.ops += _Machine(kernel, root.op).build(may_deadlock)
        return ()

    return replace_roots(kernel, change)


def _is_wait(op: Op) -> bool:
    return isinstance(op, ops.Wait)


def _waits(op: Op) -> bool:
    return any(map(_is_wait, traverse.walk(op)))


@dataclass(frozen=True)
class _Place:
    seat: Seat = ()
    repeats: bool = False  # Whether a loop lies around.
    may_spin: bool = False  # Whether a `While` does.

    @property
    def teams(self) -> list[ops.Team]:
        return [crew for crew, _ in self.seat if isinstance(crew, ops.Team)]


class _Machine(Builder):
    """Each `_resume` method emits a turn of an op or a block that waits, and returns whether that has finished."""

    def __init__(self, kernel: Kernel, root: Op) -> None:
        super().__init__(root.loc)
        self.kernel, self.facts = kernel, facts_of(kernel.body)
        self.root = rewrite(Block(ops=(root,)), _without_idle_forks)
        self.frames = Frames(ops.Fork("", (self.root,)), self.facts.definitions, kernel.read_only)
        self.moved, self.polled = (self._flag(name, _Place()) for name in ("moved", "polled"))
        self.waiters = deadlock.Waiters(self, self.frames, sum(map(_is_wait, traverse.walk(root))))
        self._has_peers = kernel.team is not None and kernel.team.signals is not None
        self._passed: list[Value] = []  # The parameters and results of the ops that wait, which no op defines any more.

    def build(self, may_deadlock: bool) -> list[Op]:
        def rounds() -> None:
            rest = self._start_together(self.root, _Place())
            true, zero = self.constant(True, dtypes.BOOL), self.constant(0, dtypes.INT32)
            is_done, _ = self.loop_while(true, functools.partial(self._round, rest), [true, zero])
            self.waiters.report(is_done, names_waiters=may_deadlock)

        code = self.frames.finish(self.block((), rounds), self._passed)
        return [*self.frames.allocations, *traverse.clone(code).ops]  # Two loops may define one member's index.

    def _round(self, root: Block, _: Value, idle: Value) -> list[Value]:
        for flag in self.moved, self.polled:
            self._set(flag, False)
        self.waiters.begin_round()
        seen = self._signals_seen()
        is_done = self._resume(root, _Place(), lambda _: None)
        moved, polled = self.load(self.moved), self.load(self.polled)
        idle = self.select(moved, self.constant(0, dtypes.INT32), self.apply("add", idle, 1))
        goes_on = self.apply("or", moved, self.apply("and", polled, self.apply("lt", idle, MOST_IDLE_ROUNDS)))
        if seen:  # Only the runtime can tell that the other devices are stuck too.
            is_idle = self.apply("not", self.apply("or", moved, is_done))
            self.branch(is_idle, lambda: self.waiters.sleep(*self._all_signals(self), seen, polled))
            goes_on = self.constant(True, dtypes.BOOL)
        return [self.apply("and", goes_on, self.apply("not", is_done)), is_done, idle]

    # Blocks.

    def _start_together(self, block: Block, place: _Place) -> Block:
        """Run what the members of a grid do before they first count, as a parallel loop. Returns the rest."""
        first = next((n for n, op in enumerate(block.ops) if any(map(_counts, traverse.walk(op)))), len(block.ops))
        self._run(block.ops[:first], block.ops[first:], place, {})
        remaining = list(block.ops[first:])
        if remaining and isinstance(team := remaining[0], ops.Team):
            inside = replace(place, seat=(*place.seat, (team, 0)))

            def member() -> None:
                remaining[0] = replace(team, body=self._start_together(team.body, inside))

            self._each(team, member, Order.DECLARED)
        return replace(block, ops=tuple(remaining))

    def _resume(self, block: Block, place: _Place, finish: Callable[[list[Value]], object]) -> Value:
        """`finish` takes what the block yields. The resume point is 0 before the block begins, and after it ends."""
        stops = [n for n, op in enumerate(block.ops) if _waits(op)]
        point = self.frames.variable("resume point", (), dtypes.INT32, place.teams)

        def stretch(k: int) -> None:
            start, end = [-1, *stops][k] + 1, [*stops, len(block.ops)][k]
            at_hand: dict[Value, Value] = {}
            self._run(block.ops[start:end], block.ops[end:], place, at_hand)
            if k < len(stops):
                self._begin(block.ops[end], at_hand)
            else:
                finish([self.frames.restore(self, x, at_hand) for x in block.yields])
            self._set(point, (k + 1) % (len(stops) + 1))

        def attempt(k: int) -> None:
            self.branch(self._resume_op(block.ops[stops[k - 1]], place), functools.partial(stretch, k))

        for k in range(len(stops) + 1):
            self.branch(self.apply("eq", self.load(point), k), functools.partial(attempt if k else stretch, k))
        return self.apply("eq", self.load(point), 0)

    def _run(self, stretch: Sequence[Op], later: Sequence[Op], place: _Place, at_hand: dict[Value, Value]) -> None:
        """Emit ops that never wait. Scratch that `later` ops use must outlast the turn."""
        lasting = {op.buffer for x in later for op in traverse.walk(x) if isinstance(op, ops.WINDOWED)}
        for op in stretch:
            if isinstance(op, ops.Allocate) and op.buffer in lasting:
                self.frames.keep(op, place.teams)
                if op.zeroed and place.repeats:
                    self.store(op.buffer, None, self.constant(0, op.buffer.dtype))
                continue
            restored = {x: self.frames.restore(self, x, at_hand) for x in traverse.free_values(op)}
            self.ops += rewrite(traverse.substitute(Block(ops=(op,)), restored), self._signal).ops
            at_hand.update((x, x) for x in traverse.results(op))

    # The ops that wait.

    def _begin(self, op: Op, at_hand: dict[Value, Value]) -> None:
        """Fill the slots that the turns of `op` use."""
        restore = functools.partial(self.frames.restore, self, at_hand=at_hand)
        self._passed += traverse.results(op)
        if isinstance(op, ops.For | ops.While):
            self._passed += op.body.params
            for carry in op.carries:
                self.frames.share_slot(carry.result, carry.param)
            self._save(op.carried, list(map(restore, op.inits)))
        if isinstance(op, ops.For):
            lower = op.lower.substitute(lambda x: restore(x) if isinstance(x, Value) else x)
            self._save([op.counter], [self.index(lower)])
            self.frames.bound(op.counter, *self.facts.range_of(op.counter))

    def _resume_op(self, op: Op, place: _Place) -> Value:
        with self.at(op.loc):
            match op:
                case ops.Wait() if is_pause(op):
                    return self._pause(op, place)
                case ops.Wait() if place.teams and is_shared(self.kernel, op):
                    return self._wait_in_step(op, place)
                case ops.Wait():
                    return self._wait(op, place)
                case ops.If():
                    save = functools.partial(self._save, op.results)
                    sides = [functools.partial(self._side, x, place, save) for x in traverse.blocks(op)]
                    return self.branch(self.frames.restore(self, op.condition, {}), *sides)[0]
                case ops.For():
                    return self._for(op, replace(place, repeats=True))
                case ops.While():
                    return self._while(op, replace(place, repeats=True, may_spin=True))
            assert isinstance(op, ops.Fork | ops.Team)
            return self._members(op, place)

    def _side(self, block: Block, place: _Place, finish: Callable[[list[Value]], object]) -> list[Value]:
        return [self._resume(block, place, finish)]

    def _for(self, op: ops.For, place: _Place) -> Value:
        counter = self.frames.slot(op.counter)
        upper = op.upper.substitute(lambda x: self.frames.restore(self, x, {}) if isinstance(x, Value) else x)

        def is_left() -> Value:
            return self.holds(upper - 1 - self.load(counter))

        def advance(following: list[Value]) -> None:
            self._save(op.body.params, [self.apply("add", self.load(counter), 1), *following])

        self.loop_while(is_left(), lambda: [self.apply("and", self._resume(op.body, place, advance), is_left())])
        return self.apply("not", is_left())

    def _while(self, op: ops.While, place: _Place) -> Value:
        has_begun, again = (self._flag(name, place) for name in ("begun", "again"))
        first = self.frames.restore(self, op.condition, {})
        self.store(again, None, self.apply("or", self.load(has_begun), first))

        def advance(yielded: list[Value]) -> None:
            self.store(again, None, yielded[0])
            self._save(op.carried, yielded[1:])

        def turn() -> list[Value]:
            return [self.apply("and", self._resume(op.body, place, advance), self.load(again))]

        self.loop_while(self.load(again), turn)
        self.store(has_begun, None, self.load(again))
        return self.apply("not", self.load(again))

    def _members(self, op: ops.Fork | ops.Team, place: _Place) -> Value:
        all_done, flags = self._flag("joined", place), list[Buffer]()
        self._set(all_done, True)
        keeps_step = isinstance(op, ops.Team) and _is_innermost(op) and self._has_peers

        def member(n: int, block: Block) -> None:
            inside = replace(place, seat=(*place.seat, (op, n)))
            flags.append(done := self._flag("finished", inside))

            def turn() -> None:
                resume = functools.partial(self._resume, block, inside, lambda _: None)
                self.store(done, None, has_finished := self._to_a_halt(resume) if keeps_step else resume())
                self.store(all_done, None, self.apply("and", self.load(all_done), has_finished))

            self.branch(self.apply("not", self.load(done)), turn)

        if isinstance(op, ops.Team):  # No loop lies around it, so its flags need no clearing.
            self._each(op, lambda: member(0, op.body), Order.SEQUENTIAL)
            return self.load(all_done)
        for n, block in enumerate(op.members):
            if block.ops:
                member(n, block)
        self.branch(self.load(all_done), lambda: self._clear(flags))
        return self.load(all_done)

    def _each(self, team: ops.Team, member: Callable[[], None], order: Order) -> None:
        def step(counter: Value) -> None:
            self.emit(ops.Index(team.body.params[0], Affine.of(counter)))
            member()

        self.loop(0, team.size, step, order=order)

    def _wait(self, op: ops.Wait, place: _Place) -> Value:
        at_hand: dict[Value, Value] = {}
        wait = traverse.map_operands(op, lambda x: self.frames.restore(self, x, at_hand))
        is_remote = is_shared(self.kernel, op)
        count = self.load(wait.buffer, wait.window, volatile=is_remote)
        is_ready = self.apply("le", 0, self.apply("sub", count, wait.needed))

        def take() -> None:
            if is_remote:
                self.emit(wait)
            elif wait.barrier is None:
                self.store(wait.buffer, wait.window, self.apply("sub", count, wait.taken))

        self.branch(is_ready, take, lambda: self.waiters.note(wait, place.seat, count))
        return is_ready

    def _pause(self, op: ops.Wait, place: _Place) -> Value:
        has_paused = self._flag("paused", place)
        is_over = self.load(has_paused)
        self.store(has_paused, None, self.apply("not", is_over))

        def give_way() -> None:
            self._set(self.polled if place.may_spin else self.moved, True)
            zero = self.constant(0, dtypes.INT32)
            self.waiters.note(replace(op, needed=zero), place.seat, zero)

        self.branch(self.apply("not", is_over), give_way)
        return is_over

    def _signal(self, b: Builder, op: Op) -> Replacement:
        if not isinstance(op, ops.Signal):
            return None
        b.store(self.moved, None, b.constant(True, dtypes.BOOL))
        if is_shared(self.kernel, op):
            b.emit(op)
            b.emit(ops.Signal(*self._all_signals(b), b.constant(1, dtypes.INT32)))
            return ()
        b.store(op.buffer, op.window, b.apply("add", b.load(op.buffer, op.window), op.amount))
        return ()

    # Other devices.

    def _wait_in_step(self, op: ops.Wait, place: _Place) -> Value:
        """A block passes one wait for another device in a round, so that none gets two steps ahead of the rest.

        JAX's collective matmul relies on that, as its count of signals does not say which step they are from.
        """
        arrival = self.frames.variable("round of arrival", (), dtypes.INT32, place.teams)  # Or 0, if not here.
        now, is_new = self.waiters.round(), self.apply("eq", self.load(arrival), 0)
        since = self.select(is_new, now, self.load(arrival))
        self.branch(is_new, lambda: self._set(self.moved, True))
        false = self.constant(False, dtypes.BOOL)
        (is_over,) = self.branch(self.apply("ne", since, now), lambda: [self._wait(op, place)], lambda: [false])
        self.store(arrival, None, self.select(is_over, self.constant(0, dtypes.INT32), since))
        return is_over

    def _to_a_halt(self, resume: Callable[[], Value]) -> Value:
        """Give a block turns for as long as its threads move, so that a busy one needs no more rounds than the rest."""

        def turn(_: Value, has_moved: Value, turns: Value) -> list[Value]:
            self._set(self.moved, False)
            is_done, moved = resume(), self.load(self.moved)
            may_go_on = self.apply("and", self.apply("not", is_done), self.apply("lt", turns, _MOST_TURNS))
            has_moved = self.apply("or", has_moved, moved)
            return [self.apply("and", moved, may_go_on), is_done, has_moved, self.apply("add", turns, 1)]

        true, zero = self.constant(True, dtypes.BOOL), self.constant(0, dtypes.INT32)
        is_done, has_moved, _ = self.loop_while(true, turn, [true, self.load(self.moved), zero])
        self.store(self.moved, None, has_moved)
        return is_done

    def _all_signals(self, b: Builder) -> tuple[Buffer, Window]:
        """The count of every device's signals."""
        team = self.kernel.team
        assert team is not None and team.signals is not None
        if team.is_joined:
            return team.signals, Window((), (Affine(),))
        b.emit(ops.Attach(first := replace(team.signals), team.signals, b.constant(0, dtypes.INT32)))
        return first, _ONE

    def _signals_seen(self) -> Value | None:
        """The wait passes at once, and keeps the round from reading older counts than this one."""
        if not self._has_peers:
            return None
        signals = self._all_signals(self)
        seen = self.load(*signals, volatile=True)
        self.emit(ops.Wait(*signals, seen, self.constant(0, dtypes.INT32), ""))
        return seen

    # State.

    def _flag(self, name: str, place: _Place) -> Buffer:
        return self.frames.variable(name, (), dtypes.BOOL, place.teams)

    def _set(self, variable: Buffer, number: int) -> None:
        self.store(variable, None, self.constant(number, variable.dtype))

    def _clear(self, flags: Sequence[Buffer]) -> None:
        for flag in flags:
            self._set(flag, False)

    def _save(self, places: Sequence[Value], values: Sequence[Value]) -> None:
        for place, value in zip(places, values, strict=True):
            self.store(self.frames.slot(place), None, value)


def _is_innermost(team: ops.Team) -> bool:
    return not any(isinstance(op, ops.Team) for op in traverse.walk(team.body))


def _counts(op: Op) -> bool:
    return isinstance(op, ops.TEAMWORK) or blocks_until(op)


def _without_idle_forks(b: Builder, op: Op) -> Replacement:
    """One member needs no turns, and nor do several that never wait."""
    if isinstance(op, ops.Fork) and (len(op.members) == 1 or not _waits(op)):
        return in_order(b, op.members)
    return None
