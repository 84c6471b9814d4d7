"""Kernels just on the wrong side of a condition that a shared pass relies on, and some just on the right side."""

import warnings
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, block, build, checked, checked_call, find, grid, orders, parallel_axes, when

import tilax as pl
from tilax import tpu as pltpu
from tilax.errors import TilaxWarning
from tilax.ir import Affine, Window, lane, ops
from tilax.ir.dtypes import INT32
from tilax.passes.peel_loops import peel_loops

X = np.arange(1, 65, dtype=np.int32).reshape(4, 16)


@pytest.mark.parametrize("bits", [0x7F800001, -2])
def test_constant_keeps_its_bits_as_a_nan(bits):
    def kernel(out_ref):
        out_ref[...] = jnp.broadcast_to(lax.bitcast_convert_type(bits + pl.program_id(0), jnp.float32), (8,))

    out = pl.pallas_call(kernel, np.zeros(8, np.float32), grid=1)()
    np.testing.assert_array_equal(np.asarray(out).view(np.int32), np.full(8, bits))


@pytest.mark.parametrize("is_stored", [False, True])
def test_last_step_does_not_load_again_what_another_program_may_have_changed(is_stored):
    def body(b, shared, flag, out):
        def step(k):
            value = b.load(shared)
            if is_stored:
                value = b.dot(value, value, INT32)
                b.store(shared, None, value)
            b.atomic("xchg", flag, Window.whole(()), b.constant(1, INT32))
            when(b, "eq", k, 2, lambda: b.store(out, None, value))

        grid(b, (3,), step)

    peeled = peel_loops(build(body, (4, 4), (), (4, 4), outputs=3))
    [loop] = find(peeled, ops.For)
    assert not find(loop, ops.If) and find(peeled, ops.Load) == find(loop, ops.Load)


def test_rows_that_repeat_do_not_count_as_covering_scratch():
    """Two steps of two lanes each could fill four rows, but here both lanes of a step are one row."""

    def body(b, x, out):
        rows = b.allocate("rows", X.shape, INT32)
        b.store(rows, None, b.load(x))

        def step(t):
            twice = Window((2, 16), (Affine.of(t), lane(1)))
            b.store(rows, twice, b.apply("mul", b.load(rows, twice), 3))

        b.loop(0, 2, step)
        b.store(out, None, b.load(rows))

    checked(build(body, X.shape, X.shape), inputs=[X, 0 * X])


def in_pairs(kernel, index, semantics, **options):
    spec = pl.BlockSpec((None, 16), lambda i: (index(i), 0))
    params = pltpu.CompilerParams(dimension_semantics=[semantics])
    options = {"out_specs": spec} | options
    return pl.pallas_call(kernel, X, grid=4, in_specs=[spec], compiler_params=params, **options)


def bump_input(x_ref, out_ref):
    x_ref[...] += 1
    out_ref[...] = x_ref[...]


EACH_ROW = pl.BlockSpec((None, 16), lambda i: (i, 0))


def test_write_to_an_input_lasts_while_a_parallel_axis_stays_on_its_block():
    with pytest.warns(TilaxWarning, match="declared parallel"):
        _, out = checked_call(in_pairs(bump_input, lambda i: i // 2, "parallel", out_specs=EACH_ROW), X)
    np.testing.assert_array_equal(out, X[[0, 0, 1, 1]] + np.int32([[1], [2], [1], [2]]))


def test_written_input_leaves_an_axis_parallel_if_its_block_always_changes():
    with warnings.catch_warnings(action="error"):
        optimized, out = checked_call(in_pairs(bump_input, lambda i: i * 3 % 4, "parallel", out_specs=EACH_ROW), X)
    np.testing.assert_array_equal(out, X[[0, 3, 2, 1]] + 1)
    assert parallel_axes(optimized) == [0]


def test_aliased_input_keeps_its_old_block_when_a_parallel_axis_falls_back_to_order():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    with pytest.warns(TilaxWarning, match="declared parallel"):
        _, out = checked_call(in_pairs(kernel, lambda i: i // 2, "parallel", input_output_aliases={0: 0}), X)
    np.testing.assert_array_equal(out, X + np.int32([[1], [1], [0], [0]]))


def test_check_after_a_loop_does_not_bound_the_loop():
    """The steps meet if `count` is over 4. The kernel stops for that only once they have all run."""

    def body(b, counts, out):
        count = b.apply("and", b.load(counts), 7)

        def step(i):
            b.loop(0, count, lambda k: b.store(out, Window((), (Affine.of(i) * 4 + k,)), b.index(i, (), INT32)))

        grid(b, (2,), step)
        b.emit(ops.Assert(b.apply("le", count, 4), None, "Too many.", kind="check"))

    assert parallel_axes(checked(build(body, (), (12,)))) == []


def test_loop_that_the_outermost_counter_bounds_stays_out_of_the_parallel_nest():
    def body(b, out):
        def step(i, j):
            b.loop(0, i, lambda k: b.store(out, block(out, (1, 1, 1), i, j, k), b.index(k, (), INT32)))

        grid(b, (4, 2), step)

    assert orders(checked(build(body, (4, 2, 4)))) == ["parallel", "parallel", "sequential"]


def row(position):
    return Window((16,), (Affine.of(position), lane(0)))


def entry(b, data, n):
    return b.load(data, Window((), (Affine.of(n),)))


def bump(b, buffer, window, amount=1):
    b.store(buffer, window, b.apply("add", b.apply("mul", b.load(buffer, window), 3), amount))


def store_through_an_index_that_may_be_the_same(b, data, x, out):
    first, second = entry(b, data, 0), entry(b, data, 1)
    b.store(out, row(first), b.load(x, row(0)))
    b.store(out, row(second), b.load(x, row(1)))
    b.store(out, row(3), b.load(out, row(first)))


def store_whose_lanes_meet(b, data, x, out):
    folded = Window((2, 16), (Affine(), lane(1)))
    b.store(out, folded, b.load(x, Window.whole((2, 16))))
    b.store(out, Window((2, 16), (lane(0) + 2, lane(1))), b.load(out, folded))


def masked_store_over_a_whole_one(b, data, x, out):
    b.store(out, row(0), b.load(x, row(0)))
    b.store(out, replace(row(0), guards=(lane(0) - entry(b, data, 0),)), b.load(x, row(1)))
    b.store(out, row(1), b.load(out, row(0)))


def index_that_wraps_back_into_range(b, data, x, out):
    def step(i):
        wrapped = b.apply("mul", b.apply("mul", b.index(i, (), INT32), 2**30), 4)
        bump(b, out, row(wrapped), b.index(i, (), INT32))

    grid(b, (4,), step)


def wild_load_in_a_loop_that_does_not_run(b, data, x, out):
    wild = Affine.of(entry(b, data, 0)) * 100
    b.loop(0, entry(b, data, 2), lambda k: bump(b, out, row(0), b.load(x, row(wild))))


def wild_window_in_a_loop_that_does_not_run(b, data, x, out):
    wild = Affine.of(entry(b, data, 0)) * 100
    b.loop(0, entry(b, data, 2), lambda k: bump(b, out, row(wild)))


def fixed_window_that_a_moving_one_crosses(b, data, x, out):
    def step(k):
        bump(b, out, row(2))
        bump(b, out, row(k), 2)

    b.loop(0, 4, step)


def first_trip_that_reads_what_the_body_wrote(b, data, x, out):
    def step(k):
        bump(b, out, row(0))
        when(b, "eq", k, 0, lambda: b.store(out, row(1), b.load(out, row(0))))

    b.loop(0, 3, step)


def last_trip_that_needs_an_overwritten_row(b, data, x, out):
    def step(k):
        old = b.load(out, row(0))
        bump(b, out, row(0))
        when(b, "eq", k, 2, lambda: b.store(out, row(1), old))

    b.loop(0, 3, step)


def tile_that_a_parallel_loop_overwrites_the_source_of(b, data, x, out):
    bump(b, out, row(1))
    old = b.load(out, row(0))
    grid(b, (4,), lambda i: bump(b, out, row(i), old))


def copy_of_a_row_that_then_changes(b, data, x, out):
    kept = b.allocate("kept", (2, 16), INT32)
    b.store(kept, row(entry(b, data, 0)), b.load(out, row(0)))
    bump(b, out, row(0))
    b.store(out, row(1), b.load(kept, row(entry(b, data, 1))))


def output_that_a_step_reads_before_it_overwrites(b, data, x, out):
    def step(i):
        old = b.load(out, row(0))
        b.store(out, row(0), b.apply("add", old, b.load(x, row(i))))

    grid(b, (4,), step)


def product_that_is_used_twice(b, data, x, out):
    square = Window.whole((4, 4))
    product = b.dot(b.load(x, square), b.load(x, square), INT32)
    b.store(out, square, b.apply("mul", b.apply("add", product, b.load(out, square)), product))


def carry_that_widens_only_on_the_second_trip(b, data, x, out):
    ones = b.full((16,), 1, INT32)
    _, late = b.loop(0, 3, lambda k, early, late: [b.load(x, row(k)), b.apply("add", early, late)], [ones, ones])
    b.store(out, row(0), late)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "body",
    [
        store_through_an_index_that_may_be_the_same,
        store_whose_lanes_meet,
        masked_store_over_a_whole_one,
        index_that_wraps_back_into_range,
        wild_load_in_a_loop_that_does_not_run,
        wild_window_in_a_loop_that_does_not_run,
        fixed_window_that_a_moving_one_crosses,
        first_trip_that_reads_what_the_body_wrote,
        last_trip_that_needs_an_overwritten_row,
        tile_that_a_parallel_loop_overwrites_the_source_of,
        copy_of_a_row_that_then_changes,
        output_that_a_step_reads_before_it_overwrites,
        product_that_is_used_twice,
        carry_that_widens_only_on_the_second_trip,
    ],
)
def test_passes_stop_short_of(body, target):
    checked(build(body, (3,), X.shape, X.shape), target, [np.int32([1, 1, 0]), X, X[::-1] * 2])
