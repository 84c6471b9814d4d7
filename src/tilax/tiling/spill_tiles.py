"""Moving tiles into scratch, from where any part of them can be read at any time.

Always sound: each tile gets a buffer of its own, which is filled where the tile is defined.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tilax.analysis.axes import operand_parts
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Shape, Value, Window, lanes, linearize, ops, traverse
from tilax.ir.builder import like
from tilax.ir.functions import identity
from tilax.tiling.chunks import Chunk, emit_chunk, pad


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def padded_size(shape: Shape) -> int:
    """The lanes that a tile takes up when each axis is rounded up to a power of two."""
    return 1 << sum((n - 1).bit_length() for n in shape)


def spill(kernel: Kernel, values: Collection[Value]) -> Kernel:
    """Store each of `values` as soon as it is computed, and define it as a load."""
    return replace(kernel, body=_Spiller(values, lambda op: False, 0).block(kernel.body))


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
        kernel = replace(kernel, body=_Spiller(sources, is_rigid, limit).block(kernel.body))
    return kernel


class _Spiller:
    def __init__(self, values: Collection[Value], is_rigid: Callable[[Op], bool], limit: int) -> None:
        self.values = values
        self.is_rigid = is_rigid
        self.limit = limit
        self.builder = Builder()
        self.homes: dict[Value, Buffer] = {}

    def allocate(self, shape: Shape, value: Value) -> Buffer:
        return self.builder.allocate("spilled", shape, value.dtype, zeroed=False)

    def reload(self, value: Value, buffer: Buffer) -> None:
        self.builder.emit(ops.Load(value, buffer, Window.whole(buffer.shape)))

    def renamed(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(like([value])[0] if value in self.values else value for value in values)

    def store(self, values: Sequence[Value], computed: Sequence[Value]) -> None:
        for value, new in zip(values, computed, strict=True):
            if new is not value:
                self.homes[value] = self.allocate(value.shape, value)
                self.builder.store(self.homes[value], None, new)
                self.reload(value, self.homes[value])

    def block(self, block: Block) -> Block:
        def body(*params: Value) -> Sequence[Value]:
            self.store(block.params, params)
            for op in block.ops:
                results = traverse.results(op)
                computed = self.renamed(results)
                with self.builder.at(op.loc):
                    self.emit(traverse.with_results(traverse.map_blocks(op, self.block), computed))
                    self.store(results, computed)
            return block.yields

        return self.builder.block(self.renamed(block.params), body)

    def emit(self, op: Op) -> None:
        b = self.builder
        match op if self.is_rigid(op) else None:
            case ops.Reindex(result, source, window, other):
                b.emit(ops.Load(result, self.homes[source], window, other))
            case ops.Reshape(result, source):
                flat = self.allocate((source.size,), source)
                b.store(flat, _flat(source.shape), source)
                b.emit(ops.Load(result, flat, _flat(result.shape)))
            case ops.Concatenate(result, operands, axis):
                buffer, start = self.allocate(result.shape, result), 0
                for piece in operands:
                    index = tuple(x + start * (n == axis) for n, x in enumerate(lanes(piece.shape)))
                    b.store(buffer, Window(piece.shape, index), piece)
                    start += piece.shape[axis]
                self.reload(result, buffer)
            case ops.Cumulative() as scan:
                self.scan(scan)
            case ops.Atomic(result=Value() as result) as atomic:
                self.atomic(atomic, result)
            case ops.For() | ops.While() | ops.If() as control:
                self.control(control)
            case _:
                b.emit(op)

    def part(self, value: Value, axis: int | None, chunk: Chunk) -> Value:
        if axis is None:
            return value
        return self.builder.load(self.homes[value], chunk.window(Window.whole(value.shape), axis))

    def chunks(self, result: Value, axis: int) -> tuple[int, int]:
        """The size and number of the chunks that make `result` fit, as far as one axis can."""
        extent = result.shape[axis]
        size = max(1, self.limit * next_power_of_two(extent) // padded_size(result.shape))
        return size, -(-extent // size)

    def scan(self, op: ops.Cumulative) -> None:
        b, axis, dtype = self.builder, op.axis, op.result.dtype
        buffer, (size, count) = self.allocate(op.result.shape, op.result), self.chunks(op.result, axis)
        neutral = identity(op.combiner, dtype)

        def step(counter: Value, before: Value) -> list[Value]:
            position = count - 1 - Affine.of(counter) if op.reverse else Affine.of(counter)
            chunk = Chunk(op.result.shape[axis], size, position * size)
            source = pad(b, self.part(op.source, axis, chunk), axis, chunk, neutral)
            scanned = b.apply(op.combiner, before, b.cumulative(op.combiner, source, axis, op.reverse))
            b.store(buffer, chunk.window(Window.whole(buffer.shape), axis), scanned)
            return [b.apply(op.combiner, before, b.reduce(op.combiner, source, [axis]))]

        shape = tuple(1 if n == axis else extent for n, extent in enumerate(op.result.shape))
        b.loop(0, count, step, [b.full(shape, neutral, dtype)])
        self.reload(op.result, buffer)

    def atomic(self, op: ops.Atomic, result: Value) -> None:
        axis = next(axis for axis, n in enumerate(result.shape) if n > 1)  # This keeps the lanes in order.
        buffer, (size, count) = self.allocate(result.shape, result), self.chunks(result, axis)

        def step(counter: Value) -> None:
            chunk = Chunk(result.shape[axis], size, Affine.of(counter) * size)
            (old,) = emit_chunk(self.builder, op, axis, chunk, lambda value, n: self.part(value, n, chunk)).values()
            self.builder.store(buffer, chunk.window(Window.whole(buffer.shape), axis), old)

        self.builder.loop(0, count, step)
        self.reload(result, buffer)

    def control(self, op: ops.For | ops.While | ops.If) -> None:
        """Pass large tiles in and out of blocks through memory."""
        large = [n for n, value in enumerate(op.results) if padded_size(value.shape) > self.limit]
        buffers = {n: self.allocate(op.results[n].shape, op.results[n]) for n in large}

        def kept(values: Sequence[Value]) -> tuple[Value, ...]:
            """Drop the large ones from a list that ends with one value for each result."""
            return tuple(value for n, value in enumerate(values, len(op.results) - len(values)) if n not in buffers)

        def rewrite(block: Block) -> Block:
            def body(*_: Value) -> Sequence[Value]:
                for n, buffer in buffers.items() if block.params else ():
                    self.reload(block.params[n - len(op.results)], buffer)
                self.builder.ops += block.ops
                for n, buffer in buffers.items():
                    self.builder.store(buffer, None, block.yields[n - len(op.results)])
                return kept(block.yields)

            return self.builder.block(kept(block.params), body)

        new = traverse.with_results(op, kept(op.results))
        if isinstance(new, ops.For | ops.While):
            for n, buffer in buffers.items():
                self.builder.store(buffer, None, new.inits[n])
            new = replace(new, inits=kept(new.inits))
        self.builder.emit(traverse.map_blocks(new, rewrite))
        for n, buffer in buffers.items():
            self.reload(op.results[n], buffer)


def _flat(shape: Shape) -> Window:
    return Window(shape, (linearize(lanes(shape), shape),))
