"""Values that the forward call keeps for its derivative: which, within what memory, and under other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_derivatives import assert_close, assert_same_derivatives, loss
from jax import lax
from jax.sharding import PartitionSpec

import tilax as pl
from tilax.autodiff import residuals
from tilax.tools.suite import KERNELS, Workload
from tilax.tracing.jaxprs import all_equations

X, W = (
    np.random.default_rng(n).uniform(-0.5, 0.5, shape).astype(np.float32) for n, shape in enumerate([(6, 8), (8, 8)])
)
pytestmark = [pytest.mark.parametrize("backend", ["cpu"], indirect=True), pytest.mark.usefixtures("backend")]
slow = pytest.mark.slow


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(residuals, "_LEAST_DEPTH", 8)
    monkeypatch.setattr(residuals, "_LEAST_PRODUCTS", 1)


def by_rows(function, grid=2):
    """The second block of rows is ragged."""

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = function(x_ref[...], w_ref[...])

    rows = pl.BlockSpec((4, 8), lambda i: (i, 0))
    return lambda x, w: pl.pallas_call(
        kernel, jax.typeof(x), grid=grid, in_specs=[rows, pl.no_block_spec], out_specs=rows
    )(x, w)


def tapes(function, *args, wrt=0):
    eqns = all_equations(jax.make_jaxpr(jax.grad(loss(function), wrt))(*args))
    programs = [eqn.params["program"] for eqn in eqns if eqn.primitive is pl.pallas_call_p]
    return [x.shape for program in programs for x in program.outputs if x.name == "a residual"]


def layer(x, w):
    return jnp.tanh(x @ w)


def steps(step, x, **options):
    return lax.scan(lambda y, scale: (step(y, scale), None), x, jnp.arange(1.0, 4), **options)[0]


FUNCTIONS = {
    "a layer": (layer, [(2, 4, 8)]),
    "one jitted function twice": (lambda x, w: jax.jit(layer)(jax.jit(layer)(x, w), w), [(2, 4, 8)] * 2),
    "a recurrence": (lambda x, w: steps(lambda y, s: layer(y * s, w), x, reverse=True), [(2, 3, 4, 8)]),
    "an accumulator": (lambda x, w: jnp.sin(steps(lambda y, s: y + (x * s) @ w, x)), [(2, 4, 8)]),
    "a test of the product": (lambda x, w: jnp.where(x @ w > 0, x, 0), [(2, 4, 8)]),
    "a factor with no tangent": (lambda x, w: x * (lax.stop_gradient(x) @ w), [(2, 4, 8)]),
    "the largest two": (lambda x, w: jnp.tile(jnp.sin(lax.top_k(x * w[0], 2)[0]), 4), [(2, 4, 2)]),
    "the largest with no tangent": (lambda x, w: x * lax.top_k(w[:1], 1)[0], []),
    "a linear use": (lambda x, w: x @ w * 2 + x, []),
    "a shallow dot": (lambda x, w: layer(x[:, :7], w[:7]), []),
    "a branch": (lambda x, w: lax.cond(w[0, 0] > 0, layer, lambda x, w: x, x, w), []),
    "a loop of unknown length": (lambda x, w: lax.fori_loop(0, (w[0, 0] < 9) + 1, lambda _, y: layer(y, w), x), []),
    "a checkpoint": (jax.checkpoint(layer), []),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_costly_values_that_the_derivative_needs_are_kept(eager, name):
    function, shapes = FUNCTIONS[name]
    assert tapes(by_rows(function), X, W) == shapes


@pytest.mark.parametrize(
    "name",
    [x if x == "a recurrence" else pytest.param(x, marks=slow) for x, (_, kept) in FUNCTIONS.items() if kept],
)
def test_derivatives_from_tapes_are_right(eager, name):
    function, _ = FUNCTIONS[name]
    assert_same_derivatives(by_rows(function), function, X, W)


def test_a_dynamic_grid_keeps_nothing(eager):
    assert not tapes(lambda x, w, n: by_rows(layer, (n,))(x, w), X, W, 2)


def test_tapes_stay_within_their_budget(eager):
    def repeated(count):
        return by_rows(lambda x, w: lax.fori_loop(0, count, lambda _, y: layer(y, w), x))

    assert residuals._BUDGET * (2 * X.size + W.size) == 10 * 2 * 4 * 8
    assert [len(tapes(repeated(count), X, W)) for count in (10, 11)] == [1, 0]


@pytest.mark.parametrize(("name", "count"), [("cross-entropy", 1), ("matmul-tpu", 0), ("attention-triton", 0)])
def test_logits_are_kept_and_neither_partial_products_nor_scores(name, count):
    case = KERNELS[name](Workload("cpu", abstract=True))
    assert len(tapes(case.kernel, *case.inputs, wrt=1)) == count


def _sharded(f):
    mesh, rows = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), PartitionSpec("i")
    each = jax.shard_map(f, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    return jax.grad(loss(lambda x, w: each(jnp.concatenate([x, x * x]), w)), (0, 1))


TRANSFORMATIONS = {
    "grad of vmap": lambda f: jax.grad(loss(lambda x, w: jax.vmap(f, (None, 1))(x, jnp.stack([w, -w, w * w], 1))), 1),
    "vmap of grad": lambda f: lambda x, w: jax.vmap(jax.grad(loss(f), 1), (0, None))(jnp.stack([x, x * x]), w),
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(loss(f)),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f), 1))),
    "grad of jvp": lambda f: jax.grad(loss(lambda x, w: jax.jvp(f, (x, w), (x * x, w))[1]), 1),
    "checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)), 1),
    "scan": lambda f: jax.grad(loss(lambda x, w: steps(lambda y, s: f(y * s, w), x)), 1),
    "shard_map": _sharded,
}


@pytest.mark.parametrize("name", [x if x == "grad of vmap" else pytest.param(x, marks=slow) for x in TRANSFORMATIONS])
def test_tapes_pass_through_other_transformations(eager, name):
    assert_close(*(jax.jit(TRANSFORMATIONS[name](f))(X, W) for f in (by_rows(layer), layer)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_tangent_may_be_transposed_in_an_operand_that_no_tape_needs(eager, wrap):
    def layer(x, w, scale):
        return jnp.tanh(x @ w) * scale

    def transposed(f):
        def tangent(scale):
            return jax.jvp(lambda x: wrap(f)(x, x, scale), (x,), (x,))[1]

        return jax.linear_transpose(tangent, x)(x)[0]

    x = jnp.linspace(-0.2, 0.3, 256).reshape(16, 16)
    call = pl.pallas_call(lambda *refs: refs[3].set(layer(*(ref[...] for ref in refs[:3]))), x)
    np.testing.assert_allclose(transposed(call), transposed(layer), rtol=1e-4, atol=1e-6)
