"""Kernel fission: a launch for each parallel nest, and one of a single program for the code between.

    %t = for ...                       launch 0, of 1 program:    %t = for ...;  store @passed, %t
    parallel for %i in 0 .. 64   =>    launch 1, of 64 programs:  %t = load @passed
      store @o[%i], %t                                            store @o[program], %t

Sound because launches run in order, and a value reaches a later one unchanged. It is computed again if it is pure or
reads memory that nothing writes. Any other value, a branch's condition included, is passed through scratch.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilax.analysis.effects import effects, is_parallel
from tilax.backends.cuda.scratch import zero
from tilax.ir import Affine, Block, Buffer, Builder, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.rewrite import replace_ops
from tilax.runtime.cuda import MAX_COUNTERS
from tilax.tiling.handover import Handover, is_constant
from tilax.tiling.nests import unravel

PROGRAMS = -1  # The `grid_axis` of the loop whose iterations a launch shares among its programs.
_MAX_REPEATS = 1024  # A serial loop around a parallel nest launches it once a step, up to this many times.


@dataclass(frozen=True, slots=True)
class Launch:
    body: Block  # Its parameters are the counters of the serial loops that the host runs around it.
    counts: tuple[range, ...]


Step: TypeAlias = tuple[int, tuple[int, ...]]  # Which launch, and the values of its counters.
_Condition: TypeAlias = tuple[Value, bool]  # That of a branch, and which way it went.


@dataclass(frozen=True, slots=True)
class Schedule:
    launches: tuple[Launch, ...]
    steps: tuple[Step, ...]
    shared: tuple[Buffer, ...]  # Scratch that outlives a launch, of which all programs see one copy.


def schedule(body: Block, settled: Collection[Buffer] = ()) -> Schedule:
    """Buffers that are `settled` are written only by the nests at the start of `body`, and read only after those."""
    planner = _Planner(body, settled)
    steps = planner.plan(body, (), ())
    handover = Handover(planner.repeatable)
    # Later stretches come first, as they tell earlier ones which values to leave in memory.
    launches = [planner.finish(stretch, handover) for stretch in reversed(planner.stretches)][::-1]
    passed = (store.buffer for store in handover.stores.values())
    return Schedule(tuple(launches), tuple(steps), (*planner.shared, *passed))


@dataclass(slots=True)
class _Stretch:
    """The code of one launch, and the loops and branches around it."""

    loops: tuple[ops.For, ...]
    conditions: tuple[_Condition, ...]
    serial: list[Op] = field(default_factory=list)
    nest: ops.For | None = None


def _count(loop: ops.For) -> range:
    return range(loop.lower.constant, loop.upper.constant)


class _Planner:
    def __init__(self, body: Block, settled: Collection[Buffer]) -> None:
        self.written = effects(body.ops).writes - set(settled)
        self.stretches: list[_Stretch] = []
        self.shared: list[Buffer] = []
        self.repeatable: list[Op] = []  # What any program may work out for itself, at any time.

    def plan(self, block: Block, loops: tuple[ops.For, ...], conditions: tuple[_Condition, ...]) -> list[Step]:
        steps: list[Step] = []
        current: _Stretch | None = None

        def begin(stretch: _Stretch) -> _Stretch:
            steps.append((len(self.stretches), ()))
            self.stretches.append(stretch)
            return stretch

        for op in self.without_allocations(block):
            if is_constant(op, self.written):
                self.repeatable.append(op)
                continue
            holds_nest = not traverse.results(op) and any(map(is_parallel, traverse.walk(op)))
            if isinstance(op, ops.For) and is_parallel(op):
                begin(_Stretch(loops, conditions, nest=op))
            elif isinstance(op, ops.If) and holds_nest:
                for branch, taken in (op.then, True), (op.otherwise, False):
                    steps += self.plan(branch, loops, (*conditions, (op.condition, taken)))
            elif isinstance(op, ops.For) and holds_nest and _host_can_run((*loops, op)):
                inner = self.plan(op.body, (*loops, op), conditions)
                steps += [(launch, (n, *counters)) for n in _count(op) for launch, counters in inner]
            else:
                current = current or begin(_Stretch(loops, conditions))
                current.serial.append(op)
                continue
            current = None
        return steps

    def without_allocations(self, block: Block) -> list[Op]:
        b = Builder()
        for op in block.ops:
            if isinstance(op, ops.Allocate):
                self.shared.append(op.buffer)
                if op.zeroed:
                    self.written.add(op.buffer)
                    zero(b, op.buffer)
            else:
                b.emit(op)
        return b.ops

    def finish(self, stretch: _Stretch, handover: Handover) -> Launch:
        b = Builder()
        counters = tuple(loop.counter for loop in stretch.loops)
        present = set(counters)

        def fetch(values: Iterable[Value]) -> None:
            for op in handover.fetch(values, lambda value: value not in present):
                b.emit(op)
                present.update(traverse.results(op))

        def work(_: Value) -> None:
            for op in stretch.serial:
                fetch(traverse.free_values(op))
                b.emit(op)
                present.update(traverse.results(op))
            own = {value for op in stretch.serial for value in traverse.results(op)}
            b.ops += (store for value, store in handover.stores.items() if value in own)

        def under(conditions: Sequence[_Condition]) -> None:
            if conditions:
                condition, taken = conditions[0]
                fetch([condition])
                b.branch(condition if taken else b.apply("not", condition), lambda: under(conditions[1:]))
            elif stretch.nest:
                fetch(traverse.free_values(stretch.nest))
                self.flatten(b, stretch.nest)
            else:
                b.loop(0, 1, work, order=Order.PARALLEL, grid_axis=PROGRAMS)

        body = b.block(counters, lambda *_: under(stretch.conditions))
        return Launch(body, tuple(map(_count, stretch.loops)))

    def flatten(self, b: Builder, outermost: ops.For) -> None:
        """Emit one loop over all the points of a nest. The innermost counter varies fastest."""
        nest, inside = [outermost], {outermost.counter}
        while len(rest := [op for op in nest[-1].body.ops if not is_constant(op, self.written)]) == 1:
            inner = rest[0]
            inside.update(value for op in nest[-1].body.ops for value in traverse.results(op))
            if not isinstance(inner, ops.For) or not is_parallel(inner):
                break
            if inside.intersection(inner.trips.values):
                break
            nest.append(inner)
            inside.add(inner.counter)
        extents = [loop.trips for loop in nest]
        sizes = [
            b.constant(max(1, extent.constant), dtypes.INDEX)
            if extent.is_constant
            else b.apply("max", b.index(extent), 0)
            for extent in extents
        ]
        total = Affine.of(math.prod(max(0, extent.constant) for extent in extents if extent.is_constant))
        for extent, size in zip(extents, sizes, strict=True):
            if not extent.is_constant:
                total = Affine.of(b.apply("mul", b.index(total), size))

        def point(number: Value) -> None:
            for loop, offset in zip(nest, unravel(b, number, sizes), strict=True):
                b.emit(ops.Index(loop.counter, loop.lower + offset))
                b.ops += [op for op in loop.body.ops if op not in nest]

        with b.at(outermost.loc):
            b.loop(0, total, point, order=Order.PARALLEL, grid_axis=PROGRAMS)


def _host_can_run(loops: Sequence[ops.For]) -> bool:
    if len(loops) > MAX_COUNTERS or not all(loop.lower.is_constant and loop.upper.is_constant for loop in loops):
        return False
    return math.prod(len(_count(loop)) for loop in loops) <= _MAX_REPEATS


def programs_loop(body: Block) -> ops.For:
    return next(op for op in traverse.walk(body) if isinstance(op, ops.For) and op.grid_axis == PROGRAMS)


def distribute(body: Block, program: Value, programs: int) -> Block:
    """Leave `program` its share of the iterations: its own number, and every `programs`-th one after it."""
    loop = programs_loop(body)
    b = Builder(loop.loc)

    def iteration(turn: Value | int) -> None:
        b.emit(ops.Index(loop.counter, Affine.of(turn) * programs + program))
        b.ops += loop.body.ops

    if loop.upper == Affine.of(programs):
        iteration(0)
    else:
        turns = b.apply("div", b.index(loop.upper - program + (programs - 1)), b.constant(programs, dtypes.INDEX))
        b.loop(0, turns, iteration, order=Order.PARALLEL)
    return replace_ops(body, {loop: b.ops})
