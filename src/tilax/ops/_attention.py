"""The arguments of attention."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tilax.ops._attention_kernels import Operands, Window, attend
from tilax.ops._checks import check_heads, check_shape, floats_of_one_dtype, integers


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, without storing the scores. A query that sees no key gives zeros.

    Args:
        query: `[B, T, N, H]`, or `[T, N, H]`.
        key: `[B, S, K, H]`, or `[S, K, H]`. `N // K` neighbouring query heads share each of its heads.
        value: Like `key`.
        bias: Added to the scaled scores. It broadcasts to `[B, N, T, S]`.
        mask: True where a query sees a key. It broadcasts to `[B, N, T, S]`.
        scale: What the scores are multiplied by. It defaults to `H ** -0.5`.
        is_causal: Query `t` sees no key after key `t`.
        query_seq_lengths: `[B]`. Later queries see nothing.
        key_value_seq_lengths: `[B]`. Later keys are not read.
        local_window_size: How many keys a query sees to the left and right of its own, as a pair or one number.
        segment_ids: `[B, T]`, or a tuple of that and `[B, S]`. A query sees only the keys with its own id.
        implementation: Accepted as JAX spells it, and without effect.
        return_residual: Also return the logsumexp of each query's scores, `[B, T, N]`.
    """
    op = "attention"
    query, key, value = floats_of_one_dtype(op, query=query, key=key, value=value)
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"attention takes None, 'xla' or 'cudnn' as implementation, not {implementation!r}.")
    if query.ndim != 3:
        check_shape(op, "query", query, "BTNH")
    *batched, queries, heads, depth = query.shape
    check_shape(op, "key", key, (*batched, "S", "K", depth))
    check_shape(op, "value", value, key.shape)
    check_heads(op, heads, key.shape[-2])
    batch, keys = batched[0] if batched else 1, key.shape[-3]

    operands = {name: x if batched else x[None] for name, x in zip("qkv", (query, key, value), strict=True)}
    if bias is not None:
        operands["bias"] = _like_scores("bias", jnp.asarray(bias), (batch, heads, queries, keys))
        if jnp.iscomplexobj(bias):
            raise TypeError(f"attention takes a real bias, not {operands['bias'].dtype}.")
    if mask is not None:
        operands["mask"] = _like_scores("mask", jnp.asarray(mask), (batch, heads, queries, keys))
        if operands["mask"].dtype != bool:
            raise TypeError(
                f"attention takes a mask of bool, not {operands['mask'].dtype}. Pass numbers to add as bias."
            )
    if query_seq_lengths is not None:
        operands["q_lengths"] = integers(op, "query_seq_lengths", query_seq_lengths, [batch])
    if key_value_seq_lengths is not None:
        operands["k_lengths"] = integers(op, "key_value_seq_lengths", key_value_seq_lengths, [batch])
    if segment_ids is not None:
        query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        operands["q_ids"] = integers(op, "segment_ids", query_ids, (*batched, queries)).reshape(batch, 1, queries, 1)
        operands["k_ids"] = integers(op, "keys' segment_ids", key_ids, (*batched, keys)).reshape(batch, 1, 1, keys)
    if isinstance(scale, Array):
        operands["q"], scale = (operands["q"] * scale).astype(query.dtype), 1.0
    scale = max(depth, 1) ** -0.5 if scale is None else float(scale)
    window = _window(local_window_size, is_causal, queries, keys)

    out, residual = _attention(operands, scale, window)
    if not batched:
        out, residual = out[0], residual[0]
    return (out, residual) if return_residual else out


def _like_scores(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise ValueError(f"attention takes a {name} that broadcasts to {list(shape)}, not {list(x.shape)}.")
    return x.reshape(padded)


def _window(size: Any, is_causal: bool, queries: int, keys: int) -> Window:
    left, right = queries, keys
    if size is not None:
        try:
            left, right = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
        except (TypeError, ValueError):
            raise TypeError(f"attention takes an integer or two as local_window_size, not {size!r}.") from None
    right = min(right, 0) if is_causal else right
    return max(left, -keys) if left < queries else None, max(right, -queries) if right < keys else None


@partial(jax.jit, static_argnums=(1, 2))
def _attention(operands: Operands, scale: float, window: Window) -> tuple[Array, Array]:
    q = operands["q"]
    if 0 in (*q.shape[:3], operands["k"].shape[1]):
        return jnp.zeros_like(q), jnp.full(q.shape[:-1], -jnp.inf, q.dtype)
    if q.shape[3] == 0:  # The residual still depends on the bias and the masks.
        zeros = {name: jnp.zeros((*operands[name].shape[:3], 1), q.dtype) for name in "qkv"}
        return q, _attention(operands | zeros, scale, window)[1]
    out, highest, total = attend(operands, scale, window)
    return out, lax.stop_gradient(highest + jnp.log(total))[..., 0].swapaxes(1, 2).astype(q.dtype)
