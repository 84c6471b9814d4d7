"""Kernels just beyond the conditions of the passes that make tasks."""

from dataclasses import replace

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, assert_same_results, build, find, sharing

from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Order, Window, lane, ops, verify
from tilax.tiling.join_dot_steps import join_dot_steps
from tilax.tiling.order_programs import start_longest_first
from tilax.tiling.outline_programs import outline_programs
from tilax.tiling.privatise_atomics import privatise_atomics
from tilax.tiling.share_reductions import share_reductions


def row(i, size=8):
    return Window((size,), (Affine.of(i), lane(0)))


@pytest.mark.parametrize("rows_meet", [True, False])
def test_an_inner_loop_that_loses_its_atomics_is_no_longer_parallel(rows_meet):
    def body(b, i, x, table):
        values, own = b.load(x, row(i)), row(0 if rows_meet else i)
        b.loop(0, 5, lambda _: b.emit(ops.Atomic(None, "add", table, own, values)), order=Order.PARALLEL)

    kernel = build(body, [((2, 8), I32)], [((500, 8), I32)], (2,))
    private = privatise_atomics(kernel, 2)
    assert not find(private, ops.Atomic)
    assert find(private, ops.For)[-1].order is Order.SEQUENTIAL
    assert_same_results(kernel, private)


def test_a_triangle_of_programs_gets_private_tables():
    def body(b, i, x, table):
        b.loop(
            0, i + 1, lambda j: b.emit(ops.Atomic(None, "add", table, row(0), b.load(x, row(j)))), order=Order.PARALLEL
        )

    kernel = build(body, [((6, 8), I32)], [((1, 8), I32)], (6,))
    private = privatise_atomics(kernel, 2)
    assert not find(private, ops.Atomic) and find(private, ops.Allocate)
    assert_same_results(kernel, private)


def test_a_triangle_of_growing_programs_can_be_reordered():
    def body(b, i, x, out):
        def program(j):
            (total,) = b.loop(0, i + j, lambda k, t: [b.apply("add", t, b.load(x, row(k)))], [b.full((8,), 0, I32)])
            b.store(out, Window((8,), (i, Affine.of(j), lane(0))), total)

        b.loop(0, i + 1, program, order=Order.PARALLEL)

    kernel = build(body, [((8, 8), I32)], [((4, 4, 8), I32)], (4,))
    assert_same_results(kernel, start_longest_first(kernel))


STEPS = {
    "adds": lambda b, total, term, i, out: b.apply("add", term, total),
    "is subtracted": lambda b, total, term, i, out: b.apply("sub", term, total),
    "doubles": lambda b, total, term, i, out: b.apply("add", b.apply("add", total, total), term),
    "mixes": lambda b, total, term, i, out: b.apply("max", b.apply("add", total, term), 0),
    "is stored": lambda b, total, term, i, out: b.store(out, row(i), total) or b.apply("add", total, term),
    "passes through memory": lambda b, total, term, i, out: (
        b.store(out, row(i + 1), term) or b.apply("add", total, b.load(out, row(i)))
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_loop_is_shared_only_if_it_is_a_plain_total(name):
    def body(b, _, x, out):
        def step(i, total):
            return [STEPS[name](b, total, b.load(x, row(i)), Affine.of(i), out)]

        b.store(out, row(0), b.load(x, row(0)))
        b.store(out, row(15), b.loop(0, 13, step, [b.load(x, row(14))])[0])

    kernel = build(body, [((16, 8), I32)], [((16, 8), I32)], (1,))
    shared = share_reductions(kernel, sharing(64))
    assert (shared is not kernel) == (name == "adds")
    assert_same_results(kernel, shared)


def test_what_follows_a_shared_sum_does_not_reread_what_was_overwritten():
    def body(b, _, x, out):
        old = b.load(out)
        b.store(out, None, b.load(x))
        b.store(out, None, b.apply("add", old, b.reduce("add", b.apply("add", old, b.load(x)), [0])))

    kernel = build(body, [((100,), I32)], [((100,), I32)], (1,))
    kernel = replace(kernel, inputs=kernel.inputs + kernel.outputs)
    assert_same_results(kernel, share_reductions(kernel, sharing(64)))


@pytest.mark.parametrize(
    "stride, limit, joins",
    [(4, lambda k: 9 - lane(1) - 4 * k, True), (3, lambda k: Affine(), False), (4, lambda k: 2 - lane(1), False)],
    ids=["ragged end", "overlapping steps", "a guard on each step"],
)
def test_dot_steps_join_only_along_one_long_axis(stride, limit, joins):
    def body(b, x, y, out):
        def step(counter, acc):
            k = Affine.of(counter)
            lhs = b.load(x, Window((2, 4), (lane(0), lane(1) + stride * k), (limit(k),)))
            return [b.dot(lhs, b.load(y, Window((4, 2), (lane(0) + 4 * k, lane(1)))), I32, acc)]

        b.store(out, None, b.loop(1, 3, step, [b.full((2, 2), 1, I32)])[0])

    kernel = build(body, [((2, 12), I32), ((12, 2), I32)], [((2, 2), I32)])
    joined = join_dot_steps(kernel)
    assert bool(find(joined, ops.For)) != joins
    assert_same_results(kernel, joined)


def awkward_columns(length):
    """Columns whose totals have the same bits in any order."""
    x = np.tile(np.array([-0.0, 0.0, -np.inf, np.inf, -1, 1, 2, -3], F32), (length, 1))
    x[-1, 4:7], x[0, 6] = (-np.inf, np.nan, np.inf), -np.inf
    return x


def assert_same_floats(before, after, inputs):
    verify(after)
    assert after is not before
    (got,), (want,) = interpret(after, inputs), interpret(before, inputs)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.parametrize("function", ["add", "sub", "max", "min"])
def test_a_share_of_no_trips_changes_no_total(function):
    def body(b, _, x, bounds, out):
        lower, upper = (b.load(bounds, Window((), (Affine.of(n),))) for n in (0, 1))
        (total,) = b.loop(lower, upper, lambda i, t: [b.apply(function, t, b.load(x, row(i)))], [b.load(x, row(0))])
        b.store(out, None, total)

    kernel = build(body, [((13, 8), F32), ((2,), I32)], [((8,), F32)], (1,))
    shared = share_reductions(kernel, sharing(8))
    for bounds in (0, 13), (10, 13), (5, 5), (9, 2), (2**31 - 1, -(2**31)):
        assert_same_floats(kernel, shared, [awkward_columns(13), np.array(bounds, I32)])


@pytest.mark.parametrize("total", ["add", "max", "min", "dot"])
def test_the_padding_of_a_ragged_share_changes_no_total(total):
    def body(b, _, x, out):
        terms = b.apply("div", 1, b.load(x))  # Past the end, they are infinite.
        if total == "dot":
            b.store(out, None, b.dot(b.transpose(terms, (1, 0)), terms, F32, b.constant(-0.0, F32)))
        else:
            b.store(out, None, b.reduce(total, terms, [0]))

    kernel = build(body, [((13, 8), F32)], [((8, 8), F32)], (1,))
    with np.errstate(divide="ignore"):
        x = 1 / awkward_columns(13)
    assert_same_floats(kernel, share_reductions(kernel, sharing(2)), [x])


def heavy(b, tile):
    for _ in range(12):
        tile = b.apply("add", b.apply("mul", tile, 3), 1)
    return tile


def clear(b, out):
    b.loop(0, 64, lambda i: b.store(out, row(i), b.constant(0, I32)), order=Order.PARALLEL)


def a_tile_from_before_a_store(b, x, out):
    old = b.transpose(b.load(out), (1, 0))
    clear(b, out)
    b.store(out, None, heavy(b, b.transpose(old, (1, 0))))


def a_tile_for_after_a_store(b, x, out):
    old = b.load(out)
    b.store(out, None, heavy(b, old))
    b.loop(0, 1, lambda _: b.store(out, None, b.apply("add", b.load(out), old)), order=Order.PARALLEL)


def scratch_that_is_read_later(b, x, out):
    kept = b.allocate("kept", x.shape, I32)
    b.store(kept, None, heavy(b, b.apply("add", b.load(kept), b.load(x))))
    b.loop(0, 64, lambda i: b.store(out, row(i), b.load(kept, row(63 - Affine.of(i)))), order=Order.PARALLEL)


def tiles_that_are_carried(b, x, out):
    def step(_, last, before):
        clear(b, out)
        return heavy(b, b.apply("add", last, before)), last

    b.store(out, None, b.loop(0, 3, step, [b.load(x), b.load(out)])[1])


@pytest.mark.parametrize(
    "body", [a_tile_from_before_a_store, a_tile_for_after_a_store, scratch_that_is_read_later, tiles_that_are_carried]
)
def test_values_cross_the_edge_of_an_outlined_stretch(body):
    kernel = build(body, [((64, 8), I32)], [((64, 8), I32)])
    kernel = replace(kernel, inputs=kernel.inputs + kernel.outputs)
    outlined = outline_programs(kernel, sharing(8, least_part=1))
    assert outlined is not kernel
    assert_same_results(kernel, outlined)


@pytest.mark.parametrize("volatile", [False, True])
def test_a_stretch_that_talks_to_other_programs_is_not_outlined(volatile):
    def body(b, x, out):
        b.store(out, None, heavy(b, b.load(x, volatile=volatile)))

    kernel = build(body, [((64, 8), I32)], [((64, 8), I32)])
    assert (outline_programs(kernel, sharing(8, least_part=1)) is kernel) == volatile
