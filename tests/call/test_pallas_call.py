"""`pallas_call` as a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu
from tilax.errors import SetupError, UnsupportedError
from tilax.launch import callback
from tilax.launch.options import use_backend

X = np.arange(8, dtype=np.float32)
HALVES = pl.BlockSpec((4,), lambda i: i)


def double(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


def test_in_and_out_of_jit(backend):
    call = pl.pallas_call(double, X, grid=2, in_specs=[HALVES], out_specs=HALVES)
    np.testing.assert_array_equal(call(X), 2 * X)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: call(y), x))(X), 8 * X)
    with jax.disable_jit():
        np.testing.assert_array_equal(call(X), 2 * X)


def test_pytrees(backend):
    def kernel(pair, absent, scale, first, rest, *, spare):
        assert absent is None and rest["none"] is None
        spare[...] = pair["a"][...] + pair["b"][0][...]
        first[...] = spare[...] * scale[...]
        rest["sum"][...] = spare[...].sum()

    out_shape = [X, {"sum": X[0], "none": None}]
    call = pl.pallas_call(kernel, out_shape, scratch_shapes={"spare": tpu.VMEM((8,), np.float32)})
    results = call({"a": X, "b": [X]}, None, 0.5)
    assert jax.tree.structure(results) == jax.tree.structure(tuple(out_shape))
    np.testing.assert_array_equal(results[0], X)
    assert results[1]["sum"] == 56


def test_dynamic_grid_with_an_alias(backend):
    @jax.jit
    def run(n, x):
        return pl.pallas_call(double, x, grid=n, in_specs=[HALVES], out_specs=HALVES, input_output_aliases={0: 0})(x)

    x = jnp.array(X)
    for n in (-1, 0, 1, 2):
        np.testing.assert_array_equal(run(n, x), np.where(4 * n > X, 2 * X, X))
    np.testing.assert_array_equal(x, X)


def test_empty_grid_and_empty_operands(backend):
    np.testing.assert_array_equal(pl.pallas_call(double, X, grid=(2, 0), input_output_aliases={0: 0})(X), X)
    assert pl.pallas_call(double, X[:0])(X[:0]).shape == (0,)


def test_captured_ref_is_updated_in_place(backend):
    total = jax.new_ref(jnp.ones(4))

    def kernel(x_ref):
        total[...] += x_ref[...]

    assert pl.pallas_call(kernel, (), grid=2, in_specs=[HALVES])(X) == ()
    np.testing.assert_array_equal(total[...], [5, 7, 9, 11])


def test_eager_calls_reuse_traces_and_compiled_code(monkeypatch):
    traces, lowerings = [], []

    def make(factor):
        def kernel(x_ref, o_ref):
            traces.append(factor)
            o_ref[...] = factor * x_ref[...]

        return pl.pallas_call(kernel, X)

    prepare = callback._interpreter
    monkeypatch.setattr(callback, "_interpreter", lambda *args: lowerings.append(args) or prepare(*args))
    with use_backend("interpreter"):
        calls = [make(factor) for factor in (3, 3, 5)]
        assert [call(X)[1] for call in calls + calls] == [3, 3, 5] * 2
    assert traces == [3, 3, 5]
    assert len(lowerings) == 2


def test_backend_is_chosen_for_each_trace(monkeypatch):
    call = pl.pallas_call(double, X)
    for name in ("interpreter", "", "triton-interpreter"):
        monkeypatch.setenv("TILAX_BACKEND", name)
        assert jax.make_jaxpr(lambda x: call(x))(X).eqns[0].params["backend"] == (name or "compiled")
    jitted = jax.jit(call)
    for name in ("interpreter", "compiled"):
        with use_backend(name):
            assert jitted.trace(X).jaxpr.eqns[0].params["backend"] == name
    monkeypatch.setenv("TILAX_BACKEND", "fast")
    with pytest.raises(SetupError, match="no backend named 'fast'"):
        call(X)


@pytest.mark.parametrize("has_side_effects", [False, True])
def test_unused_call_is_kept_only_for_side_effects(has_side_effects):
    call = pl.pallas_call(double, X, compiler_params=tpu.CompilerParams(has_side_effects=has_side_effects))
    with use_backend("interpreter"):
        assert ("custom_call" in jax.jit(lambda x: (call(x), x)[1]).lower(X).as_text()) == has_side_effects


def test_debug_prints_the_named_kernel(capsys):
    with use_backend("interpreter"):
        pl.pallas_call(double, X, debug=True, name="twice")(X)
    assert "The IR of twice" in capsys.readouterr().out


def test_other_platforms_are_refused():
    with use_backend("compiled"), pytest.raises(UnsupportedError, match="CPUs and NVIDIA GPUs"):
        jax.jit(pl.pallas_call(double, X)).trace(X).lower(lowering_platforms=("tpu",))
