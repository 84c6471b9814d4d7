"""Undoing software pipelining: each step of a loop copies what it reads itself, and not what a later step reads.

    copy(page[0], slot 0)
    for %i                                          for %i
      if %i + 1 < n: copy(page[%i + 1], ...)   =>     copy(page[%i], fresh)
      use(slot %i % 2)                                use(fresh)

`forward_copies` then removes the fresh scratch. Sound when each chunk that a step reads comes from the same copy, made
a fixed number of steps before, and the first steps find what that copy would have brought. The proof rematerialises
the copies' scalars at the first steps, then at a late one for each slot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.analysis.copies import Chunks, copy_targets, lane_part
from tilax.analysis.effects import accesses, defined_in
from tilax.analysis.facts import Facts
from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser, is_repeatable
from tilax.ir import Affine, Buffer, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import replace_ops
from tilax.passes.fold import Folder
from tilax.passes.rewriter import RewriterWithFacts

_MOST_SLOTS = 16
_MOST_CHUNKS = 64  # In one read.
_SCALAR = Window((), ())

_Place: TypeAlias = tuple[int, ...]
_Conditions: TypeAlias = tuple[tuple[Value, bool], ...]
_Event: TypeAlias = tuple[Op, _Conditions]
_Copy: TypeAlias = tuple[ops.Store, int | None]  # And how many steps ago it ran, or None if before the loop.


def forward_slots(kernel: Kernel) -> Kernel:
    targets = copy_targets(kernel)
    return _Forwarder(kernel, targets).run(kernel) if targets else kernel


@dataclass(frozen=True, slots=True)
class _Loop:
    op: ops.For
    inner: Container[Value]
    definitions: Mapping[Value, Op]
    read_only: frozenset[Buffer]


class _Replay(Folder):
    """Builds scalars for other steps of a loop. Those that come out as one value are equal."""

    def __init__(self, facts: Facts, loop: _Loop, *, from_outside: bool) -> None:
        super().__init__(facts)
        self.subject = loop
        self._from_outside = from_outside  # Whether to compute what the loop does not define, too.
        self._loads: dict[tuple[Buffer, Window, Value | None], Value] = {}

    def step(self, counter: Affine) -> _Iteration:
        loop = self.subject
        known = {(loop.op.counter, _SCALAR): self.index(counter)}
        return _Iteration(
            self.facts, self, Rematerialiser(self, loop.definitions, loop.read_only, self._is_at_hand, known)
        )

    def _is_at_hand(self, value: Value, _: Window) -> bool:
        op = self.subject.definitions.get(value)
        is_scalar_op = isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Load)
        is_repeated = self._from_outside and op and is_scalar_op and is_repeatable(op, self.subject.read_only)
        return value not in self.subject.inner and not is_repeated

    def fold(self, op: Op) -> Value:
        if isinstance(op, ops.Load):
            key = op.buffer, self.simplify_window(op.window), op.other
            if key not in self._loads:
                self.emit(replace(op, window=key[1]))
            return self._loads.setdefault(key, op.result)
        if isinstance(op, ops.Elementwise) and op.function == "and" and op.result.dtype != dtypes.BOOL:
            number, bits = op.operands[0], int(self.facts.constant(op.operands[1]) or 0)
            if 0 < bits < _MOST_SLOTS and bits & (bits + 1) == 0 and self.facts.proves(self.facts.form(number)):
                return self.apply("rem", number, bits + 1)
        return super().fold(op)


@dataclass(frozen=True, slots=True)
class _Iteration:
    """The scalars of one step."""

    facts: Facts
    replay: _Replay
    scalars: Rematerialiser

    def value(self, old: Value) -> Value:
        return self.scalars.value(old, _SCALAR)

    def loads(self) -> dict[Value, Value]:
        """What stands for each load that has been needed so far."""
        definitions = self.replay.subject.definitions
        return {old: new for (old, _), new in self.scalars.known.items() if isinstance(definitions.get(old), ops.Load)}

    def expression(self, old: Affine) -> Affine:
        return self.facts.expand(old.substitute(lambda x: self.value(x) if isinstance(x, Value) else x))

    def constant(self, old: Affine) -> int:
        if not (new := self.expression(old)).is_constant:
            raise CannotRematerialise
        return new.constant

    def window(self, old: Window) -> Window:
        return self.replay.simplify_window(self.scalars.window(old, Window.whole(old.shape)))

    def source(self, load: ops.Load) -> tuple[Buffer, Window]:
        return load.buffer, self.window(load.window)

    def runs(self, store: ops.Store, conditions: _Conditions) -> bool:
        known = [(self.facts.decide(self.value(condition)), truth) for condition, truth in conditions]
        if any(found is (not truth) for found, truth in known):
            return False
        if any(found is None for found, _ in known) or not self.window(store.window).is_total:
            raise CannotRematerialise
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
    """One load in a loop, and the box of chunks that it touches."""

    def __init__(self, load: ops.Load, chunks: Chunks, loop: _Loop, earlier: Sequence[Op], facts: Facts) -> None:
        self.load, self.chunks, self.loop, self.facts = load, chunks, loop, facts
        self.before, self.body = list(_events(earlier, load.buffer)), list(_events(loop.op.body.ops, load.buffer))
        self.at = [op for op, _ in self.body].index(load)
        places = [chunks.place(op) for op, _ in self.body if isinstance(op, ops.Store)]
        self.origin: list[Affine] = []
        self.counts: list[int] = []
        self.slots = 1
        for axis, (x, size, n) in enumerate(zip(load.window.index, load.buffer.shape, chunks.extents, strict=True)):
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
        """For each chunk, the copy that fills it and how many steps before."""
        first, slots = self.loop.op.lower, self.slots
        if slots > _MOST_SLOTS or math.prod(self.counts) > _MOST_CHUNKS:
            remark("budget", f"{self.load.buffer.name} has too many slots or copies to follow.", self.load.loc)
            raise CannotRematerialise
        if min(self.counts) < 1:
            raise CannotRematerialise
        turn = Value((), dtypes.INDEX)
        answers = set()
        for slot in range(slots):
            with self.facts.scope():
                counter = first + Affine.of(turn) * slots + slot
                answers.add(tuple(self._copies(self._reach(counter), counter, slots, ())))
        copies = [(store, lag) for store, lag in answers.pop() if lag is not None]
        if answers:
            raise CannotRematerialise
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
            with suppress(CannotRematerialise):
                self.facts.suppose(step.value(condition), truth)
        return replay

    def _check_early_step(self, done: int, copies: Sequence[tuple[ops.Store, int]]) -> None:
        counter = self.loop.op.lower + done
        replay = self._reach(counter)
        found = self._copies(replay, counter, done, self.before)
        for (store, lag), (wanted, wanted_lag) in zip(found, copies, strict=True):
            real, supposed = replay.step(counter - (lag or 0)), replay.step(counter - wanted_lag)
            same = real.source(self.chunks.sources[store]) == supposed.source(self.chunks.sources[wanted])
            # A load that the kernel never made might be out of range.
            repeated = {new for old, new in supposed.loads().items() if old in self.loop.inner}
            if not same or not repeated <= set(real.loads().values()):
                raise CannotRematerialise

    def _copies(self, replay: _Replay, counter: Affine, done: int, before: Sequence[_Event]) -> list[_Copy]:
        """The last copy into each chunk that is read at `counter`, among `done` earlier steps and then `before`."""
        now = replay.step(counter)
        starts = [divmod(now.constant(x), n) for x, n in zip(self.origin, self.chunks.extents, strict=True)]
        if any(excess for _, excess in starts):
            raise CannotRematerialise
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
                    raise CannotRematerialise
                place = tuple(map(step.constant, self.chunks.place(op)))
                if place in wanted and place not in found and step.runs(op, conditions):
                    found[place] = op, lag
                    if len(found) == len(wanted):
                        return [found[place] for place in wanted]
        raise CannotRematerialise

    def restaged(self) -> list[Op]:
        """The ops that take the place of the load."""
        copies, extents = self.prove(), self.chunks.extents
        with self.facts.scope(), self.facts.inside(self.loop.op, self.loop.op.body):
            b = _Replay(self.facts, self.loop, from_outside=False)
            b.loc = self.load.loc
            shape = tuple(count * n for count, n in zip(self.counts, extents, strict=True))
            staged = b.allocate(self.load.buffer.name, shape, self.load.buffer.dtype)
            for place, (store, lag) in zip(itertools.product(*map(range, self.counts)), copies, strict=True):
                operand, window = b.step(Affine.of(self.loop.op.counter) - lag).source(self.chunks.sources[store])
                index = (lane_part(x) + at * n for x, at, n in zip(store.window.index, place, extents, strict=True))
                chunk = Value(window.shape, operand.dtype)
                b.emit(ops.Load(chunk, operand, window, loc=store.loc))
                b.store(staged, Window(window.shape, tuple(index)), chunk)
        moved = tuple(x - start for x, start in zip(self.load.window.index, self.origin, strict=True))
        return [*b.ops, replace(self.load, buffer=staged, window=replace(self.load.window, index=moved))]


class _Forwarder(RewriterWithFacts):
    def __init__(self, kernel: Kernel, targets: Mapping[Buffer, Chunks]) -> None:
        super().__init__()
        self._targets = targets
        self._definitions = traverse.definitions(kernel.body)
        self._read_only = kernel.read_only

    def rewrite(self, op: Op) -> Op | None:
        if isinstance(op, ops.For) and op.lower.is_constant and (replacements := dict(self._replacements(op))):
            remark("done", "Copies that this loop makes ahead of time were moved to their reads.", op.loc)
            return replace(op, body=replace_ops(op.body, replacements))
        return None

    def _replacements(self, op: ops.For) -> Iterator[tuple[Op, list[Op]]]:
        for buffer in filter(self._targets.__contains__, accesses([op])):
            events = [event for event, _ in _events(op.body.ops, buffer)]
            if any(isinstance(event, ops.Store) for event in events):
                loop = _Loop(op, defined_in(op), self._definitions, self._read_only)
                for load in (event for event in events if isinstance(event, ops.Load)):
                    with suppress(CannotRematerialise):
                        yield load, _Read(load, self._targets[buffer], loop, self.ops, self.facts).restaged()
