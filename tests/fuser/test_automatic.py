"""`fuse` around kernels that know nothing of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.kernels import KERNELS, accumulating, in_place, revisiting, row_sums
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import tilax as pl
from tilax import fuser
from tilax.backends.cuda.backend import build
from tilax.launch.primitive import trace_kernels

X = np.random.default_rng(0).integers(-3, 4, (10, 20)).astype(np.float32)


def layer(x, w, scale, bias, residual):
    product = pl.ops.matmul(x, w.astype(x.dtype) * scale, block_shape=(128, 128), block_k=128)
    return jax.nn.gelu(product + bias) + residual


def layer_inputs(dtype=np.float32):
    rng = np.random.default_rng(0)
    x, scale, bias, residual = (rng.normal(size=n).astype(dtype) for n in [(16, 300), 200, 200, (16, 200)])
    return x, rng.integers(-9, 9, (300, 200), np.int8), scale / 50, bias, residual


def test_a_quantised_layer_gives_the_same(backend):
    inputs = layer_inputs()
    np.testing.assert_allclose(jax.jit(fuser.fuse(layer))(*inputs), jax.jit(layer)(*inputs), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_it_is_one_kernel_with_no_temporary(backend):
    fused, plain = (jax.jit(f).lower(*layer_inputs()).compile() for f in (fuser.fuse(layer), layer))
    assert fused.as_text().count("custom-call(") == 1
    assert (
        fused.memory_analysis().temp_size_in_bytes < 16 * 200 < 300 * 200 <= plain.memory_analysis().temp_size_in_bytes
    )


def test_it_stays_in_registers_on_a_gpu():
    built = build(*trace_kernels(fuser.fuse(layer), *layer_inputs(jnp.bfloat16)), 90)
    assert (built.spilled_bytes, built.module.workspace.size) == (0, 0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_edges_accumulators_masks_copies_and_aliases(backend, kernel):
    def function(x):
        return kernel(x + 5) * 2 + x  # Neither side leaves zero as it is.

    np.testing.assert_array_equal(fuser.fuse(function)(X), function(X))


@pytest.mark.parametrize(
    ("function", "notes"),
    [
        (lambda x: -row_sums(x + 1), ["loads of x_ref: add (test_automatic.py:", "stores of out_ref: neg"]),
        (lambda x: accumulating(jnp.exp(jnp.sin(x))), ["reads x_ref 3 times, and recomputing would cost more"]),
        (lambda x: -accumulating(x), ["fused into the stores of out_ref: neg"]),
        (lambda x: -revisiting(x), ["may be revisited: neg"]),
        (lambda x: -in_place(x), ["out_ref is aliased"]),
        (lambda x: row_sums(jnp.sort(x)).sum(), ["for a block of x_ref: sort", "from a block of out_ref: reduce_sum"]),
        (lambda x: (row_sums(y := x * x), y), ["needed elsewhere too: mul"]),
        (lambda x: lax.fori_loop(0, 2, lambda _, x: row_sums(x) % 3, x), ["stores of out_ref: "]),
    ],
)
def test_debug_says_what_was_fused_and_why_the_rest_was_not(capsys, function, notes):
    jax.eval_shape(fuser.fuse(function, debug=True), X)
    verdict, _, jaxpr = capsys.readouterr().out.partition("The jaxpr")
    assert verdict.startswith("Kernel ") and all(note in verdict for note in notes), verdict
    assert "lambda" in jaxpr


def test_debug_has_a_verdict_on_a_kernel_that_fusion_does_not_reach(capsys):
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(lambda x: negate(x + 1, name="inner"), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    jax.eval_shape(fuser.fuse(sharded, debug=True), X)
    assert capsys.readouterr().out.startswith(
        "Kernel inner:\n  nothing around it is fused, as it is inside a shard_map"
    )


def test_vmap_loops_and_custom_derivatives():
    @jax.custom_vjp
    def sums(x):
        return row_sums(x)

    sums.defvjp(lambda x: (row_sums(x), None), lambda _, cotangent: (10 * cotangent,))

    def function(x):
        return lax.fori_loop(0, 2, lambda _, x: sums(x * 3) + lax.stop_gradient(x), x)

    stack = np.stack([X, -X, X + 1])
    np.testing.assert_array_equal(jax.vmap(fuser.fuse(function))(stack), jax.vmap(function)(stack))
    np.testing.assert_array_equal(jax.grad(lambda x: fuser.fuse(function)(x).sum())(X), np.full_like(X, 900))


def negate(x, **options):
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(-x_ref[...]), x, **options)(x)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_a_function_that_makes_a_ref_runs_and_has_a_gradient(backend):
    fused = fuser.fuse(lambda x: 2 * negate(x) * jax.new_ref(x)[...])
    np.testing.assert_array_equal(fused(X), -2 * X * X)
    np.testing.assert_array_equal(jax.grad(lambda x: fused(x).sum())(X), -4 * X)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_later_read_of_a_ref_moves_before_the_kernel_only_if_it_passes_no_write(backend, capsys, is_overwritten):
    def function(x, ref):
        y = negate(x)
        if is_overwritten:
            ref[...] = y
        return y * ref[...]

    fused = fuser.fuse(function, debug=True)
    np.testing.assert_array_equal(fused(X, jax.new_ref(X)), function(X, jax.new_ref(X)))
    assert ("fused into the stores" in capsys.readouterr().out) is not is_overwritten


@pytest.mark.parametrize("labels", [{}, {"a": "b"}])
def test_an_op_with_metadata_of_its_own_stays_outside(capsys, labels):
    def function(x):
        y = negate(x, metadata={"c": "d"})
        with set_xla_metadata(**labels):
            return lax.neg(y)

    jax.make_jaxpr(fuser.fuse(function, debug=True))(X)
    assert ("fused into the stores" in capsys.readouterr().out) is not bool(labels)
