"""Softmax and the norms, against plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import layer_norm, rms_norm, softmax


def plain_rms_norm(x, scale=1, epsilon=1e-6):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale


def plain_layer_norm(x, scale=1, bias=0, epsilon=1e-5):
    return plain_rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon) + bias


X = (2, 35, 700)
CASES = {
    "softmax": (softmax, jax.nn.softmax, X),
    "softmax of a middle axis": (partial(softmax, axis=1), partial(jax.nn.softmax, axis=1), (3, 5, 70)),
    "layer_norm": (layer_norm, plain_layer_norm, X, X[-1:], X[-1:]),
    "rms_norm": (rms_norm, plain_rms_norm, X, X[-1:]),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, agree, name):
    agree(*CASES[name], gradients=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_narrow_types(backend, agree, name, dtype):
    agree(*CASES[name], dtype=dtype, gradients=True)


@pytest.mark.parametrize("name", CASES)
def test_they_rely_on_no_padding(agree, name):
    with tilax.checked():
        agree(*CASES[name])


@pytest.mark.parametrize("shape", [(1,), (0, 3), (3, 0)])
def test_tiny_and_empty(agree, shape):
    agree(softmax, jax.nn.softmax, shape)
    agree(partial(layer_norm, epsilon=0.5), partial(plain_layer_norm, epsilon=0.5), shape)
    agree(partial(rms_norm, epsilon=0.5), partial(plain_rms_norm, epsilon=0.5), shape)


def test_softmax_of_extremes():
    np.testing.assert_array_equal(softmax(np.float32([1e30, -np.inf, 1e30, 0])), [0.5, 0, 0.5, 0])


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean():
    np.testing.assert_allclose(layer_norm(np.float32([1e6 - 1, 1e6 + 1])), [-1, 1], atol=1e-4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="no axis 2"):
        softmax(np.ones((2, 3)), 2)
    with pytest.raises(TypeError, match="one integer as axis"):
        softmax(np.ones((2, 3)), (0, 1))
    with pytest.raises(ValueError, match=r"bias of shape \[3\], not \[2\]"):
        layer_norm(np.ones((2, 3)), bias=np.ones(2))
    with pytest.raises(ValueError, match="not a scalar"):
        rms_norm(1.0)
    with pytest.raises(TypeError, match="does not take int32 for x"):
        rms_norm(np.arange(3))
