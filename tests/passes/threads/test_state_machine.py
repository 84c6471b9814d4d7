"""Threads that wait for each other take turns, and a deadlock is reported with each waiter."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, ints, launch, program_of
from support.schedules import scheduled, thread

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.backends.cuda.cores import threads_may_deadlock
from tilax.frontend import build_kernel
from tilax.passes.threads import state_machine

X = counting(4, 16)
ROW = plgpu.SMEM((16,), np.int32)
on_a_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


def test_values_loops_and_scratch_outlast_a_turn():
    """Two threads pass a row back and forth, in a `while` loop within a branch within a counted loop."""

    @launch(ints(2, 16), ROW, plgpu.Barrier(num_barriers=2), threads=2)
    def call(x, out, row, turns):
        t = lax.axis_index("thread")
        thread(1)(lambda: (row.set(x[0]), plgpu.barrier_arrive(turns.at[0]))[1])

        def exchange(state):
            left, a, b = state

            def with_scratch(kept):
                kept[...] = a * 2
                plgpu.barrier_wait(turns.at[t])
                row[...] += kept[...] + left
                seen = row[...]
                plgpu.barrier_arrive(turns.at[1 - t])
                return seen

            return left - 1, b, with_scratch(jax.new_ref(jnp.zeros(16, np.int32))) % 11

        def step(i, pair):
            return lax.cond(i > 0, lambda: lax.while_loop(lambda s: s[0] > 0, exchange, (i, *pair))[1:], lambda: pair)

        a, b = lax.fori_loop(0, x[0, 3], step, (x[1] + t, x[2]))
        out[t] = 100 * a + b

    row, pairs = X[0], [(X[1], X[2]), (X[1] + 1, X[2])]
    for left in (1, 2, 1, 3, 2, 1):
        for t, (a, b) in enumerate(pairs):
            row = row + 2 * a + left
            pairs[t] = b, row % 11
    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, [100 * a + b for a, b in pairs])
    assert "take_turns" in schedule.passes


@compiled_too
def test_each_block_waits_for_a_later_one(backend):
    @launch(ints(4, 16), grid={"g": 4})
    def call(x, out):
        g, done = lax.axis_index("g"), pl.get_global(plgpu.SemaphoreType.REGULAR((4,)))
        own = x[g] * x[g]
        pl.when(g < 3)(lambda: pl.semaphore_wait(done.at[g + 1]))
        out[g] = own + lax.cond(g < 3, lambda: out[g + 1], lambda: jnp.zeros(16, np.int32))
        pl.semaphore_signal(done.at[g])

    np.testing.assert_array_equal(call(X), np.cumsum((X * X)[::-1], 0)[::-1])


def waiting_for_each_other(*, is_data, is_mended=False):
    @launch(ints(16), plgpu.Barrier(), plgpu.Barrier(num_arrivals=3), threads=3)
    def call(x, out, first, second):
        @thread(0)
        def _():
            pl.when(x[0, 0] > 0 if is_data else True)(lambda: plgpu.barrier_arrive(second))
            plgpu.barrier_wait(first)  # One.
            plgpu.barrier_arrive(second)

        @thread(1)
        def _():
            plgpu.barrier_arrive(first, predicate=is_mended)
            plgpu.barrier_arrive(second)
            plgpu.barrier_wait(second)  # Other.
            plgpu.barrier_arrive(first, predicate=not is_mended)
            out[...] = x[0]

    return call


@compiled_too
@pytest.mark.parametrize("is_data", [False, True])
def test_a_deadlock_names_each_waiter(backend, is_data):
    with pytest.raises(Exception, match="Deadlock") as report:
        jax.block_until_ready(waiting_for_each_other(is_data=is_data)(X))
    waiters = re.findall(r"(?s)Here (.*?):\n.*?# (One|Other)\.", str(report.value))
    assert waiters == [
        ("thread 0 awaits phase 0 of first, which has 0 of its 1 arrivals", "One"),
        ("thread 1 awaits phase 0 of second, which has 2 of its 3 arrivals", "Other"),
    ]


@pytest.mark.parametrize(
    ("is_data", "is_mended", "checks"), [(False, True, False), (False, False, True), (True, True, True)]
)
def test_a_gpu_checks_for_a_deadlock_unless_there_can_be_none(is_data, is_mended, checks):
    kernel = build_kernel(program_of(waiting_for_each_other(is_data=is_data, is_mended=is_mended), X))
    assert threads_may_deadlock(kernel) == checks


@pytest.mark.parametrize("backend", ["triton-interpreter"], indirect=True)
def test_a_gpu_reports_a_deadlock(backend):
    with pytest.raises(Exception, match=r"(?s)Deadlock.*thread 1 awaits phase 0 of second, which has 2 of"):
        jax.block_until_ready(waiting_for_each_other(is_data=False)(X))


@on_a_cpu
def test_a_deadlock_names_waiters_that_do_not_wait_for_each_other(backend):
    @launch(ints(16), plgpu.Barrier(num_barriers=2), threads=2)
    def call(x, _out, never):
        plgpu.barrier_wait(never.at[lax.axis_index("thread")])

    with pytest.raises(Exception, match=r"(?s)Deadlock.*thread 0 awaits.*thread 1 awaits"):
        jax.block_until_ready(call(X))


@on_a_cpu
def test_a_deadlock_of_blocks_names_a_grid_point(backend):
    @launch(ints(16), grid={"g": 3})
    def call(x, _out):
        done = pl.get_global(plgpu.SemaphoreType.REGULAR)
        pl.semaphore_signal(done)
        pl.when(lax.axis_index("g") == 1)(lambda: pl.semaphore_wait(done, 4))

    with pytest.raises(Exception, match=r"(?s)Deadlock.*grid point \(1\) needs 4 on .*, which holds 3"):
        jax.block_until_ready(call(X))


@on_a_cpu
@pytest.mark.parametrize("arrives", [True, False])
def test_polling_ends_one_way_or_the_other(backend, arrives):
    @launch(ints(16), plgpu.Barrier(), threads=2)
    def call(x, out, ready):
        thread(1)(lambda: (out.set(x[0]), plgpu.barrier_arrive(ready, predicate=arrives))[1])

        @thread(0)
        def _():
            lax.while_loop(jnp.logical_not, lambda _: plgpu.barrier_test(ready), False)
            out[...] += 1

    if arrives:
        np.testing.assert_array_equal(call(X), X[0] + 1)
    else:
        with pytest.raises(Exception, match=r"(?s)Deadlock.*thread 0 polls in vain.*barrier_test"):
            jax.block_until_ready(call(X))


def test_a_counted_loop_may_poll_for_as_long_as_it_likes(monkeypatch):
    monkeypatch.setattr(state_machine, "MOST_IDLE_ROUNDS", 3)

    @launch(ints(), plgpu.Barrier())
    def call(x, out, never):
        out[...] = lax.fori_loop(0, 10, lambda _, n: n + 1 - plgpu.barrier_test(never), 0)

    assert scheduled(call, X).output == 10


@on_a_cpu
def test_a_deadlock_between_devices_names_a_wait(backend):
    @launch(ints(4, 16), plgpu.SemaphoreType.REGULAR, grid={"g": 2})
    def call(x, out, arrived):
        pl.semaphore_signal(arrived, device_id=1 - lax.axis_index("d"))
        pl.semaphore_wait(arrived, 2)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d"), check_vma=False)
    with pytest.raises(Exception, match=r"(?s)Deadlock.*waits on arrived.*semaphore_wait\(arrived, 2\)"):
        jax.block_until_ready(jax.jit(sharded)(X))


@on_a_cpu
def test_blocks_that_wait_for_a_device_keep_in_step(backend):
    """Every count is there in time, and block g's threads poll and meet 4g times a step. Block 0 must not run ahead."""

    @launch(ints(4, 4), plgpu.Barrier(num_arrivals=2), grid={"g": 4}, threads=2)
    def call(x, out, meeting):
        arrived, g = pl.get_global(plgpu.SemaphoreType.REGULAR), lax.axis_index("g")
        clock = pl.get_global(plgpu.GMEM((1,), np.int32))

        @pl.loop(0, 4)
        def _(step):
            pl.semaphore_signal(arrived, device_id=lax.axis_index("d"))
            pl.semaphore_wait(arrived, 1, decrement=False)

            @pl.loop(0, 4 * g)
            def _(_):
                plgpu.barrier_arrive(meeting, predicate=pl.semaphore_read(arrived) > 0)
                plgpu.barrier_wait(meeting)

            thread(0)(lambda: (out.at[step, g].set(clock[0]), clock.set(clock[...] + 1))[1])

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    times = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))(X)
    np.testing.assert_array_equal(times, np.arange(16).reshape(4, 4))


@on_a_cpu
def test_threads_that_signal_each_other_while_they_poll_let_other_blocks_run(backend):
    @launch(ints(2), plgpu.Barrier(), grid={"g": 2})
    def call(x, out, own):
        arrived, g = pl.get_global(plgpu.SemaphoreType.REGULAR), lax.axis_index("g")

        def poll(_):
            plgpu.barrier_arrive(own)
            plgpu.barrier_wait(own)
            return pl.semaphore_read(arrived)

        pl.when(g == 1)(lambda: pl.semaphore_signal(arrived, 7, device_id=1 - lax.axis_index("d")))
        out[g] = lax.while_loop(lambda count: count == 0, poll, 0)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    counts = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("d"), check_vma=False))(X)
    np.testing.assert_array_equal(counts, [7] * 4)
