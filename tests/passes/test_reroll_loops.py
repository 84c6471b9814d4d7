"""Unrolled code becomes a loop again, and code just beyond each condition stays as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.passes import CPU, assert_same_results, find

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Op, ops, verify
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize, reroll_loops
from tilax.passes.lower_language import lower_language

STEPS = 8
NUMBERS = np.random.default_rng(0).integers(0, STEPS, 4 * STEPS, np.int32)
ROWS = np.random.default_rng(1).integers(-99, 99, (4 * STEPS, 16)).astype(np.float32)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(reroll_loops, "_LONG_KERNEL", 0)
    monkeypatch.setattr(reroll_loops, "_LEAST_SAVED", 1)


def loops_of(body):
    """The trips of each loop that `body(numbers_ref, rows_ref)` rolls into. Its results stay the same."""
    call = pl.pallas_call(lambda _, __, *refs: body(*refs), [NUMBERS, ROWS], input_output_aliases={0: 0, 1: 1})
    [kernel] = trace_kernels(call, NUMBERS, ROWS)
    rolled = reroll_loops.reroll_loops(lower_language(kernel))
    verify(rolled)
    assert_same_results(kernel, rolled, [NUMBERS, ROWS])
    return [loop.trips.constant for loop in find(rolled, ops.For)]


def steps_evenly(numbers, rows):
    for n in range(STEPS):
        rows[30 - 2 * n] = rows[numbers[3 * n + 1]]


def carries(numbers, rows):
    a, row = numbers[0], rows[0]
    for n in range(STEPS):
        numbers[n], rows[n + 1] = a, row
        a, row = a * 3 + numbers[n + 9], rows[n + 9]
    numbers[31] = a


def hands_scalars_on(numbers, rows):
    kept = [numbers[n] + 1 for n in range(STEPS)]
    numbers[...] = jnp.zeros_like(numbers)
    for n in range(STEPS):
        rows[kept[n]] = rows[n + 16]


def takes_scalars_in_another_order(numbers, rows):
    kept = [numbers[n] + 1 for n in range(STEPS)]
    for n in range(STEPS):
        numbers[n + 16] = kept[n * 3 % STEPS]


def nests(numbers, rows):
    for n in range(STEPS):
        for k in range(4):
            numbers[3 * n + 2 * k] += numbers[k]


def branches(numbers, rows):
    for n in range(STEPS):
        pl.when(numbers[n] > 3)(lambda n=n: pltpu.sync_copy(rows.at[n + 9], rows.at[n]))


@pytest.mark.parametrize(
    ("body", "trips"),
    [
        (steps_evenly, [STEPS]),
        (carries, [STEPS]),
        (hands_scalars_on, [STEPS, STEPS]),
        (takes_scalars_in_another_order, [STEPS, STEPS]),
        (branches, [STEPS]),
    ],
)
def test_a_run_becomes_a_loop(eager, body, trips):
    assert loops_of(body) == trips


def test_a_nest_becomes_loops(eager):
    assert loops_of(nests) == [STEPS, 4]


def last_step_is_uneven(numbers, rows):
    for n in [*range(4), 5]:
        numbers[n] += 1


def uses_the_step_before_last(numbers, rows):
    kept = [numbers[0], numbers[1]]
    for n in range(5):
        kept.append(kept[-2] * 3)
        numbers[n] = kept[-1]


def uses_the_first_step(numbers, rows):
    kept = []
    for n in range(5):
        kept.append(numbers[n + 9])
        numbers[n] = kept[0]


def hands_tiles_on(numbers, rows):
    kept = [rows[n] for n in range(STEPS)]
    for n in range(STEPS):
        rows[n + 1] = kept[n]


def signs_of_zero_differ(numbers, rows):
    for n in range(5):
        rows[n, 0] = 1 / (rows[n, 0] * (-0.0 if n == 2 else 0.0))


def signs_of_nan_differ(numbers, rows):
    for n in range(5):
        numbers[n] = jnp.signbit(np.copysign(np.float32("nan"), np.float32(n - 2))).astype(jnp.int32)


def computes_on_tiles(numbers, rows):
    for n in range(STEPS):
        rows[n] *= 2


def lines_differ(numbers, rows):
    numbers[0] += 1
    numbers[1] += 1
    numbers[2] += 1
    numbers[3] += 1


def refs_differ(numbers, rows):
    refs = [jax.new_ref(numbers[n]) for n in (0, 1, 3, 7)]
    for n, ref in enumerate(refs):
        numbers[n + 9] = ref[...]


@pytest.mark.parametrize(
    "body",
    [
        last_step_is_uneven,
        uses_the_step_before_last,
        uses_the_first_step,
        hands_tiles_on,
        signs_of_zero_differ,
        signs_of_nan_differ,
        computes_on_tiles,
        lines_differ,
        refs_differ,
    ],
)
def test_a_near_miss_stays_unrolled(eager, body):
    assert loops_of(body) == []


def test_a_short_kernel_stays_unrolled():
    assert loops_of(steps_evenly) == []


def copies(count):
    def kernel(table_ref, x_ref, out_ref, sem):
        out_ref[...] = jnp.zeros_like(out_ref)
        started = []
        for n in range(count):
            source, length = table_ref[0, n], table_ref[1, n]
            ends = x_ref.at[pl.ds(source, length)], out_ref.at[pl.ds(2 * n, length)]
            started.append(pltpu.async_copy(*ends, sem))
        for copy in started:
            copy.wait()

    out = jax.ShapeDtypeStruct((2 * count, 16), jnp.float32)
    table = np.int32([np.arange(count) % 30, np.arange(count) % 3])
    return pl.pallas_call(kernel, out, scratch_shapes=[pltpu.SemaphoreType.DMA]), table


def test_more_copies_make_no_more_code():
    sizes = []
    for call, table in copies(32), copies(96):
        [kernel] = trace_kernels(call, table, ROWS)
        sizes.append(len(find(optimize(kernel, CPU), Op)))
    assert sizes[0] == sizes[1] < 100


def test_backends_run_rolled_copies(backend):
    call, table = copies(32)
    expected = np.zeros((64, 16), np.float32)
    for n, (source, length) in enumerate(table.T):
        expected[2 * n : 2 * n + length] = ROWS[source : source + length]
    np.testing.assert_array_equal(call(table, ROWS), expected)


@pytest.mark.parametrize("started", [0, 1, 150, 299])
def test_rolled_waits_keep_their_report(started):
    def kernel(count_ref, out_ref, sems):
        pl.semaphore_signal(sems, count_ref[0])
        for _ in range(300):
            pl.semaphore_wait(sems, 3)
        out_ref[...] = count_ref[...]

    inputs = [np.int32([3 * started + 1])]
    [kernel] = trace_kernels(pl.pallas_call(kernel, inputs[0], scratch_shapes=[pltpu.SemaphoreType.REGULAR]), *inputs)
    optimized = optimize(kernel, CPU, verify_each=True)
    assert sum("never end" in op.summary for op in find(optimized, ops.Assert)) == 1
    reports = []
    for form in (kernel, optimized):
        with pytest.raises(KernelError) as raised:
            interpret(form, inputs)
        reports.append(str(raised.value))
    assert reports[0] == reports[1]


def test_a_certain_fault_in_a_run_is_still_refused_before_launch(eager):
    def kernel(out_ref):
        row = pl.program_id(0)
        for _ in range(STEPS):
            out_ref[row] = 1
            row = row * 2 + 1

    [built] = trace_kernels(pl.pallas_call(kernel, NUMBERS, grid=2))
    assert find(reroll_loops.reroll_loops(built), ops.For)[-1].inits
    with pytest.raises(pl.BoundsError, match="the index is 63"):
        optimize(built, CPU)
