"""`tilax.ops.matmul`, against exact products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import matmul
from tilax.timing.measure import random_array


def check(sizes, x_dtype="float32", y_dtype=None, **options):
    m, k, n = sizes
    x, y = random_array((m, k), x_dtype, 0), random_array((k, n), y_dtype or x_dtype, 1)
    actual = matmul(x, y, **options)
    assert (actual.shape, actual.dtype) == ((m, n), jnp.dtype(options.get("out_dtype", x_dtype)))
    left, right, result = (np.asarray(array).astype(np.float64) for array in (x, y, actual))
    exact = left @ right
    if jnp.issubdtype(actual.dtype, jnp.integer):
        np.testing.assert_array_equal(result, exact.astype(np.int32).astype(actual.dtype).astype(np.int64))
    else:
        sum_error = k * np.finfo(np.float32).eps * (abs(left) @ abs(right))
        assert (abs(result - exact) <= sum_error + float(jnp.finfo(actual.dtype).eps) * abs(exact)).all()


@pytest.fixture(autouse=True)
def _full_float32_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "uint8", "int4", "uint4"])
def test_each_dtype_with_edge_blocks(backend, dtype):
    wide = {"out_dtype": "int32"} if "int" in dtype else {}
    check((37, 75, 51), dtype, block_shape=(32, 32), block_k=32, **wide)


@pytest.mark.parametrize("dtype", ["int8", "uint4"])
def test_a_narrow_integer_result_wraps(backend, dtype):
    check((5, 40, 7), dtype)


@pytest.mark.parametrize(
    ("sizes", "blocks"),
    [
        ((1, 1, 1), {}),
        ((1, 300, 1), {}),
        ((64, 64, 32), {"block_shape": (32, 16), "block_k": 16}),
        ((10, 11, 12), {"block_shape": [3, 5], "block_k": 7}),
    ],
)
def test_any_shape(backend, sizes, blocks):
    check(sizes, **blocks)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_default_blocks_with_edges_on_every_axis(backend):
    check((600, 300, 515))


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_axes(sizes):
    check(sizes)


@pytest.mark.parametrize(("x", "y", "out"), [("int8", "uint8", "int32"), ("bfloat16", "int4", "float32")])
def test_mixed_dtypes(backend, x, y, out):
    check((9, 20, 17), x, y, out_dtype=out)


def test_an_infinity_stays_in_its_row(backend):
    x = np.ones((3, 5), np.float32)
    x[1, 4] = np.inf
    result = matmul(x, np.ones((5, 2), np.float32), block_shape=(2, 2), block_k=4)
    np.testing.assert_array_equal(result, [[5, 5], [np.inf, np.inf], [5, 5]])


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (3, "bfloat16"), (8, "float32")])
def test_few_rows_by_a_wide_matrix(backend, rows, dtype):
    check((rows, 300, 4100), dtype)


@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_nothing_relies_on_padding(dtype):
    with tilax.checked():
        check((37, 75, 51), dtype, block_shape=(32, 32), block_k=32, out_dtype="float32")


@pytest.mark.parametrize("sizes", [(37, 75, 51), (1, 64, 40)])
def test_gradients(backend, sizes):
    m, k, n = sizes
    x, y, cotangent = (np.asarray(random_array(s, "float32", i)) for i, s in enumerate([(m, k), (k, n), (m, n)]))
    d_x, d_y = jax.vjp(lambda x, y: matmul(x, y, block_shape=(32, 32), block_k=32), x, y)[1](cotangent)
    np.testing.assert_allclose(d_x, cotangent @ y.T, atol=1e-4)
    np.testing.assert_allclose(d_y, x.T @ cotangent, atol=1e-4)


def test_debug_prints_the_kernel(capsys):
    check((2, 3, 2), debug=True)
    assert "dot" in capsys.readouterr().out


SQUARE = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (SQUARE.astype(np.float16), {}, TypeError, "Pass out_dtype"),
        (SQUARE.astype(np.int32), {"out_dtype": np.float32}, TypeError, "does not take int32"),
        (SQUARE[:3], {}, ValueError, r"not \[4, 4\] and \[3, 4\]"),
        (SQUARE[0], {}, ValueError, "takes matrices"),
        (SQUARE, {"block_k": 0}, ValueError, "positive"),
        (SQUARE, {"block_shape": (2, 2, 2)}, ValueError, "two positive"),
        (SQUARE, {"block_shape": 2}, TypeError, "two positive"),
    ],
)
def test_bad_arguments(y, options, error, message):
    with pytest.raises(error, match=message):
        matmul(SQUARE, y, **options)
