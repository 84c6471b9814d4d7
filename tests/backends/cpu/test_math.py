"""The math headers, compiled on their own for each instruction set, against references of higher precision."""

import importlib.util
import math
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from tilax.backends.cpu import isa
from tilax.ir.functions import ARITHMETIC
from tilax.runtime import host, toolchain

INCLUDE = Path(isa.__file__).parent / "include"
FLAGS = ["-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]

# The greatest error in ulp, for float32 and float64. 0.5 is correctly rounded, and None is a call to the C library.
BOUNDS = {
    "floor": (0, 0),
    "ceil": (0, 0),
    "round_even": (0, 0),
    "rem": (0, None),
    "sqrt": (0.5, 0.5),
    "rsqrt": (1.5, 1.5),
    "cbrt": (1, None),
    "pow": (1, None),
    "exp": (1.5, 1.5),
    "exp2": (1.5, None),
    "expm1": (2, None),
    "log": (1.5, 1.5),
    "log1p": (2, None),
    "logistic": (3, 3),
    "erf": (3, None),
    "erfc": (4, None),
    "sin": (2, None),
    "cos": (2, None),
    "tan": (2.5, None),
    "asin": (2.5, None),
    "acos": (1.5, None),
    "atan": (2, None),
    "atan2": (2, None),
    "sinh": (2.5, None),
    "cosh": (2, None),
    "tanh": (3, None),
    "asinh": (2.5, None),
    "acosh": (3, None),
    "atanh": (2.5, None),
}
LIBRARY_BOUND = 8  # Shows that the right function is called.

REFERENCES = {
    "round_even": np.rint,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: special.erf(np.float64(x)),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
}

# Usage: program FUNCTION FLUSH. It reads a vector of each operand in turn, and writes a vector of results.
DRIVER = r"""
#include <stdio.h>
#include <string.h>

static void flush_subnormals(void) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __asm__ volatile("msr fpcr, %0" : : "r"((u64)1 << 24));
#endif
}

#define CASE(name, T, arity, ...)                      \
  if (!strcmp(argv[1], #name "_" #T)) {                \
    T x[arity];                                        \
    while (fread(x, sizeof x, 1, stdin)) {             \
      T y = name##_##T(__VA_ARGS__);                   \
      fwrite(&y, sizeof y, 1, stdout);                 \
    }                                                  \
    return 0;                                          \
  }
#define ARITY_1(name) CASE(name, vf32, 1, x[0]) CASE(name, vf64, 1, x[0])
#define ARITY_2(name) CASE(name, vf32, 2, x[0], x[1]) CASE(name, vf64, 2, x[0], x[1])

int main(int argc, char **argv) {
  if (argv[2][0] == '1') flush_subnormals();
  EVERY_FUNCTION
  return 1;
}
"""


def builds():
    """Each instruction set that can run here, with the default compiler and, among the slow tests, with Clang."""
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    zig = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    can_emulate = shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")
    for name, target in isa.ISAS.items():
        if target.machine in (machine, "") and host.cpu_features().issuperset(target.features):
            default, clang, emulator = toolchain.find_compilers()[0], zig, []
        elif target.machine == "aarch64" and can_emulate:
            default, clang = ["aarch64-linux-gnu-gcc", "-static"], [*zig, "-target", "aarch64-linux-musl"]
            emulator = ["qemu-aarch64"]
        else:
            continue
        yield pytest.param((target, default, emulator), id=name)
        if importlib.util.find_spec("ziglang"):
            yield pytest.param((target, clang, emulator), id=f"{name}-clang", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=list(builds()))
def evaluate(request, tmp_path_factory):
    target, compiler, emulator = request.param
    headers = [INCLUDE / "vector.h", *sorted(INCLUDE.glob("math*.h"))]
    cases = " ".join(f"ARITY_{ARITHMETIC[name].arity}({name})" for name in BOUNDS)
    parts = [f"#define LANES {target.lanes}", *map(Path.read_text, headers), DRIVER.replace("EVERY_FUNCTION", cases)]
    program = tmp_path_factory.mktemp("math") / "driver"
    program.with_suffix(".c").write_text("\n".join(parts))
    flags = toolchain.spelled_for(compiler, [*FLAGS, *target.flags])
    subprocess.run([*compiler, *flags, program.with_suffix(".c"), "-o", program, "-lm"], check=True)

    def evaluate(name, *operands, dtype=np.float32, flush=False):
        operands = np.array(np.broadcast_arrays(*operands), dtype)
        count = operands.shape[1]
        padded = np.pad(operands, [(0, 0), (0, -count % target.lanes)])
        vectors = padded.reshape(len(operands), -1, target.lanes).swapaxes(0, 1)
        command = [*emulator, program, f"{name}_vf{8 * operands.itemsize}", str(int(flush))]
        done = subprocess.run(command, input=vectors.tobytes(), stdout=subprocess.PIPE, check=True)
        return np.frombuffer(done.stdout, dtype)[:count]

    return evaluate


@pytest.fixture(autouse=True)
def _quiet_floats():
    with np.errstate(all="ignore"):
        yield


def landmarks(dtype):
    """Special values, and the points where a result overflows or saturates or a formula changes, with neighbours."""
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.tiny, info.max], dtype)
    logs = np.abs(np.concatenate([np.log(limits), np.log2(limits), np.log(limits) + np.log(2)]))
    powers = 2.0 ** np.array([-30, -24, -12, 12, 22, 23, 24, 25, 30, 31, 52, 53, 64])
    others = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 9, 10, 10.5, 16, 20, 110, 160, np.pi / 2, np.pi, np.inf, np.nan]
    points = np.concatenate([limits, logs, powers, others]).astype(dtype)
    points = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))])
    return np.concatenate([points, -points])


def samples(dtype, rng, count):
    """Dense at every scale that matters, near 1 and near multiples of pi / 2, and sparse over all the floats."""
    anything = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    spread = np.exp2(rng.uniform(-26, 26, count)) * rng.choice([-1, 1], count)
    dense = [rng.uniform(-limit, limit, count) for limit in (1, 2, 11, 160 if dtype is np.float32 else 760)]
    parts = [anything[~np.isnan(anything)], spread, 1 + spread, np.rint(spread) * np.pi / 2, *dense]
    return np.concatenate(parts).astype(dtype)


@cache
def operands_of(name, dtype):
    rng, points = np.random.default_rng(0), landmarks(dtype)
    x = samples(dtype, rng, 8000 if dtype is np.float32 else 2000)
    if ARITHMETIC[name].arity == 1:
        return (np.concatenate([points, x]),)
    pairs = [np.meshgrid(points, points), (x, rng.permutation(x))]
    if name == "pow":  # Exponents that keep the result in range, and whole ones for negative bases.
        y = rng.uniform(-155, 130, len(x)) / np.log2(np.abs(x))
        pairs.append((x, np.where(x < 0, np.rint(y), y)))
    if name == "rem":  # Quotients that are all but whole.
        pairs.append((x * np.rint(np.exp2(rng.uniform(0, 26, len(x)))), x))
    return tuple(np.concatenate([np.ravel(part) for part in side]).astype(dtype) for side in zip(*pairs, strict=True))


def flushed(x, dtype):
    return np.where(np.abs(x) < np.finfo(dtype).tiny, np.copysign(0, x), x)


@cache
def expected(name, dtype, flush):
    wide = np.float64 if dtype is np.float32 else np.longdouble
    operands = [(flushed(x, dtype) if flush else x).astype(wide) for x in operands_of(name, dtype)]
    return (REFERENCES.get(name) or getattr(np, name))(*operands)


def ulp_errors(got, exact, *, may_flush):
    """A wrong sign, or a mistake about a NaN, a zero or an infinity, is an infinite error."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))[1] - 1
    errors = np.abs(got - exact) / np.ldexp(np.ones_like(exact), exponent - info.nmant)
    errors[np.isnan(errors) | ((exact == 0) & (got != 0))] = np.inf
    errors[np.isinf(rounded) & (got == rounded)] = 0
    if may_flush:  # A result that is within rounding of the smallest normal may go either way.
        errors[(np.abs(exact) < info.tiny * (1 + 4 * info.eps)) & (got == 0)] = 0
    errors[np.signbit(got) != np.signbit(exact)] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


@pytest.mark.parametrize("flush", [False, True], ids=["gradual", "flush"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_bound(evaluate, name, dtype, flush):
    bound = BOUNDS[name][dtype is np.float64]
    if dtype is np.float64 and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no wider than float64 here, so there is no reference")
    operands = operands_of(name, dtype)
    got = evaluate(name, *operands, dtype=dtype, flush=flush)
    errors = ulp_errors(got, expected(name, dtype, False), may_flush=flush or name == "logistic")
    if flush:  # A subnormal operand may count as zero.
        errors = np.minimum(errors, ulp_errors(got, expected(name, dtype, True), may_flush=True))
    if flush and bound is None:  # C promises nothing about subnormals on such a thread.
        errors[np.any([flushed(x, dtype) != x for x in operands], axis=0)] = 0
    worst = errors.argmax()
    call = f"{name}({', '.join(str(x[worst]) for x in operands)}) gave {got[worst]!s}"
    assert errors[worst] <= (LIBRARY_BOUND if bound is None else bound), call


WHOLE = np.arange(1.0, 256)
EXPONENTS = np.arange(-126.0, 128)
EXACT = {
    "exp of zero": ("exp", [[0, -0.0]], 1),
    "exp of a mask": ("exp", [[-np.inf, -3.4e38, -1e30, -1e9, -1e4, -105]], 0),
    "exp2 of integers": ("exp2", [EXPONENTS], 2**EXPONENTS),
    "rsqrt of powers of 4": ("rsqrt", [2 ** EXPONENTS[::2]], 2 ** (-EXPONENTS[::2] / 2)),
    "cbrt of cubes": ("cbrt", [-(WHOLE**3)], -WHOLE),
    "whole powers": ("pow", [-WHOLE, 3], -(WHOLE**3)),
    "roots of squares": ("pow", [WHOLE**2, 0.5], WHOLE),
    "powers of 2": ("pow", [2, EXPONENTS], 2**EXPONENTS),
    "powers of 1": ("pow", [1, [np.nan, np.inf, -np.inf, 1e30]], 1),
    "zeroth powers": ("pow", [[np.nan, np.inf, -np.inf, 0, -3], 0], 1),
    "tanh saturates": ("tanh", [[9.1, 10, 1e30, np.inf, -9.1, -np.inf]], [1, 1, 1, 1, -1, -1]),
    "erf saturates": ("erf", [[4, 1e30, np.inf, -4, -np.inf]], [1, 1, 1, -1, -1]),
    "erfc": ("erfc", [[-np.inf, -4, 0, 11, np.inf]], [2, 2, 1, 0, 0]),
    "logistic": ("logistic", [[-np.inf, -1e30, 0, 18, 1e30, np.inf]], [0, 0, 0.5, 1, 1, 1]),
    "expm1 saturates": ("expm1", [[-np.inf, -1e30, -18]], -1),
    "cos of zero": ("cos", [[0, -0.0]], 1),
    "cosh of zero": ("cosh", [[0, -0.0]], 1),
}


@pytest.mark.parametrize("case", EXACT)
def test_exact_results(evaluate, case):
    name, operands, result = EXACT[case]
    for flush in (False, True):
        np.testing.assert_array_equal(evaluate(name, *operands, flush=flush), result)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("tanh", -1, 1), ("erf", -1, 1), ("sin", -1, 1), ("cos", -1, 1), ("logistic", 0, 1), ("erfc", 0, 2)],
)
def test_results_stay_in_range(evaluate, name, low, high):
    got = evaluate(name, np.linspace(-20, 20, 100_001))
    assert low <= got.min() and got.max() <= high


def test_every_float_function_has_a_bound():
    assert set(BOUNDS) == {name for name, signature in ARITHMETIC.items() if signature.kinds == ("float",)} | {"rem"}


def test_documented_bounds_are_the_tested_ones():
    page = (Path(__file__).parents[3] / "docs/numerics.md").read_text()
    documented = {
        name: (float(single), None if double == "C library" else float(double))
        for names, single, double in re.findall(r"^\| (`.+`) \| ([\d.]+) \| ([\d.]+|C library) \|$", page, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert documented == BOUNDS
