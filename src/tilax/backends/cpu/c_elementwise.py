"""Elementwise functions as C expressions. The operands are all scalars, or all vectors."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tilax.backends.cpu.c_writer import literal, register_type
from tilax.ir import DType, dtypes, functions, numerics
from tilax.ir.functions import Scalar

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_PREFIXES = {"neg": "-", "not": "~"}
# Spelled out, since a C compiler takes several times as long over a call that it must inline.
_SCALAR_FORMS = {
    "eq": "-({} == {})",
    "ne": "-({} != {})",
    "lt": "-({} < {})",
    "le": "-({} <= {})",
    "select": "({} ? {} : {})",
}


def splat(x: str, dtype: DType) -> str:
    return f"splat_{register_type(dtype)}({x})"


def is_long(function: str, dtype: DType) -> bool:
    """Whether the function's code is long enough that a call costs little beside it."""
    signature = functions.ARITHMETIC.get(function)
    return bool(signature and signature.kinds == ("float",) and dtype == dtypes.FLOAT32)


def apply(function: str, operands: Sequence[str], source: DType, result: DType, vector: bool) -> str:
    """`source` is the type of the last operand. Each operand must be safe to put beside an operator."""
    if function == "convert":
        return convert(operands[0], source, result, vector)
    if function == "bitcast":
        target = register_type(result, vector)
        return f"({target}){operands[0]}" if vector else f"BITS_AS({target}, ({register_type(source)}){operands[0]})"
    if operator := _OPERATORS.get(function, "/" if function == "div" and dtypes.is_float(source) else ""):
        return f" {operator} ".join(operands)
    if function in _PREFIXES:
        return _PREFIXES[function] + operands[0]
    if not vector and function in _SCALAR_FORMS:
        return _SCALAR_FORMS[function].format(*operands)
    if vector or function in ("max", "min", "abs") or functions.kind(source) != "float":
        return f"{function}_{register_type(source, vector)}({', '.join(operands)})"
    # A scalar takes the same path as a vector, and so gets the same bits.
    return apply(function, [splat(x, source) for x in operands], source, result, True) + "[0]"


def apply_constant(function: str, x: str, constant: Scalar, dtype: DType, vector: bool) -> str | None:
    """A shift or a division by an integer for which C's operator has XLA's meaning, so that no case needs a test."""
    if not dtypes.is_integer(dtype) or constant < 0:
        return None
    if function in ("div", "rem") and constant > 0:
        return f"{x} {'/' if function == 'div' else '%'} {literal(constant, dtype)}"
    if function in ("shl", "shr", "sar") and constant < dtypes.bits(dtype):
        shifted = register_type(dtypes.integer(dtypes.bits(dtype), signed=function == "sar"), vector)
        return f"({register_type(dtype, vector)})(({shifted}){x} {'<<' if function == 'shl' else '>>'} {constant})"
    return None


def convert(x: str, source: DType, result: DType, vector: bool) -> str:
    """The result is safe to put beside an operator."""
    if source == result:
        return x
    if not vector and not _is_plain_cast(source, result):
        return f"({convert(splat(x, source), source, result, True)})[0]"
    wide = dtypes.widened(source)
    if result == dtypes.BFLOAT16 and dtypes.bits(source) <= 8:  # Exact, so there is nothing to round.
        return f"((vu32){convert(x, source, dtypes.FLOAT32, True)} >> 16)"
    if source != wide and wide == dtypes.UINT32 and dtypes.is_float(result):  # AVX2 converts only signed integers.
        return convert(f"(({register_type(dtypes.INT32, vector)}){x})", dtypes.INT32, result, vector)
    if source != wide:
        return convert(_decode(x, source, vector), wide, result, vector)
    if result == dtypes.BOOL:
        return f"ne_{register_type(source, vector)}({x}, ({register_type(source, vector)}){{0}})"
    if source == dtypes.BOOL:
        return convert(f"({x} & 1)", dtypes.INT32, result, vector)
    target = dtypes.widened(result)
    if dtypes.is_float(source) and dtypes.is_integer(result):
        least, most = dtypes.limits(result)
        bounds = f"{literal(least, target)}, {literal(most, target)}, {literal(float(most + 1), source)}"
        if source != dtypes.FLOAT32 or most >= 2**31:
            x = f"saturate_{register_type(source)}_{register_type(target)}({x}, {bounds})"
        elif result == dtypes.INT32:
            x = f"truncate_vf32({x})"
        else:
            x = f"min_vi32(max_vi32(truncate_vf32({x}), splat_i32({least})), splat_i32({most}))"
    elif source == dtypes.FLOAT64 and target != result:
        x = f"round_to_odd({x})"
    elif source != target:
        x = f"CONVERT({x}, {register_type(target, True)})" if vector else f"(({register_type(target)}){x})"
    return x if target == result else _encode(x, result, vector)


def _is_plain_cast(source: DType, result: DType) -> bool:
    small_float = any(dtypes.is_float(dtype) and dtype not in dtypes.COMPUTE for dtype in (source, result))
    return not small_float and not (dtypes.is_float(source) and dtypes.is_integer(result))


def _decode(x: str, dtype: DType, vector: bool) -> str:
    spare = 32 - dtypes.bits(dtype)
    if dtypes.is_integer(dtype):
        return f"(({register_type(dtypes.INT32, vector)})({x} << {spare}) >> {spare})" if dtypes.is_signed(dtype) else x
    if dtype == dtypes.BFLOAT16:
        return f"((vf32)({x} << 16))"
    return f"decode_{dtype}({x})" if _has_own_code(dtype) else f"decode_float({x}, {_float_format(dtype)})"


def _encode(x: str, dtype: DType, vector: bool) -> str:
    if dtypes.is_integer(dtype):
        return f"(({register_type(dtype, vector)}){x} & {2 ** dtypes.bits(dtype) - 1:#x}u)"
    return f"encode_{dtype}({x})" if _has_own_code(dtype) else f"encode_float({x}, {_float_format(dtype)})"


def _has_own_code(dtype: DType) -> bool:
    return dtype.name in ("bfloat16", "float16", "float8_e8m0fnu")


@cache
def _float_format(dtype: DType) -> str:
    """The `float_format` of convert.h, read off the type's own values."""
    width = dtypes.bits(dtype)
    values = numerics.convert(np.arange(2**width, dtype=np.uint8).view(dtype), dtypes.FLOAT32)
    sign = 2 ** (width - 1) if (values < 0).any() else 0
    values = values[: sign + 1] if sign else values
    one, two = (int(np.flatnonzero(values == x)[0]) for x in (1, 2))
    mantissa = (two - one).bit_length() - 1
    largest = int(np.flatnonzero(np.isfinite(values[: sign or None]))[-1])
    infinity, nan = (int(codes[-1]) if (codes := np.flatnonzero(t(values))).size else -1 for t in (np.isinf, np.isnan))
    return f"(float_format){{{width}, {mantissa}, {one >> mantissa}, {sign}, {largest}, {infinity}, {nan}}}"
