"""The Triton-dialect and random kernels that JAX ships, unmodified, against plain JAX."""

import functools
import sys

import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.shipped import assert_agree, normal, run_check, shipped

import tilax


def attend(q, k, v, allowed):
    """Queries [batch, queries, heads, depth] on keys and values that may have fewer heads."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.where(allowed[:, None], jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def softmax():
    assert_agree(shipped("gpu.softmax").softmax, jax.nn.softmax, normal((2, 3, 37)))


def norms():
    def rms_norm(x, weight, bias):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight + bias

    def layer_norm(x, weight, bias):
        return rms_norm(x - x.mean(-1, keepdims=True), weight, bias)

    args = normal((2, 5, 40), 40, 40)
    assert_agree(shipped("gpu.rms_norm").rms_norm, rms_norm, args, gradients=True)
    assert_agree(shipped("gpu.layer_norm").layer_norm, layer_norm, args, gradients=True)


def attention():
    module = shipped("gpu.attention")
    segments = np.int32([np.arange(32) // 20, np.arange(32) // 7])
    allowed = (segments[:, :, None] == segments[:, None]) & np.tri(32, dtype=bool)
    kernel = functools.partial(module.mha, segment_ids=segments, causal=True, block_sizes=module.BlockSizes(*[16] * 6))
    assert_agree(kernel, functools.partial(attend, allowed=allowed), normal(*[(2, 32, 2, 24)] * 3), gradients=True)


def decode_attention():
    lengths = np.int32([64, 23])
    allowed = np.arange(64) < lengths[:, None, None]
    options = {"kv_seq_len": lengths, "sm_scale": 1.0, "block_k": 16, "k_splits": 2}
    kernel = functools.partial(shipped("gpu.decode_attention").gqa, **options)
    args = normal((2, 4, 16), (2, 64, 2, 16), (2, 64, 2, 16))
    assert_agree(kernel, lambda q, k, v: attend(q[:, None], k, v, allowed)[:, 0], args)


def paged_attention():
    tables, lengths = np.random.default_rng(0).permutation(16).astype(np.int32).reshape(2, 8), np.int32([64, 37])

    def kernel(*args):
        options = {"pages_per_compute_block": 2, "k_splits": 2}
        return shipped("gpu.paged_attention").paged_attention(*args, tables, lengths, **options)

    def reference(q, *pages):
        k, v = (x[:, tables].reshape(2, 2, 64, 16).transpose(1, 2, 0, 3) for x in pages)
        return attend(q[:, None], k, v, np.arange(64) < lengths[:, None, None])[:, 0]

    assert_agree(kernel, reference, normal((2, 4, 16), (2, 16, 8, 16), (2, 16, 8, 16)))


def threefry():
    shipped("tpu.random.threefry")
    for shape in ((300, 20), (2, 9, 9)):  # Above rank 2, the kernel counts as JAX does only if the last axes are equal.
        ours, plain = (jax.random.key(7, impl=impl) for impl in ("pallas_threefry2x32", "threefry2x32"))
        np.testing.assert_array_equal(jax.random.bits(ours, shape), jax.random.bits(plain, shape))
    assert jax.random.key(7, impl="pallas_tpu").dtype == tilax.tpu.to_pallas_key(plain).dtype


def philox():
    module = shipped("tpu.random.philox")
    key = jax.random.key(7, impl="pallas_philox4x32")
    counts = jnp.arange(9 * 130, dtype=np.uint32).reshape(9, 130)
    zeros = jnp.zeros_like(counts)
    words = module.philox_4x32(zeros, counts, zeros, zeros, *jax.random.key_data(key))
    np.testing.assert_array_equal(jax.random.bits(key, counts.shape), words[0] ^ words[1])


def on_backends(*checks):
    """Only the first check on the CPU is quick."""
    pairs = [(check, backend) for check in checks for backend in ("cpu", "triton-interpreter", "ptx", "cuda")]
    cases = [pairs[0], *(pytest.param(*pair, marks=pytest.mark.slow) for pair in pairs[1:])]
    return pytest.mark.parametrize(("check", "backend"), cases, indirect=["backend"])


@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="JAX deprecated these kernels in 0.11")
@on_backends("norms", "softmax", "attention", "decode_attention", "paged_attention")
def test_triton_kernel(check, backend):
    run_check(__file__, check)


@on_backends("threefry", "philox")
def test_random_kernel(check, backend):
    run_check(__file__, check)


if __name__ == "__main__":
    assert tilax.install()
    with gpus.ptx_backends():
        for name in sys.argv[1:]:
            globals()[name]()
