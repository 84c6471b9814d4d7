"""Causal attention in both styles, and one step of decoding from a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload, einsum, map_first_axis, semantics

_HIDDEN = -1e30


class _Softmax(NamedTuple):
    """Attention over the keys seen so far."""

    highest: Array
    total: Array
    weighted: Array

    @staticmethod
    def empty(rows: int, depth: int) -> "_Softmax":
        zeros = partial(jnp.zeros, dtype=jnp.float32)
        return _Softmax(zeros((rows, 1)) + _HIDDEN, zeros((rows, 1)), zeros((rows, depth)))

    def update(self, q: Array, k: Array, v: Array, visible: Array | None) -> "_Softmax":
        scores = _scores(q, k) if visible is None else jnp.where(visible, _scores(q, k), _HIDDEN)
        highest = jnp.maximum(self.highest, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - highest), jnp.exp(self.highest - highest)
        weighted = self.weighted * decay + einsum("qk,kd->qd", weights.astype(v.dtype), v)
        return _Softmax(highest, self.total * decay + weights.sum(1, keepdims=True), weighted)

    def result(self, dtype: np.dtype) -> Array:
        return (self.weighted / self.total).astype(dtype)


def _scores(q: Array, k: Array) -> Array:
    return einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5


def _attend(q: Array, k: Array, v: Array, visible: Array) -> Array:
    weights = jax.nn.softmax(jnp.where(visible, _scores(q, k), _HIDDEN))
    return einsum("...qk,...kd->...qd", weights.astype(v.dtype), v).astype(q.dtype)


def _tolerance(dtype: np.dtype) -> float:
    """The weights are rounded as well as the result, and not at the same step as in the reference."""
    return 2 * float(jnp.finfo(dtype).eps)


def _triangle(size: int, first_query: Array | int = 0, first_key: Array | int = 0) -> Array:
    return first_query + jnp.arange(size)[:, None] >= first_key + jnp.arange(size)


def _causal_case(work: Workload, call: Callable[..., Array], shape: tuple[int, int, int]) -> Case:
    heads, length, depth = shape

    def reference(q: Array, k: Array, v: Array) -> Array:
        return map_first_axis(partial(_attend, visible=_triangle(length)), q, k, v)

    def cudnn(*qkv: Array) -> Array:
        """Each head is a batch of its own, so that nothing is transposed."""
        q, k, v = (x[:, :, None] for x in qkv)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")[:, :, 0]

    dtype = work.float_type()
    peers = {"cuDNN": cudnn} if jax.default_backend() == "gpu" and dtype.itemsize == 2 else {}
    inputs = work.random(dtype, shape, shape, shape)
    return Case(call, reference, inputs, 2 * heads * length**2 * depth, tolerance=_tolerance(dtype), peers=peers)


def tpu_style(work: Workload) -> Case:
    """The grid walks the keys, skipping blocks above the diagonal, and the state stays in scratch."""
    heads, length, depth, block = work.pick((2, 96, 16, 32), (4, 2048, 128, 512), (32, 4096, 128, 512))
    length = work.scaled(length, block, power=2)

    def kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, *state_refs: Ref) -> None:
        i, j = pl.program_id(1), pl.program_id(2)

        def save(state: _Softmax) -> None:
            for ref, value in zip(state_refs, state, strict=True):
                ref[...] = value

        def saved() -> _Softmax:
            return _Softmax(*(ref[...] for ref in state_refs))

        @pl.when(j == 0)
        def _start() -> None:
            save(_Softmax.empty(block, depth))

        @pl.when(j <= i)
        def _step() -> None:
            save(saved().update(q_ref[...], k_ref[...], v_ref[...], _triangle(block, i * block, j * block)))

        @pl.when(j == length // block - 1)
        def _finish() -> None:
            out_ref[...] = saved().result(out_ref.dtype)

    queries = pl.BlockSpec((None, block, depth), lambda h, i, j: (h, i, 0))
    keys = pl.BlockSpec((None, block, depth), lambda h, i, j: (h, j, 0))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((heads, length, depth), work.float_type()),
        grid=(heads, length // block, length // block),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((block, width), jnp.float32) for width in (1, 1, depth)],
        compiler_params=semantics(2, 1),
    )
    return _causal_case(work, call, (heads, length, depth))


def triton_style(work: Workload) -> Case:
    """Each program loops over the keys before its queries, carrying the state, and masks only its own block."""
    heads, length, depth, block = work.pick((2, 96, 16, 32), (16, 1024, 64, 64), (64, 4096, 128, 64))
    length = work.scaled(length, block, power=2)

    def kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref) -> None:
        q = q_ref[...]

        def step(j: Array, state: _Softmax, visible: Array | None = None) -> _Softmax:
            return state.update(q, k_ref[pl.ds(j * block, block)], v_ref[pl.ds(j * block, block)], visible)

        state = lax.fori_loop(0, pl.program_id(1), step, _Softmax.empty(block, depth))
        out_ref[...] = step(pl.program_id(1), state, _triangle(block)).result(out_ref.dtype)

    queries = pl.BlockSpec((None, block, depth), lambda h, i: (h, i, 0))
    keys = pl.BlockSpec((None, length, depth), lambda h, i: (h, 0, 0))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((heads, length, depth), work.float_type()),
        grid=(heads, length // block),
        in_specs=[queries, keys, keys],
        out_specs=queries,
    )
    return _causal_case(work, call, (heads, length, depth))


def paged_decode(work: Workload) -> Case:
    """The kernel copies the next page into one half of a buffer while it attends to the page in the other."""
    batch, heads, pages, page, depth = work.pick((3, 2, 4, 16, 16), (16, 4, 16, 128, 128), (64, 8, 32, 128, 128))
    batch, group, dtype = work.scaled(batch), 8, work.float_type()
    generator = np.random.default_rng(0)
    table = generator.permutation(batch * pages).reshape(batch, pages)
    lengths = generator.integers(pages * page // 2, pages * page, batch, endpoint=True)

    def kernel(lengths_ref: Ref, table_ref: Ref, q_ref: Ref, *refs: Ref) -> None:
        *caches, out_ref, buffers, semaphores = refs
        b, h = pl.program_id(0), pl.program_id(1)
        length = lengths_ref[b]
        count = pl.cdiv(length, page)

        def copies(i: Array | int) -> list[Any]:
            return [
                pltpu.make_async_copy(cache.at[h, table_ref[b, i]], buffers.at[n, i % 2], semaphores.at[n, i % 2])
                for n, cache in enumerate(caches)
            ]

        def fetch(i: Array | int) -> None:
            for copy in copies(i):
                copy.start()

        def step(i: Array, state: _Softmax) -> _Softmax:
            pl.when(i + 1 < count)(lambda: fetch(i + 1))
            for copy in copies(i):
                copy.wait()
            return state.update(q_ref[...], buffers[0, i % 2], buffers[1, i % 2], i * page + jnp.arange(page) < length)

        fetch(0)
        out_ref[...] = lax.fori_loop(0, count, step, _Softmax.empty(group, depth)).result(dtype)

    def reference(lengths: Array, table: Array, q: Array, *caches: Array) -> Array:
        def one_sequence(length: Array, row: Array, q: Array) -> Array:
            k, v = (cache[:, row].reshape(heads, -1, depth) for cache in caches)
            return _attend(q, k, v, jnp.arange(pages * page) < length)

        return map_first_axis(one_sequence, lengths, table, q)

    queries = pl.BlockSpec((None, None, group, depth), lambda b, h, *_: (b, h, 0, 0))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(batch, heads),
        in_specs=[queries, pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=queries,
        scratch_shapes=[pltpu.VMEM((2, 2, page, depth), dtype), pltpu.SemaphoreType.DMA((2, 2))],
    )
    out, cache = jax.ShapeDtypeStruct((batch, heads, group, depth), dtype), (heads, table.size, page, depth)
    call = pl.pallas_call(kernel, out_shape=out, grid_spec=grid_spec, compiler_params=semantics(2))
    inputs = [jnp.array(lengths, jnp.int32), jnp.array(table, jnp.int32), *work.random(dtype, out.shape, cache, cache)]
    read = 2 * heads * int(lengths.sum()) * depth
    return Case(call, reference, inputs, 2 * group * read, bytes=read * dtype.itemsize, tolerance=_tolerance(dtype))
