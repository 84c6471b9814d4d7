"""Loops over the chunks of an axis, and rewriting one op to work on a chunk of its lanes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilax.analysis.axes import Part, along, operand_parts, reduces, source_axis, space
from tilax.ir import Affine, Buffer, Builder, Lane, Op, Order, Shape, Value, Window, functions, lane, ops, traverse
from tilax.ir.builder import Body


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def padded_size(shape: Shape) -> int:
    """The lanes that a tile takes up when each axis is rounded up to a power of two."""
    return 1 << sum((n - 1).bit_length() for n in shape)


@dataclass(frozen=True, slots=True)
class Chunk:
    """One of the runs of `size` lanes that make up `extent`. Lanes past the extent hold any values."""

    extent: int
    size: int
    number: Affine

    @property
    def start(self) -> Affine:
        return self.number * self.size

    @property
    def count(self) -> int:
        return -(-self.extent // self.size)

    @property
    def is_ragged(self) -> bool:
        return self.extent % self.size != 0

    def shape(self, whole: Shape, axis: int) -> Shape:
        return (*whole[:axis], self.size, *whole[axis + 1 :])

    def like(self, value: Value, axis: int) -> Value:
        return Value(self.shape(value.shape, axis), value.dtype)

    def lane(self, axis: int) -> Affine:
        return lane(axis) if self.size > 1 else Affine()

    def guard(self, axis: int) -> Affine:
        return self.extent - 1 - self.start - self.lane(axis)

    def shift(self, expression: Affine, axis: int) -> Affine:
        return expression.substitute(lambda atom: self.start + self.lane(axis) if atom == Lane(axis) else atom)

    def window(self, window: Window, axis: int, *, cut_source: int | None = None, guarded: bool = True) -> Window:
        """The chunk's lanes of `window`. Along `cut_source`, the source holds only the chunk."""
        index = (self.lane(axis) if n == cut_source else self.shift(x, axis) for n, x in enumerate(window.index))
        guards = [self.shift(guard, axis) for guard in window.guards]
        guards += [self.guard(axis)] if guarded and self.is_ragged else []
        return Window(self.shape(window.shape, axis), tuple(index), tuple(guards), window.mask)


def for_each_chunk(
    b: Builder, extent: int, size: int, body: Body, inits: Sequence[Value] = (), order: Order = Order.SEQUENTIAL
) -> tuple[Value, ...]:
    """Emit a loop in which `body(chunk, *carried)` returns the next carried values."""

    def trip(counter: Value, *carried: Value) -> Sequence[Value] | None:
        return body(Chunk(extent, size, Affine.of(counter)), *carried)

    return b.loop(0, -(-extent // size), trip, inits, order)


class Cutter:
    """Emits ops for one chunk, and keeps the chunks of their results."""

    def __init__(self, builder: Builder, chunk: Chunk) -> None:
        self.builder = builder
        self.chunk = chunk
        self.parts: dict[Part, Value] = {}

    def part(self, value: Value, axis: int | None) -> Value:
        return self.parts.get((value, None), value) if axis is None else self.parts[value, axis]

    def cut(self, op: Op, axis: int, cut_scratch: Buffer | None = None) -> None:
        """Emit `op` for the chunk, along an axis that it does not reduce, unless that chunk of its result is known.

        An access may go to a cut copy of its scratch.
        """
        if any((result, axis) in self.parts for result in traverse.results(op)):
            return
        b, chunk, needed = self.builder, self.chunk, operand_parts(op, axis)
        assert needed is not None and not reduces(op, axis)

        def stretched(value: Value) -> Value:
            return self.part(*along(value, axis))

        new = op if isinstance(op, ops.Reindex | ops.Reshape | ops.Dot) else traverse.map_operands(op, stretched)
        match new:
            case ops.Index():
                new = replace(new, expression=chunk.shift(new.expression, axis))
            case ops.Load() | ops.Store() | ops.Atomic():
                assert isinstance(op, ops.Access)
                window = chunk.window(new.window, axis, cut_source=scratch_axis(op, axis) if cut_scratch else None)
                new = replace(new, buffer=cut_scratch or op.buffer, window=window)
            case ops.Reindex():
                source, tied = needed[0]
                stand_in = Value((), source.dtype)  # The source may also be an index or the fill, with other axes.
                new = traverse.map_operands(replace(new, source=stand_in), stretched)
                unsafe = not new.window.is_total or any(x.values for x in new.window.index)
                window = chunk.window(new.window, axis, cut_source=tied, guarded=unsafe)
                new = replace(new, source=self.part(source, tied), window=window)
            case ops.Reshape():
                new = replace(new, source=self.part(*needed[0]))
            case ops.Dot():
                lhs, rhs, *acc = (self.part(*part) for part in needed)
                new = replace(new, lhs=lhs, rhs=rhs, acc=acc[0] if acc else None)
            case ops.Assert() if chunk.is_ragged:
                inside = b.holds(chunk.guard(axis), chunk.shape(space(op), axis))
                new = replace(new, where=b.apply("and", new.where, inside) if new.where else inside)
        results = {(value, axis): chunk.like(value, axis) for value in traverse.results(op)}
        b.emit(traverse.with_results(new, tuple(results.values())))
        self.parts.update(results.items())


def scratch_axis(access: ops.Access, axis: int) -> int | None:
    """The axis of the buffer that is cut along with this axis of an access to it."""
    return source_axis(access.window, access.buffer.shape, axis)


def pad(builder: Builder, value: Value, axis: int, chunk: Chunk, fill: functions.Scalar) -> Value:
    """Put `fill` in the lanes past the extent."""
    if not chunk.is_ragged:
        return value
    loads = (op for op in builder.ops if isinstance(op, ops.Load) and op.result is value)
    if fill == 0 and any(op.other is None and chunk.guard(axis) in op.window.guards for op in loads):
        return value
    return builder.select(builder.holds(chunk.guard(axis), value.shape), value, builder.constant(fill, value.dtype))
