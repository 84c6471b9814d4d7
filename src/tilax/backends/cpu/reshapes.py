"""Reshape folding: a reshape that keeps the last axis contiguous becomes a view, so its source need not be stored.

    %y: [4, 8, 128] = reshape %x: [32, 128]      =>      %y = reindex %x[8*l0 + l1, l2]

Always sound. Axes that merge cost a division for each row.
"""

import math

from tilax.ir import Affine, Block, Builder, Op, Shape, Value, Window, lanes, linearize, ops
from tilax.ir.builder import extent
from tilax.ir.rewrite import rewrite


def view_reshapes(body: Block) -> Block:
    def as_view(b: Builder, op: Op) -> Op | None:
        if isinstance(op, ops.Reshape) and (index := _index(b, op.source, op.result.shape)) is not None:
            return ops.Reindex(op.result, op.source, Window(op.result.shape, index))
        return None

    return rewrite(body, as_view)


def _groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of each shape that hold the same elements, leaving out axes of size 1."""
    old, new = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (source, result))
    groups = []
    while old:
        merged, split = [old.pop(0)], [new.pop(0)]
        while excess := math.prod(source[axis] for axis in merged) - math.prod(result[axis] for axis in split):
            shorter, remaining = (split, new) if excess > 0 else (merged, old)
            shorter.append(remaining.pop(0))
        groups.append((merged, split))
    return groups


def _index(b: Builder, source: Value, result: Shape) -> tuple[Affine, ...] | None:
    groups, index = _groups(source.shape, result), [Affine()] * len(source.shape)
    if groups and len(groups[-1][0]) > 1:
        return None  # It would take a division in every lane, where otherwise there is one for each row.
    for merged, split in groups:
        position = linearize([lanes(result)[axis] for axis in split], tuple(result[axis] for axis in split))
        for axis in merged[:0:-1]:
            quotient = b.apply("div", b.index(position, extent(position, result)), source.shape[axis])
            index[axis], position = position - Affine.of(quotient) * source.shape[axis], Affine.of(quotient)
        index[merged[0]] = position
    return tuple(index)
