"""Which loops run in parallel, and who owns scratch."""

import pytest
from support.passes import CPU, block, build, checked, find, grid, orders, when

from tilax.errors import TilaxWarning
from tilax.ir import Affine, Order, Window, lane, ops
from tilax.ir.dtypes import INT32
from tilax.passes import optimize

pytestmark = pytest.mark.filterwarnings("error")
ROW = (1, 4)
DECLARED = (Order.DECLARED,) * 2


def scatter(position, declared=()):
    def body(b, table, out):
        def step(i):
            number = b.index(i, (), INT32)
            b.store(out, block(out, ROW, position(b, number, b.load(table, Window((), (Affine.of(i),)))), 0), number)

        grid(b, (6,), step, declared)

    return build(body, (6,), (6, 4))


def shuffled(b, i, _):
    return b.apply("rem", b.apply("mul", i, 5), 6)


def cycle(b, i, _):
    return b.apply("rem", i, 3)


def constant(b, i, _):
    return 2


def looked_up(b, i, entry):
    return entry


@pytest.mark.parametrize(
    ("position", "order"), [(shuffled, "parallel"), (cycle, "sequential"), (looked_up, "sequential")]
)
def test_undeclared_axis_is_parallel_only_when_proven(position, order):
    assert orders(checked(scatter(position))) == [order]


def test_declared_axis_is_trusted_when_nothing_is_proven():
    assert orders(optimize(scatter(looked_up, DECLARED), CPU)) == ["parallel"]


@pytest.mark.parametrize("position", [cycle, constant])
def test_proven_conflict_runs_in_order_and_warns_once(position):
    with pytest.warns(TilaxWarning, match="grid axis 0 is declared parallel") as caught:
        assert "parallel" not in orders(checked(scatter(position, DECLARED)))
    assert len(caught) == 1


def test_steps_that_take_a_lock_run_in_order_with_no_warning():
    def body(b, lock, total):
        def step(i):
            zero, one, whole = b.constant(0, INT32), b.constant(1, INT32), Window.whole(())
            is_mine = b.apply("eq", b.atomic("cas", lock, whole, one, zero), zero)
            b.store(total, None, b.apply("add", b.load(total), b.convert(is_mine, INT32)))
            b.atomic("xchg", lock, whole, zero)

        grid(b, (3,), step, DECLARED)

    assert orders(checked(build(body, (), (4,), outputs=2))) == ["sequential"]


def test_overlapping_windows_conflict():
    def body(b, out):
        grid(
            b,
            (3,),
            lambda i: b.store(out, Window((4,), (lane(0) + Affine.of(i) * 2,)), b.index(i, (), INT32)),
            DECLARED,
        )

    with pytest.warns(TilaxWarning):
        assert orders(checked(build(body, (8,)))) == ["sequential"]


def running_total(cleared, declared):
    def body(b, x, out):
        acc = b.allocate("acc", (2, 4), INT32)

        def step(i, k):
            when(b, "eq", k, 0, lambda: b.store(acc, Window.whole((cleared, 4)), b.constant(0, INT32)))
            b.store(acc, None, b.apply("add", b.load(acc), b.load(x, block(x, (2, 4), k, 0))))
            when(b, "eq", k, 2, lambda: b.store(out, block(out, (2, 4), i, 0), b.load(acc)))

        grid(b, (3, 3), step, declared)

    return build(body, (6, 4), (6, 4))


def test_scratch_that_is_only_partly_cleared_carries_state():
    assert orders(checked(running_total(2, ())))[0] == "parallel"
    assert orders(checked(running_total(1, ())))[0] == "sequential"
    with pytest.warns(TilaxWarning, match="acc"):
        assert orders(checked(running_total(1, DECLARED[:1])))[0] == "sequential"


def test_scratch_filled_row_by_row_is_private_and_needs_no_zeros():
    def body(b, x, out):
        rows = b.allocate("rows", (4, 4), INT32)

        def step(i):
            b.loop(0, 4, lambda r: b.store(rows, block(rows, ROW, r, 0), b.load(x, block(x, ROW, Affine.of(r) + i, 0))))
            b.store(out, block(out, (4, 4), i, 0), b.load(rows))

        grid(b, (2,), step)

    outer = find(checked(build(body, (8, 4), (8, 4))), ops.For)[0]
    assert outer.order is Order.PARALLEL
    assert [op.zeroed for op in find(outer, ops.Allocate)] == [False]


def test_parallel_axis_moves_outside_a_sequential_one():
    def body(b, x, out):
        def step(k, i):
            mine = block(out, ROW, i, 0)
            b.store(out, mine, b.apply("add", b.apply("mul", b.load(out, mine), 3), b.load(x, block(x, ROW, k, 0))))

        grid(b, (3, 4), step)

    loops = find(checked(build(body, (3, 4), (4, 4))), ops.For)
    assert [(loop.grid_axis, loop.order.value) for loop in loops] == [(1, "parallel"), (0, "sequential")]


def test_axes_keep_their_order_when_steps_meet_diagonally():
    def body(b, out):
        def step(k, i):
            mine = block(out, ROW, Affine.of(i) + k, 0)
            b.store(out, mine, b.apply("add", b.apply("mul", b.load(out, mine), 3), b.index(k, (), INT32)))

        grid(b, (3, 4), step)

    assert orders(checked(build(body, (6, 4)))) == ["sequential", "parallel"]


def test_tile_made_by_the_first_step_reaches_the_parallel_rest():
    def body(b, x, out):
        square = b.allocate("square", (4, 4), INT32)

        def step(i):
            when(b, "eq", i, 0, lambda: b.store(square, None, b.dot(b.load(x), b.load(x), INT32)))
            b.store(out, block(out, (4, 4), i, 0), b.load(square))

        grid(b, (3,), step)

    (loop,) = find(checked(build(body, (4, 4), (12, 4))), ops.For)
    assert loop.order is Order.PARALLEL and not find(loop, ops.Dot)


@pytest.mark.parametrize(
    ("kinds", "used", "order"),
    [(["add", "add"], False, "parallel"), (["add", "max"], False, "sequential"), (["add"], True, "sequential")],
)
def test_atomics_commute_when_alike_and_unread(kinds, used, order):
    def body(b, counter, out):
        def step(i):
            for kind in kinds:
                old = b.atomic(kind, counter, Window.whole(ROW), b.index(i, (), INT32))
            b.store(out, block(out, ROW, i, 0), old if used else b.constant(1, INT32))

        grid(b, (4,), step)

    assert orders(checked(build(body, ROW, (4, 4), outputs=2))) == [order]


@pytest.mark.parametrize(("declared", "order"), [((), "sequential"), (DECLARED, "parallel")])
def test_print_keeps_an_undeclared_axis_in_order(declared, order):
    kernel = build(lambda b, _: grid(b, (4,), lambda i: b.emit(ops.Print((i,))), declared), ROW)
    assert orders(optimize(kernel, CPU)) == [order]


@pytest.mark.parametrize("declared", [(), DECLARED])
def test_output_used_as_scratch_is_private_and_keeps_the_last_step(declared):
    def body(b, x, workspace, out):
        def step(h, i, k):
            when(b, "eq", k, 0, lambda: b.store(workspace, None, b.index(Affine.of(h) * 3 + i, (), INT32)))
            b.store(workspace, None, b.apply("add", b.load(workspace), b.load(x, block(x, ROW, k, 0))))
            when(b, "eq", k, 2, lambda: b.store(out, block(out, ROW, Affine.of(h) * 3 + i, 0), b.load(workspace)))

        grid(b, (2, 3, 3), step, declared)

    kernel = checked(build(body, (3, 4), ROW, (6, 4), outputs=2))
    assert orders(kernel) == ["parallel", "parallel", "sequential"] and not find(kernel, ops.Allocate)


@pytest.mark.parametrize("declared", [(), DECLARED[:1]])
@pytest.mark.parametrize(("reset", "order"), [("select", "parallel"), (0, "parallel"), (1, "sequential")])
def test_accumulator_is_reset_by_a_select_or_by_the_last_step(reset, order, declared):
    def body(b, x, out):
        acc = b.allocate("acc", ROW, INT32)

        def step(i, k):
            old = b.load(acc)
            if reset == "select":
                old = b.select(b.apply("eq", k, 0), b.constant(0, INT32), old)
            b.store(acc, None, b.apply("add", old, b.load(x, block(x, ROW, k, 0))))
            b.store(out, block(out, ROW, i, 0), b.load(acc))
            if reset != "select":
                when(b, "eq", k, 3, lambda: b.store(acc, None, b.constant(reset, INT32)))

        grid(b, (3, 4), step, declared if order == "parallel" else ())

    assert orders(checked(build(body, (4, 4), (3, 4))))[0] == order
