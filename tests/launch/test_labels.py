"""A kernel's custom call bears its name, which is what JAX's profiler shows."""

import gzip
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import fuser

X = np.arange(8, dtype=np.float32)


def square(x_ref, out_ref):
    out_ref[...] = x_ref[...] * x_ref[...]


def named(name):
    return pl.pallas_call(square, X, name=name)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_a_profile_names_each_kernel(tmp_path):
    functions = {
        "square": named(None),
        "eager": named("eager"),
        "jitted": jax.jit(named("jitted")),
        "batched": jax.jit(lambda x: jax.vmap(named("batched"))(x[None])),
        "forward_jvp_transposed": jax.jit(jax.grad(lambda x: named("forward")(x).sum())),
        "fused": jax.jit(fuser.fuse(lambda x: named("fused")(x + 1))),
    }
    jax.block_until_ready([f(X) for f in functions.values()])
    with jax.profiler.trace(str(tmp_path), create_perfetto_trace=True):
        jax.block_until_ready([f(X) for f in functions.values()])
    with gzip.open(next(tmp_path.rglob("perfetto_trace.json.gz"))) as file:
        events = json.load(file)["traceEvents"]
    assert {x["name"].partition(".")[0] for x in events if "hlo_op" in x.get("args", {})} >= functions.keys()


@pytest.mark.parametrize(
    ("name", "label"),
    [("<lambda>", "lambda"), ("a/b: c", "a_b_c"), ('x", %y={', "x_y"), ("größe", "gr_e"), ("?", "kernel")],
)
def test_an_odd_name_stays_text(name, label):
    compiled = jax.jit(named(name)).lower(X).compile()
    assert re.search(rf"%{label}(\.\d+)? = \S+ custom-call", compiled.as_text())
    np.testing.assert_array_equal(compiled(X), jnp.square(X))


def test_the_gpu_lowering_has_the_name():
    pytest.importorskip("triton")
    lowered = jax.jit(named("on_gpu")).trace(X).lower(lowering_platforms=("cuda",))
    assert re.search(r"on_gpu(\.\d+)? = \S+ custom-call", lowered.as_text("hlo"))
