"""Matrix products: dense in both styles, quantised and block-sparse."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import tilax as pl
from tilax import ops
from tilax import tpu as pltpu
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload, einsum, map_first_axis, semantics


def tpu_style(work: Workload) -> Case:
    """`tilax.ops.matmul`: the grid walks the summed axis, and the sum stays in scratch."""
    n = work.pick(72, 2048, 8192)
    m = work.scaled(n)

    def reference(x: Array, y: Array) -> Array:
        return einsum("mk,kn->mn", x, y).astype(x.dtype)

    return Case(ops.matmul, reference, work.random(work.float_type(), (m, n), (n, n)), 2 * m * n * n)


def triton_style(work: Workload) -> Case:
    """A linear layer with SiLU. Each program loops over the summed axis, and carries the sum."""
    m, k, n = work.pick((64, 96, 64), (2048, 2048, 2048), (8192, 8192, 8192))
    block, step = work.pick((32, 32), (128, 64), (128, 64))
    m = work.scaled(m, block)

    def kernel(x_ref: Ref, w_ref: Ref, out_ref: Ref) -> None:
        def add_step(i: Array, total: Array) -> Array:
            part = pl.ds(i * step, step)
            return total + einsum("mk,kn->mn", x_ref[:, part], w_ref[part, :])

        total = lax.fori_loop(0, k // step, add_step, jnp.zeros((block, block), jnp.float32))
        out_ref[...] = jax.nn.silu(total).astype(out_ref.dtype)

    def reference(x: Array, w: Array) -> Array:
        return jax.nn.silu(einsum("mk,kn->mn", x, w)).astype(x.dtype)

    dtype = work.float_type("bfloat16")
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), dtype),
        grid=(m // block, n // block),
        in_specs=[pl.BlockSpec((block, k), lambda i, j: (i, 0)), pl.BlockSpec((k, block), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((block, block), lambda i, j: (i, j)),
    )
    return Case(call, reference, work.random(dtype, (m, k), (k, n)), 2 * m * k * n)


def quantised(work: Workload) -> Case:
    """int8 by int8, summed exactly, and then scaled by column."""
    m, k, n = work.pick((64, 128, 64), (2048, 2048, 2048), (8192, 8192, 8192))
    block, step = work.pick((32, 64), (256, 512), (256, 512))
    m = work.scaled(m, block)
    product = partial(jnp.einsum, "mk,nk->mn", preferred_element_type=jnp.int32)

    def kernel(x_ref: Ref, w_ref: Ref, scale_ref: Ref, out_ref: Ref, sum_ref: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _start() -> None:
            sum_ref[...] = jnp.zeros_like(sum_ref)

        sum_ref[...] += product(x_ref[...], w_ref[...])

        @pl.when(pl.program_id(2) == k // step - 1)
        def _finish() -> None:
            out_ref[...] = rescale(sum_ref[...], scale_ref[...])

    def rescale(total: Array, scale: Array) -> Array:
        return (total.astype(jnp.float32) * scale).astype(scale.dtype)

    dtype = work.float_type()
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), dtype),
        grid=(m // block, n // block, k // step),
        in_specs=[
            pl.BlockSpec((block, step), lambda i, j, s: (i, s)),
            pl.BlockSpec((block, step), lambda i, j, s: (j, s)),
            pl.BlockSpec((1, block), lambda i, j, s: (0, j)),
        ],
        out_specs=pl.BlockSpec((block, block), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((block, block), jnp.int32)],
        compiler_params=semantics(2, 1),
    )
    inputs = [*work.random("int8", (m, k), (n, k)), *work.random(dtype, (1, n))]
    return Case(call, lambda x, w, scale: rescale(product(x, w), scale), inputs, 2 * m * k * n)


def block_sparse(work: Workload) -> Case:
    """A matrix with a few blocks in each row of blocks, times a dense one. A prefetched table gives their columns."""
    block, columns, kept, width = work.pick((16, 5, 2, 32), (128, 16, 4, 1024), (128, 64, 16, 4096))
    rows, band = work.scaled(columns), min(width, 512)
    generator = np.random.default_rng(0)
    table = jnp.array([np.sort(generator.permutation(columns)[:kept]) for _ in range(rows)], jnp.int32)

    def kernel(_table_ref: Ref, block_ref: Ref, dense_ref: Ref, out_ref: Ref, sum_ref: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _start() -> None:
            sum_ref[...] = jnp.zeros_like(sum_ref)

        sum_ref[...] += einsum("mk,kn->mn", block_ref[...], dense_ref[...])

        @pl.when(pl.program_id(2) == kept - 1)
        def _finish() -> None:
            out_ref[...] = sum_ref[...].astype(out_ref.dtype)

    def reference(table: Array, blocks: Array, dense: Array) -> Array:
        def one_row(chosen: Array, row: Array) -> Array:
            return einsum("smk,skn->mn", row, dense.reshape(columns, block, width)[chosen]).astype(dense.dtype)

        return map_first_axis(one_row, table, blocks).reshape(-1, width)

    dtype = work.float_type()
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(rows, width // band, kept),
        in_specs=[
            pl.BlockSpec((None, None, block, block), lambda i, j, s, table: (i, s, 0, 0)),
            pl.BlockSpec((block, band), lambda i, j, s, table: (table[i, s], j)),
        ],
        out_specs=pl.BlockSpec((block, band), lambda i, j, s, table: (i, j)),
        scratch_shapes=[pltpu.VMEM((block, band), jnp.float32)],
    )
    out = jax.ShapeDtypeStruct((rows * block, width), dtype)
    call = pl.pallas_call(kernel, out_shape=out, grid_spec=grid_spec, compiler_params=semantics(2, 1))
    inputs = [table, *work.random(dtype, (rows, kept, block, block), (columns * block, width))]
    return Case(call, reference, inputs, 2 * rows * kept * block * block * width)
