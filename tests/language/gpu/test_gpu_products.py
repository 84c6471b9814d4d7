"""`mma`, and `wgmma` with its accumulators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, interpreted, ints, launch

import tilax as pl
from tilax import mosaic_gpu as plgpu


def small(shape, dtype, seed=0):
    """Numbers whose products and sums are exact in every type."""
    low = 0 if np.dtype(dtype).name.startswith(("bool", "uint")) else -3
    return np.random.default_rng(seed).integers(low, 4, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@compiled_too
def test_mma_in_every_type(backend):
    pairs = [(x, x) for x in (jnp.bfloat16, jnp.int4, jnp.uint8, np.bool_, jnp.float4_e2m1fn)]
    pairs.append((jnp.float8_e4m3fn, jnp.float8_e5m2))
    operands = [(small((5, 12), left), small((12, 3), right, 1)) for left, right in pairs]

    @launch(floats(len(pairs), 5, 3))
    def run(refs, out_ref):
        for n, (a_ref, b_ref) in enumerate(refs):
            acc = jnp.ones((5, 3), np.float32 if jnp.issubdtype(a_ref.dtype, jnp.floating) else np.int32)
            out_ref[n] = plgpu.mma(acc, a_ref[...], b_ref[...]).astype(np.float32)

    np.testing.assert_array_equal(run(operands), [1 + product(a, b) for a, b in operands])


def test_mma_in_float64_and_float16():
    with jax.enable_x64():
        assert plgpu.mma(np.ones((1, 1)), np.full((1, 1), 2.0**-40), np.ones((1, 1))) == 1 + 2.0**-40
    # A product that was rounded before it was added would be 2048, and leave nothing.
    assert plgpu.mma(np.float16([[-2048]]), np.float16([[2048, 1]]), np.ones((2, 1), np.float16)) == 1


def test_wgmma_takes_views_arrays_and_slices_of_its_accumulator(backend):
    a, b = small((16, 32), np.float16), small((16, 32), np.float16, 1)

    @launch(floats(16, 32), plgpu.SMEM.like(a), plgpu.SMEM.like(b), plgpu.ACC((16, 32)))
    def run(a_ref, b_ref, out_ref, left, right, acc):
        left[...], right[...] = a_ref[...], b_ref[...]
        plgpu.commit_smem()
        plgpu.wgmma(acc.at[:, :16], left, right.T)
        plgpu.wgmma(acc, a_ref[:, :16], right)
        plgpu.wgmma_wait(1)
        out_ref[...] = plgpu.wgmma_accumulator_load(acc)

    np.testing.assert_array_equal(run(a, b), np.pad(product(a, b.T), [(0, 0), (0, 16)]) + product(a[:, :16], b))


@interpreted
def test_each_thread_has_accumulators_that_start_afresh(backend):
    a = small((2, 8, 8), np.int8)

    @launch(ints(2, 3, 8, 8), plgpu.SMEM.like(a), threads=2)
    def run(a_ref, out_ref, tiles):
        thread = lax.axis_index("thread")
        tile = tiles.at[thread]
        tile[...] = a_ref[thread]
        plgpu.commit_smem()

        def square(acc):
            plgpu.wgmma(acc, tile, tile)
            return acc[...]

        @pl.loop(0, 2)
        def _(n):
            out_ref[thread, n] = pl.run_scoped(square, plgpu.ACC((8, 8), np.int32))

        def twice(refs):
            refs["acc"][...] += refs["plain"][...]
            pl.loop(0, 2)(lambda _: plgpu.wgmma(refs["acc"], tile, tile))

        start = {"acc": plgpu.ACC.init(jnp.full((8, 8), 5, np.int32)), "plain": jnp.ones((8, 8), np.int32)}
        out_ref[thread, 2] = pl.run_state(twice)(start)["acc"]

    squares = product(a, a)
    np.testing.assert_array_equal(run(a), np.stack([squares, squares, 6 + 2 * squares], 1))


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda x, tile, acc: plgpu.wgmma(tile, tile, tile), TypeError, "takes an accumulator"),
        (lambda x, tile, acc: plgpu.wgmma(acc[...], tile, tile), TypeError, "takes an accumulator"),
        (lambda x, tile, acc: plgpu.wgmma_accumulator_load(tile), TypeError, "takes an accumulator"),
        (lambda x, tile, acc: plgpu.wgmma(acc, x, tile), ValueError, "needs a Ref in SMEM"),
        (lambda x, tile, acc: plgpu.wgmma(acc, tile, tile.at[:4]), ValueError, "shapes of wgmma"),
        (lambda x, tile, acc: plgpu.wgmma(acc, acc[...], tile), ValueError, "different dtypes"),
        (lambda x, tile, acc: plgpu.wgmma_wait(-1), ValueError, "number of operations"),
        (lambda x, tile, acc: plgpu.mma(acc[...], acc[...], tile[...]), TypeError, "different dtypes"),
        (lambda x, tile, acc: plgpu.mma(acc[...], x[...], x[...]), ValueError, "cannot sum products of int32"),
        (lambda x, tile, acc: plgpu.mma(acc, tile, tile), TypeError, "mma takes arrays"),
    ],
)
def test_mistakes_name_their_line(use, error, text):
    with pytest.raises(error, match=rf"(?s){text}.*test_gpu_products.py.*Fix: "):
        launch(ints(8, 8), plgpu.SMEM((8, 8), np.float16), plgpu.ACC((8, 8)))(use)()
