"""Legalisation of data movement between lanes.

    %1 = reindex %0[l0 + 3]         =>      store @moved, %0
                                            %1 = load @moved[l0 + 3]

Triton can broadcast, permute and reshape a tile in registers. Aligned slices and even concatenations are built
from those. Anything else is stored to scratch and loaded back. Each keeps every bit.
"""

import math

from tilax.backends.cuda.dialect import from_word, padded, to_word
from tilax.ir import Affine, Block, Builder, Op, Shape, Value, Window, dtypes, lane, lanes, ops
from tilax.ir.rewrite import rewrite
from tilax.tiling.spill_tiles import flattened, side_by_side


def legalize_movement(block: Block) -> Block:
    """Afterwards a `Reindex` is total, and sends each long axis of its source to an axis of the same padded size."""

    def rule(b: Builder, op: Op) -> Value | None:
        match op:
            case ops.Reindex():
                return _reindex(b, op)
            case ops.Reshape() if _padding(op.source.shape) != _padding(op.result.shape):
                buffer = b.allocate("reshaped", (op.source.size,), op.source.dtype, zeroed=False)
                b.store(buffer, flattened(op.source.shape), op.source)
                return b.load(buffer, flattened(op.result.shape))
            case ops.Concatenate():
                return _concatenate(b, op)
        return None

    return rewrite(block, rule)


def _padding(shape: Shape) -> list[tuple[int, int]]:
    """Where the gaps lie in a padded tile laid out flat: for each ragged axis, the period and the part in use."""
    held = padded(shape)
    return [
        (math.prod(held[axis:]), n * math.prod(held[axis + 1 :])) for axis, n in enumerate(shape) if n != held[axis]
    ]


def _reindex(b: Builder, op: ops.Reindex) -> Value | None:
    source, window = op.source, op.window
    plan = _plan(source.shape, window)
    if plan is None:
        buffer = b.allocate("moved", source.shape, source.dtype, zeroed=False)
        b.store(buffer, None, source)
        return b.load(buffer, window, op.other)
    for axis, (target, start) in enumerate(plan):
        width = 1 if target is None else window.shape[target]
        if padded((width,)) != padded(source.shape[axis : axis + 1]):
            source = _aligned_slice(b, source, axis, start, width)
    index = tuple(Affine() if target is None else lane(target) for target, _ in plan)
    if source.shape == window.shape and index == lanes(source.shape):
        moved = source
    elif source is op.source and window == Window(window.shape, index):
        return None
    else:
        moved = b.reindex(source, Window(window.shape, index))
    return moved if window.is_total else b.select(b.active(window), moved, op.other or b.constant(0, source.dtype))


def _plan(source: Shape, window: Window) -> list[tuple[int | None, Affine]] | None:
    """For each axis of the source, the axis of the result that walks it and from where, if registers will do."""
    plan: list[tuple[int | None, Affine]] = []
    for n, expression in zip(source, window.index, strict=True):
        start = expression.without_lanes()
        walkers = {axis: step for axis, step in expression.lanes.items() if window.shape[axis] > 1}
        if n == 1 or (start.is_scalar and not walkers):
            plan.append((None, start))
            continue
        if not start.is_scalar or list(walkers.values()) != [1]:
            return None
        (target,) = walkers
        width = window.shape[target]
        whole = start == Affine() and padded((n,)) == padded((width,))
        aligned = not any(x % width for x in (n, start.constant, *(step for _, step in start.terms)))
        is_slice = n > width and width.bit_count() == 1 and aligned
        if any(target == taken for taken, _ in plan) or not (whole or is_slice):
            return None
        plan.append((target, start))
    return plan


def _aligned_slice(b: Builder, x: Value, axis: int, start: Affine, width: int) -> Value:
    """`width` elements along `axis` from a multiple of `width`: blank all other slices, and merge."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    words = to_word(b, x)
    if width > 1:
        words = b.reshape(words, (*before, x.shape[axis] // width, width, *after))
    line = tuple(n if i == axis else 1 for i, n in enumerate(words.shape))
    chosen = b.apply("eq", b.index(lane(axis) * width - start, line, dtypes.INT32), 0)
    merged = b.reduce("or", b.select(chosen, words, b.constant(0, words.dtype)), [axis])
    return from_word(b, b.reshape(merged, (*before, width, *after)), x.dtype)


def _concatenate(b: Builder, op: ops.Concatenate) -> Value:
    axis, first = op.axis, op.operands[0]
    width = first.shape[axis]
    if width.bit_count() == 1 and all(x.shape == first.shape for x in op.operands):
        apart = (*first.shape[:axis], 1, *first.shape[axis:]) if width > 1 else first.shape
        stacked = (*apart[:axis], len(op.operands), *apart[axis + 1 :])
        which = b.index(lane(axis), tuple(n if i == axis else 1 for i, n in enumerate(stacked)), dtypes.INT32)
        whole = b.broadcast(b.reshape(first, apart), stacked)
        for number, x in enumerate(op.operands):
            if x is not first:
                whole = b.select(b.apply("eq", which, number), b.reshape(x, apart), whole)
        return b.reshape(whole, op.result.shape)
    buffer = b.allocate("joined", op.result.shape, op.result.dtype, zeroed=False)
    for store in side_by_side(op, buffer):
        b.emit(store)
    return b.load(buffer)
