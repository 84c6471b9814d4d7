"""The model's heavy steps, on `tilax.ops`."""

import jax.numpy as jnp

from tilax import ops

PAGE = 64

layer_norm = ops.layer_norm
cross_entropy = ops.cross_entropy


def matmul(x, weights):
    return ops.quantized_matmul(x, weights) if isinstance(weights, ops.Quantized) else ops.matmul(x, weights)


def causal_attention(q, k, v):
    return ops.attention(q, k, v, is_causal=True)


def new_cache(x, capacity):
    """Each head is a sequence with pages of its own, so that its keys lie together in memory."""
    room = capacity - len(x) + -capacity % PAGE
    return jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, room), (0, 0))).reshape(-1, PAGE, 1, x.shape[2])


def _page_table(cache, heads):
    return jnp.arange(len(cache)).reshape(heads, -1)


def write_cache(cache, x, position):
    return cache.at[_page_table(cache, len(x))[:, position // PAGE], position % PAGE, 0].set(x)


def cached_attention(q, keys, values, length):
    return ops.paged_attention(q[:, None], keys, values, jnp.full(len(q), length), _page_table(keys, len(q)))[:, 0]
