"""Cutting programs into smaller ones that run in parallel.

Sound for the dimensions that `analysis.dimensions` finds: no element of an operand is touched by two chunks of which
one writes it, and scratch is private. Effects that lack the dimension are left to the first chunk.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import TypeAlias

from tilax.analysis.axes import Part
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.tiling.chunks import Chunk, emit_chunk
from tilax.tiling.dimensions import Cuts, Dimension, Program, analyse_program, scratch_axis, trip_count

Smaller: TypeAlias = Callable[[Dimension, int], int]  # The next size to try after a size. The same one ends the search.

_MOST_ADDED_WORK = 1.35  # A halving that costs more than this repeats too much of the program.
_LEAST_TASK = 2**15  # Work below which a task costs more to hand out than to do.
_TASK_ROW = 64
_SHORT = 4  # Vectors pass over a last axis that is no longer.
_TASKS_PER_THREAD = 4
_STRAGGLING = 0.5  # The share of a task by which some thread starts late or runs slowly.


def split_programs(kernel: Kernel, choose: Callable[[Program], Cuts]) -> Kernel:
    """Add a loop to each outermost parallel nest, or make one, for each dimension that `choose` cuts."""

    def split(body: Block, count: int) -> Block:
        program = analyse_program(body, count)
        cuts = choose(program)
        wanted = [(d, cuts[d]) for d in program.dimensions if cuts.get(d, d.extent) < d.extent]
        return _split(program, wanted) if wanted else body

    def split_nest(nest: list[ops.For]) -> list[Op] | None:
        whole = Block(ops=nest[-1].body.ops)
        body = split(whole, math.prod(map(trip_count, nest)))
        return None if body is whole else [nested(nest, body.ops)]

    if any(map(is_parallel, traverse.walk(kernel.body))):
        return map_nests(kernel, split_nest)
    body = split(kernel.body, 1)
    return kernel if body is kernel.body else replace(kernel, body=body)


def split_for_tasks(kernel: Kernel, threads: int) -> Kernel:
    """Cut programs for as long as `threads` threads of a CPU would finish sooner. No result changes by a bit."""
    return split_programs(kernel, lambda program: _task_cuts(program, threads))


def most_programs(body: Block, count: int, wanted: int) -> int:
    """How many programs `count` runs of `body` can be cut into at little cost, up to about `wanted`."""
    program = analyse_program(body, count)
    cuts: Cuts = {}
    while program.count_after(cuts) < wanted and (finer := refine(program, cuts, partial(_halve, _TASK_ROW))):
        cuts = finer
    return program.count_after(cuts)


def _halve(dot_side: int, dimension: Dimension, size: int) -> int:
    """A dot with a very short side, or a reduction whose last axes become short, would be summed in another order."""
    unit = _TASK_ROW if dimension.is_contiguous else min(dot_side, _TASK_ROW) if dimension.spans_dot else 1
    least = dot_side if dimension.spans_dot else 2 * _SHORT if dimension.shapes_a_sum(_SHORT) else 1
    return min(size, max(least, -(-size // (2 * unit)) * unit))


def _task_cuts(program: Program, threads: int) -> Cuts:
    def time(cuts: Cuts) -> float:
        count = program.count_after(cuts)
        return program.work(cuts) / count * (-(-count // threads) + _STRAGGLING)

    def narrow_dots(dimension: Dimension, size: int) -> int:
        return _halve(16, dimension, size) if dimension.spans_dot else size

    cuts: Cuts = {}
    worthwhile = program.count * program.work({}) // _LEAST_TASK
    # Each task packs the operands of its dots anew, so they only become narrow to keep threads from standing idle.
    phases = (threads * _TASKS_PER_THREAD, partial(_halve, 128), _MOST_ADDED_WORK), (threads, narrow_dots, 1.8)
    for most, smaller, added in phases:
        while program.count_after(cuts) < min(most, worthwhile):
            finer = refine(program, cuts, smaller, added)
            if finer is None or time(finer) >= time(cuts):
                break
            cuts = finer
    return cuts


def refine(program: Program, cuts: Cuts, smaller: Smaller, most_added: float = _MOST_ADDED_WORK) -> Cuts | None:
    """Make the chunks of one dimension smaller: the one that repeats the least work, leading axes first."""
    best, least = None, program.work(cuts) * most_added
    for dimension in sorted(program.dimensions, key=lambda dimension: dimension.is_contiguous):
        size = cuts.get(dimension, dimension.extent)
        overlaps = any(other is not dimension and set(other.origins) & set(dimension.origins) for other in cuts)
        if not overlaps and (finer := smaller(dimension, size)) < size:
            candidate = {**cuts, dimension: finer}
            if (work := program.work(candidate)) < least:
                best, least = candidate, work / 1.01  # Scalar work should not decide between near equals.
    return best


def is_parallel(op: Op) -> bool:
    return isinstance(op, ops.For) and op.order is Order.PARALLEL


def parallel_nest(op: Op) -> list[ops.For]:
    """The perfectly nested parallel loops that start at `op`."""
    if not (isinstance(op, ops.For) and is_parallel(op)):
        return []
    return [op, *(parallel_nest(op.body.ops[0]) if len(op.body.ops) == 1 else [])]


def rectangular(nest: list[ops.For]) -> list[ops.For]:
    """The outer loops of a nest, as far as no bound depends on a counter."""
    counters = {loop.counter for loop in nest}
    return list(takewhile(lambda loop: counters.isdisjoint(loop.lower.values + loop.upper.values), nest))


def nested(loops: Sequence[ops.For], body: tuple[Op, ...]) -> Op:
    """A nest of these loops around another body."""
    for loop in reversed(loops):
        body = (replace(loop, body=Block(loop.body.params, body)),)
    return body[0]


def map_nests(kernel: Kernel, rewrite: Callable[[list[ops.For]], Sequence[Op] | None]) -> Kernel:
    """Replace each outermost parallel nest for which `rewrite` gives ops. With none, the kernel itself comes back."""
    changed = False

    def visit(block: Block) -> Block:
        nonlocal changed
        done: list[Op] = []
        for op in block.ops:
            if not is_parallel(op):
                done.append(traverse.map_blocks(op, visit))
            elif (new := rewrite(parallel_nest(op))) is None:
                done.append(op)
            else:
                done += new
                changed = True
        return replace(block, ops=tuple(done))

    body = visit(kernel.body)
    return replace(kernel, body=body) if changed else kernel


def cut_program(body: Block, dimension: Dimension, chunk: Chunk) -> tuple[Op, ...]:
    """The ops for one chunk of a program."""
    return _Cutter(dimension, chunk).cut_ops(body)


def _split(program: Program, wanted: Sequence[tuple[Dimension, int]]) -> Block:
    if not wanted:
        return program.body
    (old, size), *rest = wanted
    # Earlier cuts have rewritten the body, so the dimension is found again by the operands that it walks.
    dimension = next((d for d in program.dimensions if d.origins[0] == old.origins[0] and d.extent == old.extent), None)
    if dimension is None:
        return _split(program, rest)
    counter = Value((), dtypes.INDEX)
    body = _Cutter(dimension, Chunk(dimension.extent, size, Affine.of(counter) * size)).program(program.body)
    if rest:
        body = _split(analyse_program(body, 1), rest)
    count = Affine.of(-(-dimension.extent // size))
    return Block(ops=(ops.For((), Affine(), count, (), Block((counter,), body.ops), Order.PARALLEL),))


class _Cutter:
    """Emits each op once for each of its versions. Whole versions keep their values and buffers."""

    def __init__(self, dimension: Dimension, chunk: Chunk) -> None:
        self.versions = dimension.versions
        self.chunk = chunk
        self.builder = Builder()
        self.parts: dict[Part, Value] = {}
        self.scratch: dict[tuple[Buffer, int | None], Buffer] = {}

    def part(self, value: Value, axis: int | None) -> Value:
        return value if axis is None else self.parts[value, axis]

    def program(self, body: Block) -> Block:
        edge = self.edge(body)
        cut = Block(ops=self.cut_ops(body))
        if edge is not None:
            self.builder.emit(ops.If((), self.builder.holds(edge), cut))
            return Block(ops=tuple(self.builder.ops))
        return cut

    def edge(self, body: Block) -> Affine | None:
        """A guard that all effects share and that fails for whole chunks: those beyond the edge of an array."""
        everything = list(traverse.walk(body))
        scratch = {op.buffer for op in everything if isinstance(op, ops.Allocate)}
        outside = set(traverse.free_values(body))
        shared: list[Affine] | None = None
        for op in everything:
            if isinstance(op, ops.Print | ops.Assert):
                return None
            if isinstance(op, ops.Store | ops.Atomic) and op.buffer not in scratch:
                (axis,) = self.versions[op]
                limits = [guard.without_lanes() for guard in op.window.guards if guard.lanes == {axis: -1}]
                limits = [limit for limit in limits if limit.is_scalar and outside.issuperset(limit.values)]
                shared = [limit for limit in limits if shared is None or limit in shared]
        return shared[0] - self.chunk.start if shared else None

    def cut_ops(self, block: Block) -> tuple[Op, ...]:
        return self.builder.block((), lambda: self.emit_all(block)).ops

    def emit_all(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ops.For | ops.While | ops.If):
                self.builder.emit(self.control(op))
            elif isinstance(op, ops.Allocate):
                self.allocate(op)
            else:
                for axis in self.versions.get(op, ()):
                    self.emit(op, axis)

    def allocate(self, op: ops.Allocate) -> None:
        for axis in self.versions.get(op.buffer, ()):
            buffer = op.buffer if axis is None else replace(op.buffer, shape=self.chunk.shape(op.buffer.shape, axis))
            self.scratch[op.buffer, axis] = buffer
            self.builder.emit(replace(op, buffer=buffer))

    def emit(self, op: Op, axis: int | None) -> None:
        if axis is not None:
            tied = scratch_axis(op, axis) if isinstance(op, ops.Access) else None
            scratch = self.scratch.get((op.buffer, tied)) if isinstance(op, ops.Access) and tied is not None else None
            self.parts |= emit_chunk(self.builder, op, axis, self.chunk, self.part, scratch)
        elif isinstance(op, ops.Print) or (isinstance(op, ops.Store | ops.Atomic) and op.buffer not in self.versions):
            self.builder.emit(ops.If((), self.builder.holds(-self.chunk.start), Block(ops=(op,)), loc=op.loc))
        else:
            self.builder.emit(op)

    def control(self, op: ops.For | ops.While | ops.If) -> Op:
        slots = [(n, axis) for n, result in enumerate(op.results) for axis in self.versions.get(result, ())]

        def use(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(self.part(values[n], axis) for n, axis in slots)

        def define(values: Sequence[Value]) -> tuple[Value, ...]:
            self.parts |= {(values[n], axis): self.chunk.like(values[n], axis) for n, axis in slots if axis is not None}
            return use(values)

        if isinstance(op, ops.If):
            then, otherwise = (Block((), self.cut_ops(block), use(block.yields)) for block in traverse.blocks(op))
            return replace(op, results=define(op.results), then=then, otherwise=otherwise)
        counters, tests = isinstance(op, ops.For), isinstance(op, ops.While)
        params = (*op.body.params[:counters], *define(op.carried))
        body = Block(params, self.cut_ops(op.body), (*op.body.yields[:tests], *use(op.body.yields[tests:])))
        return replace(op, results=define(op.results), inits=use(op.inits), body=body)
