"""The tiles, warps and stages that a GPU is given."""

import math

import pytest
from support.tiled_kernels import (
    BF16,
    F32,
    assert_same_results,
    attention,
    block,
    build,
    find,
    largest_tile,
    matmul,
    trips,
)

from tilax.backends.cuda.device import describe
from tilax.backends.cuda.epilogues import halve_epilogues
from tilax.backends.cuda.tiling import tilings
from tilax.ir import Order, dtypes, ops
from tilax.passes.target import Target

GPU = Target(can_stop=False)


def best(kernel, capability=90):
    return next(tilings(kernel, GPU, describe(capability)))


def dots(kernel):
    return [(*dot.result.shape, dot.lhs.shape[-1]) for dot in find(kernel, ops.Dot)]


@pytest.mark.parametrize("variant", [{}, {"transposed": True}, {"epilogue": True}, {"blocks": (512, 512, 4096)}])
def test_a_tpu_matmul_takes_the_tiles_of_a_gpu(variant):
    tiling = best(matmul(4096, 4096, 4096, **variant))
    assert (dots(tiling.kernel), tiling.num_warps, tiling.num_stages) == ([(128, 256, 64)], 8, 4)
    (loop,) = [op for op in find(tiling.kernel, ops.For) if op.order is Order.SEQUENTIAL]
    assert (loop.upper - loop.lower).constant == 64
    assert {type(op) for op in loop.body.ops} <= {ops.Load, ops.Reindex, ops.Dot}


@pytest.mark.parametrize("capability, shared_kib", [(80, 163), (86, 99), (90, 227)])
@pytest.mark.parametrize("dtype", [BF16, F32, dtypes.INT8])
def test_every_choice_fits_shared_memory_and_each_is_smaller(capability, shared_kib, dtype):
    used = []
    for tiling in tilings(matmul(4096, 4096, 4096, dtype=dtype), GPU, describe(capability)):
        ((m, n, k),) = dots(tiling.kernel)
        used.append(((m + n) * k * dtype.itemsize * tiling.num_stages, m * n))
    assert len(used) > 2 and used == sorted(set(used), reverse=True) and used[0][0] <= shared_kib * 1024


def test_every_choice_computes_the_same():
    kernel = matmul(300, 500, 520, dtype=F32, transposed=True, epilogue=True)
    for tiling in tilings(kernel, GPU, describe(90)):
        assert_same_results(kernel, tiling.kernel)


@pytest.mark.parametrize("n", [256, 200])
def test_an_epilogue_in_halves_computes_the_same(n):
    kernel = matmul(30, 16, n, (32, 256, 16), F32, epilogue=True)
    halved = halve_epilogues(kernel, 32 * 256)
    assert [store.window.shape for store in find(halved, ops.Store)] == [(32, 128)] * 2
    assert_same_results(kernel, halved)


def test_a_small_grid_is_cut_to_fill_the_device():
    assert math.prod(trips(best(matmul(1024, 4096, 1024)).kernel, Order.PARALLEL)) == 128


def test_blocks_that_suit_a_gpu_are_kept():
    assert dots(best(matmul(4096, 4096, 4096, (128, 128, 64))).kernel) == [(128, 128, 64)]


def test_tpu_attention_becomes_one_loop_in_registers():
    tiling = best(attention(32768, 512, 128, BF16))
    assert dots(tiling.kernel) == [(128, 128, 128)] * 2
    assert trips(tiling.kernel, Order.SEQUENTIAL) == [256]
    assert not find(tiling.kernel, ops.Allocate)


def test_elementwise_blocks_become_small_programs_of_whole_rows():
    def body(b, i, x, out):
        b.store(out, block(out, (256, 1024), i, 0), b.apply("exp", b.load(x, block(x, (256, 1024), i, 0))))

    tiling = best(build(body, [((4096, 1024), F32)], [((4096, 1024), F32)], (16,)))
    assert [store.window.shape for store in find(tiling.kernel, ops.Store)] == [(4, 1024)]


def test_a_huge_tile_with_no_free_dimension_still_fits():
    def body(b, x, out):
        b.store(out, None, b.cumulative("add", b.cumulative("max", b.load(x), 0), 1))

    kernel = build(body, [((600, 2000), F32)], [((600, 2000), F32)])
    tiling = best(kernel)
    assert largest_tile(tiling.kernel) <= 2**15
    assert_same_results(kernel, tiling.kernel)


def test_a_wide_deep_dot_that_is_reduced_is_cut_across_its_columns():
    def body(b, i, x, y, out):
        product = b.dot(b.load(x, block(x, (256, 2048), i, 0)), b.load(y), F32)
        b.store(out, block(out, (256, 1), i, 0), b.reduce("max", product, [1]))

    tiling = best(build(body, [((8192, 2048), BF16), ((2048, 1000), BF16)], [((8192, 1), F32)], (32,)))
    assert dots(tiling.kernel) == [(64, 256, 64)]
    assert not find(tiling.kernel, ops.Allocate)


def test_chunks_divide_a_block_that_is_no_power_of_two():
    assert dots(best(matmul(3840, 1024, 3840, (384, 384, 64))).kernel) == [(128, 128, 64)]
