"""Mistakes with copies, clusters and undefined memory: rules 2, 3, 4, 10, 11, 13 and 14."""

import jax.numpy as jnp
import numpy as np
from backends.checker.gpu.cases import EVERYONE, ONE, PAIR, TILE, TWO, X, fetch, fill, mistake, tolerated
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.mosaic_gpu import barrier_arrive, barrier_wait, copy_gmem_to_smem, copy_smem_to_gmem, wait_smem_to_gmem

# Rule 2.


@mistake(r"thread 0 reads tile.*copy_gmem_to_smem.*phase 0 of full.*barrier_wait", X[0], tile=TILE, full=ONE)
def target_is_read_early(x, out, case, tile, full):
    copy_gmem_to_smem(x.at[0], tile, full)  # here
    case.mend(barrier_wait, full)
    out[...] = tile[...]  # here


@mistake(
    r"copy_gmem_to_smem of thread \d writes tile.*phase 0 of full.*barrier_wait", X[0], threads=2, tile=TILE, full=ONE
)
def another_thread_reads_the_target_early(x, out, case, tile, full):
    @case.role(0)
    def _():
        copy_gmem_to_smem(x.at[0], tile, full)  # here

    @case.role(1)
    def _():
        case.mend(barrier_wait, full)
        out[...] = tile[...]  # here


@mistake(r"thread 0 writes .*which the copy_gmem_to_smem of thread 0 reads", X[1], tile=TILE, full=ONE)
def source_of_a_fetch_is_written(x, out, case, tile, full):
    out[...] = x[0]
    copy_gmem_to_smem(out, tile, full)  # here
    case.mend(barrier_wait, full)
    out[...] = x[1]  # here


@mistake(r"tiles\[1, .*phase 1 of one\S* \(num_arrivals=1\)", X, tiles=PAIR, one=ONE, two=TWO)
def num_arrivals_is_too_small(x, out, case, tiles, one, two):
    full = one if case.bug else two
    copy_gmem_to_smem(x.at[0], tiles.at[0], full)
    copy_gmem_to_smem(x.at[1], tiles.at[1], full)  # here
    barrier_wait(full)
    out[...] = tiles[...]  # here


@mistake(
    r"tiles\[0, .*more arrivals can come.*Raise num_arrivals of two",
    X[0],
    tiles=PAIR,
    spare=TILE,
    two=TWO,
    three=plgpu.Barrier(num_arrivals=3),
)
def a_later_copy_can_complete_the_phase(x, out, case, tiles, spare, two, three):
    full = two if case.bug else three
    copy_gmem_to_smem(x.at[0], tiles.at[0], full)  # here
    copy_gmem_to_smem(x.at[1], tiles.at[1], full)
    copy_gmem_to_smem(x.at[1], spare, full)  # here
    barrier_wait(full)  # here
    out[...] = tiles[0]  # here


@mistake(r"tiles\[1, .*wait_gmem_to_smem\(n\)", X, tiles=PAIR)
def copy_without_a_barrier_is_not_awaited(x, out, case, tiles):
    copy_gmem_to_smem(x.at[0], tiles.at[0])
    copy_gmem_to_smem(x.at[1], tiles.at[1])  # here
    plgpu.wait_gmem_to_smem(1)
    out[0] = tiles[0]
    case.mend(plgpu.wait_gmem_to_smem, 0)
    out[1] = tiles[1]  # here


@mistake(r"async_store_smem of thread 0 of block \d.*barrier_wait", X[::-1], blocks=2, tile=TILE, full=ONE)
def store_from_another_block_is_read_early(x, out, case, tile, full):
    own = lax.axis_index("block")
    plgpu.async_store_smem(x[own], tile, full, cluster_idx=1 - own, cluster_dim="block")  # here
    case.mend(barrier_wait, full)
    out[own] = tile[...]  # here


@tolerated(X, tile=TILE, full=ONE)
def a_read_needs_no_commit_before_a_copy_over_it(x, out, case, tile, full):
    for n in range(2):
        fetch(x.at[n], tile, full)
        out[n] = tile[...]


# Rule 3.


@mistake(r"copy_smem_to_gmem of thread 0 reads tile.*No commit_smem", X[0], tile=TILE)
def write_is_not_committed(x, out, case, tile):
    plgpu.commit_smem()
    tile[...] = x[0]  # here
    case.mend(plgpu.commit_smem)
    copy_smem_to_gmem(tile, out)  # here


@mistake(r"copy_gmem_to_smem of thread 0 writes tile.*No commit_smem", X[1], tile=TILE, full=ONE)
def write_is_not_committed_before_a_copy_over_it(x, out, case, tile, full):
    tile[...] = x[0]  # here
    case.mend(plgpu.commit_smem)
    copy_gmem_to_smem(x.at[1], tile, full)  # here
    barrier_wait(full)
    out[...] = tile[...]


@mistake(r"which thread \d writes.*No commit_smem", X[0], threads=2, tile=TILE, ready=ONE)
def write_is_committed_after_the_arrival(x, out, case, tile, ready):
    @case.role(0)
    def _():
        tile[...] = x[0]  # here
        case.mend(plgpu.commit_smem)
        barrier_arrive(ready)
        plgpu.commit_smem()

    @case.role(1)
    def _():
        barrier_wait(ready)
        copy_smem_to_gmem(tile, out)  # here


# Rule 4.


@mistake(r"thread 0 writes tiles\[0, .*copy_smem_to_gmem.*wait_smem_to_gmem\(n\)", X, tiles=PAIR)
def source_of_a_store_is_overwritten(x, out, case, tiles):
    fill(tiles, x[...])
    copy_smem_to_gmem(tiles.at[0], out.at[0])  # here
    copy_smem_to_gmem(tiles.at[1], out.at[1])
    wait_smem_to_gmem(2 if case.bug else 1, wait_read_only=True)
    tiles[0] = x[1]  # here


@mistake(r"awaited only with wait_read_only=True.*without wait_read_only", X[0] + 1, tile=TILE)
def target_of_a_store_is_read_early(x, out, case, tile):
    fill(tile, x[0])
    copy_smem_to_gmem(tile, out)  # here
    wait_smem_to_gmem(0, wait_read_only=case.bug)
    out[...] += 1  # here


@mistake(r"group is still open.*commit_smem_to_gmem_group", X[0], tile=TILE)
def open_group_is_not_awaited(x, out, case, tile):
    fill(tile, x[0])
    copy_smem_to_gmem(tile, out, commit_group=False)  # here
    case.mend(plgpu.commit_smem_to_gmem_group)
    wait_smem_to_gmem(0)
    tile[...] = x[1]  # here


@mistake(r"only the thread or warp that issued it", X[0], threads=2, tile=TILE, issued=ONE)
def another_thread_waits_for_the_store(x, out, case, tile, issued):
    @case.role(0)
    def _():
        fill(tile, x[0])
        copy_smem_to_gmem(tile, out)  # here
        case.mend(wait_smem_to_gmem, 0)
        barrier_arrive(issued)

    @case.role(1)
    def _():
        barrier_wait(issued)
        wait_smem_to_gmem(0)
        tile[...] = x[1]  # here


@tolerated(X[0] + X[1], threads=2, tiles=PAIR, cleared=ONE)
def reducing_stores_may_meet(x, out, case, tiles, cleared):
    @case.role(0)
    def _():
        out[...] = jnp.zeros(out.shape)
        barrier_arrive(cleared)

    n = case.index()
    barrier_wait(cleared)
    fill(tiles.at[n], x[n])
    copy_smem_to_gmem(tiles.at[n], out, reduction_op="add")


# Rule 10.

BOTH = np.stack([X[0], X[0]])


@mistake(r"collective copy with different sources", BOTH, blocks=2, tile=TILE, full=ONE)
def blocks_multicast_different_sources(x, out, case, tile, full):
    n = case.index("block")
    copy_gmem_to_smem(x.at[n if case.bug else 0], tile, full, collective_axes="block")  # here
    barrier_wait(full)
    out[n] = tile[...]


@mistake(r"collective copy to tile, and block \d never does", BOTH, blocks=2, tile=TILE, full=ONE)
def one_block_multicasts_alone(x, out, case, tile, full):
    n = case.index("block")

    @pl.when((n == 0) | (not case.bug))
    def _():
        copy_gmem_to_smem(x.at[0], tile, full, collective_axes="block")  # here
        barrier_wait(full)
        out[n] = tile[...]


@mistake(
    r"collective copy of .*overwrites tile in block \d.*ClusterBarrier",
    X,
    blocks=2,
    tile=TILE,
    full=ONE,
    everyone=EVERYONE,
)
def multicast_overwrites_a_neighbour(x, out, case, tile, full, everyone):
    @case.role(0, "block")
    def _():
        tile[...] = x[0]
        out[0] = tile[...]  # here
        plgpu.commit_smem()

    case.mend(plgpu.barrier_arrive_and_wait, everyone)
    copy_gmem_to_smem(x.at[1], tile, full, collective_axes="block")  # here
    barrier_wait(full)
    case.role(1, "block")(lambda: out.at[1].set(tile[...]))


# Rule 11.


@mistake(r"writes tile in the SMEM of block \d, which may have ended", X[0], blocks=2, tile=TILE, full=ONE)
def block_ends_during_a_multicast(x, out, case, tile, full):
    copy_gmem_to_smem(x.at[0], tile, full, collective_axes="block")  # here
    case.role(1, "block")(lambda: case.mend(barrier_wait, full))

    @case.role(0, "block")
    def _():
        barrier_wait(full)
        out[...] = tile[...]


@mistake(
    r"reads tile in the SMEM of block \d, which may have ended.*ClusterBarrier",
    X[0],
    blocks=2,
    tile=TILE,
    everyone=EVERYONE,
)
def neighbour_may_have_ended(x, out, case, tile, everyone):
    tile[...] = x[0]
    plgpu.barrier_arrive_and_wait(everyone)

    @case.role(0, "block")
    def _():
        out[...] = plgpu.cluster_ref(tile, {"block": 1 - lax.axis_index("block")})[...]  # here

    case.mend(plgpu.barrier_arrive_and_wait, everyone)


@mistake(r"leader.*block 1", X[0], blocks=2, led=plgpu.ClusterBarrier(collective_axes=("block",), leader_tracked=True))
def follower_waits_on_the_leaders_barrier(x, out, case, led):
    barrier_arrive(led)

    @pl.when(lax.axis_index("block") == int(case.bug))
    def _():
        barrier_wait(led)  # here
        out[...] = x[0]


@mistake(
    r"block 1 waits for phase 0 of full.*only the leader may wait",
    X[0],
    blocks=2,
    tile=TILE,
    full=ONE,
    everyone=EVERYONE,
)
def follower_waits_for_a_leader_tracked_copy(x, out, case, tile, full, everyone):
    copy_gmem_to_smem(x.at[0], tile, full, collective_axes="block", leader_tracked=plgpu.CopyPartition.REPLICATED)

    @pl.when(lax.axis_index("block") == int(case.bug))
    def _():
        barrier_wait(full)  # here
        out[...] = tile[...]

    plgpu.barrier_arrive_and_wait(everyone)


# Rule 13.


@mistake(r"Fresh SMEM reaches .*reads tile\[7, 0:8\]", X[0], tile=TILE)
def fresh_smem_reaches_an_output(x, out, case, tile):
    rows = 7 if case.bug else 8
    tile[:rows] = x[0, :rows]
    value = tile[...]  # here
    out[...] = value  # here


@mistake(r"Fresh SMEM reaches", X, threads=2)
def a_scope_in_a_loop_is_fresh_again(x, out, case):
    def step(n, tile):
        @case.role(1)
        def _():
            pl.when((n == 0) | (not case.bug))(lambda: tile.set(x[n]))
            out[n] = tile[...]  # here

    pl.loop(0, 2)(lambda n: pl.run_scoped(lambda tile: step(n, tile), TILE, collective_axes="thread"))


@mistake(r"stale group of a RefUnion reaches", X[0], union=plgpu.RefUnion([TILE, TILE], TILE))
def stale_group_reaches_an_output(x, out, case, union):
    (first, second), other = union
    kept = first if case.bug else second  # The second lies beyond the end of `other`.
    kept[...] = x[0]
    other[...] = x[1]  # here
    out[...] = kept[...]  # here


@mistake(r"copy_smem_to_gmem.*of the same RefUnion", X[0], union=plgpu.RefUnion(TILE, TILE))
def one_group_is_written_while_another_is_copied(x, out, case, union):
    first, second = union
    fill(first, x[0])
    copy_smem_to_gmem(first, out)  # here
    case.mend(wait_smem_to_gmem, 0, wait_read_only=True)
    second[...] = x[1]  # here


def overhanging(x, case):
    return x.at[0, pl.ds(4 + case.index(), 8)]


PADDED = np.pad(X[0, 4:], [(0, 4), (0, 0)])


@mistake(r"overhang of a copy reaches .*\[4:8, 0:8\].*ZEROS", PADDED, tile=TILE, full=ONE)
def undefined_overhang_reaches_an_output(x, out, case, tile, full):
    mode = plgpu.OOBFillMode.UNDEFINED if case.bug else plgpu.OOBFillMode.ZEROS
    copy_gmem_to_smem(overhanging(x, case), tile, full, oob_mode=mode)  # here
    barrier_wait(full)
    out[...] = tile[...]  # here


@mistake(r"Fresh SMEM reaches.*output block of a pipeline", X)
def output_block_is_read_before_it_is_written(x, out, case):
    def step(_, block, result):
        result[...] = block[...] + (result[...] if case.bug else 0)

    spec = plgpu.BlockSpec((None, 8, 8), lambda n: (n, 0, 0))
    plgpu.emit_pipeline(step, grid=(2,), in_specs=[spec], out_specs=[spec])(x, out)


# Rule 14.


@mistake(r"PROMISE_IN_BOUNDS.*thread 0", PADDED, tile=TILE, full=ONE)
def promised_copy_overhangs(x, out, case, tile, full):
    mode = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if case.bug else None
    copy_gmem_to_smem(overhanging(x, case), tile, full, oob_mode=mode)  # here
    barrier_wait(full)
    out[...] = tile[...]


@mistake(
    r"2 is not a multiple of 4.*thread 0",
    X[0, 4:],
    tile=plgpu.SMEM((4, 8), X.dtype, transforms=(plgpu.TilingTransform((4, 8)),)),
    full=ONE,
)
def copy_starts_inside_a_tile(x, out, case, tile, full):
    copy_gmem_to_smem(x.at[0, pl.ds((2 if case.bug else 4) + case.index(), 4)], tile, full)  # here
    barrier_wait(full)
    out[...] = tile[...]


@mistake(r"out of bounds.*thread \d of grid point \(\d,\)", X, grid=2)
def plain_access_is_out_of_bounds(x, out, case):
    n = case.index("point")
    out[n] = x[n + case.bug]  # here
