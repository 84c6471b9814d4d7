"""What was compiled before comes from the disk, with its warnings, and the frontend does not run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import tilax as pl
from tilax import errors
from tilax import tpu as pltpu
from tilax.autodiff import backward
from tilax.backends import cpu
from tilax.frontend import converter
from tilax.launch import primitive
from tilax.launch.stored import stored

X = np.arange(8, dtype=np.float32)
on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path))
    jax.clear_caches()


def test_a_hit_skips_the_compiler_and_repeats_its_warnings():
    calls = []

    def compile_kernel():
        calls.append(None)
        errors.warn("Axis 0 runs in order.", errors.Location("kernel.py", 3))
        return b"code\nand more", 64

    for key in ("one", "one", "two"):
        with pytest.warns(errors.TilaxWarning, match="runs in order") as caught:
            assert stored([key], compile_kernel) == (b"code\nand more", 64)
        assert len(caught) == 1
    assert len(calls) == 2


def square(x_ref, out_ref):
    out_ref[...] = jax.nn.relu(x_ref[...]) * x_ref[...]


def aliased():
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.at[0].set(9.0), X, input_output_aliases={0: 0})(X)


def narrow():
    x = X.astype(jnp.int4)
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...]), x)(x).astype(np.float32)


def on_two_cores():
    def body(x_ref, out_ref):
        core = jax.lax.axis_index("core")
        pltpu.sync_copy(x_ref.at[pl.ds(4 * core, 4)], out_ref.at[pl.ds(4 - 4 * core, 4)])

    return pl.kernel(body, X, mesh=pltpu.create_tensorcore_mesh("core", num_cores=2))(X)


CALLS = {
    "plain": (lambda: pl.pallas_call(square, X)(X), X**2),
    "aliased": (aliased, [9, *X[1:]]),
    "narrow": (narrow, X),
    "team": (on_two_cores, np.roll(X, 4)),
    "gradient": (lambda: jax.grad(lambda x: pl.pallas_call(square, X)(x).sum())(X), 2 * X),
}


@on_cpu
@pytest.mark.parametrize("name", CALLS)
def test_a_hit_builds_no_ir(backend, monkeypatch, name):
    call, expected = CALLS[name]
    for _ in range(2):
        np.testing.assert_array_equal(call(), expected)
        jax.clear_caches()
        for module, step in (primitive, "build_kernel"), (backward, "backward_kernels"), (cpu, "compile_kernel"):
            monkeypatch.setattr(module, step, None)


@on_cpu
@pytest.mark.parametrize("name", ["aliased", "gradient"])
def test_the_ir_is_built_after_all_if_only_the_code_is_missing(backend, monkeypatch, name):
    call, expected = CALLS[name]
    for isa in "", "portable":
        monkeypatch.setenv("TILAX_CPU_ISA", isa)
        np.testing.assert_array_equal(call(), expected)
        jax.clear_caches()


def call_of(implementation):
    unknown_p = Primitive("unknown")
    unknown_p.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(unknown_p, jax.interpreters.mlir.lower_fun(implementation, False))
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(unknown_p.bind(x_ref[...])), X, interpret=True)


@on_cpu
@pytest.mark.filterwarnings("ignore::tilax.TilaxWarning")
def test_primitives_of_one_name_without_a_rule_are_kept_apart(backend):
    for function in jnp.negative, jnp.square:
        np.testing.assert_array_equal(call_of(function)(X), function(X))


@on_cpu
def test_a_changed_rule_is_heeded(backend, monkeypatch):
    monkeypatch.setitem(converter.RULES, ("neg", "plain"), converter.RULES["neg", "plain"])  # To restore it.
    for function in jnp.negative, jnp.square, jnp.abs:
        if function is not jnp.negative:
            converter.expansion("neg")(lambda x, function=function: function(x))
        np.testing.assert_array_equal(pl.pallas_call(lambda x, out: out.set(-x[...]), X)(X), function(X))


@on_cpu
def test_kernels_that_differ_in_the_sign_of_a_nan_are_kept_apart(backend):
    for nan in np.float32("nan"), -np.float32("nan"):
        call = pl.pallas_call(lambda x, out, nan=nan: out.set(jnp.copysign(x[...], nan)), X)
        np.testing.assert_array_equal(call(X), np.copysign(X, nan))


@on_cpu
def test_kernels_that_differ_only_in_name_share_their_code_and_keep_their_names(backend, monkeypatch):
    compiled, compile_kernel = [], cpu.compile_kernel
    monkeypatch.setattr(cpu, "compile_kernel", lambda x, **options: compiled.append(x) or compile_kernel(x, **options))
    for name in "first", "second":
        call = pl.pallas_call(square, X, name=name)
        np.testing.assert_array_equal(call(X), X * X)
        (equation,) = [eqn for eqn in jax.make_jaxpr(call)(X).eqns if eqn.primitive is pl.pallas_call_p]
        assert primitive.prepare(equation.params["program"], "compiled").header.name == name
    assert len(compiled) == 1
