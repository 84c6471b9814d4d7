"""Kernels whose grids alone give a machine too little to do. Each comes with its shapes and its meaning."""

import jax
import jax.numpy as jnp

import tilax as pl
from tilax import triton


def whole(function, *shapes):
    """One program with no grid."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return lambda *xs: pl.pallas_call(kernel, jax.eval_shape(function, *xs))(*xs), shapes, function


def running(function, combine, start, block, shape):
    """A grid that walks the rows, and accumulates in one block."""

    def kernel(x_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.full_like(out_ref, start)

        out_ref[...] = combine(out_ref[...], function(x_ref[...]))

    def run(x):
        spec = pl.BlockSpec((block, shape[1]), lambda i: (i, 0))
        return pl.pallas_call(kernel, jax.eval_shape(function, x), grid=(shape[0] // block,), in_specs=[spec])(x)

    return run, [shape], function


def _scale_and_sum():
    """As in a norm's backward pass, a program has results for each row and for each column."""

    def kernel(x_ref, rows_ref, columns_ref):
        x = x_ref[...]
        rows_ref[...] = x * jnp.mean(x * x, axis=1, keepdims=True)
        columns_ref[...] = jnp.sum(x * x, axis=0, keepdims=True)

    def run(x):
        rows, columns = pl.BlockSpec((500, 1024), lambda i: (i, 0)), pl.BlockSpec((1, 1024), lambda i: (i, 0))
        shapes = [jax.ShapeDtypeStruct((n, 1024), x.dtype) for n in (4000, 8)]
        return pl.pallas_call(kernel, shapes, grid=(8,), in_specs=[rows], out_specs=[rows, columns])(x)

    def meaning(x):
        return [x * jnp.mean(x * x, axis=1, keepdims=True), (x * x).reshape(8, 500, 1024).sum(axis=1)]

    return run, [(4000, 1024)], meaning


def _power_steps():
    """Each step needs all of the one before."""

    def step(a, state):
        product = jnp.dot(a, state, precision="highest")
        return product.T / jnp.max(jnp.abs(product))

    return whole(lambda a: jax.lax.fori_loop(0, 3, lambda _, state: step(a, state), a), (1536, 1536))


def _scatter():
    def kernel(x_ref, _, table_ref):
        x = x_ref[...]
        triton.atomic_add(table_ref, (bins(x),), x)

    def bins(x):
        return jnp.clip((x * 10 + 32).astype(jnp.int32), 0, 63)

    def run(x):
        table, specs = jnp.ones(64), [pl.BlockSpec((256,), lambda i: (i,)), pl.BlockSpec()]
        return pl.pallas_call(kernel, table, grid=(1001,), in_specs=specs, input_output_aliases={1: 0})(x, table)

    return run, [(256 * 1001,)], lambda x: jnp.ones(64).at[bins(x)].add(x)


def _column_sums(x):
    return jnp.sum(x, axis=0, keepdims=True)


def attend(q, k, v):
    return jax.nn.softmax(q @ k.T * q.shape[1] ** -0.5) @ v


KERNELS = {
    "sum": whole(lambda x: jnp.sum(x * x).reshape(1), (5_000_011,)),
    "columns": whole(_column_sums, (70_001, 100)),
    "standardise": whole(lambda x: (x - x.mean()) / x.std(), (3000, 2000)),
    "long dot": whole(lambda x, y: jnp.dot(x, y, precision="highest"), (16, 200_000), (200_000, 24)),
    "wide dot": whole(lambda x, y: jnp.dot(x, y, precision="highest"), (300, 512), (512, 1000)),
    "turned": whole(lambda x: x.sum(axis=1).T, (2, 4096, 400)),
    "short rows": whole(lambda x: x.sum(axis=2).sum(axis=1, keepdims=True), (300, 4000, 3)),
    "running sum": running(_column_sums, jnp.add, 0, 128, (128 * 300, 128)),
    "running max": running(lambda x: x.max(keepdims=True), jnp.maximum, -jnp.inf, 64, (64 * 1000, 128)),
    "scale and sum": _scale_and_sum(),
    "power steps": _power_steps(),
    "scatter": _scatter(),
    "attention": whole(attend, (1100, 32), (1300, 32), (1300, 32)),
}
