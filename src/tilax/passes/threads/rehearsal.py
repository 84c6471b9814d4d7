"""Partial evaluation of a team's synchronisation: its scalar control runs at compile time, in one legal schedule.

Members take turns, and each runs until it has to wait. No tile is computed. Control may depend on the grid, and then
there is a rehearsal for each distinct case. It may depend on data only where that decides nothing about a barrier.
"""

import functools
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilax.analysis.effects import defined_in, facts_of
from tilax.analysis.influence import Node, dependence_graph, reachable
from tilax.analysis.points import Points
from tilax.ir import Affine, Block, Buffer, DType, Kernel, Op, Value, Window, dtypes, numerics, ops, traverse
from tilax.ir.remarks import remark
from tilax.passes.threads.members import Root, blocks_until, roots

Outcome: TypeAlias = Literal["finish", "deadlock", "unknown"]

_MOST_OPS = 600_000  # Run in all the cases together, which takes about a second.
_WARPS = 4
_Number: TypeAlias = int | None  # None is not known.
_Turns: TypeAlias = Generator[None, None, list[_Number]]  # It yields when it has to wait.
_Member: TypeAlias = tuple[tuple[int, ...], int | None]  # The block and the thread, then the warp.


class Step(NamedTuple):
    """A run of a watched op, or the start of a fork."""

    op: Op
    counters: tuple[int, ...] | None  # Of the loops around it in the team. None if it may run any number of times.
    start: tuple[_Number, ...] = ()  # The index of its first lane, if that was asked for.
    is_whole: bool = False  # Whether all its lanes are known to be active, if that was asked for.


class Case(NamedTuple):
    inputs: dict[Value, int]  # The scalars that control depends on, and that are the same throughout the team.
    steps: list[Step]


class _Unknown(Exception):
    """The schedule depends on data, or takes too long to find."""


class _Deadlock(_Unknown):
    pass


def rehearse(kernel: Kernel, root: Root, watched: Collection[Op], *, locate: bool) -> list[Case] | None:
    """Every case, or None if one is not known or ends in a deadlock. `locate` asks for indices."""
    try:
        return _rehearse(kernel, root, watched, locate=locate)
    except _Unknown:
        return None


def foresee(kernel: Kernel) -> Outcome:
    """How the teams of a kernel end. A deadlock may be in a case that never comes about."""
    try:
        for root in roots(kernel.body):
            _rehearse(kernel, root, (), locate=False)
    except _Unknown as reason:
        return "deadlock" if isinstance(reason, _Deadlock) else "unknown"
    return "finish"


def _rehearse(kernel: Kernel, root: Root, watched: Collection[Op], *, locate: bool) -> list[Case]:
    own = traverse.scratch(root.op) | {op.buffer for op in root.block.ops if isinstance(op, ops.Allocate)}
    inner = list(traverse.walk(root.op))
    meetings = list(filter(_meets, inner))
    if any(isinstance(op, ops.Team) for op in inner) or not all(_is_plain(op, own) for op in meetings):
        raise _Unknown
    if not _decide_only_waits([op for op in meetings if isinstance(op, ops.Load)], root.op):
        raise _Unknown
    script = _Script(root.op, {*meetings, *watched}, {*meetings, *(watched if locate else ())})
    stage = _Stage(script)
    return [Case(case, stage.perform(dict(case))) for case in _cases(kernel, root, script.inputs)]


def _is_plain(op: Any, own: Collection[Buffer]) -> bool:
    """Whether it is private to the team, and is not a test of a barrier."""
    if isinstance(op, ops.Load):
        return op.buffer in own and op.buffer.space == "semaphore" and not op.window.shape
    return isinstance(op, ops.TEAMWORK) and op.buffer in own and getattr(op, "result", None) is None


def _decide_only_waits(reads: Sequence[ops.Load], root: Op) -> bool:
    """Whether the counts that are read serve only to say what to wait for, and so go when the waits do."""
    counts = {op.result for op in reads}
    for op in traverse.walk(root) if counts else ():
        if not counts.isdisjoint(traverse.operands(op)):
            if not (_is_scalar_arithmetic(op) or isinstance(op, ops.Wait)):
                return False
            counts.update(traverse.results(op))
    return counts.isdisjoint(x for op in traverse.walk(root) for block in traverse.blocks(op) for x in block.yields)


def _meets(op: Op) -> bool:
    return isinstance(op, ops.TEAMWORK) or blocks_until(op)


class _Script:
    """The program slice that decides when the `events` run, and where the `located` ones point."""

    def __init__(self, root: Op, events: set[Op], located: set[Op]) -> None:
        self.root, self.events, self.located = root, events, located
        needs = dependence_graph(Block(ops=(root,)))
        for op in traverse.walk(root):
            if not (traverse.blocks(op) or _is_scalar_arithmetic(op)):
                needs[op] = [x for x in needs[op] if isinstance(x, Op)] + (_positions(op) if op in located else [])
        self._needed: set[Node] = reachable(needs, events)
        # A loop with no located op in it is not run, so its bounds matter only if its results do.
        self.followed = reachable(needs, located)
        self._varying = self._find_varying()
        self.inputs: dict[Value, None] = {}
        self._kept: dict[Block, list[Op]] = {}
        self._slice(root)

    def _find_varying(self) -> set[Value]:
        """What is not a pure function of the values outside the team."""
        varying = defined_in(self.root).copy()
        for op in traverse.walk(self.root):
            if _is_scalar_arithmetic(op) and varying.isdisjoint(traverse.operands(op)):
                varying.difference_update(traverse.results(op))
        return varying

    def _slice(self, op: Op) -> None:
        used = _positions(op) if op in self.events else traverse.operands(op)
        for block in traverse.blocks(op):
            self._kept[block] = [x for x in block.ops if x in self._needed and not self._is_invariant(x)]
            used.extend(block.yields)
            for inner in self._kept[block]:
                self._slice(inner)
        if op in self.followed:
            self.inputs |= dict.fromkeys(x for x in used if x in self.followed and x not in self._varying)

    def _is_invariant(self, op: Op) -> bool:
        return _is_scalar_arithmetic(op) and self._varying.isdisjoint(traverse.results(op))

    def lines(self, block: Block) -> list[Op]:
        return self._kept[block]

    def events_in(self, op: Op) -> list[Op]:
        return [x for x in traverse.walk(op) if x in self.events]


def _is_scalar_arithmetic(op: Op) -> bool:
    if not isinstance(op, ops.Constant | ops.Index | ops.Elementwise) or op.result.shape:
        return False
    return not any(dtypes.is_float(x.dtype) for x in (op.result, *traverse.operands(op)))


def _positions(op: Any) -> list[Any]:
    """The scalars that say where an event points, and by how much it counts."""
    return [x for x in traverse.operands(op) if not x.shape and not (isinstance(op, ops.Access) and _is_data(op, x))]


def _is_data(op: ops.Access, value: Value) -> bool:
    return not any(value in x.values for x in op.window.index + op.window.guards) and value is not op.window.mask


def _cases(kernel: Kernel, root: Root, inputs: Collection[Value]) -> Iterator[dict[Value, int]]:
    """Each combination of values that the inputs may have, and perhaps some that the branches around rule out."""
    definitions = facts_of(kernel.body).definitions
    deciding = reachable(dependence_graph(Block(ops=tuple(filter(_is_pure, traverse.walk(kernel.body))))), inputs)
    points = Points(definitions)
    for op, block in root.around:
        if isinstance(op, ops.For) and op.counter in deciding:
            points = points.enter(op, block)
    if not points.complete:
        points = Points(definitions)
    found = {x: array for x in inputs if not x.shape and (array := points.value(x)) is not None}
    columns = (np.broadcast_to(array, points.count).tolist() for array in found.values())
    for row in dict.fromkeys(zip(*columns, strict=True)) if found else [()]:
        yield dict(zip(found, row, strict=True))


def _is_pure(op: Op) -> bool:
    return isinstance(op, ops.PURE)


class _Stage:
    def __init__(self, script: _Script) -> None:
        self.script, self.budget = script, _MOST_OPS
        self.values: dict[Value, _Number] = {}
        self.steps: list[Step] = []
        self.counts: dict[Buffer, Counter[Any]] = {}  # By element, and by element and warp for the waits made.
        self.signals = 0

    def perform(self, case: dict[Value, _Number]) -> list[Step]:
        self.values, self.steps, self.counts, seen = case, [], {}, -1
        assert isinstance(self.script.root, ops.Fork)
        for _ in self._fork(self.script.root, ((), None), ()):
            if seen == self.signals:
                raise _Deadlock
            seen = self.signals
        return self.steps

    def _fork(self, op: ops.Fork, member: _Member, counters: tuple[int, ...]) -> Iterator[None]:
        self.steps.append(Step(op, counters))
        path, _ = member
        names = [(path, n) if op.level == "warp" else ((*path, n), None) for n in range(len(op.members))]
        running = [self._block(block, name, counters) for block, name in zip(op.members, names, strict=True)]
        while running := [turns for turns in running if next(turns, False) is None]:
            yield

    def _block(self, block: Block, member: _Member, counters: tuple[int, ...]) -> _Turns:
        values, lines = self.values, self.script.lines(block)
        self.budget -= len(lines) + 1
        if self.budget < 0:
            remark(
                "budget", "The threads take too many steps for their schedule to be worked out.", self.script.root.loc
            )
            raise _Unknown
        for op in lines:
            if isinstance(op, ops.Index):
                values[op.result] = _wrapped(self._number(op.expression), op.result)
            elif isinstance(op, ops.Elementwise):
                given = tuple(map(values.get, op.operands))
                is_known = None not in given and _is_scalar_arithmetic(op)
                values[op.result] = (
                    _evaluate(op.function, given, op.operands[-1].dtype, op.result.dtype) if is_known else None
                )
            elif isinstance(op, ops.Fork):
                yield from self._fork(op, member, counters)
            elif isinstance(op, ops.For | ops.While | ops.If):
                values.update(zip(op.results, (yield from self._control(op, member, counters)), strict=True))
            elif _meets(op):
                yield from self._meet(op, member)
            elif op in self.script.events:
                self.steps.append(self._located(op, counters) if op in self.script.located else Step(op, counters))
        return list(map(values.get, block.yields))

    def _control(self, op: ops.For | ops.While | ops.If, member: _Member, counters: tuple[int, ...]) -> _Turns:
        values = self.values
        if op not in self.script.followed or None in map(values.get, traverse.deciding(op)):
            return self._skip(op)
        if isinstance(op, ops.If):
            return (yield from self._block(op.then if values[op.condition] else op.otherwise, member, counters))
        carried = list(map(values.get, op.inits))
        if isinstance(op, ops.For):
            for count in range(self._known(op.lower), self._known(op.upper)):
                values.update(zip(op.body.params, (count, *carried), strict=True))
                carried = yield from self._block(op.body, member, (*counters, count))
            return carried
        again = values[op.condition]
        while again:
            values.update(zip(op.carried, carried, strict=True))
            again, *carried = yield from self._block(op.body, member, counters)
        return self._skip(op) if again is None else carried

    def _skip(self, op: ops.For | ops.While | ops.If) -> list[_Number]:
        """It runs at once, since nothing in it waits."""
        events = self.script.events_in(op)
        if any(map(_meets, events)):
            raise _Unknown
        self.steps += [Step(x, None) for x in traverse.walk(op) if x in self.script.events or isinstance(x, ops.Fork)]
        return [None] * len(op.results)

    def _number(self, expression: Affine) -> _Number:
        """At the first lane."""
        total = expression.constant
        for atom, n in expression.terms:
            if isinstance(atom, Value):
                if (value := self.values.get(atom)) is None:
                    return None
                total += n * value
        return total

    def _known(self, expression: Affine | Value) -> int:
        if (number := self._number(Affine.of(expression))) is None:
            raise _Unknown
        return number

    def _is_whole(self, window: Window) -> bool:
        """Whether every lane is known to be active."""
        for guard in window.guards:
            least = sum(min(0, n * (window.shape[axis] - 1)) for axis, n in guard.lanes.items())
            if (first := self._number(guard)) is None or first + least < 0:
                return False
        return window.mask is None or bool(self.values.get(window.mask))

    def _located(self, op: Any, counters: tuple[int, ...]) -> Step:
        return Step(op, counters, tuple(map(self._number, op.window.index)), self._is_whole(op.window))

    def _meet(self, op: Any, member: _Member) -> Iterator[None]:
        counts, element = self.counts.setdefault(op.buffer, Counter()), tuple(map(self._known, op.window.index))
        if not self._is_whole(op.window):
            raise _Unknown
        match op:
            case ops.Arrive() | ops.Signal():
                counts[element] += self._known(op.amount) if isinstance(op, ops.Signal) else 2 - op.is_half
                self.signals += 1
            case ops.Load():
                self.values[op.result] = counts[element]
            case ops.Renew():
                owner = element[: len(op.buffer.owners)]
                for key in [key for key in counts if key[: len(owner)] == owner]:
                    del counts[key]
            case ops.Await():
                path, warp = member
                waiters = [(*element, path, n) for n in range(_WARPS) if warp in (None, n)]
                counts.update(waiters)
                yield from self._wait(counts, element, 2 * op.barrier.arrivals * max(counts[x] for x in waiters))
            case ops.Wait():
                yield from self._wait(counts, element, self._known(op.needed))
                counts[element] -= self._known(op.taken)

    def _wait(self, counts: Counter[Any], element: Sequence[int], needed: int) -> Iterator[None]:
        while counts[element] < needed:
            yield


def _wrapped(number: _Number, result: Value) -> _Number:
    lowest, highest = dtypes.limits(result.dtype)
    return None if number is None or result.shape else (number - lowest) % (highest - lowest + 1) + lowest


@functools.lru_cache(1 << 14)
def _evaluate(function: str, operands: tuple[Any, ...], given: DType, wanted: DType) -> Any:
    if function == "select":
        return operands[1] if operands[0] else operands[2]
    return numerics.to_scalar(numerics.evaluate(function, [numerics.from_scalar(x, given) for x in operands], wanted))
