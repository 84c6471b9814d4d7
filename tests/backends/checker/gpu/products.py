"""Mistakes with the tensor cores and their memory: rules 5, 6 and 7, and their parts of rules 3, 10 and 13."""

import jax.numpy as jnp
import numpy as np
from backends.checker.gpu.cases import EVERYONE, ONE, ORDERED, PAIR, SQUARES, TENSOR, TILE, X, fill, mistake, tolerated
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.language.gpu.notes import fence
from tilax.mosaic_gpu import async_load_tmem, async_store_tmem, barrier_arrive, barrier_wait, tcgen05_mma, wgmma

ACC = plgpu.ACC((8, 8))

# Rule 5.


@mistake(r"wgmma of thread 0 reads tile.*No commit_smem", SQUARES[0], tile=TILE)
def operand_is_not_committed(x, out, case, tile):
    def multiply(acc):
        tile[...] = x[0]  # here
        case.mend(plgpu.commit_smem)
        wgmma(acc, tile, tile)  # here
        out[...] = acc[...]

    pl.run_scoped(multiply, ACC)


@mistake(r"writes tiles\[1, .*the wgmma of thread 0 reads.*wgmma_wait\(0\)", SQUARES.sum(0), tiles=PAIR)
def operand_of_wgmma_is_overwritten(x, out, case, tiles):
    def multiply(acc):
        fill(tiles, x[...])
        wgmma(acc, tiles.at[0], tiles.at[0])
        wgmma(acc, tiles.at[1], tiles.at[1])  # here
        tiles[0] = x[1]  # The second call has awaited the first.
        case.mend(plgpu.wgmma_wait, 0)
        tiles[1] = x[0]  # here
        out[...] = acc[...]

    pl.run_scoped(multiply, ACC)


@mistake(r"copy_gmem_to_smem of thread 0 writes tile.*wgmma of thread 0 reads.*delay_release=1", SQUARES.sum(0))
def pipeline_releases_a_running_operand(x, out, case):
    def multiply(acc):
        def step(_, tile):
            wgmma(acc, tile, tile)  # here

        spec = plgpu.BlockSpec((None, 8, 8), lambda n: (n, 0, 0), delay_release=0 if case.bug else 1)
        plgpu.emit_pipeline(step, grid=(2,), in_specs=[spec], max_concurrent_steps=2)(x)
        out[...] = acc[...]

    pl.run_scoped(multiply, ACC)


@mistake(r"wgmma of thread 0.*frees the operand", 2 * SQUARES.sum(0), threads=2)
def pipeline_frees_a_block_too_early(x, out, case):
    def step(_, tile, consumed, acc):
        wgmma(acc, tile, tile)  # here
        case.mend(plgpu.wgmma_wait, 0)
        barrier_arrive(consumed)
        return acc

    plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(4,),
        in_specs=[plgpu.BlockSpec((None, 8, 8), lambda n: (n % 2, 0, 0))],
        memory_registers=40,
        wg_axis="thread",
        num_compute_wgs=1,
        manual_consumed_barriers=True,
        compute_context=lambda steps: pl.run_scoped(lambda acc: out.set(steps(acc)[...]), ACC),
    )(x)


@mistake(r"thread 0 reads .*which the wgmma of thread 0 writes.*wgmma_wait", SQUARES[0] + X[1], tile=TILE)
def accumulator_is_loaded_early(x, out, case, tile):
    def multiply(acc):
        fill(tile, x[0])
        wgmma(acc, tile, tile)  # here
        out[...] = plgpu.wgmma_accumulator_load(acc, wait_n=int(case.bug))  # here

    pl.run_state(multiply)(plgpu.ACC.init(x[1]))


# Rule 6.

UNAWAITED = r"which the tcgen05_mma of thread 0 %s and may not have finished.*tcgen05_commit_arrive"
SCRATCH = {"tiles": PAIR, "total": TENSOR, "done": ORDERED}


@mistake(UNAWAITED % "writes", SQUARES[0], **SCRATCH)
def result_is_loaded_early(x, out, case, tiles, total, done):
    fill(tiles, x[...])
    tcgen05_mma(total, tiles.at[0], tiles.at[0], done, accumulate=False)  # here
    case.mend(barrier_wait, done)
    out[...] = async_load_tmem(total)  # here


@mistake(UNAWAITED % "reads", X[0], **SCRATCH)
def arrival_precedes_the_product(x, out, case, tiles, total, done):
    fill(tiles, x[...])
    pl.when(case.bug)(lambda: plgpu.tcgen05_commit_arrive(done))
    tcgen05_mma(total, tiles.at[0], tiles.at[0], accumulate=False)  # here
    case.mend(plgpu.tcgen05_commit_arrive, done)
    barrier_wait(done)
    tiles[0] = x[1]  # here
    out[...] = x[0]


@mistake(r"writes tiles\[1, .*" + UNAWAITED % "reads", X[0], **SCRATCH)
def only_the_left_operand_is_released(x, out, case, tiles, total, done):
    fill(tiles, x[...])
    tcgen05_mma(total, tiles.at[0], tiles.at[1], accumulate=False)  # here
    plgpu.tcgen05_commit_arrive(done, commit_a_read_only=True)
    barrier_wait(done)
    tiles[int(case.bug)] = x[1]  # here
    out[...] = x[0]


@tolerated(SQUARES[0] + X[1] @ X[0], left=TENSOR, **SCRATCH)
def a_product_follows_its_issuers_work(x, out, case, tiles, total, left, done):
    fill(tiles, x[...])
    tcgen05_mma(total, tiles.at[1], tiles.at[1], accumulate=False)
    tcgen05_mma(total, tiles.at[0], tiles.at[0], accumulate=case.index() > 0)
    plgpu.async_copy_smem_to_tmem(tiles.at[1], left)
    tcgen05_mma(total, left, tiles.at[0], done)
    barrier_wait(done)
    out[...] = async_load_tmem(total)


@mistake(r"Fresh TMEM reaches.*accumulate=False", SQUARES[0], **SCRATCH)
def first_product_accumulates(x, out, case, tiles, total, done):
    fill(tiles, x[...])
    tcgen05_mma(total, tiles.at[0], tiles.at[0], done, accumulate=case.index() < int(case.bug))  # here
    barrier_wait(done)
    out[...] = async_load_tmem(total)  # here


@mistake(
    r"(?=.*tcgen05_mma of thread 0 of block 0)(?=.*thread 0 of block 1).*ClusterBarrier",
    X @ np.hstack(X),
    blocks=2,
    tile=TILE,
    total=plgpu.TMEM((8, 16), X.dtype, collective=True),
    done=ORDERED,
    everyone=EVERYONE,
)
def collective_product_does_not_await_its_neighbour(x, out, case, tile, total, done, everyone):
    own = lax.axis_index("block")
    tile[...] = x[own]  # here
    plgpu.commit_smem()
    case.mend(plgpu.barrier_arrive_and_wait, everyone)
    tcgen05_mma(total, tile, tile, done, accumulate=False, collective_axis="block")  # here
    barrier_wait(done)
    out[own] = async_load_tmem(total)


# Rule 7.


@mistake(r"async_load_tmem of thread 0 reads.*async_store_tmem.*commit_tmem", X[0], tensor=TENSOR)
def store_is_not_committed(x, out, case, tensor):
    async_store_tmem(tensor, x[0])  # here
    case.mend(plgpu.commit_tmem)
    out[...] = async_load_tmem(tensor)  # here


@mistake(r"async_store_tmem of thread 0 writes.*async_load_tmem.*wait_load_tmem", X[0], tensor=TENSOR)
def load_is_overwritten(x, out, case, tensor):
    async_store_tmem(tensor, x[0])
    plgpu.commit_tmem()
    out[...] = async_load_tmem(tensor)  # here
    case.mend(plgpu.wait_load_tmem)
    async_store_tmem(tensor, jnp.zeros(tensor.shape))  # here


@mistake(r"lacks orders_tensor_core", X[0], threads=2, tensor=TENSOR, plain=ONE, ordered=ORDERED)
def plain_barrier_passes_tmem(x, out, case, tensor, plain, ordered):
    ready = plain if case.bug else ordered

    @case.role(0)
    def _():
        async_store_tmem(tensor, x[0])  # here
        plgpu.commit_tmem()
        barrier_arrive(ready)

    @case.role(1)
    def _():
        barrier_wait(ready)
        out[...] = async_load_tmem(tensor)  # here


@mistake(r"lacks orders_tensor_core", X[0], threads=2, tensor=TENSOR, ready=ONE)
def a_librarys_own_fence_comes_too_early(x, out, case, tensor, ready):
    @case.role(0)
    def _():
        async_store_tmem(tensor, x[0])  # here
        fence("order_tensor_core")
        plgpu.commit_tmem()
        case.mend(lambda: fence("order_tensor_core"))
        barrier_arrive(ready)

    @case.role(1)
    def _():
        barrier_wait(ready)
        out[...] = async_load_tmem(tensor)  # here


@mistake(r"stale group of a RefUnion reaches", X[0], union=plgpu.RefUnion(plgpu.TMEM((8, 16), X.dtype), TENSOR))
def stale_columns_reach_an_output(x, out, case, union):
    wide, narrow = union
    kept = wide.at[:, pl.ds(4 if case.bug else 8, 8)]
    async_store_tmem(kept, x[0])
    async_store_tmem(narrow, x[1])  # here
    plgpu.commit_tmem()
    out[...] = async_load_tmem(kept)  # here
