"""Peeling, splitting, promotion and hoisting."""

import numpy as np
import pytest
from support.passes import CPU, GPU, block, build, checked, find, grid, orders, when

from tilax.ir import Affine, Order, Window, lane, ops
from tilax.ir.dtypes import INT32

TILE = (4, 4)
DECLARED = (Order.DECLARED, Order.DECLARED)


def matmul(flush, declared, m=8, depth=12):
    def body(b, x, y, out):
        acc = b.allocate("acc", TILE, INT32)
        steps = -(-depth // 4)

        def step(i, j, k):
            when(b, "eq", k, 0, lambda: b.store(acc, None, b.full(TILE, 0, INT32)))
            product = b.dot(b.load(x, block(x, TILE, i, k)), b.load(y, block(y, TILE, k, j)), INT32)
            total = b.apply("add", b.load(acc), product)
            b.store(acc, None, total)

            def write():
                b.store(out, block(out, TILE, i, j), b.apply("mul", b.load(acc), 3))

            write() if flush == "always" else when(b, "eq", k, steps - 1, write)

        grid(b, (-(-m // 4), 2, steps), step, declared)

    return build(body, (m, depth), (depth, 8), (m, 8))


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("declared", [(), DECLARED])
@pytest.mark.parametrize("flush", ["always", "last"])
@pytest.mark.parametrize("m", [8, 7])
def test_accumulator_in_scratch_becomes_one_clean_loop(flush, declared, target, m):
    kernel = checked(matmul(flush, declared, m), target)
    assert orders(kernel) == ["parallel", "parallel", "sequential"]
    assert not find(kernel, ops.Allocate | ops.If)
    loop = find(kernel, ops.For)[-1]
    assert [type(op) for op in loop.body.ops] == [ops.Load, ops.Load, ops.Dot]
    assert (loop.body.ops[-1].acc,) == loop.carried


def test_ragged_last_step_is_split_off():
    kernel = checked(matmul("last", DECLARED, depth=14))
    loop = find(kernel, ops.For)[-1]
    assert loop.upper == Affine.of(3)
    assert [load.window.is_total for load in find(kernel, ops.Load)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("shape", "offset", "use", "is_split"),
    [
        (TILE, "data", "add", False),
        (TILE, "data", "dot", True),
        (TILE, "none", "add", True),
        ((), "none", "add", False),
    ],
)
def test_a_loop_is_not_split_for_the_edge_of_a_scalar_load_or_of_one_at_an_offset_from_data(
    shape, offset, use, is_split
):
    def body(b, numbers, x, out):
        trips, start = (Affine.of(b.load(numbers, Window((), (Affine.of(n),)))) for n in range(2))

        def step(k, total):
            row = Affine.of(k) * 4 + (start if offset == "data" else 0) + (lane(0) if shape else 0)
            tile = b.load(x, Window(shape, (row, lane(1) if shape else Affine()), (row, 13 - row)))
            return [b.dot(tile, total, INT32) if use == "dot" else b.apply("add", total, tile)]

        b.store(out, None, *b.loop(0, trips + 3, step, [b.load(out)]))

    assert (len(find(checked(build(body, (2,), (14, 4), TILE)), ops.For)) > 1) == is_split


def test_triangular_guards_become_bounds():
    def body(b, x, out):
        acc = b.allocate("acc", TILE, INT32)

        def step(i, j):
            def absorb(factor):
                nearest = b.apply("min", b.index(i), b.index(j))
                tile = b.load(x, block(x, TILE, nearest, 0))
                b.store(acc, None, b.apply("add", b.apply("mul", b.load(acc), factor), tile))

            when(b, "eq", j, 0, lambda: b.store(acc, None, b.constant(1, INT32)))
            when(b, "lt", j, i, lambda: absorb(2))
            when(b, "eq", j, i, lambda: absorb(3))
            when(b, "eq", j, 4, lambda: b.store(out, block(out, TILE, i, 0), b.load(acc)))

        grid(b, (5, 5), step)

    kernel = checked(build(body, (20, 4), (20, 4)))
    outer, inner = find(kernel, ops.For)
    assert outer.order is Order.PARALLEL and inner.upper == Affine.of(outer.counter)
    assert not find(kernel, ops.If | ops.Allocate)


@pytest.mark.parametrize("bounds", [(0, 0), (2, 3), (1, 4), (3, 1)])
def test_first_and_last_guards_with_unknown_trips(bounds):
    def body(b, limits, out):
        start, stop = (b.load(limits, Window((), (Affine.of(n),))) for n in range(2))

        def update(function, x):
            b.store(out, None, b.apply(function, b.load(out), x))

        def step(k):
            when(b, "eq", k, start, lambda: b.store(out, None, b.constant(1, INT32)))
            update("add", b.index(k, (), INT32))
            when(b, "eq", k, Affine.of(stop) - 1, lambda: update("mul", -2))

        b.loop(start, stop, step)

    kernel = checked(build(body, (2,), TILE), inputs=[np.array(bounds, np.int32), np.full(TILE, 77, np.int32)])
    (loop,) = find(kernel, ops.For)
    assert not find(loop, ops.If | ops.Access)


@pytest.mark.parametrize("length", [-9, 0, 5, 6, 99])
def test_guard_with_a_stride_and_a_loaded_limit(length):
    def body(b, limit, out):
        n = b.load(limit, Window((), (Affine(),)))

        def step(k, total):
            inside = b.apply("lt", b.apply("mul", b.index(k, (), INT32), 3), n)
            return b.branch(inside, lambda: [b.apply("mul", total, 2)], lambda: [b.apply("add", total, 1)])

        b.store(out, None, b.loop(0, 6, step, [b.load(out)])[0])

    kernel = checked(build(body, (1,), TILE), inputs=[np.array([length], np.int32), np.ones(TILE, np.int32)])
    assert not find(kernel, ops.If)


def test_branch_stays_behind_a_read_of_what_it_writes():
    def body(b, out):
        state = b.allocate("state", (1, 4), INT32)

        def step(k):
            b.store(out, block(out, (1, 4), k, 0), b.load(state))
            when(b, "eq", k, 0, lambda: b.store(state, None, b.constant(5, INT32)))

        b.loop(0, 4, step)

    checked(build(body, TILE))


def test_last_step_gets_a_value_that_memory_has_lost():
    def body(b, x, out):
        def step(k):
            before = b.load(x)
            b.store(x, None, b.apply("add", before, 1))
            when(b, "eq", k, 3, lambda: b.store(out, None, before))

        b.loop(0, 4, step)

    assert not find(checked(build(body, TILE, TILE, outputs=2)), ops.If)


@pytest.mark.parametrize(("offset", "promoted"), [(0, False), (4, True)])
def test_window_is_promoted_only_if_no_moving_view_crosses_it(offset, promoted):
    def body(b, state, seen):
        def step(t):
            row = block(state, (1, 4), 2, 0)
            b.store(state, row, b.apply("add", b.load(state, row), 1))
            b.store(seen, block(seen, (1, 4), t, 0), b.load(state, block(state, (1, 4), Affine.of(t) + offset, 0)))

        b.loop(0, 4, step)

    (loop,) = find(checked(build(body, (8, 4), TILE, outputs=2)), ops.For)
    assert bool(loop.inits) == promoted


def test_scratch_is_promoted_through_a_branch_on_data():
    def body(b, flags, out):
        acc = b.allocate("acc", (1, 4), INT32)

        def step(k):
            when(
                b, "eq", b.load(flags, Window((), (Affine.of(k),))), 1, lambda: b.store(acc, None, b.constant(9, INT32))
            )
            b.store(acc, None, b.apply("add", b.load(acc), 1))
            b.store(out, block(out, (1, 4), k, 0), b.load(acc))

        b.loop(0, 8, step)

    assert not find(checked(build(body, (8,), (8, 4))), ops.Allocate)


def test_invariant_load_leaves_a_sequential_loop_but_not_a_parallel_one():
    def body(b, x, out):
        def program(i):
            (total,) = b.loop(0, 3, lambda _, t: [b.apply("mul", t, b.load(x))], [b.full(TILE, 1, INT32)])
            b.store(out, block(out, TILE, i, 0), total)

        grid(b, (2,), program)

    outer, inner = find(checked(build(body, TILE, (8, 4))), ops.For)
    assert find(outer, ops.Load) and not find(inner, ops.Load)


def test_load_and_check_stay_in_a_loop_that_may_not_run():
    def body(b, numbers, x, out):
        trips, row = (b.load(numbers, Window((), (Affine.of(n),))) for n in range(2))
        window = Window((4,), (Affine.of(row), lane(0)), (Affine.of(row), 3 - Affine.of(row)))

        def step(_, total):
            b.emit(ops.Assert(b.active(window), None, "out of range"))
            return [b.apply("add", total, b.load(x, window))]

        b.store(out, None, b.loop(0, trips, step, [b.load(out)])[0])

    inputs = [np.array([0, 1000], np.int32), np.ones(TILE, np.int32), np.ones(4, np.int32)]
    (loop,) = find(checked(build(body, (2,), TILE, (4,)), inputs=inputs), ops.For)
    assert find(loop, ops.Assert)
