"""Scratch under an axis that is declared parallel: private on proof, and otherwise kept from step to step."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, build, checked, checked_call, grid, parallel_axes

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends.interpreter import interpret
from tilax.errors import KernelError, TilaxWarning
from tilax.ir import Affine, Order, Window, lane
from tilax.ir.dtypes import INT32
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize

pytestmark = pytest.mark.filterwarnings("error")
STEPS, WIDTH = 4, 16
X = np.arange(STEPS * 4 * WIDTH, dtype=np.float32).reshape(STEPS, 4, WIDTH) + 1
COUNTS = np.int32([3, 0, 4, 1])
DMA = pltpu.SemaphoreType.DMA


def call_of(body, *scratch):
    """`body(step, counts_ref, x_ref, *scratch)` returns one row of the output. X stays in its place."""

    def kernel(counts_ref, x_ref, out_ref, *refs):
        out_ref[...] = body(pl.program_id(0), counts_ref, x_ref, *refs)

    return pl.pallas_call(
        kernel,
        X[:, 0],
        grid=STEPS,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)] * 2,
        out_specs=pl.BlockSpec((None, WIDTH), lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM(x, np.float32) if isinstance(x, tuple) else x for x in scratch],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )


def put(ref, index, value):
    ref[index] = value


@pytest.mark.parametrize("scale", [lambda x: x, lambda x: x + x], ids=["copied", "computed"])
@pytest.mark.parametrize(
    ("refreshes", "sources"),
    [
        (lambda i, counts: i % 2 == 0, [0, 0, 2, 2]),
        (lambda i, counts: i < 2, [0, 1, 1, 1]),
        (lambda i, counts: i != 2, [0, 1, 1, 3]),
        (lambda i, counts: counts[i] > 1, [0, 0, 2, 2]),
    ],
)
def test_scratch_that_only_some_steps_refresh_keeps_its_contents(refreshes, sources, scale):
    def body(i, counts, x, kept):
        pl.when(refreshes(i, counts))(lambda: put(kept, ..., scale(x[i, 0])))
        return kept[...]

    with pytest.warns(TilaxWarning, match="grid axis 0 is declared parallel") as caught:
        _, out = checked_call(call_of(body, (WIDTH,)), COUNTS, X)
    np.testing.assert_array_equal(out, scale(X[sources, 0]))
    assert len(caught) == 1


def cleared_where_a_group_starts(i, counts, x, acc):
    def add(k):
        pl.when((k == 0) | (counts[k] > 3))(lambda: put(acc, 0, jnp.zeros(WIDTH)))
        acc[0] += x[i, k]

    pl.loop(0, 4)(add)
    return acc[0]


def used_only_where_it_was_written(i, counts, x, rows):
    pl.when(counts[i] > 0)(lambda: put(rows, 0, x[i, 0] * 2))
    return lax.cond(counts[i] > 1, lambda: rows[0], lambda: x[i, 1])


def written_under_opposite_conditions(i, counts, x, rows):
    pl.when(counts[i] > 1)(lambda: put(rows, 0, x[i, 0] * 2))
    pl.when(counts[i] <= 1)(lambda: put(rows, 0, x[i, 1] * 3))
    return rows[0]


def read_as_far_as_it_was_filled(i, counts, x, rows):
    pl.loop(0, counts[i])(lambda k: put(rows, k, x[i, k] * 2))
    return lax.fori_loop(0, counts[i], lambda k, total: total + rows[k], jnp.zeros(WIDTH))


def filled_in_a_shuffled_order(i, counts, x, rows):
    pl.loop(0, 4)(lambda k: put(rows, k * 3 % 4, x[i, k] * 2))
    return rows[...].sum(0)


def two_rows_in_turn(i, counts, x, rows):
    rows[0] = x[i, 0] * 2
    pl.loop(0, 3)(lambda k: put(rows, (k + 1) % 2, rows[k % 2] + x[i, k]))
    return rows[1]


def cleared_where_a_window_starts(i, counts, x, acc, start=lambda i: jnp.maximum(i - 1, 0)):
    def add(k):
        pl.when(k == start(i))(lambda: put(acc, 0, jnp.zeros(WIDTH)))
        pl.when((k >= jnp.maximum(i - 1, 0)) & (k <= i))(lambda: put(acc, 0, acc[0] + x[i, k]))

    pl.loop(0, 4)(add)
    return acc[0]


def written_in_three_cases(i, counts, x, rows, end=STEPS - 1):
    pl.when(i == 0)(lambda: put(rows, 0, x[i, 0] * 2))
    pl.when((i > 0) & (i < end))(lambda: put(rows, 0, x[i, 1] * 2))
    pl.when(i == STEPS - 1)(lambda: put(rows, 0, x[i, 2] * 2))
    return rows[0]


def computed_a_trip_ahead(i, counts, x, rows, margin=1):
    def add(k, total):
        pl.when(k + margin < counts[i])(lambda: put(rows, (k + 1) % 2, x[i, k] * 2))
        return total + rows[k % 2]

    rows[0] = x[i, 0] * 3
    return lax.fori_loop(0, counts[i], add, jnp.zeros(WIDTH))


@pytest.mark.parametrize(
    "body",
    [
        cleared_where_a_window_starts,
        written_in_three_cases,
        computed_a_trip_ahead,
        cleared_where_a_group_starts,
        used_only_where_it_was_written,
        written_under_opposite_conditions,
        read_as_far_as_it_was_filled,
        filled_in_a_shuffled_order,
        two_rows_in_turn,
    ],
)
def test_scratch_is_proven_private(body):
    optimized, _ = checked_call(call_of(body, (4, WIDTH)), COUNTS, X)
    assert parallel_axes(optimized) == [0]


def cleared_by_a_loop_that_may_not_run(i, counts, x, acc):
    def add(k):
        pl.when(k == 0)(lambda: put(acc, 0, jnp.zeros(WIDTH)))
        acc[0] += x[i, k]

    pl.loop(0, counts[i])(add)
    return acc[0]


def used_where_it_may_not_have_been_written(i, counts, x, rows):
    pl.when(counts[i] > 1)(lambda: put(rows, 0, x[i, 0] * 2))
    return lax.cond(counts[i] > 0, lambda: rows[0], lambda: x[i, 1])


def written_under_conditions_with_a_gap(i, counts, x, rows):
    pl.when(counts[i] > 1)(lambda: put(rows, 0, x[i, 0] * 2))
    pl.when(counts[i] < 1)(lambda: put(rows, 0, x[i, 1] * 3))
    return rows[0]


def read_past_where_it_was_filled(i, counts, x, rows):
    pl.loop(0, counts[i])(lambda k: put(rows, k, x[i, k] * 2))
    return rows[...].sum(0)


def half_filled_in_a_shuffled_order(i, counts, x, rows):
    pl.loop(0, 4)(lambda k: put(rows, (i + k * 2) % 4, x[i, k] * 2))
    return rows[...].sum(0)


def two_rows_out_of_turn(i, counts, x, rows):
    rows[1] = x[i, 0] * 2
    pl.loop(0, 3)(lambda k: put(rows, (k + 1) % 2, rows[k % 2] + x[i, k]))
    return rows[1]


@pytest.mark.parametrize(
    "body",
    [
        partial(cleared_where_a_window_starts, start=lambda i: i + 1),
        partial(written_in_three_cases, end=STEPS - 2),
        partial(computed_a_trip_ahead, margin=2),
        cleared_by_a_loop_that_may_not_run,
        used_where_it_may_not_have_been_written,
        written_under_conditions_with_a_gap,
        read_past_where_it_was_filled,
        half_filled_in_a_shuffled_order,
        two_rows_out_of_turn,
    ],
)
def test_scratch_just_short_of_private_runs_in_order(body):
    with pytest.warns(TilaxWarning, match="declared parallel"):
        optimized, _ = checked_call(call_of(body, (4, WIDTH)), COUNTS, X)
    assert parallel_axes(optimized) == []


@pytest.mark.parametrize(
    "is_first", [lambda i: i == 0, lambda i: i < 1, lambda i: ~(i > 0), lambda i: 2 * i - 1 < 0, lambda i: i % 7 == 0]
)
def test_prologue_of_a_prefetch_however_it_is_spelt(is_first):
    def body(i, counts, x, slots, sems):
        def copy(n):
            return pltpu.make_async_copy(x.at[n, 0], slots.at[n % 2], sems.at[n % 2])

        pl.when(is_first(i))(lambda: copy(0).start())
        pl.when(i + 1 < STEPS)(lambda: copy(i + 1).start())
        copy(i).wait()
        return slots[i % 2]

    with pytest.warns(TilaxWarning, match="declared parallel"):
        _, out = checked_call(call_of(body, (2, WIDTH), DMA((2,))), COUNTS, X)
    np.testing.assert_array_equal(out, X[:, 0])


def some_rows(i, counts, x, rows, sems, waits=lambda n: n):
    """Copies `counts[i]` rows, and adds up all four. The rest are stale."""

    def copy(k):
        return pltpu.make_async_copy(x.at[i, k], rows.at[k], sems.at[k])

    pl.loop(0, counts[i])(lambda k: copy(k).start())
    pl.loop(0, waits(counts[i]))(lambda k: copy(k).wait())
    return rows[...].sum(0)


@pytest.mark.parametrize("target", [CPU, GPU])
def test_stale_copies_reach_a_step_that_runs_in_parallel(target):
    optimized, out = checked_call(call_of(some_rows, (4, WIDTH), DMA((4,))), COUNTS, X, target=target)
    rows = np.zeros((4, WIDTH), np.float32)
    for i, count in enumerate(COUNTS):
        rows[:count] = X[i, :count]
        np.testing.assert_array_equal(out[i], rows.sum(0))
    assert parallel_axes(optimized) == [0]


def test_stale_copies_reach_compiled_code(backend):
    out = call_of(some_rows, (4, WIDTH), DMA((4,)))(COUNTS, X)
    np.testing.assert_array_equal(out[3], X[3, 0] + X[2, 1:].sum(0))


@pytest.mark.parametrize("reads", [True, False])
@pytest.mark.parametrize(("waits", "report"), [(lambda n: n - 1, "is not 0"), (lambda n: n | 1, "would never end")])
def test_precomputed_counts_are_still_checked(waits, report, reads):
    def body(i, counts, x, *scratch):
        total = some_rows(i, counts, x, *scratch, waits)
        return total if reads else x[i, 0]

    (kernel,) = trace_kernels(call_of(body, (4, WIDTH), DMA((4,))), COUNTS, X)
    optimized = optimize(kernel, CPU)
    with pytest.raises(KernelError, match=report):
        interpret(optimized, [np.int32([2, 0, 3, 1]), X])


def random_steps(rng):
    """Nests of loops and branches that write and read rows of scratch, under one declared axis."""

    def body(b, data, out):
        scratch = b.allocate("scratch", (4,), INT32)

        def number(counters):
            choice, counter = rng.integers(5), Affine.of(counters[rng.integers(len(counters))])
            if choice < 2:
                return b.index(counter if choice else int(rng.integers(3)), (), INT32)
            if choice == 2:
                return b.apply("rem", b.index(counter + int(rng.integers(2)), (), INT32), 2)
            return b.load(data, Window((), (Affine.of(counters[0]) if choice == 3 else counter,)))

        def statements(counters, depth):
            for _ in range(rng.integers(1, 4)):
                kind = rng.choice(["write", "write", "read", "if", "if", "for"][: 6 if depth else 3])
                length = int(rng.choice([1, 1, 2, 4]))
                start = Affine.of(number(counters)) if length == 1 else int(rng.integers(2)) * (4 - length)
                window = Window((length,), (lane(0) + start,))
                if kind == "write":
                    b.store(scratch, window, b.index(Affine.of(counters[0]) * 5 + counters[-1] + 1, (), INT32))
                elif kind == "read":
                    mine = Window((1,), (Affine.of(counters[0]),))
                    total = b.reduce("add", b.load(scratch, window), [0])
                    b.store(out, mine, b.apply("add", b.apply("mul", b.load(out, mine), 3), total))
                elif kind == "if":
                    bound = number(counters) if rng.integers(3) == 0 else int(rng.integers(3))
                    test = b.apply(rng.choice(["eq", "eq", "ne", "lt", "le"]), number(counters), bound)
                    otherwise = (lambda: statements(counters, depth - 1)) if rng.integers(3) == 0 else tuple
                    b.branch(test, lambda: statements(counters, depth - 1), otherwise)
                else:
                    upper = number(counters) if rng.integers(2) else int(rng.integers(2, 5))
                    b.loop(int(rng.integers(4) == 0), upper, lambda k: statements((*counters, k), depth - 1))

        grid(b, (4,), lambda i: statements((i,), 2), (Order.DECLARED,))

    return build(body, (4,), (4,))


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_uses_of_scratch_keep_their_meaning(count):
    parallel = 0
    for seed in range(count):
        rng = np.random.default_rng(seed)
        with warnings.catch_warnings(action="ignore", category=TilaxWarning):
            inputs = [rng.permutation(4).astype(np.int32), np.zeros(4, np.int32)]
            parallel += parallel_axes(checked(random_steps(rng), inputs=inputs)) == [0]
    assert 0 < parallel < count
