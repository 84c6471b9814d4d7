"""Cutting a kernel into launches: one for each parallel nest, and one of a single program for the code between.

Sound because launches run in order, and a value reaches a later one unchanged. It is computed again if it is pure or
reads memory that nothing writes. Any other value, a branch's condition included, is passed through scratch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilax.backends.cuda.scratch import zero
from tilax.ir import Affine, Block, Buffer, Builder, Op, Order, Value, dtypes, ops, traverse
from tilax.runtime.cuda import MAX_COUNTERS

PROGRAMS = -1  # The `grid_axis` of the loop whose iterations a launch shares among its programs.
_MAX_REPEATS = 1024  # A serial loop around a parallel nest launches it once a step, up to this many times.


@dataclass(frozen=True, slots=True)
class Launch:
    body: Block  # Its parameters are the counters of the serial loops that the host runs around it.
    counts: tuple[range, ...]


Step: TypeAlias = tuple[int, tuple[int, ...]]  # Which launch, and the values of its counters.


@dataclass(frozen=True, slots=True)
class Schedule:
    launches: tuple[Launch, ...]
    steps: tuple[Step, ...]
    shared: tuple[Buffer, ...]  # Scratch that outlives a launch, of which all programs see one copy.


def schedule(body: Block, settled: Collection[Buffer] = ()) -> Schedule:
    """Buffers that are `settled` are written only by the nests at the start of `body`, and read only after those."""
    planner = _Planner(body)
    planner.written.difference_update(settled)
    steps = planner.plan(body, _Context())
    # Later pieces come first, as they tell earlier ones which values to leave in memory.
    launches = [planner.finish(piece) for piece in reversed(planner.pieces)][::-1]
    return Schedule(tuple(launches), tuple(steps), tuple(planner.shared))


@dataclass(frozen=True, slots=True)
class _Context:
    loops: tuple[ops.For, ...] = ()
    conditions: tuple[tuple[Value, bool], ...] = ()


@dataclass(slots=True)
class _Piece:
    context: _Context
    serial: list[Op] = field(default_factory=list)
    exports: dict[Value, Buffer] = field(default_factory=dict)
    nest: ops.For | None = None


def _is_parallel(op: Op) -> bool:
    return isinstance(op, ops.For) and op.order is Order.PARALLEL


def _count(loop: ops.For) -> range:
    return range(loop.lower.constant, loop.upper.constant)


class _Planner:
    def __init__(self, body: Block) -> None:
        self.written = {op.buffer for op in traverse.walk(body) if isinstance(op, ops.Store | ops.Atomic)}
        self.pieces: list[_Piece] = []
        self.shared: list[Buffer] = []
        self.recipes: dict[Value, tuple[int, Op]] = {}
        self.makers: dict[Value, _Piece] = {}

    def is_repeatable(self, op: Op) -> bool:
        """Whether any program may work `op` out for itself, at any time."""
        is_constant = isinstance(op, ops.Load) and not op.volatile and op.buffer not in self.written
        return is_constant or isinstance(op, ops.PURE)

    def plan(self, block: Block, context: _Context) -> list[Step]:
        steps: list[Step] = []
        current: _Piece | None = None

        def begin(piece: _Piece) -> _Piece:
            steps.append((len(self.pieces), ()))
            self.pieces.append(piece)
            return piece

        for op in self.without_allocations(block):
            if self.is_repeatable(op):
                self.recipes[traverse.results(op)[0]] = len(self.recipes), op
                continue
            holds_nest = not traverse.results(op) and any(map(_is_parallel, traverse.walk(op)))
            if isinstance(op, ops.For) and _is_parallel(op):
                begin(_Piece(context, nest=op))
            elif isinstance(op, ops.If) and holds_nest:
                for branch, taken in (op.then, True), (op.otherwise, False):
                    conditions = (*context.conditions, (op.condition, taken))
                    steps += self.plan(branch, replace(context, conditions=conditions))
            elif isinstance(op, ops.For) and holds_nest and _host_can_run((*context.loops, op)):
                inner = self.plan(op.body, replace(context, loops=(*context.loops, op)))
                steps += [(launch, (n, *counters)) for n in _count(op) for launch, counters in inner]
            else:
                current = current or begin(_Piece(context))
                current.serial.append(op)
                self.makers.update(dict.fromkeys(traverse.results(op), current))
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

    def finish(self, piece: _Piece) -> Launch:
        b = Builder()
        counters = tuple(loop.counter for loop in piece.context.loops)
        present = set(counters)

        def work(_: Value) -> None:
            for op in piece.serial:
                self.fetch(b, traverse.free_values(op), present)
                b.emit(op)
                present.update(traverse.results(op))
            for value, buffer in piece.exports.items():
                b.store(buffer, None, value)

        def under(conditions: Sequence[tuple[Value, bool]]) -> None:
            if conditions:
                condition, taken = conditions[0]
                self.fetch(b, [condition], present)
                b.branch(condition if taken else b.apply("not", condition), lambda: under(conditions[1:]))
            elif piece.nest:
                self.fetch(b, traverse.free_values(piece.nest), present)
                self.flatten(b, piece.nest)
            else:
                b.loop(0, 1, work, order=Order.PARALLEL, grid_axis=PROGRAMS)

        body = b.block(counters, lambda *_: under(piece.context.conditions))
        return Launch(body, tuple(map(_count, piece.context.loops)))

    def fetch(self, b: Builder, values: Iterable[Value], present: set[Value]) -> None:
        """Define `values` in this launch: work them out again, or read what an earlier launch left."""
        wanted, recipes = list(values), []
        while wanted:
            value = wanted.pop()
            if value in present:
                continue
            present.add(value)
            if value in self.recipes:
                recipes.append(self.recipes[value])
                wanted += traverse.operands(self.recipes[value][1])
                continue
            exports = self.makers[value].exports
            if value not in exports:
                exports[value] = Buffer("passed", value.shape, value.dtype)
                self.shared.append(exports[value])
            b.load(exports[value])
            b.ops[-1] = traverse.with_results(b.ops[-1], (value,))
        for _, op in sorted(recipes):
            b.emit(op)

    def flatten(self, b: Builder, outermost: ops.For) -> None:
        """Emit one loop over all the points of a nest. The innermost counter varies fastest."""
        nest, inside = [outermost], {outermost.counter}
        while len(rest := [op for op in nest[-1].body.ops if not self.is_repeatable(op)]) == 1:
            inner = rest[0]
            inside.update(value for op in nest[-1].body.ops for value in traverse.results(op))
            if not isinstance(inner, ops.For) or not _is_parallel(inner):
                break
            if inside.intersection((inner.upper - inner.lower).values):
                break
            nest.append(inner)
            inside.add(inner.counter)
        extents = [loop.upper - loop.lower for loop in nest]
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
            offsets = []
            for size in reversed(sizes[1:]):
                offsets.append(b.apply("rem", number, size))
                number = b.apply("div", number, size)
            for loop, offset in zip(nest, [number, *reversed(offsets)], strict=True):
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

    def splice(block: Block) -> Block:
        new = (part for op in block.ops for part in (b.ops if op is loop else [traverse.map_blocks(op, splice)]))
        return replace(block, ops=tuple(new))

    return splice(body)
