"""Rewriting one op to work on a chunk of its lanes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.analysis.axes import Part, along, operand_parts, reduces, source_axis, space
from tilax.ir import Affine, Buffer, Builder, Lane, Op, Shape, Value, Window, functions, lane, ops, traverse

Parts: TypeAlias = Callable[[Value, int | None], Value]  # Finds the chunk of a value along an axis.


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def padded_size(shape: Shape) -> int:
    """The lanes that a tile takes up when each axis is rounded up to a power of two."""
    return 1 << sum((n - 1).bit_length() for n in shape)


@dataclass(frozen=True, slots=True)
class Chunk:
    """`size` lanes from `start`, out of `extent`. In the last chunk, lanes past the extent hold any values."""

    extent: int
    size: int
    start: Affine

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


class Cutter:
    """Emits ops for one chunk, and keeps the chunks of their results."""

    def __init__(self, builder: Builder, chunk: Chunk) -> None:
        self.builder = builder
        self.chunk = chunk
        self.parts: dict[Part, Value] = {}

    def part(self, value: Value, axis: int | None) -> Value:
        return self.parts.get((value, None), value) if axis is None else self.parts[value, axis]

    def cut(self, op: Op, axis: int, cut_scratch: Buffer | None = None) -> None:
        """Emit `op` for the chunk, unless that chunk of its result is known."""
        if not any((result, axis) in self.parts for result in traverse.results(op)):
            self.parts |= emit_chunk(self.builder, op, axis, self.chunk, self.part, cut_scratch)


def emit_chunk(
    builder: Builder, op: Op, axis: int, chunk: Chunk, parts: Parts, cut_scratch: Buffer | None = None
) -> dict[Part, Value]:
    """Emit `op` for a chunk along an axis that it does not reduce. An access may go to a cut copy of its scratch.

    Returns the chunk of its result, if it has one.
    """
    needed = operand_parts(op, axis)
    assert needed is not None and not reduces(op, axis)
    new = traverse.map_operands(op, lambda value: parts(*along(value, axis))) if _stretches(op) else op
    match new:
        case ops.Index():
            new = replace(new, expression=chunk.shift(new.expression, axis))
        case ops.Load() | ops.Store() | ops.Atomic():
            assert isinstance(op, ops.Access)
            tied = source_axis(op.window, op.buffer.shape, axis) if cut_scratch else None
            window = chunk.window(new.window, axis, cut_source=tied)
            new = replace(new, buffer=cut_scratch or op.buffer, window=window)
        case ops.Reindex():
            source = parts(*needed[0])
            stand_in = Value((), source.dtype)  # The source may also be an index or the fill, with other axes.
            new = traverse.map_operands(
                replace(new, source=stand_in), lambda value: source if value is stand_in else parts(*along(value, axis))
            )
            unsafe = bool(new.window.guards) or new.window.mask is not None or any(x.values for x in new.window.index)
            new = replace(new, window=chunk.window(new.window, axis, cut_source=needed[0][1], guarded=unsafe))
        case ops.Reshape():
            new = replace(new, source=parts(*needed[0]))
        case ops.Dot():
            lhs, rhs, *acc = (parts(*part) for part in needed)
            new = replace(new, lhs=lhs, rhs=rhs, acc=acc[0] if acc else None)
        case ops.Assert() if chunk.is_ragged:
            inside = builder.holds(chunk.guard(axis), chunk.shape(space(op), axis))
            new = replace(new, where=builder.apply("and", new.where, inside) if new.where else inside)
    results: dict[Part, Value] = {(value, axis): chunk.like(value, axis) for value in traverse.results(op)}
    builder.emit(traverse.with_results(new, tuple(results.values())))
    return results


def _stretches(op: Op) -> bool:
    """Whether the axes of all operands are the op's own."""
    return not isinstance(op, ops.Reindex | ops.Reshape | ops.Dot)


def pad(builder: Builder, value: Value, axis: int, chunk: Chunk, fill: functions.Scalar) -> Value:
    """Put `fill` in the lanes past the extent."""
    if not chunk.is_ragged:
        return value
    loads = (op for op in builder.ops if isinstance(op, ops.Load) and op.result is value)
    if fill == 0 and any(op.other is None and chunk.guard(axis) in op.window.guards for op in loads):
        return value
    return builder.select(builder.holds(chunk.guard(axis), value.shape), value, builder.constant(fill, value.dtype))
