"""Blackwell's tensor memory and its products, against the formulas that define them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, interpreted, launch

import tilax as pl
from tilax import mosaic_gpu as plgpu

DONE = plgpu.Barrier(orders_tensor_core=True)
SCALES = plgpu.TMEMLayout.SCALES_LAYOUT


def small(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def powers(*shape):
    return (2.0 ** np.random.default_rng(shape).integers(-2, 3, shape)).astype(jnp.float8_e8m0fnu)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def wide(x):
    return x.astype(np.float64)


def stage(sources, tiles):
    for source, tile in zip(sources, tiles, strict=True):
        tile[...] = source[...]
    plgpu.commit_smem()


def test_a_traced_accumulate_does_not_read_the_old_sums(backend):
    a, b = small(3, 16, 16), small(3, 16, 32)
    tensor = plgpu.TMEM((2, 16, 32), np.float32), plgpu.TMEM((16, 16), a.dtype, packed=True)

    @launch(floats(2, 16, 32), [plgpu.SMEM.like(a), plgpu.SMEM.like(b)], *tensor, DONE)
    def run(sources, out_ref, tiles, sums, left, done):
        stage(sources, tiles)
        for n in range(2):
            plgpu.async_store_tmem(sums.at[n], jnp.full((16, 32), np.nan, np.float32))
        plgpu.commit_tmem()
        pl.loop(0, 3)(lambda k: plgpu.tcgen05_mma(sums.at[0], tiles[0].at[k], tiles[1].at[k], accumulate=k > 0))
        plgpu.async_copy_smem_to_tmem(tiles[0].at[1], left)
        plgpu.tcgen05_mma(sums.at[1], left, tiles[1].at[2], done, accumulate=False)
        plgpu.barrier_wait(done)
        for n in range(2):
            out_ref[n] = plgpu.async_load_tmem(sums.at[n])
        plgpu.wait_load_tmem()

    np.testing.assert_array_equal(run([a, b]), [(wide(a) @ wide(b)).sum(0), wide(a[1]) @ wide(b[2])])


@interpreted
def test_a_load_can_reduce(backend):
    x = small(4, 8, dtype=np.float32) * 2 - 1

    @launch(floats(4, 4), plgpu.TMEM.like(x))
    def run(x_ref, out_ref, tensor):
        plgpu.async_store_tmem(tensor, x_ref[...])
        plgpu.commit_tmem()
        for n, name in enumerate(("max", "min", "absmax", "absmin")):
            value, reduced = plgpu.async_load_tmem(tensor, reduce=name)
            out_ref[n] = reduced + 100 * value[:, 0]

    np.testing.assert_array_equal(run(x), [x.max(1), x.min(1), abs(x).max(1), abs(x).min(1)] + 100 * x[:, 0])


@compiled_too
@pytest.mark.parametrize("is_split", [False, True])
def test_block_0_multiplies_for_both_with_the_scales_of_each(is_split, backend):
    rows, width, depth, groups = 40, 36, 32, 8
    a, b = small(2, rows, depth, dtype=jnp.float8_e5m2), small(2, depth, width, dtype=jnp.float8_e5m2)
    a_tiles, b_tiles = powers(2, 1, 2, 32, 16), powers(2, 1, 2, 64, 16) if is_split else powers(2, 2, 2, 32, 16)
    layout = plgpu.TMEMLayout.SCALES_M64_COLLECTIVE_LAYOUT if is_split else SCALES
    scales = [plgpu.TMEM((n, groups), a_tiles.dtype, layout=x) for n, x in ((128, SCALES), (256, layout))]
    inputs = [a, b, a_tiles, b_tiles]
    scratch = [plgpu.SMEM.like(x[0]) for x in inputs], scales, plgpu.TMEM((rows, 2 * width), np.float32)

    @launch(floats(2, rows, 2 * width), *scratch, plgpu.ClusterBarrier(collective_axes=("x",)), DONE, cluster={"x": 2})
    def run(sources, out_ref, tiles, scales, acc, staged, done):
        block = lax.axis_index("x")
        stage([ref.at[block] for ref in sources], tiles)
        plgpu.barrier_arrive_and_wait(staged)
        for tile, tensor in zip(tiles[2:], scales, strict=True):
            plgpu.async_copy_scales_to_tmem(tile, tensor, "x")
        options = {"a_scale": scales[0], "b_scale": scales[1], "accumulate": False, "collective_axis": "x"}
        plgpu.tcgen05_mma(acc, *tiles[:2], done, **options)
        plgpu.barrier_wait(done)
        out_ref[block] = plgpu.async_load_tmem(acc)

    def factors(tiles, r, is_split=False):
        r, c = r[:, None], np.arange(depth) // (depth // groups)
        band, lane = (0, 32 * (r // 128) + r % 32) if is_split else (r // 128, r % 32)
        return wide(tiles)[:, band, c // 4, lane, 4 * (r % 128 // 32) + c % 4]

    j = np.arange(2 * width)
    of_b = factors(b_tiles, 128 * (j // width) + j % width if is_split else j, is_split)
    expected = (wide(a) * factors(a_tiles, np.arange(rows))) @ (np.hstack(wide(b)) * of_b.swapaxes(1, 2))
    np.testing.assert_array_equal(run(inputs), expected)


def places(rows, depth):
    order = np.argsort(np.random.default_rng(0).random((rows, depth // 4, 4)))
    return np.sort(order[..., :2])


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_the_order_of_sparse_metadata(dtype):
    meta = places(256, 256)
    i, j = np.indices((256, 128))
    if dtype == np.float16:
        i, j = i & ~8 | j & 8, j & ~8 | i & 8
    tiles = np.asarray(plgpu.format_tcgen05_sparse_metadata(meta.astype(jnp.uint2), dtype)).astype(int)
    np.testing.assert_array_equal(tiles[i // 128, j // 64, i % 128, j % 64], meta.reshape(256, 128))


@pytest.mark.parametrize(("backend", "dtype"), [("interpreter", np.int8), ("cpu", np.float16)], indirect=["backend"])
def test_a_sparse_product(backend, dtype):
    a, b, meta = small(128, 128, dtype=dtype), small(256, 8, dtype=dtype), places(128, 256)
    inputs = [a, b, plgpu.format_tcgen05_sparse_metadata(meta.astype(jnp.uint2), dtype)]
    sums = jax.ShapeDtypeStruct((128, 8), np.int32 if dtype == np.int8 else np.float32)
    in_tensor = plgpu.TMEM(a.shape, jnp.uint2, layout=plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT)

    @launch(sums, list(map(plgpu.SMEM.like, inputs)), in_tensor, plgpu.TMEM.like(sums), DONE)
    def run(sources, out_ref, tiles, metadata, acc, done):
        stage(sources, tiles)
        plgpu.async_copy_sparse_metadata_to_tmem(tiles[2], metadata)
        plgpu.tcgen05_mma(acc, *tiles[:2], a_sparse_metadata=metadata, accumulate=False)
        plgpu.tcgen05_commit_arrive(done, predicate=True)
        plgpu.barrier_wait(done)
        out_ref[...] = plgpu.async_load_tmem(acc)

    dense = np.zeros((128, 64, 4))
    np.put_along_axis(dense, meta, a.reshape(meta.shape), -1)
    np.testing.assert_array_equal(run(inputs), dense.reshape(128, 256) @ wide(b))


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda tile, acc, plain: plgpu.tcgen05_mma(tile, tile, tile), "needs a Ref in TMEM"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, acc), "needs a Ref in SMEM"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile.at[0]), "takes matrices"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile, collective_axis="x"), "shapes of tcgen05_mma"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile, plain), "does not order the tensor core"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile, a_scale=acc), "only one of its scales"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile, a_scale=acc, b_scale=acc), "a_scale .* wrong"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile.at[:, :4], tile, a_sparse_metadata=acc), "match a"),
        (lambda tile, acc, plain: plgpu.tcgen05_mma(acc, tile, tile, accumulate=tile[0] > 0), "must be a scalar"),
        (lambda tile, acc, plain: plgpu.async_copy_smem_to_tmem(tile, acc, "x"), "does not pair the blocks"),
        (lambda tile, acc, plain: plgpu.async_copy_scales_to_tmem(tile, acc), "do not match"),
        (lambda tile, acc, plain: plgpu.async_load_tmem(acc, reduce="sum"), "cannot reduce"),
        (lambda tile, acc, plain: plgpu.format_tcgen05_sparse_metadata(tile[...], np.int8), "wrong type"),
    ],
)
def test_mistakes_name_their_line(use, text):
    scratch = plgpu.SMEM((8, 8), np.float32), plgpu.TMEM((8, 8), np.float32), plgpu.Barrier()
    with pytest.raises(ValueError, match=rf"(?s){text}.*test_gpu_tensor_memory.py.*Fix: "):
        launch((), *scratch, cluster={"x": 3})(use)()


def test_sparse_operands_have_8_or_16_bits():
    with pytest.raises(NotImplementedError, match="sparse product of float32"):
        plgpu.format_tcgen05_sparse_metadata(places(128, 128).astype(jnp.uint2), np.float32)
