"""The error bounds of docs/numerics.md, through whole kernels. SciPy's and NumPy's float64 results are the judge."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax import lax
from scipy import special

import tilax as pl

EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5]
COUNT = 1024


@dataclass
class Case:
    """An error is relative to the true result, or to `floor` if that is larger, in units of the type's epsilon."""

    exact: Callable
    spans: list  # One for each operand.
    single: float = 4
    double: float = 4
    floor: float = 0
    edges_follow_xla: bool = False  # At poles and outside the domain, where libraries differ.


def sinpi(x):
    return np.sin(np.pi * (x - np.rint(x))) * (1 - 2 * (np.rint(x) % 2))


def cospi(x):
    return np.sin(np.pi * (0.5 - abs(x - np.rint(x)))) * (1 - 2 * (np.rint(x) % 2))


def digamma(x):
    """SciPy's own reflection loses digits near the poles."""
    return np.where(x < 0, special.digamma(1 - x) - np.pi * cospi(x) / sinpi(x), special.digamma(x))


def igamma_grad_a(a, x):
    def slope(h):
        return (special.gammainc(a + h, x) - special.gammainc(a - h, x)) / (2 * h)

    return (4 * slope(5e-4) - slope(1e-3)) / 3


WIDE, UNIT, POSITIVE = (-30, 30), (-1, 1), (0, 60)
ELEMENTARY = {
    **{
        name: Case(getattr(np, name), [WIDE])
        for name in ["exp", "exp2", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh", "cbrt"]
    },
    **{name: Case(getattr(np, name), [POSITIVE]) for name in ("log", "log1p", "sqrt")},
    **{f"a{name}": Case(getattr(np, f"arc{name}"), [UNIT]) for name in ("sin", "cos", "tanh")},
    **{f"a{name}": Case(getattr(np, f"arc{name}"), [WIDE]) for name in ("tan", "sinh", "cosh")},
    "rsqrt": Case(lambda x: 1 / np.sqrt(x), [POSITIVE]),
    "logistic": Case(special.expit, [WIDE]),
    "erf": Case(special.erf, [(-5, 5)]),
    "erfc": Case(special.erfc, [(-3, 3)], double=8),
    "pow": Case(np.float_power, [POSITIVE, (-5, 5)]),
    "atan2": Case(np.arctan2, [WIDE, WIDE]),
    "erf_inv": Case(lambda x: np.copysign(special.erfinv(x), x), [UNIT]),
    "log2": Case(np.log2, [POSITIVE]),
    "log2p1": Case(lambda x: np.log1p(x) / np.log(2), [(-1, 9)]),
    "exp2m1": Case(lambda x: np.where(abs(x) < 1, np.expm1(x * np.log(2)), np.exp2(x) - 1), [WIDE]),
    "sinpi": Case(sinpi, [WIDE]),
    "cospi": Case(cospi, [WIDE]),
    "tanpi": Case(lambda x: sinpi(x) / cospi(x), [WIDE]),
    "asinpi": Case(lambda x: np.arcsin(x) / np.pi, [UNIT]),
    "acospi": Case(lambda x: np.arccos(x) / np.pi, [UNIT]),
    "atanpi": Case(lambda x: np.arctan(x) / np.pi, [WIDE]),
    "atan2pi": Case(lambda x, y: np.arctan2(x, y) / np.pi, [WIDE, WIDE]),
    "one_minus_square": Case(lambda x: (1 - x) * (1 + x), [(-2, 2)]),
}
SPECIAL = {
    "lgamma": Case(special.gammaln, [(-30, 200)], 1, 100, 1, True),
    "digamma": Case(digamma, [(-30, 200)], 1, 100, 1, True),
    "bessel_i0e": Case(special.i0e, [(-60, 60)], 1, 20),
    "bessel_i1e": Case(lambda x: np.copysign(special.i1e(x), x), [(-60, 60)], 1, 20),
    "zeta": Case(special.zeta, [(1, 30), (0.1, 60)], 1, 100, 0, True),
    "polygamma": Case(special.polygamma, [range(8), (-6, 60)], 1, 1000, 1, True),
    "igamma": Case(special.gammainc, [POSITIVE, POSITIVE], 1, 2000, 1e-30, True),
    "igammac": Case(special.gammaincc, [(0.1, 60), POSITIVE], 1, 2000, 1e-30, True),
    "betainc": Case(special.betainc, [(0.1, 60), (0.1, 60), (0, 1)], 1, 10_000, 1e-30, True),
    "igamma_grad_a": Case(igamma_grad_a, [(0.5, 60), POSITIVE], 1, 1e6, 1, True),
}


def draw(span, rng):
    """Half are spread evenly, and the rest crowd towards zero and towards the upper end."""
    if isinstance(span, range):
        return rng.choice(span, COUNT)
    (low, high), scale = span, np.exp(-rng.uniform(0, 15, COUNT))
    even, near = rng.uniform(low, high, COUNT), max(low, 0)
    return np.choose(
        rng.integers(0, 4, COUNT), [even, even, near + (even - near) * scale, high - (high - even) * scale]
    )


def operands(case, dtype):
    rng = np.random.default_rng(0)
    edges = np.array(list(itertools.product(EDGES, repeat=len(case.spans)))).T
    return [np.r_[draw(span, rng), edge].astype(dtype) for span, edge in zip(case.spans, edges, strict=True)]


def agreed_edges(name, case, args, exact):
    """Where an edge has a result: that of IEEE 754, or else the one on which XLA and SciPy agree."""
    if not case.edges_follow_xla:
        return np.ones(exact.shape, bool)
    return np.isclose(getattr(lax, name)(*args), exact, rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", ["elementary", pytest.param("special", marks=pytest.mark.slow)])
def test_error_bounds(group, dtype, backend):
    cases = {k: case for k, case in (ELEMENTARY if group == "elementary" else SPECIAL).items() if hasattr(lax, k)}
    inputs = {name: operands(case, dtype) for name, case in cases.items()}

    def kernel(ins, outs):
        for name, ref in outs.items():
            ref[...] = getattr(lax, name)(*(x[...] for x in ins[name]))

    failures = []
    with jax.enable_x64(dtype == np.float64), np.errstate(all="ignore"):
        results = pl.pallas_call(kernel, {name: args[0] for name, args in inputs.items()})(inputs)
        for name, case in cases.items():
            args, got = inputs[name], np.asarray(results[name], np.float64)
            exact = case.exact(*(x.astype(np.float64) for x in args))
            error = abs(got - exact) / np.maximum(abs(exact), max(case.floor, np.finfo(dtype).tiny))
            error = np.where((got == exact.astype(dtype)) | (np.isnan(got) & np.isnan(exact)), 0, error)
            is_flushed = (got == 0) & (abs(exact) < np.finfo(dtype).tiny)
            is_right = is_flushed | (
                error <= (case.single if dtype == np.float32 else case.double) * np.finfo(dtype).eps
            )
            if not case.edges_follow_xla and name not in ("sinpi", "cospi"):
                is_right &= (exact != 0) | (np.signbit(got) == np.signbit(exact)) | (name == "tanpi")
            is_right[COUNT:] |= ~agreed_edges(name, case, [x[COUNT:] for x in args], exact[COUNT:])
            for n in np.flatnonzero(~is_right)[:4]:
                failures.append(f"{name}{[float(x[n]) for x in args]} is {got[n]}, not {exact[n]}")
    assert not failures, "\n".join(failures)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="This JAX has no lax.fma")
def test_fma_rounds_once(backend):
    def kernel(a, b, c, out):
        out[...] = lax.fma(a[...], b[...], c[...])

    # The first product lies halfway between two floats, and an addend too small for float64 breaks the tie.
    a, c = np.full(3, 1 + 2**-12, np.float32), np.array([2**-80, -(2**-80), -1], np.float32)
    assert pl.pallas_call(kernel, a)(a, a, c).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11, 2**-11 + 2**-24]
