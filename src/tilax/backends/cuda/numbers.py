"""Legalisation of arithmetic and types: XLA's results, bit for bit, from the machine's instructions.

    %q = div %x, %y         =>      %q = select (%y == 0), -1, (div %x, (select unsafe, 1, %y))

Triton has no integers under 8 bits, and few of the small floats. The former are held extended to a byte, and the
latter as their bits in a `uint8`. After this rewrite, `convert` and `bitcast` act on the types that hold them.
"""

import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.dialect import padded
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.ir import Block, Builder, DType, Op, Value, dtypes, numerics, ops, traverse
from tilax.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT8
from tilax.ir.rewrite import rewrite

_NATIVE_FLOAT8 = {"float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


def is_native(dtype: DType, capability: int) -> bool:
    return not _is_small_float(dtype) or (dtype.name in _NATIVE_FLOAT8 and capability >= 89)


def triton_type(dtype: DType, capability: int) -> str:
    """The name, in a kernel's signature, of the type that holds `dtype`."""
    if _is_small_float(dtype):
        return _NATIVE_FLOAT8[dtype.name] if is_native(dtype, capability) else "u8"
    if dtype == BOOL:
        return "i1"
    family = "bf" if dtype == dtypes.BFLOAT16 else "fp" if dtypes.is_float(dtype) else "ui"[dtypes.is_signed(dtype)]
    return f"{family}{8 * dtype.itemsize}"


def _is_small_float(dtype: DType) -> bool:
    return dtypes.is_float(dtype) and dtype.itemsize == 1


def legalize_numbers(block: Block, capability: int, known: Mapping[Value, Range]) -> Block:
    ranges = Ranges(block, known)
    every = (op for op in traverse.walk(block) if isinstance(op, ops.Elementwise))
    spans = {op.result: _span(op, ranges) for op in every if dtypes.is_integer(op.operands[-1].dtype)}

    def rule(b: Builder, op: Op) -> Value | None:
        if isinstance(op, ops.Reduce | ops.Cumulative) and op.combiner == "add" and dtypes.is_float(op.result.dtype):
            b.emit(op)
            return b.apply("add", op.result, 0.0)  # XLA's sum starts at +0, and Triton's at its first term.
        if not isinstance(op, ops.Elementwise):
            return None
        x, y, dtype = op.operands[0], op.operands[-1], op.result.dtype
        match op.function:
            case "convert":
                return _convert(b, x, dtype, capability, spans.get(op.result))
            case "bitcast" if dtypes.bits(dtype) < 8:
                return _reinterpret(b, x, dtype)
            case "div" | "rem" if op.result in spans and spans[op.result][0] <= 0:
                return _divide(b, op.function, x, y)
            case "shl" | "shr" | "sar":
                return _shift(b, op.function, x, y, spans[op.result])
            case "not":
                return b.apply("xor", x, -1 if dtypes.is_signed(dtype) else dtypes.limits(dtype)[1])
            case "neg":
                return b.apply("mul", x, -1.0) if dtypes.is_float(dtype) else b.apply("sub", 0, x)
            case "popcount" | "clz":
                count = Value(x.shape, INT32)
                signed = b.bitcast(x, dtypes.integer(dtypes.bits(dtype), signed=True))
                b.emit(ops.Elementwise(count, op.function, (signed,)))
                return b.convert(count, dtype)
            case "logistic":
                # The exponential of a negative number never overflows, so small results keep their digits.
                decay = b.apply("exp", b.apply("mul", b.apply("abs", x), -1.0))
                top = b.select(b.apply("lt", x, 0.0), decay, b.constant(1.0, dtype))
                return b.apply("div", top, b.apply("add", decay, 1.0))
        return None

    return rewrite(block, rule)


def _span(op: ops.Elementwise, ranges: Ranges) -> Range:
    """The range of the last operand.

    That of a divisor or a shift's count includes the padding. LLVM takes a division by zero or a long shift there to
    be undefined, and with it any mask that it goes into, even one that excludes the padding.
    """
    last = op.operands[-1]
    has_padding = op.function != "convert" and last.shape != padded(last.shape)
    return dtypes.limits(last.dtype) if has_padding else ranges.of(last)


def _divide(b: Builder, function: str, x: Value, y: Value) -> Value:
    signed = dtypes.is_signed(x.dtype)
    by_zero = unsafe = b.apply("eq", y, 0)
    if signed:
        overflows = b.apply("and", b.apply("eq", x, dtypes.limits(x.dtype)[0]), b.apply("eq", y, -1))
        unsafe = b.apply("or", by_zero, overflows)
    result = b.apply(function, x, b.select(unsafe, b.constant(1, x.dtype), y))
    ones = b.constant(-1 if signed else dtypes.limits(x.dtype)[1], x.dtype)
    return b.select(by_zero, x if function == "rem" else ones, result)


def _shift(b: Builder, function: str, x: Value, count: Value, counts: Range) -> Value:
    width = dtypes.bits(x.dtype)
    unsigned = dtypes.integer(width, signed=False)
    work = x.dtype if function == "shl" else dtypes.integer(width, signed=function == "sar")
    is_short = counts[0] >= 0 and counts[1] < width
    limited = count if is_short else b.apply("min", b.bitcast(count, unsigned), width - 1)
    shifted = b.bitcast(b.apply(function, b.bitcast(x, work), b.bitcast(limited, work)), x.dtype)
    if is_short or function == "sar":
        return shifted
    return b.select(b.apply("lt", b.bitcast(count, unsigned), width), shifted, b.constant(0, x.dtype))


def _convert(b: Builder, x: Value, dtype: DType, capability: int, span: Range | None) -> Value:
    if _is_small_float(x.dtype):
        x = b.convert(x, FLOAT32) if is_native(x.dtype, capability) else _decode(b, x)
    if dtypes.is_float(x.dtype):
        x = b.convert(x, dtypes.widened(x.dtype))
    if dtype == BOOL:
        return b.apply("ne", b.convert(x, dtypes.widened(x.dtype)), 0)
    if dtypes.is_float(dtype):
        if dtype in (FLOAT32, FLOAT64) or (x.dtype, dtype) == (FLOAT64, dtypes.FLOAT16):
            return b.convert(x, dtype)
        x = b.convert(x, FLOAT32)
        return _encode(b, x, dtype) if _is_small_float(dtype) else b.convert(x, dtype)
    if dtypes.is_float(x.dtype):
        return b.convert(_saturate(b, x, dtype), dtype)
    if dtypes.bits(dtype) < 8 and not (span and fits(span, dtype)):
        return b.convert(_wrap(b, b.convert(x, INT32), dtype), dtype)
    return b.convert(x, dtype)


def _saturate(b: Builder, x: Value, dtype: DType) -> Value:
    lowest, highest = dtypes.limits(dtype)
    wide = dtypes.widened(dtype)
    too_high = b.apply("le", float(highest + 1), x)
    outside = b.apply("or", too_high, b.apply("ne", x, x))
    inside = b.select(outside, b.constant(0.0, x.dtype), b.apply("max", x, float(lowest)))
    return b.select(too_high, b.constant(highest, wide), b.convert(inside, wide))


def _wrap(b: Builder, x: Value, dtype: DType) -> Value:
    """The low bits of an `int32`, extended as `dtype` extends."""
    width = dtypes.bits(dtype)
    if dtypes.is_signed(dtype):
        return b.apply("sar", b.apply("shl", x, 32 - width), 32 - width)
    return b.apply("and", x, 2**width - 1)


def _reinterpret(b: Builder, x: Value, dtype: DType) -> Value:
    bits = _wrap(b, b.convert(b.bitcast(x, UINT8), INT32), dtype)
    return b.bitcast(b.convert(bits, UINT8), dtype)


def _code(value: float, dtype: DType) -> int:
    """The bits of `value` after rounding to `dtype`."""
    return int(numerics.bit_pattern(numerics.convert(np.array(value, FLOAT32), dtype)))


def _decode(b: Builder, x: Value) -> Value:
    """A small float as a `float32`."""
    info = ml_dtypes.finfo(x.dtype)
    code = b.convert(b.bitcast(x, UINT8), INT32)
    sign_bit = 1 << (info.nexp + info.nmant)
    magnitude = b.apply("and", code, sign_bit - 1)
    bias = _code(1.0, x.dtype) >> info.nmant
    value = b.bitcast(b.apply("add", b.apply("shl", magnitude, 23 - info.nmant), (127 - bias) << 23), FLOAT32)
    table = numerics.convert(np.arange(2**info.bits, dtype=UINT8).view(x.dtype), FLOAT32)
    steps = b.apply("mul", b.convert(magnitude, FLOAT32), float(info.smallest_subnormal))
    tiny = b.apply("add", steps, float(table[0]))
    value = b.select(b.apply("lt", magnitude, 1 << info.nmant), tiny, value)
    if np.isinf(table).any():
        value = b.select(b.apply("eq", magnitude, _code(math.inf, x.dtype)), b.constant(math.inf, FLOAT32), value)
    value = b.select(b.apply("le", sign_bit, code), b.apply("mul", value, -1.0), value)
    if (nans := np.flatnonzero(np.isnan(table))).size:
        first = int(nans[0])
        is_nan = b.apply("eq", code, first) if nans.size == 1 else b.apply("le", first, magnitude)
        value = b.select(is_nan, b.constant(math.nan, FLOAT32), value)
    return value


def _encode(b: Builder, x: Value, dtype: DType) -> Value:
    """Round a `float32` to nearest even. The machine's own instruction saturates, where XLA overflows."""
    info = ml_dtypes.finfo(dtype)
    dropped, bias = 23 - info.nmant, _code(1.0, dtype) >> info.nmant
    bits = b.bitcast(x, INT32)
    size = b.apply("and", bits, 2**31 - 1)
    odd = b.apply("and", b.apply("sar", size, dropped), 1) if info.nmant else 1
    rounded = b.apply("add", b.apply("add", size, (1 << (dropped - 1)) - 1 - ((127 - bias) << 23)), odd)
    code = b.apply("sar", rounded, dropped)
    if info.nmant:
        steps = b.apply("round_even", b.apply("mul", b.bitcast(size, FLOAT32), 1 / float(info.smallest_subnormal)))
        is_tiny = b.apply("lt", b.bitcast(size, FLOAT32), float(info.smallest_normal))
        code = b.select(is_tiny, b.convert(b.select(is_tiny, steps, b.constant(0.0, FLOAT32)), INT32), code)
    else:  # The least power of two is a subnormal `float32`.
        code = b.select(b.apply("lt", size, 3 << 21), b.constant(0, INT32), code)
    code = b.apply("min", code, _code(math.inf, dtype))
    is_nan = b.apply("ne", x, x)
    if float(info.min) > 0:  # A type of powers of two, with no zero and no sign.
        is_nan = b.apply("or", is_nan, b.apply("le", x, 0.0))
    else:
        negative = b.apply("lt", bits, 0)
        if not _code(-0.0, dtype):
            negative = b.apply("and", negative, b.apply("ne", code, 0))
        code = b.select(negative, b.apply("or", code, 1 << (info.bits - 1)), code)
    code = b.select(is_nan, b.constant(_code(math.nan, dtype), INT32), code)
    return b.bitcast(b.convert(code, UINT8), dtype)
