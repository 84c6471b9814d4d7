"""`tilax.ops.grouped_matmul`, against `lax.ragged_dot`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import grouped_matmul


def check(agree, sizes, m=300, k=12, n=270, **options):
    functions = (partial(f, group_sizes=np.int32(sizes)) for f in (grouped_matmul, jax.lax.ragged_dot))
    agree(*functions, (m, k), (len(sizes), k, n), **options)


def test_values_and_gradients(backend, agree):
    check(agree, [0, 100, 1, 0, 27, 150], gradients=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types(backend, agree, dtype):
    check(agree, [100, 200], dtype=dtype, gradients=True)


@pytest.mark.parametrize(("sizes", "m"), [([128, 172], 300), ([0, 0], 300), ([200, 200, 7], 300), ([1], 1)])
def test_it_relies_on_no_padding(agree, sizes, m):
    with tilax.checked():
        check(agree, sizes, m, gradients=True)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty(agree, shape):
    check(agree, [0, shape[0]], *shape)


def test_a_nan_stays_in_its_group():
    weights = jnp.ones((2, 3, 1)).at[0].set(jnp.nan)
    np.testing.assert_array_equal(grouped_matmul(np.ones((3, 3)), weights, np.int32([1, 1]))[:, 0], [np.nan, 3, 0])


def test_bad_arguments():
    x, weights = np.ones((4, 3)), np.ones((2, 3, 5))
    with pytest.raises(ValueError, match=r"weights of shape \[groups, 3, n\]"):
        grouped_matmul(x, weights[0], np.int32([2, 2]))
    with pytest.raises(ValueError, match=r"group_sizes of shape \[2\]"):
        grouped_matmul(x, weights, np.int32([4]))
    with pytest.raises(TypeError, match="one dtype"):
        grouped_matmul(x.astype(np.float16), weights, np.int32([2, 2]))
