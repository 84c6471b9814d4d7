"""The types of a call's results and gradients on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, ManualAxisType
from support.calls import in_kernel

import tilax as pl

X = np.arange(24, dtype=np.float32).reshape(6, 4) / 8
W = np.float32([1, -2, 3, 0.5])


def mesh(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod(list(sizes.values()))]
    return jax.set_mesh(jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices))


def on_rows(f, out_specs):
    return jax.shard_map(f, in_specs=(P("rows"), P()), out_specs=out_specs)


def assert_same_gradients(kernel, plain, out_specs):
    def gradients(f):
        def loss(x, w):
            return sum(jnp.sin(y).sum() for y in jax.tree.leaves(on_rows(f, out_specs)(x, w)))

        return jax.jit(jax.grad(loss, (0, 1)))(X, W)

    with mesh(rows=3):
        for got, want in zip(gradients(kernel), gradients(plain), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def own_and_shared(x, w):
    def kernel(x_ref, w_ref, own_ref, shared_ref):
        own_ref[...], shared_ref[...] = x_ref[...] * w_ref[...], w_ref[...] ** 2

    return pl.pallas_call(kernel, (jax.typeof(x), jax.typeof(w)))(x, w)


def test_cotangent_of_a_shared_result_counts_once():
    assert_same_gradients(own_and_shared, lambda x, w: (x * w, w**2), (P("rows"), P()))


BATCH = np.stack([X, -X / 2])
OF_GRADIENTS = {
    "vmap": lambda f: jax.vmap(f, (0, None))(BATCH, W),
    "spmd": lambda f: jax.vmap(f, (0, None), spmd_axis_name="stages")(BATCH, W),
    "jvp": lambda f: jax.jvp(f, *[(jnp.asarray(X), jnp.asarray(W))] * 2)[1],
    "grad": lambda f: jax.grad(lambda w: (f(X, w) ** 2).sum())(W),
}


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", OF_GRADIENTS)
def test_transformations_of_a_gradient_with_a_shared_result(backend, name):
    def run(f):
        both = on_rows(f, (P("rows"), P()))
        gradient = jax.grad(lambda x, w: sum(jnp.sin(y).sum() for y in both(x, w)), 1)
        return jax.jit(lambda: OF_GRADIENTS[name](gradient))()

    with mesh(rows=2, stages=2):
        np.testing.assert_allclose(run(own_and_shared), run(lambda x, w: (x * w, w**2)), rtol=1e-4, atol=1e-4)


def test_gradient_of_each_example_of_an_explicitly_sharded_batch():
    def run(f):
        gradients = jax.grad(lambda x, w: sum(jnp.sin(y).sum() for y in f(x, w)), (0, 1))
        return jax.jit(jax.vmap(gradients, (0, None)))(jax.device_put(BATCH, P("stages", "rows")), W)

    with mesh(AxisType.Explicit, rows=2, stages=2):
        for got, want in zip(run(own_and_shared), run(lambda x, w: (x * w, w**2)), strict=True):
            assert jax.typeof(got) == jax.typeof(want)
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_result_varies_if_varying_data_reaches_it_whatever_its_type_says():
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...].sum(0) * w_ref[...]

    def call(x, w):
        return x * pl.pallas_call(kernel, jax.typeof(w))(x, w)

    assert_same_gradients(call, lambda x, w: x * (x.sum(0) * w), P("rows"))


def through_scratch(x_ref, w_ref, out_ref):
    held = jax.new_ref(jnp.zeros(4))
    out_ref[...] = w_ref[...]

    @pl.loop(0, 2)
    def _(_):
        out_ref[...] += held[...]
        held[...] = x_ref[0]


def first(x_ref):
    return x_ref[0, 0].astype(jnp.int32)


PATHS = {
    "address": lambda x, w, out: out.set(jnp.full(4, w[first(x)])),
    "branch": lambda x, w, out: pl.when(x[0, 0] > 0)(lambda: out.set(w[...])),
    "result of a branch": lambda x, w, out: out.set(lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, w[...])),
    "trip count": lambda x, w, out: out.set(lax.fori_loop(0, first(x), lambda _, v: 2 * v, w[...])),
    "while": lambda x, w, out: out.set(lax.while_loop(lambda v: v[0] < x[0, 0], lambda v: 2 * v, w[...])),
    "carry": lambda x, w, out: out.set(lax.fori_loop(0, 2, lambda _, v: (v[1], x[0]), (w[...], w[...]))[0]),
    "scratch": through_scratch,
    "axis index": lambda x, w, out: out.set(w[...] * lax.axis_index("rows")),
    "none": lambda x, w, out: out.set(lax.fori_loop(0, 2, lambda _, v: (2 * v[0], x[0]), (w[...], w[...]))[0]),
}


@pytest.mark.parametrize("path", PATHS)
def test_each_path_from_varying_data_to_a_result(path):
    def call(x, w):
        result = pl.pallas_call(PATHS[path], jax.typeof(w))(x, w)
        assert jax.typeof(result).manual_axis_type.varying == (set() if path == "none" else {"rows"})
        return x

    with mesh(rows=2):
        jax.eval_shape(on_rows(call, P("rows")), X, W)


def test_shared_ref_takes_shared_values_only():
    def add(x, w, chosen):
        total = jax.new_ref(jnp.ones(4))

        def kernel(*refs):
            total[...] += refs[chosen][...].reshape(-1, 4).sum(0)

        pl.pallas_call(kernel, ())(x, w)
        return total[...]

    with mesh(rows=2):
        np.testing.assert_array_equal(jax.jit(on_rows(lambda x, w: add(x, w, 1), P()))(X, W), 1 + W)
        with pytest.raises(ValueError, match=r"(?s)does not vary.*test_devices\.py.*pcast"):
            jax.eval_shape(on_rows(lambda x, w: add(x, w, 0), P("rows")), X, W)


def test_gradient_under_vmap_over_a_mesh_axis():
    def gradient(f):
        staged = jax.vmap(on_rows(f, P("rows")), (0, None), spmd_axis_name="stages")
        return jax.jit(jax.grad(lambda w: jnp.sin(staged(np.stack([X, 2 * X]), w)).sum()))(W)

    with mesh(rows=2, stages=2):
        got, want = gradient(lambda x, w: in_kernel(jnp.multiply, x, w)), gradient(jnp.multiply)
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_unreduced_result_and_reduced_operand_with_their_gradients():
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = (x_ref[...] * w_ref[...]).sum(0)

    partial = jax.ShapeDtypeStruct((4,), np.float32, manual_axis_type=ManualAxisType(unreduced=frozenset({"rows"})))

    def loss(x, w):
        sums = jax.shard_map(pl.pallas_call(kernel, partial), out_specs=P(unreduced={"rows"}))
        return (jax.reshard(sums(x, jax.reshard(w, P(reduced={"rows"}))), P()) ** 2).sum()

    with mesh(AxisType.Explicit, rows=2):
        got = jax.jit(jax.value_and_grad(loss, (0, 1)))(jax.device_put(X, P("rows")), jax.device_put(W, P()))
    want = jax.value_and_grad(lambda x, w: ((x * w).sum(0) ** 2).sum(), (0, 1))(X, W)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


def test_kernel_sees_the_sum_of_an_unreduced_operand():
    def square_of_product(x):
        terms = jnp.einsum("ij,ik->jk", x, x, out_sharding=P(unreduced={"rows"}))
        return pl.pallas_call(lambda v, out: out.set(v[...] ** 2), jax.ShapeDtypeStruct((4, 4), np.float32))(terms)

    with mesh(AxisType.Explicit, rows=2):
        np.testing.assert_allclose(jax.jit(square_of_product)(jax.device_put(X, P("rows"))), (X.T @ X) ** 2, rtol=1e-6)


def test_results_and_gradients_have_their_explicit_shardings():
    def sine(x):
        return pl.pallas_call(lambda v, out: out.set(jnp.sin(v[...])), x)(x)

    with mesh(AxisType.Explicit, rows=2):
        x = jax.device_put(X, P("rows"))
        results = sine(x), jax.vmap(sine)(x), jax.grad(lambda x: sine(2 * x).sum())(x)
    for got, want in zip(results, (np.sin(X), np.sin(X), 2 * np.cos(2 * X)), strict=True):
        assert got.sharding.is_equivalent_to(x.sharding, 2)
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_explicitly_sharded_operand_with_no_mesh_set():
    rows = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, jax.NamedSharding(rows, P("rows")))

    def sine(x):
        return pl.pallas_call(lambda v, out: out.set(jnp.sin(v[...])), x)(x)

    for f in sine, jax.jit(sine), jax.vmap(sine):
        np.testing.assert_allclose(f(x), np.sin(X), atol=1e-6)
    np.testing.assert_array_equal(pl.pallas_call(lambda v, out: out.set(v[...]), x)(X), X)  # No operand is on the mesh.
    np.testing.assert_allclose(jax.vjp(sine, x)[1](x)[0], X * np.cos(X), atol=1e-6)
