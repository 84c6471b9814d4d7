"""How the tests of the ops compare them with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tilax.timing.measure import random_array


def _assert_close(actual, expected):
    """Allows a few roundings of the largest value."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = max(1e-5, 3 * float(jnp.finfo(actual.dtype).eps))
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


@pytest.fixture
def agree():
    """Checks an op against a reference that computes in float32, on random arrays of the given shapes."""

    def check(op, reference, *shapes, dtype="float32", result_dtype=None, gradients=False):
        inputs = [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]

        def exact(*inputs):
            return reference(*(x.astype(jnp.float32) for x in inputs)).astype(result_dtype or dtype)

        def results(f):
            def run(*inputs):
                if not gradients:
                    return [f(*inputs)]
                out, pull_back = jax.vjp(f, *inputs)
                return [out, *pull_back(random_array(out.shape, out.dtype, len(inputs)))]

            return jax.jit(run)(*inputs)

        with jax.default_matmul_precision("highest"):
            for actual, expected in zip(results(op), results(exact), strict=True):
                _assert_close(actual, expected)

    return check
