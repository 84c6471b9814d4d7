"""A sum of products stays one in the machine code, though Triton would like to make a dot of it."""

import numpy as np
import pytest
from backends.cuda.compiled import run_compiled

from tilax.ir import dtypes


def numbers(*shape):
    """Too many digits for TF32, and few enough that sums of their products with `signs` are exact."""
    return np.random.default_rng(0).integers(-(2**16), 2**16, shape).astype(np.float32)


def signs(*shape):
    return np.random.default_rng(1).integers(-1, 2, shape).astype(np.float32)


@pytest.mark.parametrize(("rows", "depth"), [(32, 2), (32, 4), (16, 16)])
def test_a_small_dot_counts_each_term_once_and_whole(kernel_of, rows, depth):
    x, y = inputs = numbers(rows, depth), signs(depth, rows)
    kernel = kernel_of(lambda b, x, y: [b.dot(b.load(x), b.load(y), dtypes.FLOAT32, precision="highest")], inputs)
    (got,), _ = run_compiled(kernel, inputs)
    np.testing.assert_array_equal(got, x @ y)


@pytest.mark.parametrize(("axis", "is_disguised"), [(0, False), (1, False), (1, True), (2, False)])
def test_a_sum_of_outer_products_is_exact(kernel_of, axis, is_disguised):
    m, k, n = (64 if other == axis else 16 for other in range(3))  # Shorter sums are printed as PTX anyway.

    def body(b, x, y):
        products = b.apply("mul", b.reshape(b.load(x), (m, k, 1)), b.reshape(b.load(y), (1, k, n)))
        if is_disguised:  # Triton folds this away before it looks for a product.
            products = b.bitcast(b.bitcast(products, dtypes.INT32), dtypes.FLOAT32)
        return [b.reduce("add", products, [axis])]

    x, y = inputs = numbers(m, k), signs(k, n)
    (got,), _ = run_compiled(kernel_of(body, inputs), inputs)
    np.testing.assert_array_equal(got, (x[:, :, None] * y[None]).sum(axis, keepdims=True))
