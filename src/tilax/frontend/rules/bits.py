"""Exact functions that are worked out on the bits of their operands."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.ir import Value, dtypes


@expansion("mulhi")
def multiply_high(x: jax.Array, y: Any, **_: Any) -> jax.Array:
    """The high half of the full product of two integers."""
    width, signed = dtypes.bits(x.dtype), dtypes.is_signed(x.dtype)
    if width < 64:
        wide = dtypes.integer(max(32, 2 * width), signed=signed)
        return (x.astype(wide) * y.astype(wide) >> width).astype(x.dtype)
    a, b, mask = x.astype(np.uint64), y.astype(np.uint64), 2**32 - 1
    first = (a >> 32) * (b & mask) + ((a & mask) * (b & mask) >> 32)
    second = (a & mask) * (b >> 32) + (first & mask)
    high = ((a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)).astype(x.dtype)
    return high - jnp.where(x < 0, y, 0) - jnp.where(y < 0, x, 0) if signed else high


def _pattern(x: jax.Array) -> jax.Array:
    """The bits of a float, in an unsigned compute type."""
    unsigned = dtypes.integer(dtypes.bits(x.dtype), signed=False)
    return lax.bitcast_convert_type(x, unsigned).astype(dtypes.widened(unsigned))


def _from_pattern(bits: jax.Array, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(bits.astype(dtypes.integer(dtypes.bits(dtype), signed=False)), dtype)


def total_order(x: jax.Array) -> jax.Array:
    """Signed integers that sort as `x` does. Floats run from -NaN through -0.0 and 0.0 to NaN."""
    wide = x.astype(dtypes.INT32 if x.dtype == dtypes.BOOL else dtypes.widened(x.dtype))
    signed = dtypes.integer(dtypes.bits(wide.dtype), signed=True)
    bits, (lowest, highest) = lax.bitcast_convert_type(wide, signed), dtypes.limits(signed)
    if dtypes.is_float(x.dtype):
        return jnp.where(bits < 0, bits ^ highest, bits)
    return bits if wide.dtype == signed else bits ^ lowest


@rule("eq_to le_to lt_to", compact=True)
def _compare_totally(cx: Converter, eq: Equation, x: Value, y: Value) -> Value:
    (x,), (y,) = (cx.expand(total_order, [aval], [z]) for aval, z in zip(eq.inputs, (x, y), strict=True))
    return cx.apply(eq.name.removesuffix("_to"), x, y)


@expansion("nextafter")
def _next_after(x: jax.Array, toward: jax.Array, **_: Any) -> jax.Array:
    # Comparing floats would take subnormals for zero on a thread that flushes them.
    sign = 1 << (dtypes.bits(x.dtype) - 1)
    a, b = _pattern(x), _pattern(toward)
    size, target = a & (sign - 1), b & (sign - 1)
    shrinks = (a ^ b > sign - 1) | (size > target)
    stepped = jnp.where(size == 0, b - target + 1, jnp.where(shrinks, a - 1, a + 1))
    result = _from_pattern(jnp.where((a == b) | (size | target == 0), b, stepped), x.dtype)
    return jnp.where(jnp.isnan(x), x, jnp.where(jnp.isnan(toward), toward, result))


@expansion("reduce_precision")
def _reduce_precision(x: jax.Array, *, exponent_bits: int, mantissa_bits: int, **_: Any) -> jax.Array:
    if dtypes.bits(x.dtype) < 16:
        # Most of these lack an infinity, and use its exponent for numbers. XLA widens them too.
        wide = dtypes.FLOAT16 if ml_dtypes.finfo(x.dtype).maxexp <= 16 else dtypes.FLOAT32
        return lax.reduce_precision(x.astype(wide), exponent_bits, mantissa_bits).astype(x.dtype)
    info, bits = ml_dtypes.finfo(x.dtype), _pattern(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
    if exponent_bits < info.nexp:
        # There are no subnormals in the narrower format.
        bias, reach = 2 ** (info.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        exponent, sign = (bits >> info.nmant) & (2**info.nexp - 1), bits >> (info.bits - 1) << (info.bits - 1)
        infinity = sign | ((2**info.nexp - 1) << info.nmant)
        bits = jnp.where(exponent > bias + reach, infinity, jnp.where(exponent <= bias - reach, sign, bits))
    return jnp.where(jnp.isnan(x), x, _from_pattern(bits, x.dtype))


@rule("fma", compact=True)
def _fused_multiply_add(cx: Converter, eq: Equation, *operands: Value) -> list[Item]:
    if eq.output.dtype == dtypes.FLOAT64:
        return cx.leave_to_host(eq, operands, "in float64")
    return cx.expand(_multiply_add_once, eq.inputs, operands)


def _multiply_add_once(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """The product is exact in float64. Rounding to odd on the way back leaves the last rounding the only one seen."""
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    part = total - product
    total = _rounded_to_odd(total, (product - (total - part)) + (addend - part))
    if a.dtype != dtypes.FLOAT32:
        single = total.astype(np.float32)
        total = _rounded_to_odd(single, total - single)
    return total.astype(a.dtype)


def _rounded_to_odd(nearest: jax.Array, error: jax.Array) -> jax.Array:
    bits = _pattern(nearest)
    truncated = jnp.where((error < 0) != jnp.signbit(nearest), bits - 1, bits)
    return jnp.where((abs(error) > 0) & jnp.isfinite(nearest), _from_pattern(truncated | 1, nearest.dtype), nearest)
