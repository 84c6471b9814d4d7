"""Fusions just beyond what a rule may assume."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.fusibles import array, row_cumsum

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
