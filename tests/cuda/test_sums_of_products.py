"""A sum of products stays one in the machine code, though Triton would like to make a dot of it."""

import numpy as np
import pytest

from tilax.ir import dtypes

assemble = pytest.importorskip("tilax.backends.cuda.assemble").assemble


def numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("depth", [2, 4])
def test_a_short_dot_stays_off_the_tensor_cores(check, depth):
    module = check(
        lambda b, x, y: [b.dot(b.load(x), b.load(y), dtypes.FLOAT32)], numbers(32, depth), numbers(depth, 32)
    )
    assert "mma" not in assemble(module.functions[0], 90, 4, 2).ptx


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_outer_products_stays_off_the_tensor_cores(check, axis):
    def body(b, x, y):
        products = b.apply("mul", b.reshape(b.load(x), (16, 16, 1)), b.reshape(b.load(y), (1, 16, 16)))
        return [b.reduce("add", products, [axis])]

    module = check(body, numbers(16, 16), numbers(16, 16))
    assert "mma" not in assemble(module.functions[0], 90, 4, 2).ptx
