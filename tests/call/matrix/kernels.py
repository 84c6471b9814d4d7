"""Kernels of several styles, each beside the same function in plain JAX.

All take `x` of shape (rows, 8) and `w` of shape (8, 8), of any float dtype, and return an array like `x`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import tilax as pl
from tilax import tpu, triton


def like(x, shape=None):
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)


def ragged(x, w):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = jnp.sin(x_ref[...]) * w_ref[0]

    block = pl.BlockSpec((3, 5), lambda i, j: (i, j))
    specs = {"in_specs": [block, pl.BlockSpec((1, 5), lambda i, j: (0, j))], "out_specs": block}
    return pl.pallas_call(kernel, like(x), grid=(pl.cdiv(len(x), 3), 2), **specs)(x, w)


def matmul(x, w):
    def kernel(x_ref, w_ref, out_ref, total_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += x_ref[...] @ w_ref[...]

        @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
        def _():
            out_ref[...] = jnp.tanh(total_ref[...])

    return pl.pallas_call(
        kernel,
        like(x),
        grid=(len(x) // 2, 2),
        in_specs=[pl.BlockSpec((2, 4), lambda i, k: (i, k)), pl.BlockSpec((4, 8), lambda i, k: (k, 0))],
        out_specs=pl.BlockSpec((2, 8), lambda i, k: (i, 0)),
        scratch_shapes=[tpu.VMEM((2, 8), x.dtype)],
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(x, w)


def reduction(x, w):
    def kernel(x_ref, w_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = w_ref[1]

        out_ref[...] += (x_ref[...] ** 2).sum(0) / 8

    specs = [pl.BlockSpec((2, 8), lambda i: (i, 0)), pl.BlockSpec()]
    return x * pl.pallas_call(kernel, like(x, (8,)), grid=(len(x) // 2,), in_specs=specs)(x, w)


def prefetch(x, w):
    def kernel(order_ref, x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] * w_ref[order_ref[pl.program_id(0)], :4]

    chosen = pl.BlockSpec((len(x), 4), lambda j, order: (0, order[j]))
    spec = tpu.PrefetchScalarGridSpec(1, (2,), [chosen, pl.BlockSpec()], pl.BlockSpec((len(x), 4), lambda j, _: (0, j)))
    return pl.pallas_call(kernel, like(x), grid_spec=spec)(np.int32([1, 0]), x, w)


def aliased(x, w):
    """It writes half of the columns. The rest keep the values of `x`."""

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...] * w_ref[2, :4]

    block = pl.BlockSpec((2, 4), lambda i: (i, 0))
    specs = {"in_specs": [block, pl.BlockSpec()], "out_specs": block}
    return pl.pallas_call(kernel, like(x), grid=(len(x) // 2,), input_output_aliases={0: 0}, **specs)(x, w)


def captured_ref(x, w):
    state = jax.new_ref(x)

    def kernel(w_ref):
        columns = pl.ds(4 * pl.program_id(0), 4)
        state[:, columns] = jnp.cos(state[:, columns]) * w_ref[3, columns]

    pl.pallas_call(kernel, (), grid=(2,))(w)
    return jax.freeze(state)


def masked(x, w):
    def kernel(x_ref, w_ref, out_ref):
        rows = 3 * pl.program_id(0) + jnp.arange(3, dtype=jnp.int32)
        index = rows[:, None], jnp.arange(8, dtype=jnp.int32)[None]
        inside = jnp.broadcast_to(rows[:, None] < len(x), (3, 8))
        values = triton.load(x_ref.at[index], mask=inside, other=0.0)
        triton.store(out_ref.at[index], values * values + w_ref[4], mask=inside)

    return pl.pallas_call(kernel, like(x), grid=(pl.cdiv(len(x), 3),), compiler_params=triton.CompilerParams())(x, w)


def two_outputs(x, w):
    """Each output has the type of one operand, so on a mesh only the first differs between devices."""

    def kernel(x_ref, w_ref, first_ref, second_ref):
        first_ref[...] = x_ref[...] * w_ref[5]
        second_ref[...] = jnp.sin(w_ref[...])

    first, second = pl.pallas_call(kernel, (jax.typeof(x), jax.typeof(w)))(x, w)
    return first + second[6]


KERNELS = {
    ragged: lambda x, w: jnp.sin(x) * w[0],
    matmul: lambda x, w: jnp.tanh(x @ w),
    reduction: lambda x, w: x * (w[1] + (x**2).sum(0) / 8),
    prefetch: lambda x, w: jnp.concatenate([x[:, 4:] * w[1, :4], x[:, :4] * w[0, :4]], 1),
    aliased: lambda x, w: jnp.concatenate([x[:, :4] * w[2, :4], x[:, 4:]], 1),
    captured_ref: lambda x, w: jax.freeze(jax.new_ref(jnp.cos(jax.new_ref(x)[...]) * w[3])),
    masked: lambda x, w: x * x + w[4],
    two_outputs: lambda x, w: x * w[5] + jnp.sin(w)[6],
}
