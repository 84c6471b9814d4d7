"""Functions around JAX's TPU kernels, with `fuser.fuse` and without.

python benchmarks/fusion.py [names]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import tilax
from tilax import fuser
from tilax.timing import measure

SECONDS = 2.0


def floats(*shapes):
    return [measure.random_array(shape, np.float32, seed) for seed, shape in enumerate(shapes)]


def centre_rows(x):
    rows = tilax.BlockSpec((64, x.shape[1]), lambda i: (i, 0))
    kernel = lambda x_ref, out_ref: out_ref.set(x_ref[...] - x_ref[...].mean(axis=1, keepdims=True))  # noqa: E731
    return tilax.pallas_call(kernel, jax.typeof(x), grid=len(x) // 64, in_specs=[rows], out_specs=rows)(x)


def cases():
    from jax.experimental.pallas.ops.tpu import flash_attention, matmul

    dot = partial(matmul.matmul, block_shape=(512, 512))

    def layer(x, w, scale, bias, residual):
        product = matmul.matmul(x, w.astype(jnp.float32) * scale, block_shape=(min(512, len(x)), 512))
        return jax.nn.gelu(product + bias) + residual

    def layer_inputs(rows, n):
        x, *rest = floats((rows, n), (n,), (n,), (rows, n))
        return x, measure.random_array((n, n), np.int8, 9), *rest

    def attend(q, k, v):
        return flash_attention.flash_attention(q * 0.125, k, v, causal=True).transpose(0, 2, 1, 3) * 2

    square, large = floats(*[(2048, 2048)] * 2), floats(*[(4096, 4096)] * 2)
    return {
        "int8-layer-16-rows": (layer, layer_inputs(16, 4096)),
        "int8-layer-2048-rows": (layer, layer_inputs(2048, 2048)),
        "scaled-left": (lambda x, y: dot(x * 2, y), square),
        "transposed-right": (lambda x, y: dot(x, y.T), square),
        "transposed-left": (lambda x, y: dot(x.T, y), square),
        "sliced": (lambda x, y: dot(x[:2048, 1024:3072], y[7:2055, :2048]), large),
        "costly-producer": (lambda x, y: dot(jnp.tanh(jnp.exp(x)), y), square),
        "reshaped-result": (lambda x, y: jax.nn.relu(dot(x, y).reshape(8, 256, -1) + y.reshape(8, 256, -1)), square),
        "rows": (lambda x, y: jnp.tanh(centre_rows(x * y) + y), large),
        "transposed-rows": (lambda x, y: centre_rows(x.T + y), large),
        "attention": (attend, floats(*[(1, 8, 2048, 128)] * 3)),
    }


def main():
    tilax.install()
    print(f"{measure.machine()}\n{'case':<24}{'fused ms':>10}{'plain ms':>10}{'speed':>8}{'temporary MB':>16}  check")
    all_agree = True
    for name, (function, inputs) in cases().items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            compiled = [jax.jit(f).lower(*inputs).compile() for f in (fuser.fuse(function), function)]
            calls = [partial(f, *inputs) for f in compiled]
            all_agree &= (agrees := measure.relative_error(*(call() for call in calls)) < 1e-5)
            fused, plain = measure.time_together(calls, SECONDS)
            memory = " / ".join(f"{f.memory_analysis().temp_size_in_bytes / 1e6:.1f}" for f in compiled)
            times = f"{fused * 1e3:10.2f}{plain * 1e3:10.2f}{plain / fused:7.2f}x"
            print(f"{name:<24}{times}{memory:>16}  {'ok' if agrees else 'WRONG'}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
