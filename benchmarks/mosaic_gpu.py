"""JAX's Mosaic GPU kernels on a CPU, beside the same work in the TPU dialect or in plain JAX.

python benchmarks/mosaic_gpu.py [names] [--seconds 3]

It needs JAX 0.11 or later. Set TILAX_CACHE_DIR to an empty folder for the times of compiling to mean anything.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.timing import measure

pl.install()

from jax.experimental.pallas.ops.gpu import attention_mgpu, blackwell_matmul_mgpu, hopper_matmul_mgpu  # noqa: E402

M, K, N, BLOCK = 1536, 2048, 2048, 512


def normal(*shapes):
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape).astype(jnp.float16) for key, shape in zip(keys, shapes, strict=True)]


def tpu_matmul(a, b):
    def kernel(a_ref, b_ref, out_ref, total):
        pl.when(pl.program_id(2) == 0)(lambda: total.set(jnp.zeros(total.shape)))
        total[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)
        pl.when(pl.program_id(2) == K // BLOCK - 1)(lambda: out_ref.set(total[...].astype(out_ref.dtype)))

    square = partial(pl.BlockSpec, (BLOCK, BLOCK))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((M, N), a.dtype),
        grid=(M // BLOCK, N // BLOCK, K // BLOCK),
        in_specs=[square(lambda i, j, k: (i, k)), square(lambda i, j, k: (k, j))],
        out_specs=square(lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((BLOCK, BLOCK), jnp.float32)],
    )(a, b)


def hopper_matmul():
    rows = hopper_matmul_mgpu.MatmulDimension.M
    config = hopper_matmul_mgpu.TuningConfig(64, 128, 64, 4, wg_dimension=rows, grid_tile_width=2)
    return lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config), tpu_matmul, normal((M, K), (K, N))


def blackwell_matmul():
    config = blackwell_matmul_mgpu.TuningConfig(128, 128, 64, 2, collective=False)
    return partial(blackwell_matmul_mgpu.matmul_kernel, config=config), tpu_matmul, normal((M, K), (K, N))


def plain_attention(q, k, v):
    def one_head(head):
        q, k, v = head
        scores = jnp.einsum("qd,kd->qk", q, k, preferred_element_type=jnp.float32)
        return jnp.dot(jax.nn.softmax(scores), v.astype(jnp.float32)).astype(q.dtype)

    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return lax.map(one_head, [x[0].swapaxes(0, 1) for x in (q, k, v)]).swapaxes(0, 1)[None]


def attention():
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2)
    q, k, v = normal((1, 2048, 4, 128), (1, 2048, 2, 128), (1, 2048, 2, 128))
    return partial(attention_mgpu.attention, config=config), plain_attention, (q / 4, k, v)


CASES = {case.__name__: case for case in (hopper_matmul, blackwell_matmul, attention)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(CASES)} (all)")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time each row")
    options = parser.parse_args()
    print(f"{'kernel':<18}{'ms':>8}{'peer ms':>9}{'speed':>8}{'compile s':>11}{'error':>8}  peer")
    for name in options.names or CASES:
        kernel, peer, inputs = CASES[name]()
        calls = [partial(jax.jit(f), *inputs) for f in (kernel, peer)]
        first_call = measure.time_call(calls[0])
        error = measure.relative_error(calls[0](), calls[1]())
        ours, theirs = measure.time_together(calls, options.seconds)
        times = f"{ours * 1e3:8.1f}{theirs * 1e3:9.1f}{theirs / ours:7.2f}x{first_call - ours:11.2f}"
        print(f"{name:<18}{times}{error:8.0e}  {peer.__name__}", flush=True)


if __name__ == "__main__":
    main()
