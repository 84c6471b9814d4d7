"""Each method of `top_k` and `sort` gives XLA's values and positions, whatever the order of the input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.calls import in_kernel

from tilax.frontend.rules import sorting
from tilax.ir import ops, traverse
from tilax.launch.primitive import trace_kernels


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


on_each_backend = pytest.mark.parametrize("backend", ["cpu", slow("interpreter"), slow("ptx"), "cuda"], indirect=True)


def awkward_rows(n, dtype=np.float32):
    """Among them are rows of the first and the last key, which padding and spent groups must not displace."""
    rng = np.random.default_rng(n)
    if jnp.issubdtype(dtype, jnp.floating):
        bits = np.iinfo(f"int{8 * np.dtype(dtype).itemsize}")
        lowest, highest = np.array([-1, bits.max], bits.dtype).view(dtype)  # NaNs.
        special = np.array([lowest, highest, np.nan, np.inf, -np.inf, 0.0, -0.0, 1], dtype)
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        special = np.array([lowest, highest, 0, 1], dtype)
    rising = np.sort(rng.integers(0, 4 * n, n).astype(dtype))
    sparse = np.full(n, lowest, dtype)
    sparse[[n // 2, -1]] = 1
    constant = [np.full(n, value, dtype) for value in (lowest, highest)]
    ties = rng.integers(0, 3, n).astype(dtype)
    return np.stack([rng.permutation(rising), rising, rising[::-1], ties, rng.choice(special, n), sparse, *constant])


def assert_as_in_jax(function, *arrays):
    results = in_kernel(function, *arrays), jax.jit(function)(*arrays)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@on_each_backend
@pytest.mark.parametrize(
    "n, k",
    [(40, 20), (40, 21), (65, 65), (1000, 50)]
    + [slow(n, k) for n, k in [(1, 1), (256, 8), (256, 9), (257, 2), (300, 300), (600, 401), (5000, 1), (4096, 99)]],
)
def test_top_k(n, k, backend):
    assert_as_in_jax(lambda x: lax.top_k(x, k), awkward_rows(n))


@pytest.mark.parametrize("dtype", [np.int32, slow(np.uint32), slow(np.int8), slow(np.int64), slow(np.float64)])
def test_top_k_of_other_types_and_ranks(dtype):
    def tops(x):
        return *lax.top_k(x[5], 30), *lax.top_k(x.reshape(2, 4, -1).mT, 30, axis=1)

    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        assert_as_in_jax(tops, awkward_rows(100, dtype))


def test_the_least_of_a_long_row():
    x = awkward_rows(300, np.int32)
    values, positions = in_kernel(lambda x: lax.approx_min_k(x.astype(np.float32), 20), x)
    np.testing.assert_array_equal(positions, np.argsort(x.astype(np.float32), stable=True)[:, :20])
    np.testing.assert_array_equal(values, np.sort(x.astype(np.float32))[:, :20])


@on_each_backend
@pytest.mark.parametrize("n", [37, 257, slow(1), slow(256), slow(512), slow(1000)])
def test_sort_is_stable(n, backend):
    assert_as_in_jax(jnp.argsort, awkward_rows(n))


@pytest.mark.parametrize("n", [9, slow(300)])
def test_sort_by_two_keys_along_the_first_axis(n):
    first, second, payload = np.random.default_rng(0).integers(0, 4, (3, n, 5), np.int32)
    assert_as_in_jax(lambda *xs: lax.sort(xs, 0, num_keys=2), first, second, payload)


@pytest.mark.slow
def test_every_method_under_strict_settings():
    def methods(x):
        return *lax.top_k(x, 9), *lax.top_k(x[:, :20], 2), jnp.sort(x), jnp.sort(x[:, :20])

    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_as_in_jax(methods, awkward_rows(300, np.int64))


def test_many_short_rows_are_not_compared_in_one_huge_tile():
    (kernel,) = trace_kernels(lambda x: in_kernel(jnp.sort, x), jax.ShapeDtypeStruct((4096, 256), np.float32))
    assert max(op.result.size for op in traverse.walk(kernel.body) if isinstance(op, ops.Elementwise)) == 4096 * 256


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("n", range(1, 13))
def test_the_network_sorts_every_row_of_zeros_and_ones(n, backend):
    """A network that does so sorts everything."""
    rows = (np.arange(1 << n)[:, None] >> np.arange(n) & 1).astype(np.int32)
    np.testing.assert_array_equal(in_kernel(lambda x: sorting._merging([x], 1), rows), np.argsort(rows, stable=True))


@pytest.mark.parametrize("n, k", [(8192, 50), (100_000, 300), (50_257, 2)])
def test_a_pick_from_a_long_row_reads_about_its_square_root(n, k):
    row = jax.ShapeDtypeStruct((1, n), np.float32)
    (kernel,) = trace_kernels(lambda x: in_kernel(lambda x: lax.top_k(x, k), x), row)
    (loop,) = (op for op in traverse.walk(kernel.body) if isinstance(op, ops.For))
    assert max(op.source.size for op in traverse.walk(loop.body) if isinstance(op, ops.Reduce)) < 2 * n**0.5
