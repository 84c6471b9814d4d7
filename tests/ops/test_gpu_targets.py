"""Each op, and its gradient, compiles for NVIDIA GPUs at a model's sizes. Nothing runs."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import tilax
from tilax import ops

pytest.importorskip("triton")


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def packed_attention(q, k, v, bias, ids, lengths):
    options = {"segment_ids": ids, "key_value_seq_lengths": lengths, "local_window_size": 300}
    return ops.attention(q, k, v, bias, **options)


QKV = half(4, 2000, 16, 128), half(4, 2000, 4, 128), half(4, 2000, 4, 128)
PAGES = half(512, 16, 4, 128)
CASES = {
    "attention": (partial(ops.attention, is_causal=True), *QKV),
    "packed_attention": (packed_attention, *QKV, half(16, 2000, 2000), ints(4, 2000), ints(4)),
    "paged_attention": (ops.paged_attention, half(8, 16, 128), PAGES, PAGES, ints(8), ints(8, 64)),
    "softmax": (ops.softmax, half(4000, 3000)),
    "layer_norm": (ops.layer_norm, half(4000, 768), half(768), half(768)),
    "rms_norm": (ops.rms_norm, half(4000, 4096), half(4096)),
    "cross_entropy": (ops.cross_entropy, half(4000, 768), half(768, 50257), ints(4000)),
    "grouped_matmul": (ops.grouped_matmul, half(4000, 1024), half(8, 1024, 2000), ints(8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", CASES)
def test_it_compiles(name, target):
    op, *inputs = CASES[name]
    floats = [n for n, x in enumerate(inputs) if x.dtype == jnp.bfloat16]
    both = jax.value_and_grad(lambda *inputs: op(*inputs).sum(), floats)
    report = tilax.explain(both, target)(*inputs)
    assert report.target == target and len(report.kernels) >= 2
    assert "triton.jit" in str(report)
