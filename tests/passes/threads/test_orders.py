"""Threads run one after another if no data passes both ways, and like ones share a body."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import counting, ints, launch
from support.schedules import scheduled, thread

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.ir import Order, ops, traverse

X = counting(4, 16)
ROW = plgpu.SMEM((16,), np.int32)


def relay(order, *, is_data=False):
    """Each thread of `order` in turn doubles a row and adds its number."""

    @launch(ints(16), ROW, plgpu.Barrier(num_barriers=len(order)), threads=3)
    def call(x, out, row, turns):
        def step(position, n):
            if position:
                pl.when(x[0, 0] > 0 if is_data else True)(lambda: plgpu.barrier_wait(turns.at[position - 1]))
            (out if position == len(order) - 1 else row)[...] = 2 * (row[...] if position else x[0]) + n
            plgpu.barrier_arrive(turns.at[position])

        for position, n in enumerate(order):
            thread(n)(lambda position=position, n=n: step(position, n))

    expected = X[0]
    for n in order:
        expected = 2 * expected + n
    return call, expected


@pytest.mark.parametrize(
    ("order", "is_data", "chosen"),
    [
        ((2, 0, 1), False, "drop_rehearsed_waits"),
        ((2, 0, 1), True, "run_in_turn"),
        ((2, 0, 2), False, "take_turns"),
        ((2, 0, 2), True, "take_turns"),
    ],
)
def test_a_relay_takes_turns_only_if_it_comes_back(order, is_data, chosen):
    call, expected = relay(order, is_data=is_data)
    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, expected)
    assert schedule.passes & {"drop_rehearsed_waits", "run_in_turn", "take_turns"} == {chosen}


def test_an_order_that_depends_on_the_grid_is_not_fixed():
    @launch(ints(2, 16), ROW, plgpu.Barrier(), grid={"g": 2}, threads=2)
    def call(x, out, row, ready):
        g = lax.axis_index("g")

        @thread(g)
        def _():
            row[...] = x[g] + 1
            plgpu.barrier_arrive(ready)

        @thread(1 - g)
        def _():
            plgpu.barrier_wait(ready)
            out[g] = row[...]

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, X[:2] + 1)
    assert "take_turns" in schedule.passes


@pytest.mark.parametrize("shows", [False, True])
def test_a_count_that_is_read_may_only_say_what_to_wait_for(shows):
    @launch(ints(2), plgpu.SemaphoreType.REGULAR, threads=2)
    def call(x, out, arrivals):
        before = pl.semaphore_read(arrivals)
        pl.semaphore_signal(arrivals)
        pl.semaphore_wait(arrivals, (before // 2 + 1) * 2, decrement=False)
        out[lax.axis_index("thread")] = pl.semaphore_read(arrivals) if shows else 2

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, [2, 2])
    assert ("take_turns" in schedule.passes) == shows


LIKENESS = {
    "evenly spaced": (lambda t, x: x[t] * 2, X[:3] * 2, True),
    "a number that steps": (lambda t, x: x[0] + 5 * t, X[0] + 5 * np.arange(3)[:, None], False),
    "a lane that steps": (lambda t, x: x[t] + (jnp.arange(16) + 16 * t), X[:3] + counting(3, 16) - 1, True),
    "unevenly spaced": (lambda t, x: x[t * t % 4], X[[0, 1, 0]], False),
    "another function": (lambda t, x: lax.cond(t == 2, jnp.negative, jnp.abs, x[t]), X[:3] * [[1], [1], [-1]], False),
    "another float": (lambda t, x: (x[t] * (t + 2.0)).astype(int), X[:3] * [[2], [3], [4]], False),
}


@pytest.mark.parametrize("name", LIKENESS)
def test_threads_share_a_body_only_if_they_are_alike(name):
    compute, expected, is_rolled = LIKENESS[name]

    @launch(ints(3, 16), plgpu.Barrier(num_arrivals=3), threads=3)
    def call(x, out, everyone):
        plgpu.barrier_arrive_and_wait(everyone)
        out[lax.axis_index("thread")] = compute(lax.axis_index("thread"), x)

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, expected)
    assert ("reroll_members" in schedule.passes) == is_rolled


def test_like_threads_that_hand_over_through_the_output_keep_their_order():
    @launch(ints(3, 16), plgpu.Barrier(num_barriers=3), threads=2)
    def call(x, out, ready):
        t = lax.axis_index("thread")
        thread(1)(lambda: (out.at[2].set(x[0]), plgpu.barrier_arrive(ready.at[2]))[1])
        plgpu.barrier_wait(ready.at[t + 1])
        out[t] = out[t + 1] * 2
        plgpu.barrier_arrive(ready.at[t])

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, X[0] * [[4], [2], [1]])
    assert "reroll_members" not in schedule.passes


@pytest.mark.parametrize("peeks", [False, True])
def test_blocks_are_programs_of_their_own_unless_they_meet(peeks):
    everyone = plgpu.ClusterBarrier(collective_axes=("b",))

    @launch(ints(2, 16), ROW, everyone, cluster={"b": 2})
    def call(x, out, row, everyone):
        b = lax.axis_index("b")
        row[...] = x[b] + 1
        if peeks:
            plgpu.barrier_arrive_and_wait(everyone)
        out[b] = (plgpu.cluster_ref(row, {"b": 1 - b}) if peeks else row)[...]
        if peeks:
            plgpu.barrier_arrive_and_wait(everyone)

    schedule = scheduled(call, X)
    np.testing.assert_array_equal(schedule.output, (X[[1, 0]] if peeks else X[:2]) + 1)
    orders = [op.order for op in traverse.walk(schedule.kernel.body) if isinstance(op, ops.For)]
    assert (Order.DECLARED in orders) != peeks


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_gradient_needs_threads_that_are_scheduled_away(backend, comes_back):
    row = plgpu.SMEM((16,), np.float32)

    @launch(jax.ShapeDtypeStruct((16,), np.float32), row, plgpu.Barrier(num_barriers=2), threads=2)
    def call(x, out, row, turns):
        @thread(1)
        def _():
            row[...] = x[...] ** 2
            plgpu.barrier_arrive(turns.at[0])
            if comes_back:
                plgpu.barrier_wait(turns.at[1])
                out[...] = row[...]

        @thread(0)
        def _():
            plgpu.barrier_wait(turns.at[0])
            (row if comes_back else out)[...] = 3 * row[...]
            plgpu.barrier_arrive(turns.at[1])

    x, gradient = X[0].astype(np.float32), jax.grad(lambda x: call(x).sum())
    if comes_back:
        with pytest.raises(pl.UnsupportedError, match=r"(?s)must take turns.*test_orders.py.*barrier_wait.*custom_vjp"):
            gradient(x)
    else:
        np.testing.assert_array_equal(gradient(x), 6 * x)
