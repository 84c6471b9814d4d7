"""Fits the polynomials of the CPU backend's math functions, and writes them to math_coefficients.h.

Run it on x86-64 or Arm Linux, where `long double` is wider than float64.
"""

import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

HEADER = Path(__file__).parents[1] / "src/tilax/backends/cpu/include/math_coefficients.h"
LN2 = np.log(np.longdouble(2))
Curve = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Fit:
    """P approximates `target` on `interval`. An error in P, times `weight`, is a relative error in the formula."""

    name: str
    formula: str
    terms: int
    interval: tuple[float, float]
    target: Curve
    weight: Curve
    dtype: type = np.float32


def series(coefficient: Callable[[int], np.longdouble]) -> Curve:
    """A power series, for targets whose closed form cancels near zero."""
    return lambda x: sum(coefficient(k) * x**k for k in reversed(range(20)))


def odd_tail(name: str, function: Curve, terms: int, limit: float) -> Fit:
    def target(z: np.ndarray) -> np.ndarray:
        return (function(np.sqrt(z)) / np.sqrt(z) - 1) / z

    formula = f"{name}(x) = x + x^3 P(x^2)"
    return Fit(f"{name.upper()}_TAIL", formula, terms, (0, limit**2), target, lambda z: z / (1 + z * target(z)))


def erf_target(x: np.ndarray) -> np.ndarray:
    return -np.log1p(-special.erf(np.float64(x))) / x - 1


def erf_weight(x: np.ndarray) -> np.ndarray:
    return x * special.erfc(np.float64(x)) / special.erf(np.float64(x))


def erfc_target(q: np.ndarray) -> np.ndarray:
    x = np.float64(2 * (1 + q) / (1 - q))
    return (1 / special.erfcx(x) - 1) / x


def erfc_weight(q: np.ndarray) -> np.ndarray:
    x = np.float64(2 * (1 + q) / (1 - q))
    return x * special.erfcx(x)


exp_tail = series(lambda k: 1 / np.longdouble(math.factorial(k + 2)))
exp2_tail = series(lambda k: LN2 ** (k + 1) / math.factorial(k + 1))
cos_tail = series(lambda k: (-1) ** (k + 1) / np.longdouble(math.factorial(2 * k + 2)))
atanh_tail = series(lambda k: 2 / np.longdouble(2 * k + 3))
log2_ratio = series(lambda k: 2 / LN2 / (2 * k + 1))

FITS = [
    Fit("EXP_TAIL", "exp(x) = 1 + x + x^2 P(x)", 5, (-0.347, 0.347), exp_tail, lambda x: x * x / np.expm1(x)),
    Fit("EXP2_TAIL", "2^x = 1 + x P(x)", 6, (-0.5, 0.5), exp2_tail, lambda x: x / np.exp2(x)),
    Fit(
        "LOG_TAIL",
        "log(1 + x) = x + x^2 P(x)",
        8,
        (-0.25, 0.5),
        lambda x: (np.log1p(x) - x) / x**2,
        lambda x: x * x / np.log1p(x),
    ),
    Fit("ERF_EXPONENT", "erf(x) = 1 - exp(-x - x P(x))", 9, (0, 4), erf_target, erf_weight),
    Fit("ERFC_SLOPE", "erfc(x) = exp(-x^2) / (1 + x P((x - 2) / (x + 2)))", 10, (-1, 0.68), erfc_target, erfc_weight),
    odd_tail("sin", np.sin, 3, 0.786),
    Fit("COS_TAIL", "cos(x) = 1 + x^2 P(x^2)", 4, (0, 0.786**2), cos_tail, lambda z: z / np.cos(np.sqrt(z))),
    odd_tail("tan", np.tan, 7, 0.786),
    odd_tail("asin", np.arcsin, 5, 0.5),
    odd_tail("atan", np.arctan, 8, 1),
    Fit("POW_LOG2", "log2((1 + x) / (1 - x)) = x P(x^2)", 6, (0, 0.04), log2_ratio, lambda z: 1 / log2_ratio(z), float),
    Fit("POW_EXP2", "2^x = 1 + x P(x)", 7, (-0.501, 0.501), exp2_tail, lambda x: x / np.exp2(x), float),
    Fit("EXP_TAIL_64", "exp(x) = 1 + x + x^2 P(x)", 10, (-0.347, 0.347), exp_tail, lambda x: x * x / np.exp(x), float),
    Fit("LOG_TAIL_64", "log((1 + x) / (1 - x)) = 2 x + x^3 P(x^2)", 7, (0, 0.0295), atanh_tail, lambda z: z / 2, float),
]


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The combination of columns with the least greatest error, by Lawson's reweighted least squares."""
    basis, values = np.float64(basis), np.float64(values)
    norms = np.linalg.norm(basis, axis=0)
    emphasis = np.ones(len(values))
    for _ in range(100):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis / norms * root[:, None], values * root)[0] / norms
        emphasis *= np.abs(basis @ solution - values)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def solve(fit: Fit) -> tuple[np.ndarray, float]:
    """The coefficients, lowest first, and the error. Each is rounded in turn, and the later ones make up for it."""
    low, high = fit.interval
    nodes = np.cos(np.pi * (np.arange(600, dtype=np.longdouble) + 0.5) / 600)
    x = (low + high) / 2 + (high - low) / 2 * nodes
    basis = fit.weight(x)[:, None] * x[:, None] ** np.arange(fit.terms)
    values = fit.weight(x) * fit.target(x)
    coefficients = np.zeros(fit.terms, np.longdouble)
    for k in range(fit.terms):
        for _ in range(2):  # The second round corrects the first, which was solved in float64.
            coefficients[k:] += minimax(basis[:, k:], values - basis @ coefficients)
        coefficients[k] = fit.dtype(coefficients[k])
    return coefficients, float(np.abs(values - basis @ coefficients).max())


def declaration(fit: Fit) -> str:
    coefficients, error = solve(fit)
    c_type, suffix = ("f32", "f") if fit.dtype is np.float32 else ("f64", "")
    numbers = ", ".join(f"{fit.dtype(c)!s}{suffix}" for c in coefficients)
    code = textwrap.fill(f"static const {c_type} {fit.name}[] = {{{numbers}}};", 120, subsequent_indent="    ")
    low, high = fit.interval
    return f"/* {fit.formula}, with P on [{low:.3g}, {high:.3g}]. Relative error {error:.1e}. */\n{code}\n"


if __name__ == "__main__":
    title = "/* Minimax polynomials, lowest coefficient first. Written by tools/fit_polynomials.py. */\n"
    HEADER.write_text("\n".join([title, *map(declaration, FITS)]))
