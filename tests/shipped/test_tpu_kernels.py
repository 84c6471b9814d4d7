"""The TPU kernels that JAX ships, unmodified, against plain JAX."""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.shipped import assert_agree, normal, run_check, shipped

import tilax
from tilax.errors import TilaxWarning

DEPTH = 128


def attend(q, k, v, allowed, bias=0.0):
    """Queries [heads, queries, depth] on keys and values that may have fewer heads."""
    k, v = (jnp.repeat(x, len(q) // len(x), 0) for x in (k, v))
    return jax.nn.softmax(jnp.where(allowed, q @ k.mT + bias, -jnp.inf)) @ v


def flash():
    module = shipped("tpu.flash_attention")
    q, k, v, bias = normal(*[(1, 2, 256, DEPTH)] * 3, (1, 2, 256, 256))
    segments = (np.arange(256, dtype=np.int32) // 150)[None]
    allowed = np.tri(256, dtype=bool) & (segments == segments.T)

    def kernel(q, k, v, bias):
        return module.flash_attention(q, k, v, bias, module.SegmentIds(segments, segments), causal=True)

    def reference(q, k, v, bias):
        return attend(q[0], k[0], v[0], allowed, bias[0])[None]

    assert_agree(kernel, reference, (q / 8, k, v, bias), gradients=True)


def splash(fused=False):
    module = shipped("tpu.splash_attention")
    masks = [module.CausalMask((384, 384)), module.LocalMask((384, 384), (100, 20), 0)]
    names = ["block_q", "block_kv", "block_q_dkv", "block_kv_dkv"] + ([] if fused else ["block_q_dq", "block_kv_dq"])
    sizes = module.BlockSizes(**dict.fromkeys(names, 128), use_fused_bwd_kernel=fused)
    kernel = module.make_splash_mha_single_device(module.MultiHeadMask(masks), block_sizes=sizes)
    allowed = np.stack([mask[:, :] for mask in masks])
    q, k, v = normal((2, 384, DEPTH), *[(1 if fused else 2, 384, DEPTH)] * 2)
    assert_agree(kernel, functools.partial(attend, allowed=allowed), (q / 8, k, v), gradients=True)


def paged(mode=None, quantised=False, inline=True):
    module, quantisation = shipped("tpu.paged_attention"), shipped("tpu.paged_attention.quantization_utils")
    q, *caches = normal((4, 8, DEPTH), *[(2, 32, 16, DEPTH)] * 2)
    table = np.random.default_rng(0).permutation(32).astype(np.int32).reshape(4, 8)
    lengths = np.array([128, 1, 37, 64], np.int32)
    given = caches
    if quantised:
        given = [quantisation.quantize_to_int8(jnp.asarray(cache)) for cache in caches]
        caches = [quantisation.unquantize_from_int8(cache, jnp.float32) for cache in given]
    out = module.paged_attention(
        q / 8, *given, lengths, table, pages_per_compute_block=2, megacore_mode=mode, inline_seq_dim=inline
    )
    for n, length in enumerate(lengths):
        k, v = (cache[:, table[n]].reshape(2, -1, DEPTH)[:, :length] for cache in caches)
        # The kernel rounds its pages to bfloat16.
        np.testing.assert_allclose(out[n], attend(q[n, :, None] / 8, k, v, True)[:, 0], atol=3e-2)


def ragged(dtype=jnp.float32, tolerance=1e-4):
    q, cache = (jnp.asarray(x, dtype) for x in normal((40, 8, DEPTH), (24, 16, 4, DEPTH)))
    table = np.random.default_rng(0).permutation(24).astype(np.int32).reshape(4, 6)
    lengths, starts = np.array([96, 30, 50, 0], np.int32), np.array([0, 1, 31, 40, 40], np.int32)
    out = shipped("tpu.ragged_paged_attention").ragged_paged_attention(
        *(q, cache, lengths, table, starts, np.array([3], np.int32)),
        sm_scale=1 / 8,
        num_kv_pages_per_block=2,
        num_queries_per_block=16,
    )
    q, cache, out = (np.asarray(x, np.float32) for x in (q, cache, out))
    for n in range(3):
        rows, history = slice(starts[n], starts[n + 1]), cache[table[n]].reshape(-1, 4, DEPTH)[: lengths[n]]
        count, history = rows.stop - rows.start, history.swapaxes(0, 1)
        allowed = np.tri(count, lengths[n], lengths[n] - count, bool)
        expected = attend(q[rows].swapaxes(0, 1) / 8, history[::2], history[1::2], allowed)
        np.testing.assert_allclose(out[rows], expected.swapaxes(0, 1), atol=tolerance)


def megablox():
    sizes = np.array([100, 0, 29, 127], np.int32)
    lhs, rhs = normal((256, 200), (4, 200, 160))
    owner = jax.nn.one_hot(np.repeat(np.arange(4), sizes), 4)
    assert_agree(
        lambda lhs, rhs: shipped("tpu.megablox").gmm(lhs, rhs, sizes),
        lambda lhs, rhs: jnp.einsum("mg,gmn->mn", owner, lhs @ rhs),
        (lhs / 8, rhs / 8),
        gradients=True,
    )


CHECKS = {
    "paged_by_batch": functools.partial(paged, "batch"),
    "paged": paged,
    "paged_by_head_quantised": functools.partial(paged, "kv_head", quantised=True),
    "paged_over_the_grid": functools.partial(paged, inline=False),
    "flash": flash,
    "splash": splash,
    "splash_fused": functools.partial(splash, fused=True),
    "ragged": ragged,
    "ragged_bfloat16": functools.partial(ragged, jnp.bfloat16, 3e-2),
    "megablox": megablox,
}


@pytest.mark.parametrize(
    "name", [name if name == "paged_by_batch" else pytest.param(name, marks=pytest.mark.slow) for name in CHECKS]
)
def test_agrees_with_plain_jax(name):
    run_check(__file__, name)


if __name__ == "__main__":
    assert tilax.install()
    warnings.simplefilter("error", TilaxWarning)
    CHECKS[sys.argv[1]]()
