"""`tilax.ops.attention`, against JAX's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax
from tilax.ops import attention

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
T, S = 270, 300
QKV = (2, T, 2, 8), (2, S, 1, 8), (2, S, 1, 8)
OPTIONS = {
    "plain": {"scale": 0.5},
    "causal": {"is_causal": True},
    "window": {"local_window_size": (200, 70)},
    "narrow": {"local_window_size": 3, "is_causal": True},
    "lengths": {"query_seq_lengths": np.int32([T, 5]), "key_value_seq_lengths": np.int32([0, 131])},
    "mask": {"mask": np.random.default_rng(0).random((2, 1, T, S)) < 0.01},
    "segments": {"segment_ids": (np.arange(2 * T).reshape(2, T) // 50, np.arange(2 * S).reshape(2, S) // 60)},
}
EVERYTHING = (
    OPTIONS["window"]
    | OPTIONS["segments"]
    | {
        "mask": np.arange(S) % 3 > 0,
        "query_seq_lengths": np.int32([260, T]),
        "key_value_seq_lengths": np.int32([S, 200]),
    }
)


def reference(q, k, v, bias=None, mask=None, segment_ids=None, **options):
    if segment_ids is not None:
        mask = (segment_ids[0][:, None, :, None] == segment_ids[1][:, None, None]) & (True if mask is None else mask)
    out, residual = jax.nn.dot_product_attention(q, k, v, bias, mask, return_residual=True, **options)
    return jnp.where(residual[..., None] < -1e30, 0, out)  # JAX averages all values for a query that sees none.


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, agree, name):
    agree(partial(attention, **OPTIONS[name]), partial(reference, **OPTIONS[name]), *QKV, gradients=True)


def test_all_options_together(backend, agree):
    agree(partial(attention, **EVERYTHING), partial(reference, **EVERYTHING), *QKV, (2, T, S))


def test_it_relies_on_no_padding(agree):
    with tilax.checked():
        agree(partial(attention, **EVERYTHING), partial(reference, **EVERYTHING), *QKV, (2, T, S), gradients=True)


@on_cpu
def test_causal_gradients(backend, agree):
    agree(partial(attention, is_causal=True), partial(reference, is_causal=True), *QKV, gradients=True)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [(2, T, S), (2, 1, 1, S), (T, 1)])
def test_gradients_with_all_options(backend, agree, bias):
    agree(partial(attention, **EVERYTHING), partial(reference, **EVERYTHING), *QKV, bias, gradients=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_types(backend, agree, dtype):
    agree(partial(attention, is_causal=True), partial(reference, is_causal=True), *QKV, dtype=dtype, gradients=True)


@pytest.mark.parametrize(("q", "k"), [((1, 1, 1, 1), (1, 1, 1, 1)), ((5, 6, 3), (2, 3, 3))])
def test_tiny_and_unbatched(backend, agree, q, k):
    agree(attention, reference, q, k, k)


@pytest.mark.parametrize(("q", "k"), [((0, 3, 2, 4), (0, 3, 2, 4)), ((0, 2, 4), (3, 2, 4)), ((3, 2, 4), (0, 2, 4))])
def test_empty(agree, q, k):
    agree(attention, lambda q, k, v: jnp.zeros_like(q), q, k, k, gradients=True)


def test_residual_and_traced_scale(agree):
    def residual(f):
        return lambda q, k, scale: f(q, k, k, scale=scale, return_residual=True)[1]

    agree(residual(attention), residual(jax.nn.dot_product_attention), (2, 5, 4, 8), (2, 7, 2, 8), ())


@pytest.mark.slow
def test_under_vmap_and_checkpoint(agree):
    def mapped(f):
        return jax.vmap(jax.checkpoint(lambda q, k: f(q, k, k, is_causal=True)), (0, None))

    agree(mapped(attention), mapped(reference), (3, 5, 2, 8), (7, 1, 8), gradients=True)


def test_keys_beyond_the_length_are_not_read(agree):
    def spoilt(q, k):
        k = k.at[:, 6:].set(jnp.nan)
        return attention(q, k, k, key_value_seq_lengths=np.int32([6]))

    agree(spoilt, lambda q, k: reference(q, k[:, :6], k[:, :6]), (1, 4, 1, 8), (1, 9, 1, 8), gradients=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.ones((4, 8))}, ValueError, r"query of shape \[B, T, N, H\], not \[4, 8\]"),
        ({"key": np.ones((1, 5, 2, 7))}, ValueError, r"key of shape \[1, S, K, 8\]"),
        ({"value": np.ones((1, 6, 2, 8))}, ValueError, r"value of shape \[1, 5, 2, 8\]"),
        ({"query": np.ones((1, 4, 3, 8))}, ValueError, "multiple of its 2 key heads"),
        ({"query": np.ones((1, 4, 2, 8), int)}, TypeError, "does not take int32 for query"),
        ({"query": np.ones((1, 4, 2, 8), np.float16)}, TypeError, "query is float16, key is float32"),
        ({"mask": np.ones((4, 5))}, TypeError, "mask of bool"),
        ({"bias": np.ones((5, 4))}, ValueError, r"broadcasts to \[1, 2, 4, 5\]"),
        ({"segment_ids": np.ones((1, 4), int)}, ValueError, r"segment_ids of shape \[1, 5\]"),
        ({"query_seq_lengths": np.ones(1)}, TypeError, "integers for query_seq_lengths"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "an integer or two"),
        ({"implementation": "fast"}, ValueError, "implementation"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"query": np.ones((1, 4, 2, 8)), "key": np.ones((1, 5, 2, 8)), "value": np.ones((1, 5, 2, 8))}
    with pytest.raises(error, match=message):
        attention(**good | change)
