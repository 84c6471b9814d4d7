"""Undoing hand-written prefetching, so that each step of a loop copies what it reads itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.analysis.effects import accesses, defined_in
from tilax.analysis.facts import Facts
from tilax.analysis.pieces import Pieces, find_mirrors, lane_part, read_only_operands
from tilax.ir import Affine, Atom, Buffer, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.rewrite import replace_ops
from tilax.passes.fold import Folder
from tilax.passes.rewriter import Rewriter

_MOST_SLOTS = 16
_MOST_PIECES = 64  # In one read.
_DEEPEST = 64  # The longest chain of scalars that is computed again.

_Place: TypeAlias = tuple[int, ...]
_Conditions: TypeAlias = tuple[tuple[Value, bool], ...]
_Event: TypeAlias = tuple[Op, _Conditions]
_Copy: TypeAlias = tuple[ops.Store, int | None]  # And how many steps ago it ran, or None if before the loop.


def forward_slots(kernel: Kernel) -> Kernel:
    """Give each read of a rotating buffer fresh scratch, filled just before it. `forward_copies` then removes that.

    Sound when each piece that a step reads comes from the same copy, made a fixed number of steps before, and the first
    steps find what that copy would have brought. The proof replays the first steps, then a late one for each slot.
    """
    mirrors = find_mirrors(kernel)
    return _Forwarder(kernel, mirrors).run(kernel) if mirrors else kernel


class _UnknownError(Exception):
    """The proof cannot go on."""


@dataclass(frozen=True, slots=True)
class _Loop:
    op: ops.For
    inner: set[Value]
    definitions: Mapping[Value, Op]
    read_only: set[Buffer]


class _Replay(Folder):
    """Computes scalars again at other steps of a loop. Those that come out as one value are equal."""

    def __init__(self, facts: Facts, loop: _Loop, *, from_outside: bool) -> None:
        super().__init__(facts)
        self.subject = loop
        self._from_outside = from_outside  # Whether to compute what the loop does not define, too.
        self._loads: dict[tuple[Buffer, Window, Value | None], Value] = {}

    def step(self, counter: Affine) -> _Step:
        return _Step(self, {self.subject.op.counter: self.index(counter)}, {})

    def repeats(self, value: Value, op: Op | None) -> bool:
        if value.shape or not (self._from_outside or value in self.subject.inner):
            return False
        if isinstance(op, ops.Load):
            return op.buffer in self.subject.read_only and not op.volatile
        return isinstance(op, ops.Constant | ops.Index | ops.Elementwise)

    def compute(self, op: Op) -> Value:
        if isinstance(op, ops.Load):
            key = op.buffer, self.simplify_window(op.window), op.other
            if key not in self._loads:
                self.emit(replace(op, window=key[1]))
                self._loads[key] = op.result
            return self._loads[key]
        if isinstance(op, ops.Elementwise) and op.function == "and" and op.result.dtype != dtypes.BOOL:
            number, bits = op.operands[0], int(self.facts.constant(op.operands[1]) or 0)
            if 0 < bits < _MOST_SLOTS and bits & (bits + 1) == 0 and self.facts.proves(self.facts.form(number)):
                return self.apply("rem", number, bits + 1)
        return self.fold(op)


@dataclass(frozen=True, slots=True)
class _Step:
    replay: _Replay
    values: dict[Value, Value]
    loaded: dict[Value, Value]  # Those of `values` that are loads.

    def value(self, old: Value, depth: int = _DEEPEST) -> Value:
        if old not in self.values:
            op = self.replay.subject.definitions.get(old)
            if op and depth and self.replay.repeats(old, op):
                again = traverse.map_operands(op, lambda x: self.value(x, depth - 1))
                self.values[old] = self.replay.compute(traverse.with_results(again, (Value((), old.dtype),)))
                if isinstance(op, ops.Load):
                    self.loaded[old] = self.values[old]
            elif old in self.replay.subject.inner:
                raise _UnknownError
        return self.values.get(old, old)

    def _atom(self, old: Atom) -> Atom:
        return self.value(old) if isinstance(old, Value) else old

    def expression(self, old: Affine) -> Affine:
        return self.replay.facts.expand(old.substitute(self._atom))

    def constant(self, old: Affine) -> int:
        if not (new := self.expression(old)).is_constant:
            raise _UnknownError
        return new.constant

    def window(self, old: Window) -> Window:
        new = old.map_expressions(lambda x: x.substitute(self._atom))
        return self.replay.simplify_window(replace(new, mask=old.mask and self.value(old.mask)))

    def source(self, load: ops.Load) -> tuple[Buffer, Window]:
        return load.buffer, self.window(load.window)

    def runs(self, store: ops.Store, conditions: _Conditions) -> bool:
        facts = self.replay.facts
        known = [(facts.decide(self.value(condition)), truth) for condition, truth in conditions]
        if any(found is (not truth) for found, truth in known):
            return False
        if any(found is None for found, _ in known) or not self.window(store.window).is_total:
            raise _UnknownError
        return True


def _events(body: Sequence[Op], buffer: Buffer, conditions: _Conditions = ()) -> Iterator[_Event]:
    """What happens to a buffer, in order. A loop that writes it is one event."""
    for op in body:
        if isinstance(op, ops.If):
            for block in traverse.blocks(op):
                yield from _events(block.ops, buffer, (*conditions, (op.condition, block is op.then)))
        elif isinstance(op, ops.For | ops.While):
            group = accesses([op]).get(buffer, [])
            writes = any(isinstance(x, ops.Store) for x in group)
            yield from [(op, conditions)] if writes else ((x, conditions) for x in group)
        elif isinstance(op, ops.Allocate | ops.Load | ops.Store) and op.buffer is buffer:
            yield op, conditions


class _Read:
    """One load in a loop, and the box of pieces that it touches."""

    def __init__(self, load: ops.Load, pieces: Pieces, loop: _Loop, earlier: Sequence[Op], facts: Facts) -> None:
        self.load, self.pieces, self.loop, self.facts = load, pieces, loop, facts
        self.before, self.body = list(_events(earlier, load.buffer)), list(_events(loop.op.body.ops, load.buffer))
        self.at = [op for op, _ in self.body].index(load)
        places = [pieces.place(op) for op, _ in self.body if isinstance(op, ops.Store)]
        self.origin: list[Affine] = []
        self.counts: list[int] = []
        self.slots = 1
        for axis, (x, size, n) in enumerate(zip(load.window.index, load.buffer.shape, pieces.extents, strict=True)):
            start = Affine()
            if not all(place[axis].is_constant for place in places):
                start = Affine(tuple(t for t in x.terms if isinstance(t[0], Value) and not t[0].shape), x.constant)
            low, high = facts.range(x - start, load.window.shape)
            if start.is_constant:
                low, high = max(low + start.constant, 0), min(high + start.constant, size - 1)
                start = Affine()
            self.origin.append(start + low // n * n)
            self.counts.append(high // n - low // n + 1)
            if start.terms:
                self.slots *= max(size // (n * self.counts[-1]), 1)

    def prove(self) -> list[tuple[ops.Store, int]]:
        """For each piece, the copy that fills it and how many steps before."""
        first, slots = self.loop.op.lower, self.slots
        if slots > _MOST_SLOTS or not 0 < math.prod(self.counts) <= _MOST_PIECES or min(self.counts) < 1:
            raise _UnknownError
        turn = Value((), dtypes.INDEX)
        answers = set()
        for slot in range(slots):
            with self.facts.scope():
                counter = first + Affine.of(turn) * slots + slot
                answers.add(tuple(self._copies(self._reach(counter), counter, slots, ())))
        copies = [(store, lag) for store, lag in answers.pop() if lag is not None]
        if answers:
            raise _UnknownError
        last = self.facts.range(self.facts.expand(self.loop.op.upper))[1]
        for done in range(slots):
            if last > first.constant + done:
                with self.facts.scope():
                    self._check_early_step(done, copies)
        return copies

    def _reach(self, counter: Affine) -> _Replay:
        """Suppose that the loop gets as far as the read at `counter`."""
        replay = _Replay(self.facts, self.loop, from_outside=True)
        upper = replay.step(self.loop.op.lower).expression(self.loop.op.upper)
        for turn in counter.values:  # Declared after the bound, so that proofs pass from the one to the other.
            most = (self.facts.range(upper)[1] - 1 - counter.constant) // self.slots
            self.facts.declare(turn, (1, max(1, most)))
        self.facts.assume(upper - 1 - counter)
        step = replay.step(counter)
        for condition, truth in self.body[self.at][1]:
            with suppress(_UnknownError):
                self.facts.suppose(step.value(condition), truth)
        return replay

    def _check_early_step(self, done: int, copies: Sequence[tuple[ops.Store, int]]) -> None:
        counter = self.loop.op.lower + done
        replay = self._reach(counter)
        found = self._copies(replay, counter, done, self.before)
        for (store, lag), (wanted, wanted_lag) in zip(found, copies, strict=True):
            real, supposed = replay.step(counter - (lag or 0)), replay.step(counter - wanted_lag)
            same = real.source(self.pieces.sources[store]) == supposed.source(self.pieces.sources[wanted])
            # A load that the kernel never made might be out of range.
            repeated = {new for old, new in supposed.loaded.items() if old in self.loop.inner}
            if not same or not repeated <= set(real.loaded.values()):
                raise _UnknownError

    def _copies(self, replay: _Replay, counter: Affine, done: int, before: Sequence[_Event]) -> list[_Copy]:
        """The last copy into each piece that is read at `counter`, among `done` earlier steps and then `before`."""
        now = replay.step(counter)
        starts = [divmod(now.constant(x), n) for x, n in zip(self.origin, self.pieces.extents, strict=True)]
        if any(excess for _, excess in starts):
            raise _UnknownError
        wanted = list(itertools.product(*(range(x, x + n) for (x, _), n in zip(starts, self.counts, strict=True))))
        history: list[tuple[int | None, Sequence[_Event]]] = [(0, self.body[: self.at])]
        history += [*((lag, self.body) for lag in range(1, done + 1)), (None, before)]
        found: dict[_Place, _Copy] = {}
        for lag, events in history:
            step = replay.step(counter - (lag or 0))
            for op, conditions in reversed(events):
                if isinstance(op, ops.Load):
                    continue
                if not isinstance(op, ops.Store):
                    raise _UnknownError
                place = tuple(map(step.constant, self.pieces.place(op)))
                if place in wanted and place not in found and step.runs(op, conditions):
                    found[place] = op, lag
                    if len(found) == len(wanted):
                        return [found[place] for place in wanted]
        raise _UnknownError

    def restaged(self) -> list[Op]:
        """The ops that take the place of the load."""
        copies, extents = self.prove(), self.pieces.extents
        with self.facts.scope(), self.facts.inside(self.loop.op, self.loop.op.body):
            b = _Replay(self.facts, self.loop, from_outside=False)
            b.loc = self.load.loc
            shape = tuple(count * n for count, n in zip(self.counts, extents, strict=True))
            staged = b.allocate(self.load.buffer.name, shape, self.load.buffer.dtype)
            for place, (store, lag) in zip(itertools.product(*map(range, self.counts)), copies, strict=True):
                operand, window = b.step(Affine.of(self.loop.op.counter) - lag).source(self.pieces.sources[store])
                index = (lane_part(x) + at * n for x, at, n in zip(store.window.index, place, extents, strict=True))
                piece = Value(window.shape, operand.dtype)
                b.emit(ops.Load(piece, operand, window, loc=store.loc))
                b.store(staged, Window(window.shape, tuple(index)), piece)
        moved = tuple(x - start for x, start in zip(self.load.window.index, self.origin, strict=True))
        return [*b.ops, replace(self.load, buffer=staged, window=replace(self.load.window, index=moved))]


class _Forwarder(Rewriter):
    def __init__(self, kernel: Kernel, mirrors: Mapping[Buffer, Pieces]) -> None:
        super().__init__()
        self._mirrors = mirrors
        self._definitions = traverse.definitions(kernel.body)
        self._read_only = read_only_operands(kernel)

    def rewrite(self, op: Op) -> None:
        if isinstance(op, ops.For) and op.lower.is_constant and (replacements := dict(self._replacements(op))):
            self.changed = True
            op = replace(op, body=replace_ops(op.body, replacements))
        self.emit(op)

    def _replacements(self, op: ops.For) -> Iterator[tuple[Op, list[Op]]]:
        for buffer in filter(self._mirrors.__contains__, accesses([op])):
            events = [event for event, _ in _events(op.body.ops, buffer)]
            if any(isinstance(event, ops.Store) for event in events):
                loop = _Loop(op, defined_in(op), self._definitions, self._read_only)
                for load in (event for event in events if isinstance(event, ops.Load)):
                    with suppress(_UnknownError):
                        yield load, _Read(load, self._mirrors[buffer], loop, self.ops, self.facts).restaged()
