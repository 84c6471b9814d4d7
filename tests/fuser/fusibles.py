"""Kernels written for the fuser."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu


def array(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), jnp.float32)


def read(refs):
    return jax.tree.map(lambda ref: ref[...], refs)


@fuser.fusible
def row_cumsum(x, post):
    """It has no scalar prefetch, and takes no Refs."""
    y = jax.ShapeDtypeStruct(x.shape, x.dtype)
    post = post or (lambda v: v)
    rows = pl.BlockSpec((8, y.shape[1]), lambda i, *_: (i, 0))
    pre_fn, pre_vals, _ = fuser.get_fusion_values(x)
    post_fn, post_vals, _ = fuser.get_fusion_values(post, y)
    out_specs = fuser.push_block_spec(post, rows)(y)
    pre_fn, (pre_specs,), _ = fuser.pull_block_spec(pre_fn, rows, grid_len=1)(pre_vals)
    post_fn, (post_specs, _), _ = fuser.pull_block_spec(post_fn, out_specs, grid_len=1)(post_vals, y)

    def body(pre_refs, post_refs, out_refs):
        ids = (pl.program_id(0),)
        block = jnp.cumsum(pre_fn(ids, (), read(pre_refs)), axis=1)
        jax.tree.map(lambda ref, v: ref.set(v), out_refs, post_fn(ids, (), read(post_refs), block))

    specs = {"in_specs": [pre_specs, post_specs], "out_specs": [out_specs]}
    return pl.pallas_call(body, [jax.eval_shape(post, y)], grid=y.shape[0] // 8, **specs)(pre_vals, post_vals)[0]


@fuser.fusible
def matmul(x, y, post, *, blocks=(8, 8, 8)):
    """It takes dynamic slices and Refs. Its blocks may overhang the result."""
    (m, k), (_, n), (bm, bk, bn) = x.shape, y.shape, blocks
    z = jax.ShapeDtypeStruct((m, n), jnp.float32)
    x_fn, x_values, x_scalars = fuser.get_stateful_input_fusion_values(x)
    y_fn, y_values, y_scalars = fuser.get_stateful_input_fusion_values(y)
    z_fn, z_values, z_scalars, aliases = fuser.get_stateful_output_fusion_values(post or (lambda v: v), z)
    scalars = jax.tree.map(lambda s: s[None], (x_scalars, y_scalars, z_scalars))
    xs, ys, zs = jax.tree.map(lambda v: v[...] if isinstance(v, jax.Ref) else v, (x_values, y_values, z_values))

    def options(n):
        return {"scalar_prefetch_handler": fuser.make_scalar_prefetch_handler(n), "grid_len": 3}

    x_spec = pl.BlockSpec((bm, bk), lambda i, j, k, *_: (i, k))
    y_spec = pl.BlockSpec((bk, bn), lambda i, j, k, *_: (k, j))
    z_spec = pl.BlockSpec((bm, bn), lambda i, j, k, *_: (i, j))
    x_fn, (x_specs,), _ = fuser.pull_block_spec(x_fn, x_spec, **options(0))(xs)
    y_fn, (y_specs,), _ = fuser.pull_block_spec(y_fn, y_spec, **options(1))(ys)
    z_fn, z_specs, _, out_type, out_specs = fuser.push_pull_block_spec(z_fn, z_spec, **options(2))(zs, z)

    def body(sx, sy, sz, x_refs, y_refs, z_refs, out_refs, acc):
        at = tuple(map(pl.program_id, range(3))), (sx, sy, sz)
        pl.when(at[0][2] == 0)(functools.partial(acc.set, jnp.zeros_like(acc)))
        acc[...] += x_fn(*at, read(x_refs)) @ y_fn(*at, read(y_refs))

        @pl.when(at[0][2] == k // bk - 1)
        def _():
            jax.tree.map(lambda ref, v: ref.set(v), out_refs, z_fn(*at, read(z_refs), acc[...]))

    grid, scratch = (pl.cdiv(m, bm), pl.cdiv(n, bn), k // bk), [pltpu.VMEM((bm, bn), jnp.float32)]
    first = len(jax.tree.leaves((scalars, xs, ys)))
    (out,) = pl.pallas_call(
        body,
        [out_type],
        grid_spec=pltpu.PrefetchScalarGridSpec(3, grid, [x_specs, y_specs, z_specs], [out_specs], scratch),
        input_output_aliases={first + value: output for output, value in aliases.items()},
    )(*scalars, xs, ys, zs)
    for output, value in aliases.items():
        z_values[value][...] = jax.tree.leaves(out)[output]
    return out[0] if aliases else out
