"""An optimisation barrier that keeps Triton from taking a sum of products for a matrix product.

Triton rewrites `sum(x[:, :, None] * y[None], 1)` as a dot. Version 3.6 makes that a TF32 dot, counts the terms of a
short one several times, and does not look at which axis is summed. It needs a float sum of three or more axes, the
first of them long, straight from a product. Its own folding can uncover a product, so no sum is printed in that form:

    %2: float32[32, 1, 32] = reduce add %1      ->      %3: float32[1, 32, 4, 32] = reshape %1
                                                        %4: float32[1, 32, 1, 32] = reduce add %3
                                                        %2: float32[32, 1, 32] = reshape %4

Always sound: an axis of size 1 moves no element.
"""

from dataclasses import replace

from tilax.ir import Block, Builder, Op, Value, dtypes, ops
from tilax.ir.rewrite import rewrite


def shield_sums(block: Block) -> Block:
    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.Reduce) or op.combiner != "add" or not dtypes.is_float(op.result.dtype):
            return None
        if len(op.source.shape) < 3 or op.source.shape[0] == 1:
            return None
        terms, total = (Value((1, *x.shape), x.dtype) for x in (op.source, op.result))
        # Not `b.reshape`, whose `Reindex` would print as `x[None]` and tie the tile to another layout.
        b.emit(ops.Reshape(terms, op.source))
        b.emit(replace(op, result=total, source=terms, axes=tuple(axis + 1 for axis in op.axes)))
        return ops.Reshape(op.result, total)

    return rewrite(block, rule)
