"""Attention, a block of queries and keys at a time."""

import operator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import tilax as pl
from tilax.ops._checks import check_heads, check_one_dtype, check_shape, floats, integers
from tilax.ops._tiles import RunningSoftmax, einsum

_BLOCK_Q, _BLOCK_K = 128, 128

# How far a query sees to its left and right. None is all the way.
_Window = tuple[int | None, int | None]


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
    query, key, value = floats(op, "query", query), floats(op, "key", key), floats(op, "value", value)
    check_one_dtype(op, query=query, key=key, value=value)
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"attention takes None, 'xla' or 'cudnn' as implementation, not {implementation!r}.")
    if query.ndim != 3:
        check_shape(op, "query", query, "BTNH")
    *batched, queries, heads, depth = query.shape
    check_shape(op, "key", key, (*batched, "S", "K", depth))
    check_shape(op, "value", value, key.shape)
    check_heads(op, heads, key.shape[-2])
    batch, keys = batched[0] if batched else 1, key.shape[-3]

    extras = {}
    if bias is not None:
        extras["bias"] = _like_scores("bias", jnp.asarray(bias), (batch, heads, queries, keys))
        if jnp.iscomplexobj(bias):
            raise TypeError(f"attention takes a real bias, not {extras['bias'].dtype}.")
    if mask is not None:
        extras["mask"] = _like_scores("mask", jnp.asarray(mask), (batch, heads, queries, keys))
        if extras["mask"].dtype != bool:
            raise TypeError(f"attention takes a mask of bool, not {extras['mask'].dtype}. Pass numbers to add as bias.")
    if query_seq_lengths is not None:
        extras["query_lengths"] = integers(op, "query_seq_lengths", query_seq_lengths, [batch])
    if key_value_seq_lengths is not None:
        extras["key_lengths"] = integers(op, "key_value_seq_lengths", key_value_seq_lengths, [batch])
    if segment_ids is not None:
        query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        extras["query_ids"] = integers(op, "segment_ids", query_ids, (*batched, queries)).reshape(batch, 1, queries, 1)
        extras["key_ids"] = integers(op, "keys' segment_ids", key_ids, (*batched, keys)).reshape(batch, 1, 1, keys)
    if isinstance(scale, Array):
        query, scale = (query * scale).astype(query.dtype), 1.0
    scale = max(depth, 1) ** -0.5 if scale is None else float(scale)
    window = _window(local_window_size, is_causal, queries, keys)

    qkv = (query, key, value) if batched else (query[None], key[None], value[None])
    out, residual = _attention(*qkv, extras, scale, window)
    if not batched:
        out, residual = out[0], residual[0]
    return (out, residual) if return_residual else out


def _like_scores(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, m) for n, m in zip(padded, shape, strict=True)):
        raise ValueError(f"attention takes a {name} that broadcasts to {list(shape)}, not {list(x.shape)}.")
    return x.reshape(padded)


def _window(size: Any, is_causal: bool, queries: int, keys: int) -> _Window:
    left, right = queries, keys
    if size is not None:
        try:
            left, right = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
        except (TypeError, ValueError):
            raise TypeError(f"attention takes an integer or two as local_window_size, not {size!r}.") from None
    right = min(right, 0) if is_causal else right
    return max(left, -keys) if left < queries else None, max(right, -queries) if right < keys else None


@partial(jax.jit, static_argnums=(4, 5))
def _attention(
    query: Array, key: Array, value: Array, extras: dict[str, Array], scale: float, window: _Window
) -> tuple[Array, Array]:
    (batch, queries, heads, depth), (keys, key_heads) = query.shape, key.shape[1:3]
    if 0 in (batch, queries, heads, keys):
        return jnp.zeros_like(query), jnp.full(query.shape[:-1], -jnp.inf, query.dtype)
    if depth == 0:  # The residual still depends on the bias and the masks.
        zeros = [jnp.zeros((*x.shape[:-1], 1), x.dtype) for x in (query, key, value)]
        return query, _attention(*zeros, extras, scale, window)[1]
    block_q = min(_BLOCK_Q, queries)

    def extra_spec(x: Array) -> pl.BlockSpec:
        if x.ndim == 1:
            return pl.BlockSpec((None,), lambda b, h, i: (b,))
        return pl.BlockSpec(
            (None, None, min(block_q, x.shape[2]), x.shape[3]),
            lambda *point: (*(index if size > 1 else 0 for index, size in zip(point, x.shape, strict=False)), 0),
        )

    query_spec = pl.BlockSpec((None, block_q, None, depth), lambda b, h, i: (b, i, h, 0))
    key_spec = pl.BlockSpec((None, keys, None, depth), lambda b, h, i: (b, 0, h // (heads // key_heads), 0))
    out, residual = pl.pallas_call(
        partial(_attention_kernel, scale=scale, window=window),
        out_shape=[query, jax.ShapeDtypeStruct((batch, heads, queries), query.dtype)],
        grid=(batch, heads, pl.cdiv(queries, block_q)),
        in_specs=[query_spec, key_spec, key_spec, jax.tree.map(extra_spec, extras)],
        out_specs=[query_spec, pl.BlockSpec((None, None, block_q), lambda b, h, i: (b, h, i))],
        name="attention",
    )(query, key, value, extras)
    return out, lax.stop_gradient(residual.swapaxes(1, 2))


def _attention_kernel(
    q_ref: Any,
    k_ref: Any,
    v_ref: Any,
    refs: dict[str, Any],
    out_ref: Any,
    residual_ref: Any,
    *,
    scale: float,
    window: _Window,
) -> None:
    (block_q, depth), keys, (left, right) = q_ref.shape, k_ref.shape[0], window
    block_k = min(_BLOCK_K, keys)
    first_row = pl.program_id(2) * block_q
    last_row = first_row + block_q - 1
    rows = first_row + jnp.arange(block_q)[:, None]
    length = jnp.clip(refs["key_lengths"][...], 0, keys) if "key_lengths" in refs else keys
    q = q_ref[...]

    def step(j: Array, state: RunningSoftmax, at_edge: bool) -> RunningSoftmax:
        span, columns = pl.ds(j * block_k, block_k), j * block_k + jnp.arange(block_k)
        may_overhang = at_edge and ("key_lengths" in refs or keys % block_k != 0)
        present = columns < length

        def read_keys(ref: Any) -> Array:
            return pl.load(ref, span, mask=present[:, None], other=0) if may_overhang else ref[span]

        def read(name: str) -> Array:
            if refs[name].shape[1] == 1:
                return refs[name][...]
            return (
                pl.load(refs[name], (slice(None), span), mask=present, other=0) if may_overhang else refs[name][:, span]
            )

        scores = einsum("qd,kd->qk", q, read_keys(k_ref)) * scale
        if "bias" in refs:
            scores += read("bias").astype(jnp.float32)
        visible = [present] if may_overhang else []
        if at_edge and left is not None:
            visible.append(columns >= rows - left)
        if at_edge and right is not None:
            visible.append(columns <= rows + right)
        if "mask" in refs:
            visible.append(read("mask"))
        if "query_ids" in refs:
            visible.append(read("query_ids") == read("key_ids"))
        if "query_lengths" in refs:
            visible.append(rows < refs["query_lengths"][...])
        if visible:
            scores = jnp.where(reduce(operator.and_, visible), scores, -jnp.inf)
        return state.update(scores, read_keys(v_ref))

    def before(column: Array) -> Array:
        return jnp.clip(column, 0, length)

    # Some query sees the blocks from `start` to `stop`. All see the whole of those from `inner_start` to `inner_stop`.
    stop = pl.cdiv(length if right is None else before(last_row + right + 1), block_k)
    inner_stop = (length if right is None else before(first_row + right + 1)) // block_k
    state, inner_start = RunningSoftmax.empty(block_q, depth), 0
    if left is not None:
        start = before(first_row - left) // block_k
        inner_start = jnp.minimum(pl.cdiv(before(last_row - left), block_k), stop)
        inner_stop = jnp.maximum(inner_start, inner_stop)
        state = lax.fori_loop(start, inner_start, partial(step, at_edge=True), state)
    state = lax.fori_loop(inner_start, inner_stop, partial(step, at_edge=False), state)
    state = lax.fori_loop(inner_stop, stop, partial(step, at_edge=True), state)
    out_ref[...] = state.result().astype(out_ref.dtype)
    residual_ref[...] = state.logsumexp()[:, 0].astype(residual_ref.dtype)
