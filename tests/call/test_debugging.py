"""Prints, checks, poison, and the turn to the interpreter."""

import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu

X = np.int32([1, 2, 3])


def test_prints_run_even_if_the_results_are_unused(backend, capfd):
    def kernel(x_ref, out_ref):
        i = pl.program_id(0)
        pl.debug_print('step {} "%s" {{}} {}', i, x_ref[i])
        pl.when(i == 1)(lambda: pl.debug_print("all:", x_ref[...]))
        jax.debug.print("{label}={x:d}", x=x_ref[0], label="first")
        pl.when(i == 0)(lambda: jax.debug.print("ref: {}", x_ref))

    @jax.jit
    def unused(x):
        pl.pallas_call(kernel, X, grid=2)(x)
        return x

    unused(X).block_until_ready()
    jax.effects_barrier()
    expected = ['step 0 "%s" {} 1', "first=1", 'step 1 "%s" {} 2', "all: [1 2 3]", "first=1", "ref: [1 2 3]"]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected)


def test_a_format_must_match_its_values():
    with pytest.raises(ValueError, match="2 marks for 1 values"):
        pl.pallas_call(lambda out_ref: pl.debug_print("{} {}", 1), X)()


def test_a_check_fires_only_when_enabled(backend):
    def kernel(x_ref, out_ref):
        pl.debug_check(x_ref[0] > 0, "x must be positive")
        out_ref[...] = x_ref[...]

    call = jax.jit(pl.pallas_call(kernel, X))
    np.testing.assert_array_equal(call(-X), -X)
    with pl.enable_debug_checks(True):
        assert pl.debug_checks_enabled()
        np.testing.assert_array_equal(call(X), X)
        with pytest.raises(Exception, match=f"(?s)x must be positive.*{os.path.basename(__file__)}"):
            call(-X).block_until_ready()
    np.testing.assert_array_equal(call(-X), -X)


def test_checks_follow_jax_s_own_option():
    call = pl.pallas_call(lambda _: pl.debug_check(False, "never true"), X)
    call().block_until_ready()
    jax.config.update("jax_pallas_enable_debug_checks", True)
    try:
        with pytest.raises(Exception, match="never true"):
            call().block_until_ready()
    finally:
        jax.config.update("jax_pallas_enable_debug_checks", False)


@pytest.mark.parametrize("backend", ["triton-interpreter", "ptx", "cuda"], indirect=True)
def test_a_gpu_reports_bounds_only_under_debug_checks(backend):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.full(3, x_ref[x_ref[2]])

    call = pl.pallas_call(kernel, X)
    np.testing.assert_array_equal(call(X), 0 * X)
    with pl.enable_debug_checks(True), pytest.raises(Exception, match="out of bounds"):
        call(X).block_until_ready()


@pytest.mark.slow
def test_gpu_code_with_checks_is_cached_apart():
    pytest.importorskip("triton")
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(jnp.full(3, x_ref[x_ref[2]])), X)
    assert "tilax_cuda_synchronous" not in pl.lower_as_mlir(call, X, platforms=["cuda"])
    with pl.enable_debug_checks(True):
        assert "tilax_cuda_synchronous" in pl.lower_as_mlir(call, X, platforms=["cuda"])


def test_poison_fills_scratch(backend):
    def kernel(floats_out, ints_out, floats, ints):
        floats_out[...], ints_out[...] = floats[...], ints[...]

    outputs = [np.float32(X), X]
    call = pl.pallas_call(kernel, outputs, scratch_shapes=list(map(pltpu.VMEM.like, outputs)))
    with pl.enable_poison_buffers(True):
        np.testing.assert_array_equal(call(), [[np.nan] * 3, [-(2**31)] * 3])
    np.testing.assert_array_equal(call(), np.zeros((2, 3)))


def test_interpret_turns_to_the_interpreter_only_for_what_no_backend_has():
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.pure_callback(np.negative, X, x_ref[...])

    with pytest.raises(pl.UnsupportedError, match=os.path.basename(__file__)):
        pl.pallas_call(kernel, X)(X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            np.testing.assert_array_equal(pl.pallas_call(kernel, X, interpret=True)(X), -X)
    assert ["runs in the interpreter" in str(warning.message) for warning in caught] == [True]

    def copy(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    for interpret, is_compiled in (True, True), (pltpu.InterpretParams(), False):
        text = pl.lower_as_mlir(pl.pallas_call(copy, X, interpret=interpret), X, platforms=["cpu"])
        assert ("tilax_cpu" in text) == is_compiled
