"""Spilling: moving tiles into scratch, from where any part of them can be read at any time.

    %y: [64, 512] = reshape %x       =>      store @spilled[256*l0 + l1], %x
                                             %y = load @spilled[512*l0 + l1]

The store and the load can then be cut each in its own way. Always sound: each tile gets a buffer of its own, which is
filled where the tile is defined.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import cast

from tilax.analysis.axes import operand_parts
from tilax.ir import Block, Buffer, Kernel, Op, Shape, Value, Window, lanes, linearize, ops, traverse
from tilax.ir.builder import like
from tilax.ir.functions import identity
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, Rewriter, keep_carries
from tilax.tiling.chunks import Chunk, Cutter, for_each_chunk, next_power_of_two, pad, padded_size


def spill(kernel: Kernel, values: Collection[Value]) -> Kernel:
    """Store each of `values` as soon as it is computed, and define it as a load."""
    return _Spiller(values, lambda op: False, 0).run(kernel)


def spill_rigid_tiles(kernel: Kernel, limit: int) -> Kernel:
    """Send through scratch the tiles of more than `limit` lanes that could not be made or used a chunk at a time."""

    def is_rigid(op: Op) -> bool:
        too_large = any(padded_size(value.shape) > limit for value in traverse.results(op))
        match op:
            case ops.Reindex():
                if not too_large and padded_size(op.source.shape) <= limit:
                    return False
                parts = [operand_parts(op, axis) for axis, n in enumerate(op.result.shape) if n > 1]
                tied = {part[0][1] for part in parts if part}
                return None in parts or any(n > 1 and axis not in tied for axis, n in enumerate(op.source.shape))
            case ops.Cumulative():
                return op.result.shape[op.axis] > limit
        return too_large and isinstance(op, ops.Reshape | ops.Concatenate | ops.Atomic | ops.For | ops.While | ops.If)

    while rigid := [op for op in traverse.walk(kernel.body) if is_rigid(op)]:
        sources = {op.source for op in rigid if isinstance(op, ops.Reindex | ops.Cumulative)}
        sources.update(x for op in rigid if isinstance(op, ops.Atomic) for x in traverse.operands(op) if x.shape)
        kernel = _Spiller(sources, is_rigid, limit).run(kernel)
    return kernel


class _Spiller(Rewriter):
    def __init__(self, values: Collection[Value], is_rigid: Callable[[Op], bool], limit: int) -> None:
        super().__init__()
        self.homes = {value: Buffer("spilled", value.shape, value.dtype) for value in values}
        self.is_rigid = is_rigid
        self.limit = limit

    def scratch(self, value: Value, shape: Shape | None = None) -> Buffer:
        return self.allocate("spilled", shape or value.shape, value.dtype, zeroed=False)

    def reload(self, value: Value, buffer: Buffer) -> None:
        remark("missed", f"A value of shape {value.shape} cannot be made in chunks, and goes through memory.", self.loc)
        self.emit(ops.Load(value, buffer, Window.whole(buffer.shape)))

    def unspilled(self, values: Sequence[Value]) -> tuple[Value, ...]:
        """What to define in place of `values`, since a spilled one is now defined by its load."""
        return tuple(like([value])[0] if value in self.homes else value for value in values)

    def spill(self, values: Sequence[Value], computed: Sequence[Value]) -> None:
        for value, new in zip(values, computed, strict=True):
            if new is not value:
                self.emit(ops.Allocate(self.homes[value], zeroed=False))
                self.store(self.homes[value], None, new)
                self.reload(value, self.homes[value])

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        start = self.block(self.unspilled(block.params), lambda *params: self.spill(block.params, params))
        return Block(start.params, start.ops + self.rewrite_block(block).ops, block.yields)

    def rewrite(self, op: Op) -> Replacement:
        computed = self.unspilled(traverse.results(op))
        self.through_memory(traverse.with_results(op, computed))
        self.spill(traverse.results(op), computed)
        return ()

    def through_memory(self, op: Op) -> None:
        match op if self.is_rigid(op) else None:
            case ops.Reindex(result, source, window, other):
                self.emit(ops.Load(result, self.homes[source], window, other))
            case ops.Reshape(result, source):
                flat = self.scratch(source, (source.size,))
                self.store(flat, flattened(source.shape), source)
                self.emit(ops.Load(result, flat, flattened(result.shape)))
            case ops.Concatenate(result) as concatenate:
                buffer = self.scratch(result)
                for store in side_by_side(concatenate, buffer):
                    self.emit(store)
                self.reload(result, buffer)
            case ops.Cumulative() as scan:
                self.scan(scan)
            case ops.Atomic(result=Value() as result) as atomic:
                self.atomic_in_chunks(atomic, result)
            case ops.For() | ops.While() | ops.If() as control:
                self.control(control)
            case _:
                self.emit(op)

    def part(self, value: Value, axis: int | None, chunk: Chunk) -> Value:
        if axis is None:
            return value
        return self.load(self.homes[value], chunk.window(Window.whole(value.shape), axis))

    def chunk_size(self, result: Value, axis: int) -> int:
        """That which makes `result` fit, as far as one axis can."""
        return max(1, self.limit * next_power_of_two(result.shape[axis]) // padded_size(result.shape))

    def scan(self, op: ops.Cumulative) -> None:
        axis, dtype = op.axis, op.result.dtype
        buffer, neutral = self.scratch(op.result), identity(op.combiner, dtype)

        def step(chunk: Chunk, before: Value) -> list[Value]:
            if op.reverse:
                chunk = replace(chunk, number=chunk.count - 1 - chunk.number)
            source = pad(self, self.part(op.source, axis, chunk), axis, chunk, neutral)
            scanned = self.apply(op.combiner, before, self.cumulative(op.combiner, source, axis, op.reverse))
            self.store(buffer, chunk.window(Window.whole(buffer.shape), axis), scanned)
            return [self.apply(op.combiner, before, self.reduce(op.combiner, source, [axis]))]

        shape = tuple(1 if n == axis else extent for n, extent in enumerate(op.result.shape))
        start = self.full(shape, neutral, dtype)
        for_each_chunk(self, op.result.shape[axis], self.chunk_size(op.result, axis), step, [start])
        self.reload(op.result, buffer)

    def atomic_in_chunks(self, op: ops.Atomic, result: Value) -> None:
        axis = next(axis for axis, n in enumerate(result.shape) if n > 1)  # This keeps the lanes in order.
        buffer = self.scratch(result)

        def step(chunk: Chunk) -> None:
            cutter = Cutter(self, chunk)
            cutter.parts = {part: self.part(*part, chunk) for part in operand_parts(op, axis) or ()}
            cutter.cut(op, axis)
            self.store(buffer, chunk.window(Window.whole(buffer.shape), axis), cutter.part(result, axis))

        for_each_chunk(self, result.shape[axis], self.chunk_size(result, axis), step)
        self.reload(result, buffer)

    def control(self, op: ops.For | ops.While | ops.If) -> None:
        """Pass large tiles in and out of blocks through memory."""
        large = [n for n, value in enumerate(op.results) if padded_size(value.shape) > self.limit]
        buffers = {n: self.scratch(op.results[n]) for n in large}

        def through_buffers(block: Block) -> Block:
            def body(*_: Value) -> Sequence[Value]:
                for n, buffer in buffers.items() if block.params else ():
                    self.reload(block.params[n - len(op.results)], buffer)
                self.ops += block.ops
                for n, buffer in buffers.items():
                    self.store(buffer, None, block.yields[n - len(op.results)])
                return block.yields

            return self.block(block.params, body)

        if not isinstance(op, ops.If):
            for n, buffer in buffers.items():
                self.store(buffer, None, op.inits[n])
        keep = [n not in buffers for n in range(len(op.results))]
        self.emit(keep_carries(cast(ops.For | ops.While | ops.If, traverse.map_blocks(op, through_buffers)), keep))
        for n, buffer in buffers.items():
            self.reload(op.results[n], buffer)


def flattened(shape: Shape) -> Window:
    """A tile that lies in row-major order in a buffer of one axis. Through these, memory does a reshape."""
    return Window(shape, (linearize(lanes(shape), shape),))


def side_by_side(op: ops.Concatenate, buffer: Buffer) -> Iterator[ops.Store]:
    """The stores that leave the result of `op` in `buffer`."""
    start = 0
    for operand in op.operands:
        index = tuple(x + start * (axis == op.axis) for axis, x in enumerate(lanes(operand.shape)))
        yield ops.Store(buffer, Window(operand.shape, index), operand)
        start += operand.shape[op.axis]
