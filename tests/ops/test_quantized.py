"""`tilax.ops.quantize` and `quantized_matmul`, against exact products of the rounded weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.launch.primitive import trace_kernels
from tilax.ops import matmul, quantize, quantized_matmul
from tilax.timing.measure import random_array


def scale_of_each(weights):
    k = len(weights.values)
    return np.repeat(np.asarray(weights.scales, np.float64), weights.group_size or k, axis=0)[:k]


def restored(weights):
    return np.asarray(weights.values).astype(np.float64) * scale_of_each(weights)


def operands(sizes, dtype="int8", group_size=None, x_dtype="float32"):
    m, k, n = sizes
    return random_array((m, k), x_dtype, 0), quantize(random_array((k, n), "float32", 1), dtype, group_size=group_size)


def check(x, weights):
    actual = quantized_matmul(x, weights)
    left, right = np.asarray(x).astype(np.float64), restored(weights)
    assert (actual.shape, actual.dtype) == ((len(x), right.shape[1]), x.dtype)
    roundings = len(right) * np.finfo(np.float32).eps + 2 * float(jnp.finfo(x.dtype).eps)
    assert (abs(np.asarray(actual).astype(np.float64) - left @ right) <= roundings * (abs(left) @ abs(right))).all()


@pytest.fixture(autouse=True)
def _full_float32_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize(("dtype", "largest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize(("group_size", "groups"), [(None, 1), (32, 3), (100, 1)])
def test_each_weight_moves_by_at_most_half_a_step(dtype, largest, group_size, groups):
    original = random_array((75, 9), "float32", 0).at[:, 4].set(0)
    weights = quantize(original, dtype, group_size=group_size)
    assert (weights.values.dtype, weights.scales.shape) == (jnp.dtype(dtype), (groups, 9))
    assert (abs(restored(weights) - np.asarray(original)) <= 0.5001 * scale_of_each(weights)).all()
    assert abs(np.asarray(weights.values).astype(int)).max(axis=0).tolist() == [largest] * 4 + [0] + [largest] * 4


@pytest.mark.parametrize(
    "case",
    [
        ((37, 300, 51), "int8", None, "float32"),
        ((1, 75, 51), "int4", 32, "float32"),
        ((9, 20, 17), "int8", 7, "bfloat16"),
        ((3, 600, 260), "int4", 512, "float16"),
        ((1, 1, 1), "int8", None, "float32"),
    ],
)
def test_any_shape(backend, case):
    check(*operands(*case))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("sizes", [(2, 96, 4101), (515, 70, 520)])
def test_several_blocks(backend, sizes):
    check(*operands(sizes, "int4", 32))


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_axes(sizes):
    check(*operands(sizes))


def test_nothing_relies_on_padding():
    with tilax.checked():
        check(*operands((9, 75, 520), "int4", 32))


@pytest.mark.parametrize(("dtype", "group_size"), [("int8", None), ("int4", 32)])
def test_gradient_of_the_activations(backend, dtype, group_size):
    x, weights = operands((9, 75, 21), dtype, group_size)
    cotangent = random_array((9, 21), "float32", 2)
    gradient = jax.jit(jax.grad(lambda x, weights: (quantized_matmul(x, weights) * cotangent).sum()))(x, weights)
    np.testing.assert_allclose(gradient, np.asarray(cotangent) @ restored(weights).T, atol=1e-4)


@pytest.mark.parametrize(
    ("capability", "rows", "dtype"),
    [
        (90, 1, "int4"),
        (80, 100, "int8"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(80, 1, None), (90, 100, None), (80, 100, "int4")]),
    ],
)
def test_compiles_for_a_gpu(capability, rows, dtype):
    pytest.importorskip("triton")
    from tilax.backends.cuda.backend import build

    x, weights = operands((rows, 300, 4100), dtype or "int8", 32 if dtype == "int4" else None, "bfloat16")
    call = (quantized_matmul, x, weights) if dtype else (matmul, x, weights.values.astype(x.dtype))
    (kernel,) = trace_kernels(*call)
    assert build(kernel, capability).module.functions


def test_bad_arguments():
    x, weights = operands((2, 8, 4), group_size=4)
    for call, error, message in [
        (lambda: quantize(x[0]), ValueError, r"shape \[k, n\], not \[8\]"),
        (lambda: quantize(weights.values), TypeError, "does not take int8"),
        (lambda: quantize(x, "uint8"), TypeError, "int8 or int4, not uint8"),
        (lambda: quantize(x, group_size=0), ValueError, "positive integer"),
        (lambda: quantize(x, group_size=1.5), TypeError, "positive integer"),
        (lambda: quantized_matmul(x, x.T), TypeError, "as quantize returns them"),
        (lambda: quantized_matmul(x.T, weights), ValueError, r"x of shape \[m, 8\], not \[8, 2\]"),
        (lambda: quantized_matmul(x.astype(int), weights), TypeError, "does not take int32"),
        (lambda: quantized_matmul(x, replace(weights, values=x.T)), TypeError, "int8 or int4, not float32"),
        (lambda: quantized_matmul(x, replace(weights, group_size=2)), ValueError, r"\[4, 4\], not \[2, 4\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
