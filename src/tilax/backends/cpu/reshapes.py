"""Reshape folding: a reshape that keeps the last axis contiguous becomes a view, so its source need not be stored.

    %y: [4, 8, 128] = reshape %x: [32, 128]      =>      %y = reindex %x[8*l0 + l1, l2]

Always sound. Axes that merge cost a division for each row.
"""

from tilax.ir import Affine, Block, Builder, Op, Shape, Value, Window, lanes, linearize, ops
from tilax.ir.builder import extent
from tilax.ir.rewrite import rewrite
from tilax.ir.values import reshape_groups


def view_reshapes(body: Block) -> Block:
    def as_view(b: Builder, op: Op) -> Op | None:
        if isinstance(op, ops.Reshape) and (index := _index(b, op.source, op.result.shape)) is not None:
            return ops.Reindex(op.result, op.source, Window(op.result.shape, index))
        return None

    return rewrite(body, as_view)


def _index(b: Builder, source: Value, result: Shape) -> tuple[Affine, ...] | None:
    groups, index = reshape_groups(source.shape, result), [Affine()] * len(source.shape)
    if groups and len(groups[-1][0]) > 1:
        return None  # It would take a division in every lane, where otherwise there is one for each row.
    for merged, split in groups:
        position = linearize([lanes(result)[axis] for axis in split], tuple(result[axis] for axis in split))
        for axis in merged[:0:-1]:
            quotient = b.apply("div", b.index(position, extent(position, result)), source.shape[axis])
            index[axis], position = position - Affine.of(quotient) * source.shape[axis], Affine.of(quotient)
        index[merged[0]] = position
    return tuple(index)
