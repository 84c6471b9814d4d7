"""Attention becomes the machine code that a GPU expert would write, and that code is right."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.backends.cuda.backend import build
from tilax.ir import ops, traverse
from tilax.launch.primitive import trace_kernels
from tilax.tools.suite import KERNELS, Workload

pytest.importorskip("triton")
from rig import launcher, sass

slow = partial(pytest.param, marks=pytest.mark.slow)
WGMMA_ROWS, WGMMA_DEPTH = 64, 16


def tensor_loops(built):
    return [loop for loop in sass.loops(built.binaries[-1].cubin) if loop["HGMMA"]]


def dots_of_first_loop(built):
    loops = (op for op in traverse.walk(built.tiling.kernel.body) if isinstance(op, ops.For))
    return next(dots for loop in loops if (dots := [op for op in loop.body.ops if isinstance(op, ops.Dot)]))


def assert_tight(built, products):
    assert (built.spilled_bytes, built.is_serialised, built.module.workspace.size) == (0, False, 0)
    dots, loop = dots_of_first_loop(built), tensor_loops(built)[0]
    assert len(dots) == products
    # The warp groups share out the rows, so that none repeats another's products.
    turns = [dot.lhs.shape[0] / WGMMA_ROWS / (built.tiling.num_warps // 4) for dot in dots]
    assert min(turns) >= 1
    assert loop["HGMMA"] == sum(n * dot.lhs.shape[1] // WGMMA_DEPTH for n, dot in zip(turns, dots, strict=True))
    assert loop["WARPGROUP.DEPBAR"] <= 2 and not loop["STSM"]


def benchmark(name):
    case = KERNELS[name](Workload("gpu", abstract=True))
    return build(*trace_kernels(case.kernel, *case.inputs), 90)


@pytest.mark.slow
def test_the_triton_style_is_tight():
    assert_tight(benchmark("attention-triton"), 2)


def test_the_tpu_style_takes_eleven_instructions_a_score_at_most():
    built = benchmark("attention-tpu")
    assert_tight(built, 2)
    scores_of_a_thread = dots_of_first_loop(built)[0].result.size // built.binaries[-1].threads
    assert tensor_loops(built)[0].total() <= 11 * scores_of_a_thread


def with_gradients(attention, q, k, v):
    out, backward = jax.vjp(attention, q, k, v)
    return out, *backward(q)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [64, 128])
def test_the_op_and_its_gradient_are_tight(depth):
    x = jax.ShapeDtypeStruct((2, 4096, 16, depth), jnp.bfloat16)
    kernels = trace_kernels(partial(with_gradients, partial(tilax.ops.attention, is_causal=True)), x, x, x)
    for kernel, products in zip(kernels, (2, 3, 4), strict=True):
        assert_tight(build(kernel, 90), products)


def causal_block(q_ref, k_ref, v_ref, out_ref):
    scores = jnp.dot(q_ref[...], k_ref[...].T, preferred_element_type=jnp.float32) * 0.3
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
    scores = jnp.where(columns <= rows, scores, -jnp.inf)
    weights = jnp.exp(scores - scores.max(1, keepdims=True))
    weighted = jnp.dot(weights.astype(v_ref.dtype), v_ref[...], preferred_element_type=jnp.float32)
    out_ref[...] = weighted / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("capability", [90, slow(80)])
def test_huge_scores_and_masked_infinities_come_out_as_in_jax(capability):
    """Row by row, the scores grow to 2**60. Rounding one inside the exponent would overflow its weight."""
    rng = np.random.default_rng(0)
    q, k, v = rng.integers(-2, 3, (3, 512, 128)).astype(np.float32)
    q *= 2.0 ** (np.arange(512) % 56 - 2)[:, None]
    v[-1, 5] = np.inf
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    want = jax.new_ref(jnp.zeros(q.shape, jnp.float32))
    causal_block(*map(jnp.asarray, (q, k, v)), want)
    (kernel,) = trace_kernels(tilax.pallas_call(causal_block, want[...]), q, k, v)

    built = build(kernel, capability)
    everything = list(traverse.walk(built.tiling.kernel.body))
    assert any(isinstance(op, ops.Dot) and op.result.shape[0] == 16 for op in everything), "no step is skipped"
    assert any(isinstance(op, ops.Elementwise) and op.function == "exp2" for op in everything), "no scale is folded"
    (got,) = launcher.run(built.tiling.kernel, built.module, built.binaries, [q, k, v])
    assert np.isnan(got[:-1, 5]).all() and np.isfinite(got[:, 6:]).all()
    np.testing.assert_allclose(got[:-1], want[:-1], atol=2**-7)  # The last row has a weight near 0 for that infinity.
