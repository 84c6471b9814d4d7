"""Undoing software pipelining: each step of a loop copies what it reads itself, and not what a later step reads.

    copy(page[0], slot 0)
    for %i                                          for %i
      if %i + 1 < n: copy(page[%i + 1], ...)   =>     copy(page[%i], fresh)
      use(slot %i % 2)                                use(fresh)

`forward_copies` then removes the fresh scratch. Sound when each chunk that a step reads comes from the same copy, made
a fixed number of steps before, and the first steps find what that copy would have brought. The proof rematerialises
the copies at a late step for each slot, then at the first steps, and compares them by value numbering.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from tilax.analysis.copies import copy_targets, lane_part
from tilax.analysis.effects import accesses, defined_in, effects
from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser, is_lanewise, is_repeatable
from tilax.analysis.windows import span
from tilax.ir import Affine, Buffer, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import replace_ops
from tilax.passes.fold import LoadSharingFolder
from tilax.passes.rewriter import RewriterWithFacts

_MOST_SLOTS = 16
_MOST_CHUNKS = 64  # In one read.
_SCALAR = Window((), ())

_Conditions: TypeAlias = tuple[tuple[Value, bool], ...]  # Those of the branches around an op, with their values.


class _Copy(NamedTuple):
    store: ops.Store
    lag: int  # How many steps before the read it ran. For one that comes before the loop, 0.


def forward_slots(kernel: Kernel) -> Kernel:
    return _Forwarder(kernel).run(kernel) if copy_targets(kernel) else kernel


class _Forwarder(RewriterWithFacts):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.targets, self.read_only = copy_targets(kernel), kernel.read_only
        self.definitions = traverse.definitions(kernel.body)

    def rewrite(self, loop: Op) -> Op | None:
        if not isinstance(loop, ops.For) or not loop.lower.is_constant:
            return None
        replacements: dict[Op, list[Op]] = {}
        for buffer in filter(self.targets.__contains__, accesses([loop])):
            events = _events(loop.body.ops, buffer)
            if any(isinstance(op, ops.Store) for op in events):
                for load in (op for op in events if isinstance(op, ops.Load)):
                    with suppress(CannotRematerialise):
                        replacements[load] = _Read(self, loop, load).with_own_copies()
        if not replacements:
            return None
        remark("done", "Copies that this loop makes ahead of time were moved to their reads.", loop.loc)
        return replace(loop, body=replace_ops(loop.body, replacements))


def _events(body: Sequence[Op], buffer: Buffer, conditions: _Conditions = ()) -> dict[Op, _Conditions]:
    """What happens to a buffer, in order. A loop that writes it is one event."""
    found: dict[Op, _Conditions] = {}
    for op in body:
        if isinstance(op, ops.If):
            for truth, block in (True, op.then), (False, op.otherwise):
                found |= _events(block.ops, buffer, (*conditions, (op.condition, truth)))
        elif (isinstance(op, ops.Allocate) and op.buffer is buffer) or buffer in effects([op]).writes:
            found[op] = conditions
        else:
            found |= dict.fromkeys(accesses([op]).get(buffer, ()), conditions)
    return found


class _Numbering(LoadSharingFolder):
    """It also takes a slot that a mask chooses for a remainder."""

    def fold(self, op: Op) -> Value:
        if isinstance(op, ops.Elementwise) and op.function == "and" and op.result.dtype != dtypes.BOOL:
            number, bits = op.operands[0], int(self.facts.constant(op.operands[1]) or 0)
            if 0 < bits < _MOST_SLOTS and bits & (bits + 1) == 0 and self.facts.proves(self.facts.form(number)):
                return self.apply("rem", number, bits + 1)
        return super().fold(op)


class _Read:
    """One load in a loop, and the box of chunks that it touches. A failed proof raises `CannotRematerialise`."""

    def __init__(self, forwarder: _Forwarder, loop: ops.For, load: ops.Load) -> None:
        self.loop, self.load, self.chunks = loop, load, forwarder.targets[load.buffer]
        self.definitions, self.read_only, self.facts = forwarder.definitions, forwarder.read_only, forwarder.facts
        self.before, self.body = _events(forwarder.ops, load.buffer), _events(loop.body.ops, load.buffer)
        self.b = _Numbering(self.facts)
        self.origin: list[Affine] = []  # The first element of the box.
        self.counts: list[int] = []  # Its chunks along each axis.
        self.slots = 1
        places = [self.chunks.place(op) for op in self.body if isinstance(op, ops.Store)]
        for axis, x in enumerate(load.window.index):
            size, n = load.buffer.shape[axis], self.chunks.extents[axis]
            rotates = not all(place[axis].is_constant for place in places)
            first, last = span(x, load.window.shape, self.facts, unknown=() if rotates else x.values)
            if first.is_constant:
                first, last = Affine.of(max(first.constant, 0)), Affine.of(min(last.constant, size - 1))
            self.origin.append(first - first.constant % n)
            self.counts.append(last.constant // n - first.constant // n + 1)
            if first.terms:
                self.slots *= max(size // (n * self.counts[-1]), 1)

    def with_own_copies(self) -> list[Op]:
        """The ops that take the place of the load: the copies that it reads, made again into fresh scratch."""
        copies, load, extents = self._steady_copies(), self.load, self.chunks.extents
        b = self.b = _Numbering(self.facts)
        b.loc = load.loc
        with self.facts.inside(self.loop, self.loop.body):
            shape = tuple(count * n for count, n in zip(self.counts, extents, strict=True))
            fresh = b.allocate(load.buffer.name, shape, load.buffer.dtype)
            for place, (store, lag) in zip(itertools.product(*map(range, self.counts)), copies, strict=True):
                step = self._step(Affine.of(self.loop.counter) - lag, is_proof=False)
                index = (lane_part(x) + at * n for x, at, n in zip(store.window.index, place, extents, strict=True))
                b.store(fresh, Window(store.window.shape, tuple(index)), _stored(step, store))
        moved = tuple(x - start for x, start in zip(load.window.index, self.origin, strict=True))
        return [*b.ops, replace(load, buffer=fresh, window=replace(load.window, index=moved))]

    def _step(self, counter: Affine, *, is_proof: bool = True) -> Rematerialiser:
        """The values of one step. A proof also repeats what precedes the loop, so that the two can be compared."""
        inner = defined_in(self.loop)

        def is_at_hand(value: Value, _: Window) -> bool:
            op = self.definitions.get(value) if is_proof else None
            return value not in inner and not (op and is_lanewise(op) and is_repeatable(op, self.read_only))

        known = {(self.loop.counter, _SCALAR): self.b.index(counter)}
        return Rematerialiser(self.b, self.definitions, self.read_only, is_at_hand, known)

    def _steady_copies(self) -> list[_Copy]:
        """For each chunk of the box, the copy that fills it. The first steps must find the same data there."""
        first, slots = self.loop.lower, self.slots
        if slots > _MOST_SLOTS or math.prod(self.counts) > _MOST_CHUNKS:
            remark("budget", f"{self.load.buffer.name} has too many slots or copies to follow.", self.load.loc)
            raise CannotRematerialise
        most_steps = self.facts.range(self.facts.expand(self.loop.upper))[1] - first.constant
        late = first + Affine.of(Value((), dtypes.INDEX)) * slots
        steady: list[_Copy] = []
        for counter in [late + n for n in range(slots)] + [first + n for n in range(min(slots, most_steps))]:
            with self.facts.scope():
                self._suppose_reached(counter)
                found = self._last_copies(counter)
                steady = steady or found
                if not all(self._copies_alike(counter, *pair) for pair in zip(found, steady, strict=True)):
                    raise CannotRematerialise
        return steady

    def _suppose_reached(self, counter: Affine) -> None:
        """Suppose that the loop gets as far as the read at `counter`. Its atom counts whole turns of the slots."""
        upper = self.facts.expand(self._step(self.loop.lower).expression(self.loop.upper, _SCALAR))
        for turn in counter.values:  # Declared after the bound, so that proofs pass from the one to the other.
            most = (self.facts.range(upper)[1] - 1 - counter.constant) // self.slots
            self.facts.declare(turn, (1, max(1, most)))
        self.facts.assume(upper - 1 - counter)
        step = self._step(counter)
        for condition, truth in self.body[self.load]:
            with suppress(CannotRematerialise):
                self.facts.suppose(step.value(condition, _SCALAR), truth)

    def _writes_before(self, counter: Affine) -> Iterator[tuple[Op, _Conditions, int, Rematerialiser]]:
        """What may have written the buffer before the read at `counter`, latest first, with its lag and its step."""
        done = (counter - self.loop.lower).constant if counter.is_constant else self.slots
        history = [(0, dict(itertools.takewhile(lambda event: event[0] is not self.load, self.body.items())))]
        history += [(lag, self.body) for lag in range(1, done + 1)]
        for lag, events in [*history, (0, self.before)] if counter.is_constant else history:
            step = self._step(counter - lag)
            yield from ((op, events[op], lag, step) for op in reversed(events) if not isinstance(op, ops.Load))

    def _last_copies(self, counter: Affine) -> list[_Copy]:
        """The last copy into each chunk that is read at `counter`."""
        now = self._step(counter)
        starts = [divmod(self._number(now, x), n) for x, n in zip(self.origin, self.chunks.extents, strict=True)]
        if any(excess for _, excess in starts):
            raise CannotRematerialise
        wanted = list(itertools.product(*(range(x, x + n) for (x, _), n in zip(starts, self.counts, strict=True))))
        found: dict[tuple[int, ...], _Copy] = {}
        for op, conditions, lag, step in self._writes_before(counter):
            if not isinstance(op, ops.Store):
                break
            place = tuple(self._number(step, x) for x in self.chunks.place(op))
            if place in wanted and place not in found and self._runs(step, op, conditions):
                found[place] = _Copy(op, lag)
                if len(found) == len(wanted):
                    return [found[place] for place in wanted]
        raise CannotRematerialise

    def _number(self, step: Rematerialiser, expression: Affine) -> int:
        if not (found := self.facts.expand(step.expression(expression, _SCALAR))).is_constant:
            raise CannotRematerialise
        return found.constant

    def _runs(self, step: Rematerialiser, store: ops.Store, conditions: _Conditions) -> bool:
        known = [(self.facts.decide(step.value(condition, _SCALAR)), truth) for condition, truth in conditions]
        if any(found is (not truth) for found, truth in known):
            return False
        window = self.b.simplify_window(step.window(store.window, Window.whole(store.window.shape)))
        if any(found is None for found, _ in known) or not window.is_total:
            raise CannotRematerialise
        return True

    def _copies_alike(self, counter: Affine, made: _Copy, supposed: _Copy) -> bool:
        """Whether both bring the same data. A load that only `supposed` makes might be out of range."""
        if made == supposed:
            return True
        real, other = self._step(counter - made.lag), self._step(counter - supposed.lag)
        if _stored(real, made.store) is not _stored(other, supposed.store):
            return False
        inner = defined_in(self.loop)
        loads = (new for (old, _), new in other.known.items() if old in inner and self._is_load(old))
        return set(loads) <= {new for (old, _), new in real.known.items() if self._is_load(old)}

    def _is_load(self, value: Value) -> bool:
        return isinstance(self.definitions.get(value), ops.Load)


def _stored(step: Rematerialiser, store: ops.Store) -> Value:
    return step.value(store.value, Window.whole(store.window.shape))
