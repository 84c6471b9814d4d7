"""Correctly rounded floating point, in every format and mode.

Narrow results are computed in float64 and rounded to odd: an inexact result gets a last bit of 1. Rounding that again,
to at least two bits fewer, gives what rounding the exact result would have (Boldo and Melquiond, 2008).
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from rig.ptx.formats import UINT

MODES = ("rn", "rz", "rm", "rp")
FORMATS = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def widen(x, format):
    """The values in a register, as float64."""
    return x.view(FORMATS[format]).astype(np.float64)


def narrow(x, format, mode="rn"):
    """Round float64, to what a register holds."""
    dtype = FORMATS[format]
    if format == "f64":
        return x
    # ml_dtypes converts by way of float32, which would round twice.
    nearest = (x if format == "f32" else _to_odd(x.astype(np.float32), x - x.astype(np.float32))).astype(dtype)
    if mode != "rn":
        nearest = redirect(nearest, x - nearest.astype(np.float64), mode)
    if format == "f32":
        return nearest
    bits = nearest.view(UINT[dtype.itemsize])
    return np.where(np.isnan(x), bits.dtype.type(2 ** (8 * dtype.itemsize - 1) - 1), bits)


def redirect(nearest, error, mode):
    """From a result rounded to nearest, and the sign of the exact one less that, the result in a directed mode."""
    bits = nearest.view(UINT[nearest.itemsize])
    negative = bits >> (8 * nearest.itemsize - 1) != 0
    too_large, too_small = np.where(negative, error > 0, error < 0), np.where(negative, error < 0, error > 0)
    outwards = {"rz": np.False_, "rm": negative, "rp": ~negative}[mode]
    return (bits + (too_small & outwards) - (too_large & ~outwards)).view(nearest.dtype)


def flush(x, format):
    """Subnormal numbers become zeros of the same sign."""
    small = np.abs(x) < float(ml_dtypes.finfo(FORMATS[format]).tiny)
    return np.where(small, x * 0, x) if small.any() else x


def sum_to_odd(a, b):
    return _to_odd(*_two_sum(a, b))


def integer_to_odd(x):
    if x.itemsize < 8:
        return x.astype(np.float64)
    return sum_to_odd((x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFF_FFFF).astype(np.float64))


def fma32(a, b, c):
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    # Rounding twice goes wrong only at a tie. Those of subnormal results lie at other bits.
    ties = total.view(np.uint64) & 0x1FFF_FFFF == 0x1000_0000
    if ties.any() or ((result.view(np.uint32) << 1) - 1 < 0x0100_0000).any():
        return sum_to_odd(product, c.astype(np.float64)).astype(np.float32)
    return result


def fma64(a, b, c):
    a, b, c = np.broadcast_arrays(a, b, c)
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    regular = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(np.isfinite(c), total + sum_to_odd(total_error, product_error), c)
    result = np.where(regular, result, product + c)
    # Near the ends of the range, the errors above are not exact.
    extreme = ~np.isfinite(result) | (np.abs(product) < 2.0**-900)
    for n in np.flatnonzero(regular & np.isfinite(c) & extreme):
        exact = Fraction(a[n]) * Fraction(b[n]) + Fraction(c[n])
        result[n] = float(exact) if abs(exact) < 2**1024 - 2**970 else math.inf if exact > 0 else -math.inf
    return result


def error_signs(residual, nearest, *operands):
    """For `redirect` in float64, where nothing wider exists. `residual` takes the result and operands as fractions."""
    signs = np.zeros(nearest.shape)
    for n, (result, *values) in enumerate(np.broadcast(nearest, *operands)):
        if not all(map(math.isfinite, values)) or math.isnan(result):
            continue
        if math.isinf(result):
            signs[n] = -result if all(values) else 0  # An overflow, unless it divided by zero.
        else:
            exact = residual(*map(Fraction, (result, *values)))
            signs[n] = (exact > 0) - (exact < 0)
    return signs


def _to_odd(nearest, error):
    inexact = (error < 0) | (error > 0)
    if not inexact.any():
        return nearest
    return (redirect(nearest, error, "rz").view(UINT[nearest.itemsize]) | inexact).view(nearest.dtype)


def _two_sum(a, b):
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a, b):
    def halves(x):
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
