"""Masking of padding. Triton holds a tile padded to powers of two, and the padding may hold anything.

    %1 = reduce max %0: [100]       =>      %1 = reduce max (select (l0 < 100), %0, -inf)

Only accesses, reductions, scans and dots can show it, so those get a guard or their identity there.
"""

from collections.abc import Iterable
from dataclasses import replace

import ml_dtypes

from tilax.backends.cuda.dialect import padded
from tilax.ir import Affine, Block, Builder, DType, Op, Shape, Value, Window, dtypes, functions, lane, ops, traverse
from tilax.ir.rewrite import rewrite, update


def mask_padding(block: Block) -> Block:
    clean: set[Value] = set()  # Tiles whose padding is known to be zero.

    def blank(b: Builder, x: Value, axes: Iterable[int], fill: functions.Scalar) -> Value:
        guards = _guards(x.shape, axes)
        if not guards or (x in clean and fill == 0):
            return x
        return b.select(b.active(Window(x.shape, (), guards)), x, b.constant(fill, x.dtype))

    def rule(b: Builder, op: Op) -> Op | None:
        match op:
            case ops.Load() | ops.Store() | ops.Atomic():
                if isinstance(op, ops.Load) and op.other is None:
                    clean.add(op.result)
                guards = op.window.guards + _guards(op.window.shape, range(len(op.window.shape)))
                return update(op, window=replace(op.window, guards=tuple(dict.fromkeys(guards))))
            case ops.Reduce() | ops.Cumulative(reverse=True):
                axes = op.axes if isinstance(op, ops.Reduce) else [op.axis]
                return update(op, source=blank(b, op.source, axes, functions.identity(op.combiner, op.source.dtype)))
            case ops.Dot():
                last = len(op.lhs.shape) - 1
                return update(op, lhs=blank(b, op.lhs, [last], 0), rhs=blank(b, op.rhs, [last - 1], 0))
        if _copied(op) in clean:
            clean.update(traverse.results(op))
        return None

    return rewrite(block, rule)


def _guards(shape: Shape, axes: Iterable[int]) -> tuple[Affine, ...]:
    return tuple(shape[axis] - 1 - lane(axis) for axis in axes if shape[axis] != padded(shape)[axis])


def _has_zero(dtype: DType) -> bool:
    """A float of powers of two has none."""
    return not dtypes.is_float(dtype) or float(ml_dtypes.finfo(dtype).min) < 0


def _copied(op: Op) -> Value | None:
    """The tile that `op` converts or permutes, if a zero stays a zero."""
    if isinstance(op, ops.Elementwise) and op.function == "convert":
        return op.operands[0] if _has_zero(op.operands[0].dtype) and _has_zero(op.result.dtype) else None
    if isinstance(op, ops.Reindex) and op.source.size == op.result.size:
        walked = [(n, axis) for n, index in zip(op.source.shape, op.window.index, strict=True) for axis in index.lanes]
        return op.source if all(n == op.result.shape[axis] for n, axis in walked) else None
    return None
