"""JAX's own TPU matmul kernel and some variants of it, compiled by Tilax, each beside XLA in the same process.

python benchmarks/matmul.py                  # every row
python benchmarks/matmul.py float32 compile  # some rows
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp

import tilax as pl
from tilax import ops
from tilax import tpu as pltpu
from tilax.timing import measure
from tilax.timing.measure import Case

pl.install()

from jax.experimental.pallas.ops.tpu.matmul import matmul as jax_matmul  # noqa: E402

BLOCK, BLOCK_K = 512, 256
X_BLOCKS = pl.BlockSpec((BLOCK, BLOCK_K), lambda i, j, k: (i, k))
Y_BLOCKS = pl.BlockSpec((BLOCK_K, BLOCK), lambda i, j, k: (k, j))

tpu_matmul = partial(jax_matmul, block_shape=(BLOCK, BLOCK), block_k=BLOCK_K)


def accumulate(product, finish, in_specs, x, *rest):
    """The TPU kernel's loop on square matrices, with another product or another last step."""

    def kernel(x_ref, y_ref, *refs):
        *extra_refs, out_ref, sum_ref = refs

        @pl.when(pl.program_id(2) == 0)
        def _():
            sum_ref[...] = jnp.zeros_like(sum_ref)

        sum_ref[...] += product(x_ref[...], y_ref[...], preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = finish(sum_ref[...], *(ref[...] for ref in extra_refs)).astype(out_ref.dtype)

    size = len(x)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(size // BLOCK, size // BLOCK, size // BLOCK_K),
        in_specs=in_specs,
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((BLOCK, BLOCK), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(x, *rest)


def loop_in_body(x, y):
    size = len(x)

    def kernel(x_ref, y_ref, out_ref):
        def step(k, total):
            chunk = pl.ds(k * BLOCK_K, BLOCK_K)
            return total + jnp.dot(x_ref[:, chunk], y_ref[chunk, :], preferred_element_type=jnp.float32)

        total = jax.lax.fori_loop(0, size // BLOCK_K, step, jnp.zeros(out_ref.shape, jnp.float32))
        out_ref[...] = total.astype(out_ref.dtype)

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(size // BLOCK, size // BLOCK),
        in_specs=[pl.BlockSpec((BLOCK, size), lambda i, j: (i, 0)), pl.BlockSpec((size, BLOCK), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j)),
    )(x, y)


def activate(total, bias):
    return jax.nn.gelu(total + bias)


def dot_right_transposed(x, y, **options):
    return jax.lax.dot_general(x, y, (((1,), (1,)), ((), ())), **options)


def dot_left_transposed(x, y, **options):
    return jnp.dot(x.T, y, **options)


def with_bias(x, y, bias):
    specs = [X_BLOCKS, Y_BLOCKS, pl.BlockSpec((1, BLOCK), lambda i, j, k: (0, j))]
    return accumulate(jnp.dot, activate, specs, x, y, bias)


def right_transposed(x, y):
    specs = [X_BLOCKS, pl.BlockSpec((BLOCK, BLOCK_K), lambda i, j, k: (j, k))]
    return accumulate(dot_right_transposed, jnp.asarray, specs, x, y)


def left_transposed(x, y):
    specs = [pl.BlockSpec((BLOCK_K, BLOCK), lambda i, j, k: (k, i)), Y_BLOCKS]
    return accumulate(dot_left_transposed, jnp.asarray, specs, x, y)


def speed(name, seconds, kernel, reference=jnp.dot, dtype="float32", sizes=(2048, 2048, 2048), has_bias=False):
    m, k, n = sizes
    shapes = [(m, k), (k, n), (1, n)][: 3 if has_bias else 2]
    inputs = [measure.random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    result = measure.measure(name, Case(kernel, reference, inputs, 2 * m * k * n), seconds)
    print(measure.row(result), flush=True)
    return result.correct


def print_first_call():
    """Time tracing, compiling and loading: the first call, less a later one. JAX itself has started up by then."""
    x = jax.jit(jnp.negative)(measure.random_array((2048, 2048), "float32", 0)).block_until_ready()
    first, second = (measure.time_call(lambda: tpu_matmul(x, x)) for _ in range(2))
    print(first - second)


def compile_time(name, seconds):
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--first-call"], os.environ | {"TILAX_CACHE_DIR": cache}
        cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    print(f"{name:<30}{cold:.2f} s with an empty cache, {warm:.2f} s in a new process with a warm one", flush=True)
    return True


def call_overhead(name, seconds):
    def add_one(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    x = jnp.arange(8.0)
    kernel = jax.jit(pl.pallas_call(add_one, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype)))
    plain = jax.jit(lambda x: x + 1)
    ours, theirs = measure.time_together([lambda: kernel(x), lambda: plain(x)], seconds)
    print(f"{name:<30}{ours * 1e6:.1f} us a call, {ours / theirs:.2f} times a jitted x + 1", flush=True)
    return bool((kernel(x) == plain(x)).all())


ROWS = {
    "float32": partial(speed, kernel=tpu_matmul),
    "bfloat16": partial(speed, kernel=tpu_matmul, dtype="bfloat16"),
    # On a CPU, XLA multiplies bfloat16 much faster when the result is float32.
    "bfloat16-to-float32": partial(
        speed,
        kernel=partial(tpu_matmul, out_dtype=jnp.float32),
        reference=partial(jnp.dot, preferred_element_type=jnp.float32),
        dtype="bfloat16",
    ),
    "int8": partial(
        speed,
        kernel=partial(tpu_matmul, out_dtype=jnp.int32),
        reference=partial(jnp.dot, preferred_element_type=jnp.int32),
        dtype="int8",
    ),
    "blocks-128": partial(speed, kernel=partial(jax_matmul, block_shape=(128, 128), block_k=128)),
    # JAX's kernel drops what its blocks do not divide, so this row is Tilax's own.
    "2000x1999x2001": partial(speed, kernel=ops.matmul, sizes=(2000, 1999, 2001)),
    "bias-gelu": partial(speed, kernel=with_bias, reference=lambda x, y, bias: activate(x @ y, bias), has_bias=True),
    "right-transposed": partial(speed, kernel=right_transposed, reference=dot_right_transposed),
    "left-transposed": partial(speed, kernel=left_transposed, reference=dot_left_transposed),
    "loop-in-body": partial(speed, kernel=loop_in_body),
    "compile": compile_time,
    "call": call_overhead,
}
GPU_ROWS = {f"bfloat16-{n}": partial(speed, kernel=tpu_matmul, dtype="bfloat16", sizes=(n, n, n)) for n in (4096, 8192)}


def main():
    rows = ROWS | GPU_ROWS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(rows)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each row")
    parser.add_argument("--first-call", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.first_call:
        return print_first_call()
    if unknown := [name for name in arguments.rows if name not in rows]:
        parser.error(f"no row is named {unknown[0]!r}: choose from {', '.join(rows)}")
    print(measure.machine(), measure.HEADER, sep="\n", flush=True)
    chosen = arguments.rows or (ROWS if jax.default_backend() == "cpu" else rows)
    wrong = [name for name in chosen if not rows[name](name, arguments.seconds)]
    return f"wrong results: {', '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
