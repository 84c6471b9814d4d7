"""Hand-written staging and prefetching: the usual forms, and some that only look like them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, checked, find, orders

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import ops
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize

ROWS, WIDTH, PAGES, STEPS = 4, 16, 12, 6
ANY = pl.BlockSpec(memory_space=pl.ANY)
X = np.random.default_rng(0).integers(1, 100, (PAGES, ROWS, WIDTH), np.int32)
TABLE = np.random.default_rng(1).integers(-PAGES, PAGES, 4 * STEPS, np.int32)


def traced(call, *args):
    [kernel] = trace_kernels(call, *args)
    return kernel


def scratch(kernel):
    """The shapes of all scratch but semaphores."""
    return [op.buffer.shape for op in find(kernel, ops.Allocate) if op.buffer.name != "sems"]


def prefetcher(
    slots=2,
    pieces=2,
    ahead=1,
    slot=None,
    first=lambda step: step,
    wanted=lambda step, steps: step < steps,
    read=lambda buffer, slot: buffer[slot],
):
    """A loop of traced length that folds pages into a sum, copying them `ahead` steps early."""
    slot = slot or (lambda step: step % slots)

    def kernel(steps_ref, table_ref, x_ref, out_ref, buffer):
        steps = steps_ref[0]

        def copy(step, to):
            for n in range(pieces):
                pltpu.sync_copy(x_ref.at[table_ref[step * pieces + n]], buffer.at[to, pl.ds(n * ROWS, ROWS)])

        for step in range(ahead):
            pl.when(step < steps)(lambda step=step: copy(first(step), slot(step)))

        def body(i, total):
            pl.when(wanted(i + ahead, steps))(lambda: copy(i + ahead, slot(i + ahead)))
            return 3 * total + read(buffer, slot(i))

        out_ref[...] = lax.fori_loop(0, jnp.minimum(steps, 1000), body, jnp.zeros(out_ref.shape, jnp.int32))

    shape = pieces * ROWS, WIDTH
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, jnp.int32),
        in_specs=[ANY] * 3,
        scratch_shapes=[pltpu.VMEM((slots, *shape), jnp.int32)],
    )


def check_prefetcher(call, target):
    kernel = traced(call, np.int32([0]), TABLE, X)
    optimized = checked(kernel, target, [np.int32([STEPS]), TABLE, X])
    for steps in (0, 1, 2):
        inputs = [np.int32([steps]), TABLE, X]
        np.testing.assert_array_equal(interpret(optimized, inputs), interpret(kernel, inputs))
    return optimized


PROVEN = {
    "two slots": {},
    "one piece": {"pieces": 1},
    "three slots, two ahead": {"slots": 3, "ahead": 2, "pieces": 3},
    "four slots, one ahead": {"slots": 4, "slot": lambda step: step & 3},
    "no prefetch": {"slots": 1, "ahead": 0},
    "rows across pieces": {"read": lambda buffer, slot: jnp.tile(buffer[slot, 2:6], (2, 1))},
}
LOOKALIKES = {
    "the prologue copies another page": {"first": lambda step: step + 1},
    "the last copy is left out": {"wanted": lambda step, steps: step < steps - 1},
    "every third copy is left out": {"wanted": lambda step, steps: (step < steps) & (step % 3 != 0)},
    "the copy overtakes the read": {"ahead": 2},
    "the other slot is read": {"read": lambda buffer, slot: buffer[1 - slot]},
    "slots change every other step": {"slot": lambda step: step // 2 % 2},
    "a slot is never filled": {
        "slots": 3,
        "slot": lambda step: step % 2,
        "read": lambda buffer, slot: buffer[slot + 1],
    },
}


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", PROVEN)
def test_prefetching_needs_no_scratch(name, target):
    assert scratch(check_prefetcher(prefetcher(**PROVEN[name]), target)) == []


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_schedules_keep_only_positions(name):
    shapes = scratch(check_prefetcher(prefetcher(**LOOKALIKES[name]), CPU))
    assert all(shape[-1] == 1 for shape in shapes)


@pytest.mark.parametrize("options", [{}, LOOKALIKES["the other slot is read"]], ids=["proven", "tables"])
def test_a_bad_page_raises_or_reads_as_zeros(options):
    table = np.where(np.arange(len(TABLE)) == 5, PAGES, TABLE).astype(np.int32)
    inputs = [np.int32([STEPS]), table, X]
    kernel = traced(prefetcher(**options), *inputs)
    with pytest.raises(KernelError, match="x_ref is out of bounds"):
        interpret(optimize(kernel, CPU), inputs)
    plain = optimize(kernel, GPU, without=["forward_slots", "forward_copies"])
    np.testing.assert_array_equal(interpret(optimize(kernel, GPU), inputs), interpret(plain, inputs))


@pytest.mark.parametrize("options", [{}, LOOKALIKES["a slot is never filled"]], ids=["proven", "tables"])
def test_backends_run_forwarded_copies(backend, options):
    inputs = [np.int32([STEPS]), TABLE, X]
    call = prefetcher(**options)
    np.testing.assert_array_equal(call(*inputs), interpret(traced(call, *inputs), inputs)[0])


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_grid_that_prefetches_becomes_parallel(target):
    def kernel(x_ref, out_ref, buffer):
        i = pl.program_id(0)
        pl.when(i == 0)(lambda: pltpu.sync_copy(x_ref.at[0], buffer.at[0]))
        pl.when(i + 1 < PAGES)(lambda: pltpu.sync_copy(x_ref.at[i + 1], buffer.at[1 - i % 2]))
        out_ref[...] = 2 * buffer[i % 2]

    call = pl.pallas_call(
        kernel,
        X,
        grid=PAGES,
        in_specs=[ANY],
        out_specs=pl.BlockSpec((None, ROWS, WIDTH), lambda i: (i, 0, 0)),
        scratch_shapes=[pltpu.VMEM((2, ROWS, WIDTH), jnp.int32)],
    )
    optimized = checked(traced(call, X), target, [X])
    assert (scratch(optimized), orders(optimized)) == ([], ["parallel"])


@pytest.mark.parametrize("starts", [(0, 5), (-2, 10)], ids=["inside", "overhanging"])
def test_copies_at_traced_offsets_keep_their_edges(starts):
    def kernel(starts_ref, x_ref, out_ref, buffer):
        @pl.loop(0, 2)
        def _(n):
            pltpu.sync_copy(x_ref.at[pl.ds(starts_ref[n], 4), 1], buffer.at[pl.ds(4 * n, 4)])

        out_ref[...] = buffer[1:7]

    call = pl.pallas_call(kernel, X[:6, 0], in_specs=[ANY] * 2, scratch_shapes=[pltpu.VMEM((2 * 4, WIDTH), jnp.int32)])
    inputs = [np.int32(starts), X]
    kernel = traced(call, *inputs)
    optimized, plain = optimize(kernel, GPU, verify_each=True), optimize(kernel, GPU, without=["forward_copies"])
    assert (2 * 4, WIDTH) not in scratch(optimized)
    np.testing.assert_array_equal(interpret(optimized, inputs), interpret(plain, inputs))


@pytest.mark.parametrize("starts", [(0, 0, 4), (10, 1, 9), (3, 3, -2), (-3, -1, 11)])
def test_a_copy_keeps_the_edges_of_both_its_view_and_its_operand(starts):
    """The first copy has two guards at each end of its rows, and the second has one."""

    def kernel(starts_ref, x_ref, out_ref, buffer):
        pltpu.sync_copy(x_ref.at[pl.ds(starts_ref[0], 5), 1].at[pl.ds(starts_ref[1], 4)], buffer.at[:4])
        pltpu.sync_copy(x_ref.at[pl.ds(starts_ref[2], 4), 1], buffer.at[4:])
        out_ref[...] = buffer[1:7]

    options = {"in_specs": [ANY] * 2, "compiler_params": pltpu.CompilerParams(disable_bounds_checks=True)}
    call = pl.pallas_call(kernel, X[:6, 0], scratch_shapes=[pltpu.VMEM((2 * 4, WIDTH), jnp.int32)], **options)
    inputs = [np.int32(starts), X]
    assert scratch(checked(traced(call, *inputs), CPU, inputs)) == []


def test_stacked_pages_are_read_as_rows():
    def kernel(table_ref, x_ref, out_ref, buffer):
        for n in range(6):
            pltpu.sync_copy(x_ref.at[table_ref[n]], buffer.at[n // 2, n % 2])
        out_ref[...] = buffer[...].reshape(out_ref.shape)

    out, pages = jax.ShapeDtypeStruct((6 * ROWS, WIDTH), jnp.int32), pltpu.VMEM((3, 2, ROWS, WIDTH), jnp.int32)
    call = pl.pallas_call(kernel, out, in_specs=[ANY] * 2, scratch_shapes=[pages])
    optimized = checked(traced(call, TABLE, X), CPU, [TABLE, X])
    assert not find(optimized, (ops.Allocate, ops.Reshape))


def test_a_source_that_changes_is_still_copied():
    def kernel(_, x_ref, buffer):
        for n in range(2):
            pltpu.sync_copy(x_ref.at[n], buffer.at[n])
        x_ref[0] = jnp.zeros((ROWS, WIDTH), jnp.int32)
        x_ref[2:4] = buffer[...]

    call = pl.pallas_call(
        kernel,
        X,
        in_specs=[ANY],
        out_specs=ANY,
        scratch_shapes=[pltpu.VMEM((2, ROWS, WIDTH), jnp.int32)],
        input_output_aliases={0: 0},
    )
    assert scratch(checked(traced(call, X), CPU, [X])) == [(2, ROWS, WIDTH)]
