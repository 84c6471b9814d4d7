"""The TPU kernels that JAX ships, unmodified and compiled by Tilax, each beside JAX's reference for it under XLA.

python benchmarks/shipped.py                      # every row
python benchmarks/shipped.py flash-128 'paged-*'  # rows by name or pattern, in both types
python benchmarks/shipped.py gmm-128 --dtype bfloat16

The number in a name is the block size. 128 is the default of flash attention, splash attention and megablox.
"""

import argparse
import fnmatch
import importlib
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import tilax
from tilax.timing import measure
from tilax.timing.measure import Case

HEADS, LENGTH, DEPTH = 8, 2048, 128
DTYPES = ("float32", "bfloat16")


def shipped(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{name}")


def attention_inputs(query_shape, key_shape, dtype):
    q, k, v = (measure.random_array(shape, dtype, n) for n, shape in enumerate([query_shape, key_shape, key_shape]))
    return [q * DEPTH**-0.5, k, v]


def attention_tolerance(dtype):
    """In bfloat16, a kernel and its reference round scores and weights at different steps."""
    return 3e-2 if dtype == "bfloat16" else 0


def flash(dtype, block, causal=True):
    module, shape = shipped("flash_attention"), (1, HEADS, LENGTH, DEPTH)
    sizes = module.BlockSizes(block_q=block, block_k_major=block, block_k=block, block_b=1)
    return Case(
        partial(module.flash_attention, causal=causal, block_sizes=sizes),
        partial(module.mha_reference, ab=None, causal=causal),
        attention_inputs(shape, shape, dtype),
        (2 if causal else 4) * HEADS * LENGTH**2 * DEPTH,
        tolerance=attention_tolerance(dtype),
    )


def splash(dtype, block):
    module, shape = shipped("splash_attention"), (HEADS, LENGTH, DEPTH)
    mask = module.MultiHeadMask([module.CausalMask((LENGTH, LENGTH))] * HEADS)
    kernel = module.make_splash_mha_single_device(mask, block_sizes=module.BlockSizes(block_q=block, block_kv=block))
    reference = module.make_masked_mha_reference(mask)
    return Case(
        lambda q, k, v: kernel(q, k, v),
        lambda q, k, v: reference(q, k, v).astype(dtype),
        attention_inputs(shape, shape, dtype),
        2 * HEADS * LENGTH**2 * DEPTH,
        tolerance=attention_tolerance(dtype),
    )


def gmm(dtype, tiling, sizes_are_static=False):
    """The kernel's module has no reference. JAX has two: `ragged_dot`, and its tests' one dot for each group."""
    sizes = np.array([310, 120, 0, 415, 256, 333, 97, 517], np.int32)
    m, k, n = int(sizes.sum()), 1024, 2048

    def dot_each_group(lhs, rhs, _):
        groups = zip(jnp.split(lhs, np.cumsum(sizes)[:-1]), rhs, strict=True)
        return jnp.concatenate([jnp.dot(*pair, preferred_element_type=jnp.float32) for pair in groups])

    return Case(
        partial(shipped("megablox").gmm, tiling=tiling),
        dot_each_group if sizes_are_static else partial(jax.lax.ragged_dot, preferred_element_type=jnp.float32),
        [measure.random_array((m, k), dtype, 0), measure.random_array((len(sizes), k, n), dtype, 1), jnp.array(sizes)],
        2 * m * k * n,
    )


def paged(dtype, block):
    batch, heads, kv_heads, page, pages_each = 8, 32, 8, 16, LENGTH // 16
    generator = np.random.default_rng(0)
    table = generator.permutation(batch * pages_each).astype(np.int32).reshape(batch, pages_each)
    lengths = generator.integers(LENGTH // 2, LENGTH, batch, np.int32, endpoint=True)
    q, k, v = attention_inputs((batch, heads, DEPTH), (kv_heads, table.size, page, DEPTH), dtype)

    def reference(q, k, v, lengths, table):
        k, v = (jax.vmap(lambda row, x=x: x[:, row].reshape(kv_heads, LENGTH, DEPTH))(table) for x in (k, v))
        return shipped("paged_attention.util").grouped_query_attention_reference(q, k, v, lengths)

    return Case(
        partial(shipped("paged_attention").paged_attention, pages_per_compute_block=block // page),
        reference,
        [q, k, v, jnp.array(lengths), jnp.array(table)],
        4 * heads * int(lengths.sum()) * DEPTH,
        tolerance=attention_tolerance("bfloat16"),  # The kernel rounds its pages to bfloat16, whatever they are.
    )


ROWS = {
    "flash-128": partial(flash, block=128),
    "flash-512": partial(flash, block=512),
    "flash-full-128": partial(flash, block=128, causal=False),
    "splash-128": partial(splash, block=128),
    "splash-512": partial(splash, block=512),
    "gmm-128": partial(gmm, tiling=(128, 128, 128)),
    "gmm-512": partial(gmm, tiling=(512, 1024, 1024)),
    "gmm-static-128": partial(gmm, tiling=(128, 128, 128), sizes_are_static=True),
    "paged-128": partial(paged, block=128),
    "paged-512": partial(paged, block=512),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"], help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--dtype", choices=DTYPES, action="append")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each row")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.rows if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"no row is named {unknown[0]!r}: choose from {', '.join(ROWS)}")
    tilax.install()
    print(measure.machine(), measure.HEADER, sep="\n", flush=True)
    correct = True
    for name in (name for pattern in arguments.rows for name in fnmatch.filter(ROWS, pattern)):
        for dtype in arguments.dtype or DTYPES:
            result = measure.measure(f"{name} {dtype}", ROWS[name](dtype), arguments.seconds)
            print(measure.row(result), flush=True)
            correct &= result.correct
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
