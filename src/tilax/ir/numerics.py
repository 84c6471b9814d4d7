"""What the functions of `functions.py` compute, on NumPy arrays. The interpreter and constant folding share it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilax.ir import dtypes
from tilax.ir.dtypes import DType
from tilax.ir.functions import Scalar

Array: TypeAlias = np.ndarray[Any, Any]


def evaluate(function: str, operands: Sequence[Array], dtype: DType) -> Array:
    """Apply an elementwise function, whose result has type `dtype`. Operands broadcast, and nothing warns."""
    with np.errstate(all="ignore"):
        if function == "convert":
            return _convert(operands[0], dtype)
        if function == "bitcast":
            return bit_pattern(operands[0]).view(dtype)
        if function in _ROUNDED:
            return np.asarray(_ROUNDED[function](*(x.astype(np.float64) for x in operands)), dtype)
        return np.asarray(_EXACT[function](*operands), dtype)


def convert(x: Array, dtype: DType) -> Array:
    return evaluate("convert", [x], dtype)


def from_scalar(value: Scalar, dtype: DType) -> Array:
    """The value of a `Constant`, as an array of rank 0."""
    return convert(np.array(value, dtypes.widened(dtype)), dtype)


def to_scalar(x: Array) -> Scalar:
    """The only element of `x`, as a `Constant` holds it."""
    return x.astype(dtypes.widened(x.dtype)).item()


def bit_pattern(x: Array) -> Array:
    """The bits of each element, as an unsigned integer of whole bytes."""
    pattern = x.view(f"u{x.itemsize}")
    width = dtypes.bits(x.dtype)
    return pattern if width >= 8 else np.asarray(pattern & (2**width - 1))


def _convert(x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x
    wide = x.astype(dtypes.widened(x.dtype), copy=False)
    if dtype == dtypes.BOOL:
        return np.asarray(wide != 0)
    if dtypes.is_integer(dtype) and dtypes.is_float(x.dtype):
        wide = _saturate(wide.astype(np.float64), dtype)
    elif dtypes.is_integer(dtype) or not dtypes.is_float(x.dtype):
        wide = wide.astype(dtypes.widened(dtype), copy=False)
    return wide.astype(dtype, copy=False)


def _saturate(x: Array, dtype: DType) -> Array:
    lowest, highest = dtypes.limits(dtype)
    wide = dtypes.widened(dtype)
    too_high = x >= float(highest + 1)  # Unlike `highest`, this power of two is exact as a float.
    inside = np.where(too_high | np.isnan(x), 0.0, np.maximum(x, float(lowest))).astype(wide)
    return np.where(too_high, np.array(highest, wide), inside)


def _rem(x: Array, y: Array) -> Array:
    if dtypes.is_float(x.dtype):
        return np.fmod(x, y)
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (y == -1), np.ones_like(y), y)))


def _div(x: Array, y: Array) -> Array:
    if dtypes.is_float(x.dtype):
        return x / y
    safe = np.where((y == 0) | (y == -1), np.ones_like(y), y)
    quotient = np.where(y == -1, -x, (x - np.fmod(x, safe)) // safe)
    return np.where(y == 0, ~np.zeros_like(x), quotient)


def _shift(shift: np.ufunc, x: Array, count: Array) -> Array:
    width = 8 * x.itemsize
    bits, count = bit_pattern(x), bit_pattern(count)
    return np.where(count < width, shift(bits, count % width), np.zeros_like(bits)).view(x.dtype)


def _sar(x: Array, count: Array) -> Array:
    signed = f"i{x.itemsize}"
    return np.asarray(x.view(signed) >> np.minimum(bit_pattern(count), 8 * x.itemsize - 1).astype(signed)).view(x.dtype)


def _clz(x: Array) -> Array:
    smeared = bit_pattern(x)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> step)
    return 8 * x.itemsize - np.bitwise_count(smeared)


def _same_in_numpy(names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(np, name) for name in names.split()}


COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_EXACT: dict[str, Callable[..., Any]] = {
    **COMBINERS,
    **_same_in_numpy("abs floor ceil sqrt"),
    "select": np.where,
    "sub": np.subtract,
    "div": _div,
    "rem": _rem,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "not": np.invert,
    "shl": lambda x, count: _shift(np.left_shift, x, count),
    "shr": lambda x, count: _shift(np.right_shift, x, count),
    "sar": _sar,
    "popcount": lambda x: np.bitwise_count(bit_pattern(x)),
    "clz": _clz,
    "round_even": np.rint,
}

# Worked out in float64, so that a float32 result is good to its last bit.
_ROUNDED: dict[str, Callable[..., Any]] = {
    **_same_in_numpy("cbrt exp exp2 expm1 log log1p"),
    **_same_in_numpy("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "pow": np.float_power,  # `np.power` takes x ** 0.5 as a square root, which is wrong for -0.0 and -inf.
}
