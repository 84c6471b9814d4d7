"""Triton holds a tile padded to powers of two. Padding may hold anything, so it is masked where it would show."""

from collections.abc import Iterable
from dataclasses import replace

import ml_dtypes

from tilax.backends.cuda.dialect import padded
from tilax.ir import Affine, Block, Builder, DType, Op, Shape, Value, Window, dtypes, functions, lane, ops, traverse
from tilax.ir.rewrite import rewrite


def mask_padding(block: Block) -> Block:
    clean: set[Value] = set()  # Tiles whose padding is known to be zero.

    def blank(b: Builder, x: Value, axes: Iterable[int], fill: functions.Scalar) -> Value:
        guards = _guards(x.shape, axes)
        if not guards or (x in clean and fill == 0):
            return x
        return b.select(b.active(Window(x.shape, (), guards)), x, b.constant(fill, x.dtype))

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        match op:
            case ops.Load() | ops.Store() | ops.Atomic():
                guards = op.window.guards + _guards(op.window.shape, range(len(op.window.shape)))
                b.emit(replace(op, window=replace(op.window, guards=tuple(dict.fromkeys(guards)))))
                if isinstance(op, ops.Load) and op.other is None:
                    clean.add(op.result)
            case ops.Reduce():
                b.emit(
                    replace(op, source=blank(b, op.source, op.axes, functions.identity(op.combiner, op.source.dtype)))
                )
            case ops.Cumulative(reverse=True):
                source = blank(b, op.source, [op.axis], functions.identity(op.combiner, op.source.dtype))
                b.emit(replace(op, source=source))
            case ops.Dot():
                last = len(op.lhs.shape) - 1
                b.emit(replace(op, lhs=blank(b, op.lhs, [last], 0), rhs=blank(b, op.rhs, [last - 1], 0)))
            case _:
                if (copied := _copied(op)) and copied in clean:
                    clean.update(traverse.results(op))
                return None
        return ()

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
