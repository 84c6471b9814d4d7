"""Legalisation of dots to the types and sizes that Triton multiplies. The rest become elementwise products and sums.

    %0 = dot %a: [64, 1], %b: [1, 64]       =>      %0 = mul %a, %b
    %1 = dot %c: int4, %d: int4             =>      %1 = dot (convert %c: int8), (convert %d: int8)

Sound because operands are converted only to the result's type, or to one that holds their values. Sums are reordered.
"""

from dataclasses import replace
from typing import TypeGuard

from tilax.backends.cuda.dialect import padded
from tilax.backends.cuda.numbers import is_native
from tilax.ir import Affine, Block, Builder, DType, Op, Value, Window, dtypes, lanes, ops
from tilax.ir.rewrite import Replacement, rewrite, update

_SMALL = 4096  # Up to this many products are cheaper to make all at once than to stage for the tensor cores.


def legalize_dots(block: Block, capability: int) -> Block:
    def rule(b: Builder, op: Op) -> Replacement:
        if not isinstance(op, ops.Dot):
            return None
        dtype = dot_type(op, capability)
        if dtype is None:
            return _all_at_once(b, op) if _is_small(op) else _rank_one_updates(b, op)
        if dtype == dtypes.UINT8:
            return _through_signed(b, op)
        lhs, rhs = (b.convert(x, dtype) for x in (op.lhs, op.rhs))
        return update(op, lhs=lhs, rhs=rhs, acc=_start(b, op))

    return rewrite(block, rule)


def dot_type(op: ops.Dot, capability: int) -> DType | None:
    """The type in which the operands are multiplied, or None if this does not stay a dot."""
    dtype = None if _is_small(op) else _operand_type(op, capability)
    if dtype is None or padded(op.lhs.shape)[-1] < (32 if dtype.itemsize == 1 else 16):
        return None
    return dtype


def is_tf32(op: Op) -> TypeGuard[ops.Dot]:
    """Whether `op` is a dot that, if it stays one, reads only the first 19 bits of its float32 operands."""
    return isinstance(op, ops.Dot) and op.lhs.dtype == dtypes.FLOAT32 and op.precision != "highest"


def _is_small(op: ops.Dot) -> bool:
    *_, m, k = op.lhs.shape
    return min(m, k, op.rhs.shape[-1]) == 1 or op.result.size * k <= _SMALL


def _operand_type(op: ops.Dot, capability: int) -> DType | None:
    """The type in which `tl.dot` takes the operands without changing their values, if there is one."""
    dtype, result = op.lhs.dtype, op.result.dtype
    if result == dtypes.FLOAT64:
        return result if op.result.size == op.result.shape[-2] * op.result.shape[-1] else None
    if result == dtypes.FLOAT32:
        if dtype.itemsize > 1:
            return result if dtype == dtypes.FLOAT64 else dtype
        return dtype if is_native(dtype, capability) and op.lhs.shape[-1] > 16 else dtypes.BFLOAT16
    if result == dtypes.INT32 and dtype.itemsize == 1:
        return dtype if dtype == dtypes.UINT8 else dtypes.INT8
    return None


def _start(b: Builder, op: ops.Dot) -> Value | None:
    return None if op.acc is None else b.broadcast(op.acc, op.result.shape)


def _all_at_once(b: Builder, op: ops.Dot) -> Value:
    *batch, m, k = op.lhs.shape
    n = op.rhs.shape[-1]
    lhs, rhs = (b.convert(x, op.result.dtype) for x in (op.lhs, op.rhs))
    if m == 1:
        total = b.reduce("add", b.apply("mul", b.reshape(lhs, (*batch, k, 1)), rhs), [len(batch)])
    elif n == 1:
        total = b.reduce("add", b.apply("mul", lhs, b.reshape(rhs, (*batch, 1, k))), [len(batch) + 1])
    elif k == 1:
        total = b.apply("mul", lhs, rhs)
    else:
        products = b.apply("mul", b.reshape(lhs, (*batch, m, k, 1)), b.reshape(rhs, (*batch, 1, k, n)))
        total = b.reshape(b.reduce("add", products, [len(batch) + 1]), op.result.shape)
    return b.apply("add", op.acc or 0, total)  # A sum starts at +0, whatever the sign of its zeros.


def _rank_one_updates(b: Builder, op: ops.Dot) -> Value:
    def line(x: Value, axis: int, at: Value) -> Value:
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        index = tuple(Affine.of(at) if i == axis else lane for i, lane in enumerate(lanes(shape)))
        return b.convert(b.reindex(x, Window(shape, index)), op.result.dtype)

    def update(k: Value, total: Value) -> list[Value]:
        last = len(op.lhs.shape) - 1
        return [b.apply("add", total, b.apply("mul", line(op.lhs, last, k), line(op.rhs, last - 1, k)))]

    return b.loop(0, op.lhs.shape[-1], update, [_start(b, op) or b.full(op.result.shape, 0, op.result.dtype)])[0]


def _through_signed(b: Builder, op: ops.Dot) -> Value:
    """Triton multiplies only signed bytes. With x = p + 128 and y = q + 128, xy = pq + 128 (x + y - 128)."""
    last = len(op.lhs.shape) - 1
    lhs, rhs = (b.convert(x, dtypes.INT32) for x in (op.lhs, op.rhs))
    sums = b.apply("add", b.reduce("add", lhs, [last]), b.reduce("add", rhs, [last - 1]))
    correction = b.apply("mul", b.apply("sub", sums, 128 * op.lhs.shape[-1]), 128)
    p, q = (b.convert(b.apply("sub", x, 128), dtypes.INT8) for x in (lhs, rhs))
    b.emit(replace(op, lhs=p, rhs=q, acc=_start(b, op)))
    return b.apply("add", op.result, correction)
