"""Fusions just beyond what a rule may assume."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.fusibles import array, matmul, row_cumsum
from jax import lax

import tilax as pl
from tilax import fuser

pytestmark = [pytest.mark.parametrize("backend", ["interpreter"], indirect=True), pytest.mark.usefixtures("backend")]

X = array(8, 8)


def looking_up(*entries):
    table = np.int32(entries)
    return jax.jit(lambda i: (jnp.asarray(table)[i],))


def pull_twice(first, second):
    specs = [pl.BlockSpec((8,), index_map) for index_map in (first, second)]
    return fuser.pull_block_spec(lambda v: (v + 1, v * 2), specs)(np.zeros(32, np.float32))


@pytest.mark.parametrize(
    "maps",
    [
        [lambda i, shift=shift: (i + shift,) for shift in range(2)],
        [lambda i, *, shift=shift: (i + shift,) for shift in range(2)],
        [lambda *ids: (ids[-1],), lambda *ids: (ids[len(ids) // 6 * 5 + len(ids) // 12],)],
        [lambda i, j=0: (j,), lambda i, j=1: (j,)],
        [looking_up(0, 1), looking_up(1, 0)],
        [lambda i, a, b: (a[i],), lambda i, a, b: (b[i],)],
    ],
)
def test_index_maps_that_differ_need_two_blocks(maps):
    with pytest.raises(ValueError, match="different blocks"):
        pull_twice(*maps)


@pytest.mark.parametrize(
    "maps",
    [
        [lambda i, shift=1: (i // 2 + shift,) for _ in range(2)],
        [lambda i, j, *_: (j // 2 + 1,), lambda *ids: (ids[1] // 2 + 1,)],
    ],
)
def test_index_maps_that_compute_the_same_share_a_block(maps):
    _, (spec,), _ = pull_twice(*maps)
    assert spec.index_map(1, 1) == (1,)


def doubled(x):
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(2 * x_ref[...]), jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize("kernel", [doubled, row_cumsum])
def test_a_weak_type_stays_weak(kernel):
    def signs(x):
        return jnp.where(kernel(x) > 0, 1.0, -1.0)

    names = [eqn.primitive.name for eqn in jax.make_jaxpr(fuser.fuse(signs))(X).eqns]
    assert "gt" not in names
    found, wanted = fuser.fuse(signs)(X), signs(X)
    assert jax.typeof(found) == jax.typeof(wanted)
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("kernel", [doubled, row_cumsum])
def test_a_sharded_result_stays_sharded(kernel):
    def function(x, y):
        return jnp.tanh(kernel(x + 1)) * y

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x, y = jax.device_put(X, jax.P()), jax.device_put(X, jax.P("d"))
        found, wanted = (jax.jit(f)(x, y) for f in (fuser.fuse(function), function))
    assert jax.typeof(found) == jax.typeof(wanted) == jax.typeof(y)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_broadcast_that_transposes_is_no_reshape():
    def function(x):
        return lax.broadcast_in_dim(doubled(x), (8, 4), (1, 0)) + 1

    np.testing.assert_array_equal(fuser.fuse(function)(X[:4]), 2 * X[:4].T + 1)


def test_a_negative_start_in_a_ref_counts_from_the_end():
    def write(start):
        ref[pl.ds(start, 8)] += matmul(X, X)

    ref = jax.new_ref(jnp.ones((24, 8)))
    fuser.fuse(write)(-8)
    np.testing.assert_allclose(ref[...], jnp.ones((24, 8)).at[16:].add(X @ X), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kernel", [doubled, lambda x: matmul(x, 2 * jnp.eye(8, dtype=x.dtype))])
@pytest.mark.parametrize("start", [np.uint32(2**31), np.int64(2**32), np.uint64(2**63), np.int8(-100)])
def test_a_start_of_any_size_is_clamped(kernel, start):
    def function(x, start):
        return kernel(lax.dynamic_slice_in_dim(x, start, 8, allow_negative_indices=False) + 1)

    x = array(200, 8)
    with jax.enable_x64(True):
        np.testing.assert_allclose(fuser.fuse(function)(x, start), jax.jit(function)(x, start), rtol=1e-5)


def test_a_read_at_a_result_of_the_kernel_stays_after_a_write():
    @fuser.fusible
    def largest(x, post):
        return (post or (lambda v: v))(x().argmax())

    def function(x, ref):
        position = largest(x)
        ref[...] = x + position
        return ref[position]

    x = jnp.arange(4)
    assert fuser.fuse(function)(x, jax.new_ref(x)) == function(x, jax.new_ref(x)) == 6


def test_starts_that_add_up_in_another_order_share_a_block():
    def shifted(x, first, second):
        once = lax.dynamic_slice_in_dim(x, first, 16, allow_negative_indices=False)
        return lax.dynamic_slice_in_dim(once, second, 8, allow_negative_indices=False)

    def function(x, i, j):
        return matmul(shifted(x, i, j) + shifted(x, j, i), X)

    args = array(24, 8), 3, 5
    assert "dynamic_slice" not in [eqn.primitive.name for eqn in jax.make_jaxpr(fuser.fuse(function))(*args).eqns]
    np.testing.assert_allclose(fuser.fuse(function)(*args), function(*args), rtol=1e-5, atol=1e-5)
