"""Ordinary kernels, which know nothing of the fuser. Each maps a matrix to one of the same shape."""

import jax
import jax.numpy as jnp
import numpy as np

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def row_sums(x):
    """Its edge blocks count on padding being zero."""

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + x_ref[...].sum(axis=1, keepdims=True)

    spec = pl.BlockSpec((4, 32), lambda i: (i, 0))
    return pl.pallas_call(kernel, like(x), grid=pl.cdiv(len(x), 4), in_specs=[spec], out_specs=spec)(x)


def accumulating(x, y=None, *, k_first=False):
    """A matmul that accumulates in its output."""
    y = np.eye(x.shape[1], k=1, dtype=x.dtype) + 1 if y is None else y
    order = (lambda f: lambda k, i, j: f(i, j, k)) if k_first else (lambda f: f)

    def kernel(x_ref, y_ref, out_ref):
        pl.when(pl.program_id(0 if k_first else 2) == 0)(lambda: out_ref.set(jnp.zeros(out_ref.shape, x.dtype)))
        out_ref[...] += x_ref[...] @ y_ref[...]

    maps = (lambda i, j, k: (i, k)), (lambda i, j, k: (k, j)), (lambda i, j, k: (i, j))
    *in_specs, out_spec = (pl.BlockSpec((8, 8), order(f)) for f in maps)
    i, j, k = (pl.cdiv(n, 8) for n in (len(x), y.shape[1], len(y)))
    out = jax.ShapeDtypeStruct((len(x), y.shape[1]), x.dtype)
    grid = (k, i, j) if k_first else (i, j, k)
    return pl.pallas_call(kernel, out, grid=grid, in_specs=in_specs, out_specs=out_spec)(x, y)


def revisiting(x):
    return accumulating(x, k_first=True)


def masked(x):
    def kernel(x_ref, out_ref):
        row, columns = pl.program_id(0), jnp.arange(32)
        inside = columns < x.shape[1]
        values = plgpu.load(x_ref.at[len(x) - 1 - row, columns], mask=inside, other=-7.0)
        plgpu.store(out_ref.at[row, columns], values - values.min(), mask=inside)

    return pl.pallas_call(kernel, like(x), grid=len(x), compiler_params=plgpu.CompilerParams())(x)


def copying(x):
    def kernel(order_ref, x_ref, out_ref, row):
        pltpu.sync_copy(x_ref.at[order_ref[pl.program_id(0)]], row)
        row[...] = jnp.cumsum(row[...])
        pltpu.sync_copy(row, out_ref.at[pl.program_id(0)])

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    spec = pltpu.PrefetchScalarGridSpec(
        1, grid=(len(x),), in_specs=[anywhere], out_specs=anywhere, scratch_shapes=[pltpu.VMEM(x.shape[1:], x.dtype)]
    )
    return pl.pallas_call(kernel, like(x), grid_spec=spec)(jnp.arange(len(x))[::-1], x)


def in_place(x):
    """It leaves all but the first row as they were."""

    def kernel(x_ref, _, out_ref):
        out_ref[0] = x_ref[1] * 2

    return pl.pallas_call(kernel, like(x), input_output_aliases={1: 0})(x, x)


def batched(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[0]

    return jax.vmap(pl.pallas_call(kernel, like(x[:, 0])), 1, 1)(x)


def pipelined(x):
    def kernel(x_ref, out_ref):
        spec = pl.BlockSpec((4, 8), lambda i, j: (i, j))
        step = lambda x_ref, out_ref: out_ref.set(x_ref[...] - x_ref[...].max())  # noqa: E731
        pltpu.emit_pipeline(step, grid=(pl.cdiv(len(x), 4), pl.cdiv(x.shape[1], 8)), in_specs=spec, out_specs=spec)(
            x_ref, out_ref
        )

    return pl.pallas_call(kernel, like(x))(x)


KERNELS = (row_sums, accumulating, revisiting, masked, copying, in_place, batched, pipelined)
