"""The compiler's choices reach the backends, and keep the answer."""

from functools import partial

import jax
import numpy as np
import pytest

import tilax as pl
from tilax.backends import cpu
from tilax.backends.choices import Choices
from tilax.backends.cuda.device import describe
from tilax.backends.cuda.tiling import tilings
from tilax.ir import to_text
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target
from tilax.tuning.config import Config

X = np.random.default_rng(0).integers(-2, 3, (512, 512)).astype(np.float32)


def kernel(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] @ y_ref[...]


product = pl.pallas_call(kernel, X)
TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None]),
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "fuse": lambda f: jax.jit(pl.fuser.fuse(lambda x: f(x + 1) * 2)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_choices_get_past_transformations_and_caches(transform, backend, monkeypatch):
    def compile_kernel(kernel, *, choices):
        seen.append(choices)
        return original(kernel, choices=choices)

    def run(**choices):
        return TRANSFORMS[transform](lambda x: Config.of({}, choices).call(jitted, (x,), {}))(X)

    seen, original, jitted = [], cpu.compile_kernel, jax.jit(partial(product, X))
    expected = run()
    monkeypatch.setattr(cpu, "compile_kernel", compile_kernel)
    depth = 16 * (2 + list(TRANSFORMS).index(transform))  # Of its own, so that no other test has compiled it.
    np.testing.assert_array_equal(run(dot_depth=depth), expected)
    assert set(seen) == {Choices(dot_depth=depth)}


def test_each_cpu_choice_changes_the_code(monkeypatch):
    monkeypatch.setattr(cpu.host, "usable_cpus", lambda: 1)
    (traced,) = trace_kernels(pl.pallas_call(kernel, wide := np.tile(X, 4)), X, wide)
    choices = [Choices(), Choices(dot_depth=128), Choices(dot_panel_kib=128), Choices(task_factor=4)]
    assert len({cpu.compile_kernel(traced, choices=each).source for each in choices}) == len(choices)


def test_gpu_choices_lead_the_tilings():
    large, target = jax.ShapeDtypeStruct((4096, 4096), jax.numpy.bfloat16), Target(can_stop=False)
    optimized = optimize(*trace_kernels(pl.pallas_call(kernel, large), large, large), target)
    default, chosen = (
        next(tilings(optimized, target, describe(90), choices))
        for choices in (Choices(), Choices(tile_shrink=4, num_warps=2, num_stages=5))
    )
    assert (chosen.num_warps, chosen.num_stages) == (2, 5)
    assert to_text(chosen.kernel) != to_text(default.kernel)
