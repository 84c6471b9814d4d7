"""Definite assignment: whether a block writes each element of scratch before it reads it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from tilax.analysis.effects import buffer_users, defined_in
from tilax.analysis.facts import Facts
from tilax.analysis.inequalities import tightened
from tilax.analysis.points import Points
from tilax.analysis.windows import Box, bounding_box, covers, is_box
from tilax.ir import Affine, Atom, Block, Buffer, Op, Value, Window, ops, traverse
from tilax.ir.remarks import remark

_Premise: TypeAlias = Affine | tuple[Value, bool]  # A guard, or a condition and its value.
_BOXES_KEPT = 16
_CASES = 4  # Premises that the proof for one read may split on.
_VISITS = 4096  # Blocks that one proof may walk. A loop is walked up to three times, so deep nests need a bound.


def may_read_unwritten(block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `block` may read an element of `buffer` that it has not written. `facts` has learnt the block."""
    walk = _Walk(buffer, facts)
    try:
        walk.block(block, [], set())
    except _EarlyReadError:
        if walk.gave_up_at:
            text = f"The proof that {buffer.name} is written before it is read met too many loops, branches or writes."
            remark("budget", text, walk.gave_up_at.loc)
        return True
    return False


class _EarlyReadError(Exception):
    """A read is not known to follow a write."""


class _Written(NamedTuple):
    """A box that has certainly been written, if all the premises hold."""

    box: Box
    premises: frozenset[_Premise] = frozenset()

    @property
    def values(self) -> Iterator[Value]:
        yield from (value for ends in self.box for end in ends for value in end.values)
        for premise in self.premises:
            yield from premise.values if isinstance(premise, Affine) else premise[:1]

    def given(self, premises: Iterable[_Premise]) -> _Written:
        return _Written(self.box, self.premises.union(premises))

    def joined(self, other: _Written) -> _Written | None:
        """One region that says as much as two: boxes side by side, or one box under opposite premises."""
        if self.box == other.box:
            mine, theirs = self.premises - other.premises, other.premises - self.premises
            if not mine or not theirs or (len(mine) == 1 and theirs == set(map(_opposite, mine))):
                return _Written(self.box, self.premises & other.premises)
            return None
        differing = [axis for axis, ends in enumerate(self.box) if ends != other.box[axis]]
        if len(differing) != 1 or self.premises != other.premises:
            return None
        [axis] = differing
        for first, second in ((self.box[axis], other.box[axis]), (other.box[axis], self.box[axis])):
            if first[1] + 1 == second[0]:
                return self._replace(box=(*self.box[:axis], (first[0], second[1]), *self.box[axis + 1 :]))
        return None


def _opposite(premise: _Premise) -> _Premise:
    return -premise - 1 if isinstance(premise, Affine) else (premise[0], not premise[1])


def _age(premise: _Premise) -> tuple[int, ...]:
    """An order that does not depend on hashes, so that a proof is found in every run or in none."""
    if isinstance(premise, Affine):
        return *(n for x in premise.values for n in (x.serial, premise.coefficient(x))), premise.constant
    return premise[0].serial, premise[1]


def _with(written: list[_Written], regions: Iterable[_Written]) -> list[_Written]:
    for region in regions:
        for old in written:
            if (union := old.joined(region)) is not None:
                written = _with([x for x in written if x is not old], [union])
                break
        else:
            written = [*written[1 - _BOXES_KEPT :], region]
    return written


class _Walk:
    """Each method takes what is written before some ops and returns what is after them, or raises `_EarlyReadError`."""

    def __init__(self, buffer: Buffer, facts: Facts) -> None:
        self._buffer, self._facts = buffer, facts
        self._whole = _Written(tuple((Affine(), Affine.of(size - 1)) for size in buffer.shape))
        self._users: dict[Block, list[Op]] = {}
        self.gave_up_at: Op | None = None  # Where a limit may have cost the proof.
        self._visits = 0
        self._fixed: Points | None = None  # The counters whose values are known in this part of the walk.

    def _users_in(self, block: Block) -> list[Op]:
        if block not in self._users:
            self._users[block] = buffer_users(block).get(self._buffer, [])
        return self._users[block]

    def block(self, block: Block, written: list[_Written], windows: set[Window]) -> list[_Written]:
        """`windows` have been stored to, whatever their shape and mask."""
        self._visits += 1
        windows = set(windows)
        for op in self._users_in(block):
            if self._visits > _VISITS + len(self._users):
                self.gave_up_at = op
                raise _EarlyReadError
            if self._whole in written:
                break
            if isinstance(op, ops.Store):
                windows.add(op.window)
                if is_box(op.window):
                    written = _with(written, [_Written(self._box(op.window))])
            elif isinstance(op, ops.Load | ops.Atomic):
                if op.window not in windows and not self._is_covered(self._box(op.window), written, _CASES):
                    premises = {x for region in written for x in region.premises}
                    if len(written) >= _BOXES_KEPT or len(premises) > _CASES:
                        self.gave_up_at = op
                    raise _EarlyReadError
            elif isinstance(op, ops.If):
                written = self._branch(op, written, windows)
            elif isinstance(op, ops.For):
                written = self._loop(op, written, windows)
            elif isinstance(op, ops.While):
                self.block(op.body, written, windows)
        return written

    def _box(self, window: Window) -> Box:
        if self._fixed is not None:
            window = window.map_expressions(lambda x: x.substitute(self._known))
        return bounding_box(window, self._facts)

    def _known(self, atom: Atom) -> Atom | int:
        """The number that an atom such as `k % 2` is, in a trip that is walked apart."""
        if self._fixed is None or not isinstance(atom, Value) or atom.shape:
            return atom
        found = self._fixed.value(atom)
        return atom if found is None else int(found.item())

    def _is_covered(self, box: Box, written: list[_Written], cases: int) -> bool:
        """Whether `box` is written, if need be both where a premise holds and where it does not."""
        if any(self._covers(region, box) for region in written):
            return True
        possible = [x for x in written if len(self._open(map(_opposite, x.premises))) == len(x.premises)]
        premise = min((x for region in possible for x in region.premises), key=_age, default=None)
        if premise is None or not cases:
            return False
        for case in (_opposite(premise), premise):
            with self._facts.scope():
                if isinstance(case, Affine):
                    self._facts.assume(case)
                else:
                    self._facts.suppose(*case)
                if not self._is_covered(box, self._here(possible), cases - 1):
                    return False
        return True

    def _covers(self, region: _Written, box: Box) -> bool:
        """Active lanes are in range, so a region that reaches an edge of the buffer needs no proof there."""
        proves = self._facts.proves
        return not region.premises and all(
            (first == least or proves(low - first)) and (last == most or proves(last - high))
            for (first, last), (least, most), (low, high) in zip(region.box, self._whole.box, box, strict=True)
        )

    def _open(self, premises: Iterable[_Premise]) -> frozenset[_Premise]:
        """Those of `premises` that are not known to hold here."""
        facts = self._facts
        return frozenset(
            x for x in premises if not (facts.proves(x) if isinstance(x, Affine) else facts.decide(x[0]) is x[1])
        )

    def _here(self, written: list[_Written]) -> list[_Written]:
        if not any(region.premises for region in written):
            return written
        return _with([], (_Written(region.box, self._open(region.premises)) for region in written))

    def _branch(self, op: ops.If, written: list[_Written], windows: set[Window]) -> list[_Written]:
        if (known := self._facts.decide(op.condition)) is not None:
            return self.block(op.then if known else op.otherwise, written, windows)
        gains = []
        for truth, block in ((True, op.then), (False, op.otherwise)):
            with self._facts.scope():
                self._facts.suppose(op.condition, truth)
                before = self._here(written)
                gains.append([x for x in self.block(block, before, windows) if x not in before])
        both = [region for region in gains[0] if region in gains[1]]
        for truth, gained in zip((True, False), gains, strict=True):
            guards, others = self._facts.conjuncts(op.condition, truth)
            premises = self._open([*map(tightened, guards), *others]) if gained else ()
            written = _with(written, (x.given(premises) for x in gained if x not in both))
        return _with(written, both)

    def _loop(self, loop: ops.For, written: list[_Written], windows: set[Window]) -> list[_Written]:
        """The trip that initialises is walked apart from the rest: one that a branch picks, or else the first."""
        for position in self._picked_trips(loop):
            with suppress(_EarlyReadError):
                return self._around(position, loop, written, windows)
        return self._around(loop.lower, loop, written, windows)

    def _picked_trips(self, loop: ops.For) -> list[Affine]:
        """The first `e` for which the loop does `if counter == e` and uses the buffer there, unless it is the start."""
        counter, inner = Affine.of(loop.counter), defined_in(loop)
        first = next(iter(self._users_in(loop.body)), None)
        guards = self._facts.implied(first.condition) if isinstance(first, ops.If) else ()
        found = (counter - x for x in guards if x.coefficient(loop.counter) == 1 and -x in guards)
        return [x for x in found if x != loop.lower and inner.isdisjoint(x.values)][:1]

    def _around(self, position: Affine, loop: ops.For, written: list[_Written], windows: set[Window]) -> list[_Written]:
        """Walk the trips before `position`, the one at it, and those after it."""
        facts, counter = self._facts, Affine.of(loop.counter)
        runs, inner = tightened(loop.trips - 1), defined_in(loop) - {loop.counter}

        def trip(before: list[_Written], *guards: Affine) -> list[_Written]:
            with facts.scope():
                for guard in (runs, *guards):
                    facts.assume(guard)
                before = self._here(before)
                gained = [x for x in self.block(loop.body, before, windows) if x not in before]
            return [x for x in gained if inner.isdisjoint(x.values)]

        is_first = position == loop.lower
        if not is_first:
            trip(written, position - 1 - counter)
        outer = self._fixed
        if position.is_constant and not position.largest_number >> 62:
            self._fixed = (outer or Points(facts.definitions)).at(loop.counter, position.constant)
        try:
            gained = trip(written, position - counter, counter - position)
        finally:
            self._fixed = outer
        is_reached = self._open(map(tightened, (position - loop.lower, loop.upper - 1 - position)))
        initial = [_at(x, loop.counter, position).given(is_reached) for x in gained]
        later = _with(written, initial)
        if is_first:
            with suppress(_EarlyReadError):  # A walk that stands for any trip also tells what they all write.
                swept = [x.given(is_reached) for each in trip(later) if (x := _swept(each, loop)) is not None]
                return _with(later, swept)
        trip(later, counter - position - 1)
        return later


def _at(region: _Written, counter: Value, position: Affine) -> _Written:
    def moved(expression: Affine) -> Affine:
        return expression.substitute(lambda atom: position if atom is counter else atom)

    premises = (moved(x) if isinstance(x, Affine) else x for x in region.premises)
    return _Written(tuple((moved(first), moved(last)) for first, last in region.box), frozenset(premises))


def _swept(region: _Written, loop: ops.For) -> _Written | None:
    """What all the trips of a loop fill, if there are any and each fills `region`."""
    counter, box = loop.counter, region.box
    moving = [axis for axis, ends in enumerate(box) if any(x.coefficient(counter) for x in ends)]
    if len(moving) > 1 or any(isinstance(x, Affine) and x.coefficient(counter) for x in region.premises):
        return None
    if not moving:
        return region
    [axis] = moving
    first, last = box[axis]
    step, length = first.coefficient(counter), last - first + 1
    if not length.is_constant or abs(step) > length.constant:
        return None
    early, late = (loop.lower, loop.upper - 1)[:: 1 if step > 0 else -1]
    ends = first + (early - counter) * step, last + (late - counter) * step
    return region._replace(box=(*box[:axis], ends, *box[axis + 1 :]))


def leaves_zeros(block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `buffer` holds only zero bits after `block`, if it did before."""
    users = buffer_users(block).get(buffer, [])
    if users and isinstance(last := users[-1], ops.Store):
        value = facts.constant(last.value)
        return value is not None and value == 0 and math.copysign(1, value) > 0 and covers(last.window, buffer)
    return all(
        not isinstance(op, ops.Access) and all(leaves_zeros(inner, buffer, facts) for inner in traverse.blocks(op))
        for op in users
    )
