"""What the backend does for speed, as far as that shows without a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.analysis.effects import is_parallel
from tilax.backends.cuda.backend import build
from tilax.errors import LimitError
from tilax.ir import ops, traverse
from tilax.ir.dtypes import BFLOAT16
from tilax.launch import custom_call
from tilax.launch.primitive import trace_kernels
from tilax.tools.suite import KERNELS, Workload

WITH_LARGE_DOTS = ("matmul", "attention", "block", "cross")


def built(name, **options):
    case = KERNELS[name](Workload("gpu", abstract=True))
    (kernel,) = trace_kernels(case.kernel, *case.inputs)
    return build(kernel, 90, **options)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_everyday_kernels_stay_in_registers_and_fill_the_gpu(name):
    result = built(name)
    assert (result.spilled_bytes, result.module.workspace.size) == (0, 0)
    assert ("wgmma" in result.binaries[-1].ptx) == name.startswith(WITH_LARGE_DOTS)
    assert result.module.functions[-1].programs >= 99
    loops = [op for op in traverse.walk(result.tiling.kernel.body) if isinstance(op, ops.For) and not is_parallel(op)]
    assert not any(isinstance(op, ops.If) for loop in loops for op in traverse.walk(loop))


def test_a_scan_loads_ahead_and_suits_the_number_of_sms():
    usual, small = built("scan"), built("scan", sms=8)
    assert "cp.async" in usual.binaries[0].ptx
    assert usual.module.functions[0].programs > small.module.functions[0].programs


@pytest.mark.parametrize("narrow", [False, True])
def test_math_is_quick_only_where_its_result_is_rounded(check, narrow):
    def body(b, x):
        weights = b.apply("exp", b.load(x))
        shares = b.apply("div", weights, b.reduce("add", weights, [1]))
        return [b.convert(shares, BFLOAT16) if narrow else shares]

    x = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    (function,) = check(body, x, tolerance=2**-8 if narrow else 1e-6, compiles=True).functions
    assert ("ex2.approx.ftz" in function.source, "div_rn" in function.source) == (narrow, not narrow)


@pytest.mark.parametrize("cancels", [False, True])
def test_an_exponential_that_may_cancel_is_not_quick(check, cancels):
    def body(b, x, nearby):
        return [b.convert(b.apply("sub", b.apply("exp", b.load(x)), b.load(nearby) if cancels else 1), BFLOAT16)]

    x = np.linspace(60, 80, 32, dtype=np.float32)
    (function,) = check(body, x, np.exp(x) * np.float32(1 - 1e-5), tolerance=2**-7).functions
    assert ("ex2.approx.ftz" in function.source) != cancels


def test_a_workspace_larger_than_memory_is_refused(monkeypatch):
    def kernel(at_ref, out_ref, table_ref):
        table_ref[at_ref[0]] = 1
        out_ref[0] = table_ref[at_ref[0] + 1]

    monkeypatch.setattr(custom_call, "_local_gpu", lambda: custom_call.Gpu(memory_bytes=2**20))
    at = jnp.zeros(1, jnp.int32)
    call = jax.jit(pl.pallas_call(kernel, at, scratch_shapes=[pltpu.VMEM((2**20,), jnp.int32)]))
    with pytest.raises(LimitError, match=r"(?s)more memory than this GPU has.*4,194,304 bytes.*Fix: Use smaller"):
        call.trace(at).lower(lowering_platforms=("cuda",))
