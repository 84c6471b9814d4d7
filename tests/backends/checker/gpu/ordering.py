"""Mistakes with threads, barriers, semaphores and scopes: rules 1, 8, 9 and 12."""

import jax.numpy as jnp
import numpy as np
from backends.checker.gpu.cases import EVERYONE, ONE, PAIR, TILE, TWO, X, fetch, fill, mistake, tolerated
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.mosaic_gpu import barrier_arrive, barrier_wait

SEMAPHORE = plgpu.SemaphoreType.REGULAR

# Rule 1.


@mistake(r"thread \d .*tile\[0:8, 0:8\], which thread \d.*barrier_arrive", X[0], threads=2, tile=TILE, ready=ONE)
def threads_race(x, out, case, tile, ready):
    @case.role(0)
    def _():
        tile[...] = x[0]  # here
        barrier_arrive(ready)

    @case.role(1)
    def _():
        case.mend(barrier_wait, ready)
        out[...] = tile[...]  # here


@mistake(r"warp 2 of thread 0 reads.*which warp 1 of thread 0 writes", X[0], tile=TILE, ready=ONE)
def warps_race(x, out, case, tile, ready):
    @plgpu.warp_map
    def _(warp):
        @pl.when(warp == 1)
        def _():
            tile[...] = x[0]  # here
            barrier_arrive(ready)

        @pl.when(warp == 2)
        def _():
            case.mend(barrier_wait, ready)
            out[...] = tile[...]  # here


@mistake(r"thread 0 of block \d.*thread 0 of block \d.*ClusterBarrier", X[1], blocks=2, everyone=EVERYONE)
def blocks_race(x, out, case, everyone):
    @case.role(0, "block")
    def _():
        out[...] = x[0]  # here

    case.mend(plgpu.barrier_arrive_and_wait, everyone)

    @case.role(1, "block")
    def _():
        out[...] = x[1]  # here


@mistake(r"grid point \(\d,\) .*which thread 0 of grid point \(\d,\) writes.*its own elements", X, grid=2)
def grid_points_race(x, out, case):
    n = case.index("point")
    out[0 if case.bug else n] = x[n]  # here


@mistake(r"atomically updates", X[0] + X[1], threads=2, ready=ONE)
def atomic_beside_a_plain_write(x, out, case, ready):
    @case.role(0)
    def _():
        out[...] = jnp.zeros(out.shape)  # here
        barrier_arrive(ready)

    case.mend(barrier_wait, ready)
    plgpu.atomic_add(out, x[case.index()])  # here


@mistake(
    r"thread \d (reads|writes) tile",
    np.stack([X[0]] * 3),
    threads=4,
    tile=TILE,
    full=ONE,
    free=plgpu.Barrier(num_barriers=3),
)
def one_reader_of_three_is_not_awaited(x, out, case, tile, full, free):
    n = case.index()

    @pl.when(n < 3)
    def _():
        barrier_wait(full)
        out[n] = tile[...]  # here
        barrier_arrive(free.at[n])

    @case.role(3)
    def _():
        tile[...] = x[0]
        barrier_arrive(full)
        barrier_wait(free.at[0])
        case.mend(barrier_wait, free.at[1])
        barrier_wait(free.at[2])
        tile[...] = x[1]  # here


@mistake(r"A race: .*tiles\[0, ", X[0], threads=3, tiles=PAIR, ready=SEMAPHORE)
def another_signal_can_satisfy_the_wait(x, out, case, tiles, ready):
    n = case.index()

    @pl.when(n < 2)
    def _():
        tiles[n] = x[n]  # here
        pl.semaphore_signal(ready)

    @case.role(2)
    def _():
        pl.semaphore_wait(ready, 1 if case.bug else 2)
        out[...] = tiles[0]  # here


@mistake(r"A race: .*tiles\[1, ", X, threads=3, tiles=PAIR, ready=SEMAPHORE, first=ONE)
def either_waiter_can_take_the_first_signal(x, out, case, tiles, ready, first):
    n = case.index()

    @case.role(2)
    def _():
        for k in range(2):
            tiles[k] = x[k]  # here
            pl.semaphore_signal(ready)

    @pl.when(n < 2)
    def _():
        case.role(1)(lambda: case.mend(barrier_wait, first))
        pl.semaphore_wait(ready)
        case.role(0)(lambda: barrier_arrive(first))
        out[n] = tiles[n]  # here


@mistake(r"grid point.*semaphore", 2 * X[0], grid=2)
def blocks_skip_a_global_semaphore(x, out, case):
    stored = pl.get_global(SEMAPHORE)

    @case.role(1, "point")
    def _():
        out[...] = x[0]  # here
        pl.semaphore_signal(stored)

    @case.role(0, "point")
    def _():
        case.mend(pl.semaphore_wait, stored)
        out[...] += x[0]  # here


@mistake(r"A race: .*tile", X[0], threads=2, tile=TILE, ready=ONE)
def a_failed_test_is_no_wait(x, out, case, tile, ready):
    @case.role(0)
    def _():
        tile[...] = x[0]  # here
        barrier_arrive(ready)

    @case.role(1)
    def _():
        if case.bug:
            plgpu.barrier_test(ready)
        else:
            lax.while_loop(jnp.logical_not, lambda _: plgpu.barrier_test(ready), False)
        out[...] = tile[...]  # here


@tolerated(3 * X[0], threads=3, lock=SEMAPHORE)
def a_semaphore_as_a_lock(x, out, case, lock):
    @case.role(0)
    def _():
        out[...] = jnp.zeros(out.shape)
        pl.semaphore_signal(lock)

    pl.semaphore_wait(lock)
    out[...] += x[0]
    pl.semaphore_signal(lock)


@tolerated(X[0], threads=2, tile=TILE, ready=SEMAPHORE)
def polling_a_semaphore(x, out, case, tile, ready):
    @case.role(1)
    def _():
        tile[...] = x[0]
        pl.semaphore_signal(ready)

    @case.role(0)
    def _():
        lax.while_loop(lambda count: count == 0, lambda _: pl.semaphore_read(ready), 0)
        out[...] = tile[...]


@tolerated(X[0], threads=3, tile=TILE, ready=SEMAPHORE, full=ONE)
def either_signal_will_do(x, out, case, tile, ready, full):
    @case.role(0)
    def _():
        tile[...] = x[0]
        barrier_arrive(full)

    @pl.when(case.index() < 2)
    def _():
        barrier_wait(full)
        pl.semaphore_signal(ready)

    @case.role(2)
    def _():
        pl.semaphore_wait(ready)
        out[...] = tile[...]


@tolerated(X[0] + 1, tile=TILE)
def the_ends_of_warp_map_order(x, out, case, tile):
    tile[...] = x[0]

    @plgpu.warp_map
    def _(warp):
        tile[pl.ds(2 * warp, 2)] += 1

    out[...] = tile[...]


@tolerated(X[::-1], threads=2, tiles=PAIR)
def the_entry_of_a_scope_orders(x, out, case, tiles):
    n = case.index()
    tiles[n] = x[n]
    pl.run_scoped(lambda _: out.at[n].set(tiles[1 - n]), TILE, collective_axes="thread")


# Rule 8.

OVERRUN = r"overrun: phase 1 of full\S* can complete before %s waits for phase 0.*second barrier"


@mistake(OVERRUN % r"thread \d", X, threads=2, tiles=PAIR, full=ONE, free=ONE)
def producer_runs_ahead(x, out, case, tiles, full, free):
    @case.role(0)
    def _():
        tiles[0] = x[0]
        barrier_arrive(full)
        case.mend(barrier_wait, free)
        tiles[1] = x[1]
        barrier_arrive(full)  # here

    @case.role(1)
    def _():
        barrier_wait(full)  # here
        barrier_arrive(free)
        barrier_wait(full)
        out[...] = tiles[...]


@mistake(OVERRUN % r"thread \d", X[0], threads=2, full=ONE, other=ONE, turn=ONE)
def threads_take_turns_to_wait(x, out, case, full, other, turn):
    second = full if case.bug else other

    @case.role(0)
    def _():
        plgpu.barrier_arrive_and_wait(full)
        barrier_arrive(second)  # here
        barrier_arrive(turn)

    @case.role(1)
    def _():
        barrier_wait(turn)
        barrier_wait(second)  # here
        out[...] = x[0]


@mistake(OVERRUN % "thread 0", X[0], full=ONE)
def one_warp_waits_for_the_thread(x, out, case, full):
    barrier_arrive(full)
    plgpu.warp_map(lambda warp: pl.when((warp == 0) | (not case.bug))(lambda: barrier_wait(full)))
    barrier_arrive(full)  # here
    barrier_wait(full)  # here
    out[...] = x[0]


@tolerated(X[0], threads=2, full=ONE, free=ONE)
def a_thread_stops_waiting_for_good(x, out, case, full, free):
    @case.role(0)
    def _():
        barrier_wait(full)
        barrier_arrive(free)

    @case.role(1)
    def _():
        plgpu.barrier_arrive_and_wait(full)
        barrier_wait(free)
        pl.loop(0, 3)(lambda _: plgpu.barrier_arrive_and_wait(full))
        out[...] = x[0]


# Rule 9.


def scoped(body, *types):
    pl.run_scoped(body, *types, collective_axes="thread")


@mistake(r"thread 0 allocates again.*phase 0 of pair\S* with 1 of 2 arrivals", X[0], threads=2)
def scope_leaves_part_of_a_phase(x, out, case):
    def first(pair):
        pl.when((case.index() == 0) | (not case.bug))(lambda: barrier_arrive(pair))  # here
        case.mend(barrier_wait, pair)

    scoped(first, TWO)
    scoped(lambda tile: case.role(0)(lambda: out.set(x[0])), TILE)


@mistake(r"allocates again.*phase 0 of done\S* unawaited.*barrier_wait", X, threads=2)
def scope_in_a_loop_leaves_a_phase(x, out, case):
    def step(n, done):
        @case.role(1)
        def _():
            out[n] = x[n]
            barrier_arrive(done)  # here

        case.role(0)(lambda: case.mend(barrier_wait, done))

    pl.loop(0, 2)(lambda n: scoped(lambda done: step(n, done), ONE))


@mistake(r"allocates again.*tile in use by the copy_smem_to_gmem of thread 0.*wait_smem_to_gmem", X)
def scope_leaves_a_copy_running(x, out, case):
    def step(n, tile):
        fill(tile, x[n])
        plgpu.copy_smem_to_gmem(tile, out.at[n])  # here
        case.mend(plgpu.wait_smem_to_gmem, 0, wait_read_only=True)

    pl.loop(0, 2)(lambda n: scoped(lambda tile: step(n, tile), TILE))


@mistake(r"allocates again.*tile in use by the copy_smem_to_gmem of thread \d", X[0], threads=2)
def pipeline_follows_a_scope_that_left_a_copy(x, out, case):
    def first(tile):
        @case.role(1)
        def _():
            fill(tile, x[0])
            plgpu.copy_smem_to_gmem(tile, out)  # here
            case.mend(plgpu.wait_smem_to_gmem, 0)

    scoped(first, TILE)
    options = {"grid": (1,), "memory_registers": 40, "wg_axis": "thread", "num_compute_wgs": 1}
    plgpu.emit_pipeline_warp_specialized(lambda *_: None, in_specs=[plgpu.BlockSpec()], **options)(x)  # here


@tolerated(X, threads=2)
def a_copy_is_awaited_between_scopes(x, out, case):
    def step(n, tile):
        @case.role(1)
        def _():
            fill(tile, x[n])
            plgpu.copy_smem_to_gmem(tile, out.at[n])

    for n in range(2):
        scoped(lambda tile, n=n: step(n, tile), TILE)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@tolerated(X[0])
def the_kernel_ends_with_phases_and_stores_left(x, out, case):
    def last(tile, full, pair):
        fetch(x.at[0], tile, full)
        barrier_arrive(full)
        barrier_arrive(pair)
        plgpu.copy_smem_to_gmem(tile, out)

    scoped(last, TILE, ONE, TWO)


# Rule 12.


@mistake(
    r"(?=.*thread \d waits for phase 1 of first\S*, which has 0 of 1 arrivals)"
    r"(?=.*thread \d waits for phase 0 of second\S*, which has 1 of 2 arrivals)Deadlock",
    X[0],
    threads=2,
    first=ONE,
    second=TWO,
)
def threads_wait_for_each_other(x, out, case, first, second):
    @case.role(0)
    def _():
        plgpu.barrier_arrive_and_wait(first)
        case.mend(barrier_arrive, second)
        barrier_wait(first)  # here
        out[...] = x[0]

    @case.role(1)
    def _():
        barrier_arrive(second)
        barrier_wait(second)  # here
        barrier_arrive(first)


@mistake(r"Deadlock.*grid point \(\d,\) waits for a count of 2 on .*, which holds 1", X, grid=2)
def a_signal_never_comes(x, out, case):
    done, n = pl.get_global(SEMAPHORE), case.index("point")
    pl.when((n == 0) | (not case.bug))(lambda: pl.semaphore_signal(done))
    pl.semaphore_wait(done, 2, decrement=False)  # here
    out[n] = x[n]


@mistake(r"Deadlock.*warp 0 of thread 0 polls in a loop for phase 0 of pair\S*, which has 1 of 2", X[0], pair=TWO)
def a_poll_never_succeeds(x, out, case, pair):
    @plgpu.warp_map
    def _(warp):
        @pl.when(warp == 0)
        def _():
            lax.while_loop(jnp.logical_not, lambda _: plgpu.barrier_test(pair), False)  # here

        pl.when(warp >= (3 if case.bug else 2))(lambda: barrier_arrive(pair))

    out[...] = x[0]


@tolerated(np.int32(50), never=ONE)
def a_poll_gives_up(x, out, case, never):
    def poll(state):
        return plgpu.barrier_test(never), state[1] + 1

    out[...] = lax.while_loop(lambda state: ~state[0] & (state[1] < 50), poll, (False, 0))[1]
