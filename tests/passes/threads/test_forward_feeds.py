"""A ring that a producer fills is replaced by its operand, exactly where every read finds one known copy."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import counting, ints, launch
from support.schedules import scheduled, thread

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.passes.threads import rehearsal

X = counting(8, 4, 16)
STEPS, SLOTS = 6, 2


def ring_sum(*, source=lambda i, refs: refs[0].at[i], steps=lambda refs: STEPS, first=None, use=None, grid=2):
    """Thread 1 fills a ring, first all its slots and then each as it is freed. Thread 0 adds up weighted slots."""
    barriers = [plgpu.Barrier(num_barriers=SLOTS)] * 2

    @launch(ints(grid, 4, 16), plgpu.SMEM((SLOTS, 4, 16), np.int32), *barriers, grid={"g": grid}, threads=2)
    def call(*refs):
        *inputs, out, ring, full, free = refs
        count = steps(inputs)

        @thread(1)
        def _():
            for slot in range(SLOTS):
                plgpu.copy_gmem_to_smem((first or source)(slot, inputs), ring.at[slot], full.at[slot])

            @pl.loop(0, count - SLOTS)
            def _(i):
                slot = lax.rem(i, SLOTS)
                plgpu.barrier_wait(free.at[slot])
                plgpu.copy_gmem_to_smem(source(i + SLOTS, inputs), ring.at[slot], full.at[slot])

        @thread(0)
        def _():
            @pl.loop(0, count, init_carry=jnp.zeros((4, 16), np.int32))
            def total(i, total):
                slot = lax.rem(i, SLOTS)
                plgpu.barrier_wait(full.at[slot])
                total += (i + 1) * (use(ring, slot) if use else ring[slot])
                plgpu.commit_smem()
                plgpu.barrier_arrive(free.at[slot])
                return total

            out[lax.axis_index("g")] = total

    return call


def weighted(tiles):
    return np.einsum("i,ijk->jk", np.arange(1, len(tiles) + 1), tiles)


def doubled_in_place(ring, slot):
    ring[slot, 0] *= 2
    return ring[slot]


DOUBLED = X * np.int32([2, 1, 1, 1])[:, None]
CASES = {
    "plain": ({}, X[:6], True),
    "backwards": ({"source": lambda i, refs: refs[0].at[7 - i]}, X[:1:-1], True),
    "squares": ({"source": lambda i, refs: refs[0].at[i * i % 7]}, X[np.arange(6) ** 2 % 7], True),
    "past the edge": ({"source": lambda i, refs: refs[0].at[jnp.int32(i) + 4]}, X[4:], True),
    "one row": ({"use": lambda ring, slot: ring[slot, 2][None]}, X[:6, [2] * 4], True),
    "another prologue": ({"first": lambda i, refs: refs[0].at[7 - i]}, X[[7, 6, 2, 3, 4, 5]], False),
    "the reader writes": ({"use": doubled_in_place}, DOUBLED[:6], False),
    "a row that wraps": ({"use": lambda ring, slot: ring[slot, slot][None]}, X[range(6), [0, 1] * 3][:, None], False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_ring_goes_only_if_each_read_finds_the_same_copy(name):
    options, tiles, is_forwarded = CASES[name]
    schedule = scheduled(ring_sum(**options), X)
    np.testing.assert_array_equal(schedule.output[1], np.broadcast_to(weighted(tiles), (4, 16)))
    assert schedule.reads("smem") != is_forwarded
    assert ("take_turns" in schedule.passes) != is_forwarded


def test_pages_come_from_a_table():
    table = np.int32([5, 0, 7, 7, 2, 1])
    schedule = scheduled(ring_sum(source=lambda i, refs: refs[0].at[refs[1][i]]), X, table)
    np.testing.assert_array_equal(schedule.output[0], weighted(X[table]))
    assert not schedule.reads("smem")


def test_the_number_of_steps_may_depend_on_the_grid():
    schedule = scheduled(ring_sum(steps=lambda refs: 2 + 2 * lax.axis_index("g"), grid=4), X)
    np.testing.assert_array_equal(schedule.output, [weighted(X[:n]) for n in (2, 4, 6, 8)])
    assert not schedule.reads("smem") and "take_turns" not in schedule.passes


def test_a_number_of_steps_that_is_data_keeps_the_producer():
    schedule = scheduled(ring_sum(steps=lambda refs: refs[1][lax.axis_index("g")]), X, np.int32([3, 7]))
    np.testing.assert_array_equal(schedule.output, [weighted(X[:3]), weighted(X[:7])])
    assert "take_turns" in schedule.passes


def test_too_long_a_rehearsal_keeps_the_producer(monkeypatch):
    monkeypatch.setattr(rehearsal, "_MOST_OPS", 20)
    schedule = scheduled(ring_sum(), X)
    np.testing.assert_array_equal(schedule.output[0], weighted(X[:6]))
    assert "take_turns" in schedule.passes


@pytest.mark.parametrize("change", ["none", "the source is written", "two copies fill it", "a copy may be skipped"])
def test_a_tile_that_a_third_thread_announces(change):
    """The reader never waits for the copy itself."""
    halves = plgpu.Barrier(num_arrivals=1 + (change == "two copies fill it"))

    @launch(ints(4, 16), plgpu.SMEM((4, 16), np.int32), halves, plgpu.Barrier(), threads=3)
    def call(x, out, tile, landed, announced):
        @thread(2)
        def _():
            if change == "two copies fill it":
                plgpu.copy_gmem_to_smem(x.at[1, :2], tile.at[:2], landed)
                plgpu.copy_gmem_to_smem(x.at[1, 2:], tile.at[2:], landed)
            else:
                plgpu.copy_gmem_to_smem(x.at[1], tile, landed)

        @thread(1)
        def _():
            plgpu.barrier_wait(landed)
            if change == "the source is written":
                x[1] = x[0]
            if change == "a copy may be skipped":
                pl.when(x[0, 0, 0] < 0)(lambda: tile.set(x[2]))
            plgpu.barrier_arrive(announced)

        @thread(0)
        def _():
            plgpu.barrier_wait(announced)
            out[...] = tile[...]

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, X[1])
    assert ("forward_feeds" in schedule.passes) == (change == "none")
