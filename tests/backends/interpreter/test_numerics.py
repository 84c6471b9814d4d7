"""The meaning of each elementwise function, against XLA."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from tilax.ir import dtypes, functions, numerics

XLA_NAMES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "bitwise_not",
    "shl": "shift_left",
    "shr": "shift_right_logical",
    "sar": "shift_right_arithmetic",
    "popcount": "population_count",
}
STORAGE = [np.int8, np.uint8, np.int16, np.float16, ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4]
STORAGE += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
COMPUTE = sorted(dtypes.COMPUTE, key=str)
ALL = COMPUTE + [np.dtype(dtype) for dtype in STORAGE]


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def samples(dtype):
    if dtypes.is_float(dtype):
        magnitudes = [0, 0.25, 0.5, 1, 1.5, 2.5, 7.75, 30, 300, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf, np.nan]
        with np.errstate(over="ignore"):
            return np.array(magnitudes + [-x for x in magnitudes]).astype(dtype)
    lowest, highest = dtypes.limits(dtype)
    values = {lowest, lowest + 1, -7, -2, -1, 0, 1, 2, 5, 31, 32, 33, 63, 64, 257, 2**24 + 1, highest - 1, highest}
    return np.array(sorted(x for x in values if lowest <= x <= highest), dtypes.widened(dtype)).astype(dtype)


def xla_function(name):
    if name == "round_even":
        return lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    if name == "exp2":  # XLA's own goes through `exp`, and loses digits.
        return lambda x: lax.pow(lax.full_like(x, 2), x)
    return getattr(lax, XLA_NAMES.get(name, name))


@pytest.mark.parametrize("dtype", COMPUTE, ids=str)
def test_functions_follow_xla(dtype):
    signatures = {name: s for name, s in functions.ARITHMETIC.items() if functions.kind(dtype) in s.kinds}
    if dtype.kind == "u":
        del signatures["abs"]  # XLA has none.
    pairs = [x.ravel() for x in np.meshgrid(samples(dtype), samples(dtype))]
    results = jax.jit(lambda *xs: {name: xla_function(name)(*xs[: s.arity]) for name, s in signatures.items()})(*pairs)
    for name, signature in signatures.items():
        expected = np.asarray(results[name])
        actual = numerics.evaluate(name, pairs[: signature.arity], expected.dtype)
        if dtypes.is_float(expected.dtype):
            limits = np.finfo(dtype)
            np.testing.assert_allclose(actual, expected, 32 * limits.eps, limits.tiny, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
        last = numerics.evaluate(name, [np.asarray(x[-1]) for x in pairs[: signature.arity]], expected.dtype)
        np.testing.assert_array_equal(last, np.asarray(actual[-1]), err_msg=name, strict=True)


@pytest.mark.parametrize("source", ALL, ids=str)
def test_conversions_follow_xla(source):
    x = samples(source)
    results = jax.jit(lambda x: [lax.convert_element_type(x, dtype) for dtype in ALL])(x)
    for dtype, expected in zip(ALL, results, strict=True):
        actual, wide = numerics.convert(x, dtype), dtypes.widened(dtype)
        assert actual.dtype == dtype
        np.testing.assert_array_equal(actual.astype(wide), np.asarray(expected).astype(wide), err_msg=str(dtype))


def test_bitcast_of_four_bit_integers():
    signed = np.array([-8, -1, 7], ml_dtypes.int4)
    unsigned = numerics.evaluate("bitcast", [signed], np.dtype(ml_dtypes.uint4))
    assert unsigned.astype(int).tolist() == [8, 15, 7]
    assert numerics.evaluate("bitcast", [unsigned], signed.dtype).astype(int).tolist() == [-8, -1, 7]


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_scalars_round_trip(dtype):
    for x in map(np.asarray, samples(dtype)):
        value = numerics.to_scalar(x)
        assert type(value) in (bool, int, float)
        np.testing.assert_equal(numerics.to_scalar(numerics.from_scalar(value, dtype)), value)
