"""The operands of a TF32 dot are rounded to nearest, once, and only where that can change them."""

import numpy as np
import pytest
from backends.cuda.compiled import run_compiled

from tilax.backends.cuda.lower import lower
from tilax.ir import dtypes
from tilax.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32

SIDE = 64
IDENTITY = np.eye(SIDE, dtype=np.float32)


def nearest(x):
    """To 11 significant bits. The tests draw no ties."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2**11) / 2**11, exponent)


def untied(seed):
    return (np.random.default_rng(seed).normal(size=(SIDE, SIDE)).astype(np.float32).view(np.int32) | 1).view(FLOAT32)


@pytest.mark.parametrize("capability", [80, 90])
def test_only_the_dots_see_rounded_operands(kernel_of, capability):
    def body(b, x, one):
        x, one = b.load(x), b.load(one)
        return [b.dot(x, one, FLOAT32), b.dot(one, x, FLOAT32, precision="high"), x]

    inputs = untied(0), IDENTITY
    (left, right, plain), _ = run_compiled(kernel_of(body, inputs), inputs, capability)
    np.testing.assert_array_equal(left, nearest(inputs[0]))
    np.testing.assert_array_equal(right, nearest(inputs[0]))
    np.testing.assert_array_equal(plain, inputs[0])


def test_infinities_and_nan_survive(kernel_of):
    x = np.zeros((SIDE, SIDE), np.float32)
    x[:3, 0] = np.inf, -np.inf, np.nan
    x.view(np.uint32)[3:5, 0] = 0x7FFFFFFF, 0xFFFFFFFF  # Adding half a unit to these would carry out of them.
    inputs = x, np.ones_like(x)
    (got,), _ = run_compiled(kernel_of(lambda b, x, y: [b.dot(b.load(x), b.load(y), FLOAT32)], inputs), inputs)
    np.testing.assert_array_equal(got[:6, 0], [np.inf, -np.inf, np.nan, np.nan, np.nan, 0])


def roundings(kernel):
    """How far each line that rounds is indented, in loops."""
    (function,) = lower(kernel, 90).functions
    return [(len(line) - len(line.lstrip())) // 4 - 1 for line in function.source.splitlines() if ".tf32." in line]


def test_a_value_is_rounded_once_outside_the_loop_and_a_carried_one_inside(kernel_of):
    def body(b, x):
        x = b.load(x)
        return b.loop(0, 3, lambda _, c: [b.dot(c, x, FLOAT32, b.dot(x, x, FLOAT32))], [x])

    assert roundings(kernel_of(body, [IDENTITY])) == [0, 1]


def test_highest_precision_is_not_rounded(kernel_of):
    kernel = kernel_of(lambda b, x: [b.dot(b.load(x), b.load(x), FLOAT32, precision="highest")], [IDENTITY])
    assert not roundings(kernel)


def clipped(most):
    return lambda b, x: b.convert(b.apply("max", b.apply("min", x, most), -most), FLOAT32)


def scaled(factor):
    return lambda b, x: b.apply("mul", b.convert(x, FLOAT32), factor)


def masked(fill):
    def make(b, x):
        x = b.convert(x, FLOAT32)
        return b.select(b.apply("lt", x, 1.0), x, b.constant(fill, FLOAT32))

    return make


def widened(b, x):
    return b.convert(x, FLOAT32)


OPERANDS = {
    "bfloat16": (BFLOAT16, widened, True),
    "float16": (FLOAT16, widened, True),
    "int8": (INT8, widened, True),
    "bool": (dtypes.BOOL, widened, True),
    "int16": (np.int16, widened, False),
    "float64": (np.float64, widened, False),
    "integers of 11 bits": (INT32, clipped(2048), True),
    "integers of 12 bits": (INT32, clipped(2049), False),
    "transposed": (BFLOAT16, lambda b, x: b.transpose(widened(b, x), (1, 0)), True),
    "times a power of two": (FLOAT16, scaled(-0.25), True),
    "times three": (FLOAT16, scaled(3.0), False),
    "squared": (FLOAT16, lambda b, x: b.apply("mul", widened(b, x), widened(b, x)), False),
    "a constant of 11 bits": (BFLOAT16, masked(2047.0), True),
    "a constant of 12 bits": (BFLOAT16, masked(2049.0), False),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_what_is_exact_already_is_not_rounded(kernel_of, name):
    dtype, make, is_exact = OPERANDS[name]

    def body(b, x):
        operand = make(b, b.load(x))
        return [b.dot(operand, operand, FLOAT32)]

    assert len(roundings(kernel_of(body, [IDENTITY.astype(dtype)]))) == (0 if is_exact else 1)
