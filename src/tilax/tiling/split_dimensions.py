"""Tiling: cutting programs into smaller ones that run in parallel.

    %x: [256, 64] = load @x[l0, l1]            parallel for %i in 0 .. 4
    store @o[l0, l1], exp %x             =>      %x: [64, 64] = load @x[l0 + 64*%i, l1]
                                                 store @o[l0 + 64*%i, l1], exp %x

Sound for the dimensions that have origins: no element of an operand is touched by two chunks of which one writes
it, and scratch is private. Effects that lack the dimension are left to the first chunk.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilax.ir import Affine, Block, Buffer, Builder, Op, Order, Value, ops, traverse
from tilax.tiling.axis_graph import Cuts, Dimension
from tilax.tiling.chunks import Chunk, Cutter, for_each_chunk, scratch_axis
from tilax.tiling.dimensions import ProgramBody


def split_dimensions(program: ProgramBody, cuts: Cuts) -> Block:
    """A parallel loop for each dimension, outermost first, around what is left of the body."""
    if not cuts:
        return program.body
    (old, size), *rest = cuts.items()
    # Earlier cuts have rewritten the body, so the dimension is found again by the operands that it walks.
    dimension = next((d for d in program.dimensions if d.origins[0] == old.origins[0] and d.extent == old.extent), None)
    if dimension is None:
        return split_dimensions(program, dict(rest))

    def one_program(chunk: Chunk) -> None:
        body = _ProgramCutter(dimension, chunk).program(program.body)
        b.ops += split_dimensions(ProgramBody(body), dict(rest)).ops

    b = Builder()
    for_each_chunk(b, dimension.extent, size, one_program, order=Order.PARALLEL)
    return Block(ops=tuple(b.ops))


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
