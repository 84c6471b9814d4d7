"""Refs and views that are passed to `kernel`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu

MESH = tpu.create_tensorcore_mesh("core", num_cores=1)
X = np.arange(12, dtype=np.float32).reshape(3, 4)
interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@interpreted
@pytest.mark.parametrize(
    ("wrap", "view"),
    [(lambda f: f, lambda ref: ref), (jax.jit, lambda ref: ref), (jax.jit, lambda ref: ref.at[:2])],
    ids=["eager", "jit", "view"],
)
def test_ref_that_is_passed_and_captured_is_one_memory(backend, wrap, view):
    def run(x):
        table = jax.new_ref(x)

        def body(passed):
            passed[0] += 100
            table[1] += table[0]
            passed[1] *= 2

        pl.kernel(body, mesh=MESH)(view(table))
        return table[...]

    np.testing.assert_array_equal(wrap(run)(X), [X[0] + 100, 2 * (X[0] + X[1] + 100), X[2]])


@interpreted
def test_views_that_overlap_are_one_memory(backend):
    def body(upper, others, out):
        upper[1] += 100
        others["lower"][0] *= 2
        out[...] = others["column"][...]

    def run(x, row):
        table = jax.new_ref(x)
        others = {"lower": table.at[pl.ds(row, 2)], "column": table.at[:, 3]}
        return pl.kernel(body, X[:, 0], mesh=MESH)(table.at[:2], others), table[...]

    column, table = jax.jit(run)(X, 1)
    want = np.stack([X[0], 2 * (X[1] + 100), X[2]])
    np.testing.assert_array_equal(table, want)
    np.testing.assert_array_equal(column, want[:, 3])


@interpreted
def test_gradient_through_a_view(backend):
    def run(x):
        table = jax.new_ref(x)
        pl.kernel(lambda row: row.set(row[...] ** 2), mesh=MESH)(table.at[1])
        return table[...].sum()

    np.testing.assert_array_equal(jax.grad(run)(X), [np.ones(4), 2 * X[1], np.ones(4)])


@interpreted
def test_batch_axis_of_a_ref_stays_where_it_is(backend):
    def run(x):
        table = jax.new_ref(x)
        pl.kernel(lambda ref: ref.set(ref[...] + 1), mesh=MESH)(table)
        return table[...]

    np.testing.assert_array_equal(jax.vmap(run, 1, 1)(X[:, :3]), X[:, :3] + 1)


def test_view_is_not_copied():
    caches = jax.new_ref(jnp.zeros((3, 512, 128)))

    @jax.jit
    def write(caches, layer, row):
        pl.kernel(lambda cache, row_ref: tpu.sync_copy(row_ref, cache.at[7]), mesh=MESH)(caches.at[layer], row)

    compiled = write.lower(caches, 2, jnp.ones(128)).compile()
    compiled(caches, 2, jnp.ones(128))
    assert caches[2, 7].sum() == caches[...].sum() == 128
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 128
