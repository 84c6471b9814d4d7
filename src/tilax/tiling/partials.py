"""Scratch in which programs leave their parts of a total, to be combined in a fixed order."""

from collections.abc import Sequence

from tilax.ir import Affine, Buffer, Builder, DType, Shape, Value, dtypes, functions
from tilax.ir.functions import Combiner
from tilax.tiling.handover import slot

MOST_PARTIAL_BYTES = 8 << 20


def neutral(builder: Builder, combiner: Combiner, shape: Shape, dtype: DType) -> Value:
    """A tile that changes nothing, not even the sign of a zero."""
    is_sum = combiner == "add" and dtypes.is_float(dtype)
    return builder.full(shape, -0.0 if is_sum else functions.identity(combiner, dtype), dtype)


def combine_parts(
    builder: Builder,
    combiner: Combiner,
    start: Value,
    partials: Buffer,
    position: Sequence[Affine] = (),
    *,
    as_tile: bool = False,
) -> Value:
    """Combine `start` with each tile along the axis of `partials` that follows `position`."""
    if as_tile:
        parts = builder.load(partials, slot(position, partials.shape[len(position) :]))
        return builder.apply(combiner, start, builder.reshape(builder.reduce(combiner, parts, [0]), start.shape))

    def step(part: Value, total: Value) -> list[Value]:
        return [builder.apply(combiner, total, builder.load(partials, slot((*position, Affine.of(part)), start.shape)))]

    return builder.loop(0, partials.shape[len(position)], step, [start])[0]


def even_share(builder: Builder, count: Affine, parts: int, part: Value) -> tuple[Affine, Affine]:
    """The bounds of one of `parts` ranges that together make up `0 .. count`."""
    if count.is_constant and count.constant % parts == 0:
        start = Affine.of(part) * (count.constant // parts)
        return start, start + count.constant // parts
    total = builder.apply("max", builder.index(count), 0)
    ends = (builder.apply("mul", builder.index(Affine.of(part) + n), total) for n in (0, 1))
    lower, upper = (Affine.of(builder.apply("div", end, parts)) for end in ends)
    return lower, upper


def power_of_two_within(limit: float) -> int:
    """Such a number of parts shares out evenly on most machines."""
    return 1 << max(1, int(limit)).bit_length() - 1
