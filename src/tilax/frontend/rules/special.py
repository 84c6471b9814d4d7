"""The gamma function's family and the Bessel functions, from their series. All are worked out in float64."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.rules.transcendental import cospi, horner, real_function, sinpi
from tilax.ir import dtypes

_special = functools.partial(real_function, at_least=dtypes.FLOAT64)

_SHIFT = 10  # From here up, the asymptotic series in the Bernoulli numbers reach float64's accuracy.
_EPSILON = 2.0**-52
_MAX_TERMS = 20_000


def _even_bernoulli_numbers(count: int) -> dict[int, Fraction]:
    numbers = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        numbers.append(-sum((math.comb(n + 1, k) * b for k, b in enumerate(numbers)), Fraction()) / (n + 1))
    return {n: numbers[n] for n in range(2, 2 * count + 1, 2)}


_BERNOULLI = _even_bernoulli_numbers(9)


def _is_integer(x: jax.Array) -> jax.Array:
    return jnp.floor(x) == x


def _log_gamma_of_positive(x: jax.Array) -> jax.Array:
    """Stirling's series, after stepping a small `x` up."""
    is_small = x < _SHIFT
    z = jnp.where(is_small, x + _SHIFT, x)
    rising = functools.reduce(jnp.multiply, [x + k for k in range(_SHIFT)])
    series = horner([b / (n * (n - 1)) for n, b in _BERNOULLI.items()], 1 / (z * z)) / z
    stirling = (z - 0.5) * (lax.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    return stirling - lax.log(jnp.where(is_small, rising, 1))


@_special("lgamma")
def _log_gamma(x: jax.Array) -> jax.Array:
    direct = _log_gamma_of_positive(abs(x))
    reflected = -lax.log(abs(x) / math.pi) - lax.log(abs(sinpi(x))) - direct
    result = jnp.where((x == 1) | (x == 2), 0, jnp.where(x < 0, reflected, direct))
    return jnp.where(jnp.isinf(x), jnp.inf, result)


@_special("digamma")
def _digamma(x: jax.Array) -> jax.Array:
    y = jnp.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = horner([b / n for n, b in _BERNOULLI.items()], 1 / (z * z)) / (z * z)
    direct = lax.log(z) - 0.5 / z - series - sum(1 / (y + k) for k in reversed(range(_SHIFT)))
    result = jnp.where(x < 0, direct - math.pi * cospi(x) / sinpi(x), direct)
    return jnp.where(x == 0, -1 / x, jnp.where((x < 0) & _is_integer(x), jnp.nan, result))


def _zeta_of_positive(s: jax.Array, q: jax.Array) -> jax.Array:
    """The first terms, then the Euler-Maclaurin formula for the rest."""
    head = lax.fori_loop(0, _SHIFT, lambda k, total: total + (q + k) ** -s, jnp.zeros_like(q))
    z, series = q + _SHIFT, jnp.zeros_like(q)
    for n, b in reversed(_BERNOULLI.items()):
        series = float(b / math.factorial(n)) + series * ((s + (n - 1)) / z) * ((s + n) / z)
    scale = z ** (1 - s)
    return head + jnp.where((scale == 0) & (s < jnp.inf), 0, scale * (1 / (s - 1) + (0.5 + series * s / z) / z))


@_special("zeta")
def _zeta(s: jax.Array, q: jax.Array) -> jax.Array:
    # For a negative q, the terms with negative bases are the difference of two more such series.
    fraction, is_even = q - jnp.floor(q), _is_integer(s / 2)
    negative = _zeta_of_positive(s, jnp.ceil(q) - q) - _zeta_of_positive(s, 1 - q)
    result = _zeta_of_positive(s, jnp.where(q > 0, q, fraction))
    result += jnp.where(q > 0, 0, jnp.where(is_even, negative, -negative))
    result = jnp.where((q <= 0) & _is_integer(q), jnp.where(is_even, jnp.inf, jnp.nan), result)
    return jnp.where(s == 1, jnp.inf, jnp.where((s < 1) | ((q <= 0) & ~_is_integer(s)), jnp.nan, result))


@_special("polygamma")
def _polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    size = lax.exp(_log_gamma_of_positive(n + 1)) * _zeta(n + 1, x)
    result = jnp.where(n == 0, _digamma(x), jnp.where(_is_integer(n / 2), -size, size))
    return jnp.where((n < 0) | ~_is_integer(n), jnp.nan, result)


def _converge(step: Callable[..., Any], state: Any, is_wanted: jax.Array) -> Any:
    """Repeat `state, goes_on = step(n, state)` from n = 1. A lane keeps its state once it stops."""

    def advance(carried: Any) -> Any:
        n, runs, old = carried
        new, goes_on = step(n, old)
        return n + 1, runs & goes_on, jax.tree.map(functools.partial(jnp.where, runs), new, old)

    _, runs, state = lax.while_loop(
        lambda carried: (carried[0] < _MAX_TERMS) & carried[1].any(), advance, (np.float64(1), is_wanted, state)
    )
    return jax.tree.map(lambda x: jnp.where(runs, jnp.nan, x), state)


def _continued_fraction(
    first: jax.Array, terms: Callable[[jax.Array], tuple[Any, Any]], is_wanted: jax.Array
) -> jax.Array:
    """`first + a1 / (b1 + a2 / (b2 + ...))` by Lentz's method, where `terms(n)` is `an, bn`."""

    def nonzero(x: jax.Array) -> jax.Array:
        return jnp.where(x == 0, 1e-150, x)

    def step(n: jax.Array, state: Any) -> Any:
        (value, upper, lower, last_change), (a, b) = state, terms(n)
        upper, lower = nonzero(b + a / upper), 1 / nonzero(b + a * lower)
        change = abs(upper * lower - 1)
        # One term may vanish, as at an integer parameter, while its derivative does not.
        goes_on = (jnp.maximum(change, last_change) > 2 * _EPSILON) | (n < 64)
        return (value * upper * lower, upper, lower, change), goes_on

    start = nonzero(first)
    return _converge(step, (start, start, jnp.zeros_like(first), jnp.ones_like(first)), is_wanted)[0]


def _smaller_gamma_tail(a: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One tail of the gamma distribution over `x ** a * exp(-x) / gamma(a)`, and whether it is the upper tail."""
    is_inside, is_upper = (a > 0) & (x > 0) & jnp.isfinite(a + x), x > a + 1

    def add_term(n: jax.Array, state: Any) -> Any:
        term = state[1] * x / (a + n)
        return (state[0] + term, term), term > state[0] * _EPSILON / 4

    lower = _converge(add_term, (1 / a, 1 / a), is_inside & ~is_upper)[0]
    upper = 1 / _continued_fraction(x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n), is_inside & is_upper)
    return jnp.where(is_upper, upper, lower), is_upper


def _gamma_weight(a: jax.Array, x: jax.Array) -> jax.Array:
    return lax.exp(a * lax.log(x) - x - _log_gamma_of_positive(a))


def _incomplete_gamma(a: jax.Array, x: jax.Array, *, upper: bool) -> jax.Array:
    ratio, is_upper = _smaller_gamma_tail(a, x)
    tail = ratio * _gamma_weight(a, x)
    result = jnp.where(is_upper == upper, tail, 1 - tail)
    result = jnp.where((x == 0) | (a == jnp.inf), float(upper), result)
    result = jnp.where((x == jnp.inf) | (a == 0), float(not upper), result)
    return jnp.where((a >= 0) & (x >= 0) & (a + x > 0) & (jnp.minimum(a, x) < jnp.inf), result, jnp.nan)


_special("igamma")(functools.partial(_incomplete_gamma, upper=False))
_special("igammac")(functools.partial(_incomplete_gamma, upper=True))


def _gamma_slope(a: jax.Array, x: jax.Array) -> jax.Array:
    """The derivative of `igamma` in `a`, over `_gamma_weight`."""
    ratio, slope, is_upper = jax.jvp(lambda a: _smaller_gamma_tail(a, x), (a,), (jnp.ones_like(a),), has_aux=True)
    slope += ratio * (lax.log(x) - _digamma(a))
    return jnp.where((a > 0) & (x >= 0), jnp.where(x == 0, 0, jnp.where(is_upper, -slope, slope)), jnp.nan)


@_special("igamma_grad_a")
def _igamma_grad_a(a: jax.Array, x: jax.Array) -> jax.Array:
    return _gamma_slope(a, x) * _gamma_weight(a, x)


@_special("random_gamma_grad")
def _gamma_sample_grad(a: jax.Array, x: jax.Array) -> jax.Array:
    return -x * _gamma_slope(a, x)


@_special("regularized_incomplete_beta")
def _incomplete_beta(a: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    is_valid = (a >= 0) & (b >= 0) & (a + b > 0) & (jnp.minimum(a, b) < jnp.inf) & (x >= 0) & (x <= 1)
    is_zero, is_one = ((b == 0) | (a == jnp.inf)) & (x < 1) | (x == 0), ((a == 0) | (b == jnp.inf)) & (x > 0) | (x == 1)
    log_beta = _log_gamma_of_positive(a) + _log_gamma_of_positive(b) - _log_gamma_of_positive(a + b)
    weight = lax.exp(a * lax.log(x) + b * lax.log1p(-x) - log_beta)
    # The fraction converges quickly on one side of the mean, and symmetry gives the other.
    flips = x > (a + 1) / (a + b + 2)
    p, q, y = jnp.where(flips, b, a), jnp.where(flips, a, b), jnp.where(flips, 1 - x, x)

    def terms(n: jax.Array) -> tuple[jax.Array, float]:
        m = jnp.floor(n / 2)
        return jnp.where(n == 2 * m, m * (q - m), -(p + m) * (p + q + m)) * y / ((p + n - 1) * (p + n)), 1.0

    tail = weight / (p * _continued_fraction(jnp.ones_like(x), terms, is_valid & ~is_zero & ~is_one))
    result = jnp.where(is_zero, 0, jnp.where(is_one, 1, jnp.where(flips, 1 - tail, tail)))
    return jnp.where(is_valid, result, jnp.nan)


def _scaled_bessel(order: int, x: jax.Array) -> jax.Array:
    """`exp(-|x|) I(x)`, by its power series up to 20 and its asymptotic series beyond."""
    size = abs(x)
    power = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    asymptotic = np.cumprod([1, *(((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 24))])
    near = horner(power, size * size / 4) * lax.exp(-size)
    far = horner(asymptotic, 1 / size) * lax.rsqrt(size) / math.sqrt(2 * math.pi)
    return jnp.where(size <= 20, near * x / 2, far * jnp.sign(x)) if order else jnp.where(size <= 20, near, far)


_special("bessel_i0e")(functools.partial(_scaled_bessel, 0))
_special("bessel_i1e")(functools.partial(_scaled_bessel, 1))
