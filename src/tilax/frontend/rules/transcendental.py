"""Functions that follow from the IR's own in a few steps: other bases, angles in half turns, the inverse of `erf`."""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.converter import F, expansion
from tilax.ir import DType, dtypes


def real_function(name: str, at_least: DType = dtypes.FLOAT32) -> Callable[[F], F]:
    """Register a function of floats. Its operands arrive with one shape, in a type as wide as `at_least`."""

    def register(function: F) -> F:
        @expansion(name)
        def convert(*operands: jax.Array, **_: Any) -> jax.Array:
            dtype = operands[-1].dtype
            wide = max(dtypes.widened(dtype), at_least, key=dtypes.bits)
            return function(*jnp.broadcast_arrays(*(x.astype(wide) for x in operands))).astype(dtype)

        return function

    return register


def horner(coefficients: Any, x: jax.Array) -> jax.Array:
    """The polynomial whose constant term comes first."""
    *lower, highest = map(float, coefficients)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, lower[::-1], jnp.full_like(x, highest))


@real_function("one_minus_square")
def _one_minus_square(x: jax.Array) -> jax.Array:
    return (1 + x) * (1 - x)


@real_function("log2")
def _log2(x: jax.Array) -> jax.Array:
    """Exact at powers of two."""
    estimate = lax.log(x) * math.log2(math.e)
    whole = jnp.round(estimate)
    return jnp.where(lax.exp2(whole) == x, whole, estimate)


@real_function("log2p1")
def _log2p1(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 0.5, lax.log1p(x) * math.log2(math.e), _log2(1 + x))


@real_function("exp2m1")
def _exp2m1(x: jax.Array) -> jax.Array:
    return jnp.where(abs(x) < 1, lax.expm1(x * math.log(2)), lax.exp2(x) - 1)


def _half_turns(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The distance of `x` from the nearest integer, which is exact, and whether that integer is odd."""
    whole = jnp.round(x)
    return x - whole, jnp.floor(whole / 2) != whole / 2


@real_function("sinpi")
def sinpi(x: jax.Array) -> jax.Array:
    rest, is_odd = _half_turns(x)
    return jnp.where(rest == 0, x * 0, lax.sin(math.pi * jnp.where(is_odd, -rest, rest)))


@real_function("cospi")
def cospi(x: jax.Array) -> jax.Array:
    rest, is_odd = _half_turns(x)
    size = jnp.where(abs(rest) < 0.25, lax.cos(math.pi * rest), lax.sin(math.pi * (0.5 - abs(rest))))
    return jnp.where(is_odd & (size != 0), -size, size)


@real_function("tanpi")
def _tanpi(x: jax.Array) -> jax.Array:
    return sinpi(x) / cospi(x)


def _in_half_turns(angle: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    return angle(*operands) / math.pi


for _name in ("asin", "acos", "atan", "atan2"):
    real_function(f"{_name}pi")(functools.partial(_in_half_turns, getattr(lax, _name)))


@functools.cache
def _erf_inv_polynomial(power: float, low: float, high: float, degree: int) -> np.ndarray:
    """Interpolates erf_inv(x) / x as a function of (-log(1 - x²)) ** power, with `low` to `high` mapped to -1 to 1."""

    def ratio(u: float) -> float:
        w = (low + (high - low) * (u + 1) / 2) ** (1 / power)
        x = math.sqrt(-math.expm1(-w))
        return -NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(ratio), degree)
    return np.polynomial.chebyshev.cheb2poly(series).round(12)  # The digits that are left do not depend on the machine.


@real_function("erf_inv")
def _erf_inv(x: jax.Array) -> jax.Array:
    def piece(t: jax.Array, power: float, low: float, high: float, degree: int) -> jax.Array:
        return horner(_erf_inv_polynomial(power, low, high, degree), (t - (low + high) / 2) * (2 / (high - low)))

    size, is_single = abs(x), x.dtype == dtypes.FLOAT32
    w = -lax.log((1 - size) * (1 + size))
    tail = piece(lax.sqrt(w), 0.5, 2, 4 if is_single else 6.125, 10 if is_single else 14)
    y = size * jnp.where(w < 4, piece(w, 1, 0, 4, 8), tail)
    if not is_single:
        # One step of Halley's method triples the digits.
        excess = jnp.where(size < 0.5, lax.erf(y) - size, (1 - size) - lax.erfc(y))
        step = excess * lax.exp(y * y) * (math.sqrt(math.pi) / 2)
        y -= step / (1 + y * step)
    return jnp.copysign(jnp.where(size == 1, jnp.inf, y), x)
