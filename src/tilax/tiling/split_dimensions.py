"""Tiling: cutting programs into smaller ones that run in parallel.

    %x: [256, 64] = load @x[l0, l1]            parallel for %i in 0 .. 4
    store @o[l0, l1], exp %x             =>      %x: [64, 64] = load @x[l0 + 64*%i, l1]
                                                 store @o[l0 + 64*%i, l1], exp %x

Sound for the dimensions that `dimensions` finds: no element of an operand is touched by two chunks of which one writes
it, and scratch is private. Effects that lack the dimension are left to the first chunk.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilax.analysis.effects import is_parallel
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.tiling.chunks import Chunk, Cutter, scratch_axis
from tilax.tiling.dimensions import Cuts, Dimension, ProgramBody, trip_count
from tilax.tiling.nests import map_nests, nested


def split_programs(kernel: Kernel, choose: Callable[[ProgramBody], Cuts]) -> Kernel:
    """Add a loop to each outermost parallel nest, or make one, for each dimension that `choose` cuts."""

    def split(nest: list[ops.For]) -> list[Op] | None:
        program = ProgramBody(Block(ops=(nest[-1] if nest else kernel).body.ops), math.prod(map(trip_count, nest)))
        cuts = {dimension: size for dimension, size in choose(program).items() if size < dimension.extent}
        if not cuts:
            return None
        wanted = [(dimension, cuts[dimension]) for dimension in program.dimensions if dimension in cuts]
        for dimension, size in wanted:
            buffer, axis = dimension.origins[0]
            text = f"Along axis {axis} of {buffer.name}, {dimension.extent} lanes are cut into programs of {size}."
            remark("done", text, nest[0].loc if nest else kernel.loc)
        return [nested(nest, _split(program, wanted).ops)]

    if any(map(is_parallel, traverse.walk(kernel.body))):
        return map_nests(kernel, split)
    body = split([])
    return replace(kernel, body=Block(ops=tuple(body))) if body else kernel


def _split(program: ProgramBody, wanted: Sequence[tuple[Dimension, int]]) -> Block:
    if not wanted:
        return program.body
    (old, size), *rest = wanted
    # Earlier cuts have rewritten the body, so the dimension is found again by the operands that it walks.
    dimension = next((d for d in program.dimensions if d.origins[0] == old.origins[0] and d.extent == old.extent), None)
    if dimension is None:
        return _split(program, rest)
    counter = Value((), dtypes.INDEX)
    body = _ProgramCutter(dimension, Chunk(dimension.extent, size, Affine.of(counter) * size)).program(program.body)
    body = _split(ProgramBody(body), rest)
    count = Affine.of(-(-dimension.extent // size))
    return Block(ops=(ops.For((), Affine(), count, (), Block((counter,), body.ops), Order.PARALLEL),))


class _ProgramCutter(Cutter):
    """Emits each op once for each of its versions. Whole versions keep their values and buffers."""

    def __init__(self, dimension: Dimension, chunk: Chunk) -> None:
        super().__init__(Builder(), chunk)
        self.versions = dimension.versions
        self.scratch: dict[tuple[Buffer, int | None], Buffer] = {}

    def program(self, body: Block) -> Block:
        edge, cut = self.edge(body), self.cut_block(body)
        if edge is None:
            return cut
        self.builder.emit(ops.If((), self.builder.holds(edge), cut))
        return Block(ops=tuple(self.builder.ops))

    def edge(self, body: Block) -> Affine | None:
        """A guard that all effects share and that fails for whole chunks: those beyond the edge of an array."""
        scratch, outside = traverse.scratch(body), set(traverse.free_values(body))
        shared: list[Affine] | None = None
        for op in traverse.walk(body):
            if isinstance(op, ops.Print | ops.Assert):
                return None
            if isinstance(op, ops.Store | ops.Atomic) and op.buffer not in scratch:
                (axis,) = self.versions[op]
                limits = [guard.without_lanes() for guard in op.window.guards if guard.lanes == {axis: -1}]
                limits = [limit for limit in limits if limit.is_scalar and outside.issuperset(limit.values)]
                shared = [limit for limit in limits if shared is None or limit in shared]
        return shared[0] - self.chunk.start if shared else None

    def cut_block(self, block: Block) -> Block:
        return self.builder.block((), lambda: self.emit_all(block))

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
            self.cut(op, axis, scratch)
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
            then, otherwise = (Block((), self.cut_block(block).ops, use(block.yields)) for block in traverse.blocks(op))
            return replace(op, results=define(op.results), then=then, otherwise=otherwise)
        counters, tests = isinstance(op, ops.For), isinstance(op, ops.While)
        params = (*op.body.params[:counters], *define(op.carried))
        body = Block(params, self.cut_block(op.body).ops, (*op.body.yields[:tests], *use(op.body.yields[tests:])))
        return replace(op, results=define(op.results), inits=use(op.inits), body=body)
