import math

import numpy as np
import pytest
from support.passes import CPU, GPU, assert_same_results, block, build, checked, find, grid, when

from tilax.errors import BoundsError
from tilax.ir import Affine, Window, lane, ops, to_text, traverse
from tilax.ir.dtypes import FLOAT32, INT32
from tilax.passes import optimize, refuse_bad_accesses
from tilax.passes.simplify import simplify


def functions(kernel):
    return [op.function for op in find(kernel, ops.Elementwise)]


def test_floor_division_of_a_counter_is_a_plain_division():
    def body(b, out):
        def step(i):
            x = b.index(i, (), INT32)
            quotient, sign = b.apply("div", x, 3), b.apply("min", b.apply("max", x, -1), 1)
            adjust = b.apply("and", b.apply("ne", sign, 1), b.apply("ne", b.apply("rem", x, 3), 0))
            b.store(out, block(out, (1,), i), b.select(adjust, b.apply("sub", quotient, 1), quotient))

        grid(b, (9,), step)

    assert functions(checked(build(body, (9,)))) == ["div"]


def test_integers_that_may_wrap_are_not_reasoned_about():
    def body(b, x, out):
        value = b.load(x)
        grows = b.apply("lt", value, b.apply("add", value, 1))
        b.store(out, None, b.apply("add", b.convert(grows, INT32), b.apply("div", b.apply("mul", value, 3), 3)))

    checked(build(body, (3,), (3,)), inputs=[np.array([2**31 - 1, -(2**31), 5], np.int32), np.zeros(3, np.int32)])


def test_float_identities_that_change_a_bit_are_left_alone():
    def body(b, x, out):
        value = b.apply("mul", b.load(x), 1.0)
        b.store(out, None, b.apply("div", 1.0, b.apply("add", b.apply("mul", value, 0.0), 0.0)))

    inputs = [np.array([-1.0, math.inf, 2.0], np.float32), np.zeros(3, np.float32)]
    assert functions(checked(build(body, (3,), (3,), dtype=FLOAT32), inputs=inputs)) == ["mul", "add", "div"]


def test_zeros_of_both_signs_stay_apart():
    def body(b, out):
        for n, zero in enumerate((0.0, -0.0)):
            b.store(out, block(out, (1,), n), b.apply("div", b.load(out, block(out, (1,), n)), zero))

    checked(build(body, (2,), dtype=FLOAT32), inputs=[np.ones(2, np.float32)])


def test_masks_of_comparisons_become_guards_and_others_stay():
    def body(b, x, out):
        rows, columns = b.index(lane(0), (4,), INT32), b.index(lane(0), (8,), INT32)
        prefix = b.broadcast(b.apply("lt", rows, 3), (4, 8), [0])
        holes = b.broadcast(b.apply("lt", b.apply("xor", columns, 5), 4), (4, 8), [1])
        b.store(out, None, b.load(x, Window((4, 8), (lane(0), lane(1)), mask=b.apply("and", prefix, holes))))

    (load,) = find(checked(build(body, (4, 8), (4, 8))), ops.Load)
    assert load.window.guards == (2 - lane(0),) and load.window.mask.shape == (1, 8)


def test_slice_of_a_load_is_narrowed_unless_memory_changed():
    def body(b, x, out):
        first, second = b.load(x), b.load(out)
        b.store(out, None, b.constant(0, INT32))
        b.store(out, Window.whole((2,)), b.apply("add", b.slice(first, [1], (2,)), b.slice(second, [2], (2,))))

    assert sorted(load.result.shape for load in find(checked(build(body, (8,), (8,))), ops.Load)) == [(2,), (8,)]


def test_broadcasts_sink_into_the_store():
    def body(b, x, out):
        b.store(out, None, b.apply("mul", b.broadcast(b.load(x), (4, 8)), b.full((4, 8), 3, INT32)))

    kernel = checked(build(body, (4, 1), (4, 8)))
    assert not find(kernel, ops.Reindex) and find(kernel, ops.Store)[0].value.shape == (4, 1)


def test_loads_are_shared_and_forwarded_and_dead_stores_dropped():
    def body(b, x, out):
        scratch = b.allocate("scratch", (4,), INT32)
        b.store(out, None, b.load(x))
        b.store(scratch, None, b.apply("mul", b.load(x), b.load(x)))
        b.store(out, None, b.apply("add", b.load(scratch), b.load(out)))

    kernel = checked(build(body, (4,), (4,)))
    assert [type(op) for op in kernel.body.ops] == [ops.Load, ops.Elementwise, ops.Elementwise, ops.Store]


def test_volatile_load_is_a_fence():
    def body(b, flag, out):
        b.store(out, None, b.load(flag, volatile=True))
        b.load(flag, volatile=True)
        b.store(out, None, b.constant(1, INT32))

    kernel = checked(build(body, (1,), (1,)))
    assert len(find(kernel, ops.Load)) == len(find(kernel, ops.Store)) == 2


def test_counters_and_idle_carries_leave_a_loop():
    def body(b, out):
        def step(_, position, same, unused):
            b.store(out, block(out, (1,), position), same)
            return b.apply("add", position, 2), same, b.apply("mul", unused, unused)

        end, _, _ = b.loop(0, 3, step, [b.constant(n, INT32) for n in (1, 7, 3)])
        b.store(out, block(out, (1,), 0), end)

    kernel = checked(build(body, (8,)))
    assert not find(kernel, ops.For)[0].inits
    assert all(store.window.is_total for store in find(kernel, ops.Store))


def lookup(masked):
    def body(b, picks, table, out):
        pick = b.load(picks)
        wanted = b.apply("ne", pick, 3) if masked else None
        window = Window((4,), (Affine.of(pick),), (Affine.of(pick), 5 - Affine.of(pick)), wanted)
        b.emit(ops.Assert(b.active(Window((4,), (), window.guards)), wanted, "out of range"))
        b.store(out, None, b.load(table, window))

    return build(body, (4,), (6,), (4,))


@pytest.mark.parametrize("masked", [False, True])
def test_an_access_keeps_either_its_check_or_its_guards(masked):
    stopping, skipping = checked(lookup(masked), CPU), checked(lookup(masked), GPU)
    assert find(stopping, ops.Assert) and not find(stopping, ops.Load)[-1].window.guards
    assert not find(skipping, ops.Assert) and len(find(skipping, ops.Load)[-1].window.guards) == 2
    assert len(find(simplify(lookup(masked), GPU), ops.Load)[-1].window.guards) == 2


def reads_past_the_end(steps, condition):
    def body(b, x, out):
        def read(i):
            row = b.apply("mul", b.apply("div", b.index(i, (), INT32), 2), 3)
            b.emit(ops.Assert(b.apply("lt", row, 6), None, "x is out of range.", ("row ", row, " of 6.")))

        def step(_, i):
            when(b, "le", i, condition(b, x), lambda: read(i))

        grid(b, (2, steps), step)

    return build(body, (1,), (1,))


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("steps", [5, 10**9])
def test_certain_failure_is_refused_with_its_grid_point(target, steps):
    with pytest.raises(BoundsError, match=r"row 6 of 6.*grid point \(0, 4\)"):
        optimize(reads_past_the_end(steps, lambda b, x: 99), target)


def test_failure_that_depends_on_data_or_is_never_reached_is_not_refused():
    on_data = reads_past_the_end(5, lambda b, x: b.load(x, Window((), (Affine(),))))
    refuse_bad_accesses(on_data)
    assert find(optimize(on_data, CPU), ops.Assert)
    assert not find(optimize(reads_past_the_end(5, lambda b, x: 3), CPU), ops.Assert)


def test_long_chain_needs_no_deep_recursion():
    def body(b, x, out):
        value, number = b.load(x), b.load(x, Window((), (Affine(),)))
        for n in range(700):
            number = b.apply("min", b.apply("add", number, 1), 1000 + n)
            value = b.apply("add", value, number)
        b.emit(ops.Assert(b.apply("le", 0, number), None, "negative"))
        b.store(out, None, value)

    kernel = build(body, (4,), (4,))
    simplified = simplify(checked(kernel), CPU)
    assert_same_results(kernel, simplified, [np.ones(4, np.int32)] * 2)
    assert to_text(simplify(simplified, CPU)) == to_text(simplified)
    assert len(list(traverse.walk(simplified.body))) < len(list(traverse.walk(kernel.body)))


@pytest.mark.parametrize("restored", [0, 1])
def test_slice_of_a_loaded_row_outlives_the_row(restored):
    """The row is stored again elsewhere in its buffer, so its value is still there, but not where it was loaded."""

    def body(b, rows, head):
        first, second = (b.load(rows, block(rows, (1, 8), n, 0)) for n in range(2))
        b.store(rows, block(rows, (1, 8), 0, 0), second)
        b.store(rows, block(rows, (1, 8), 1, 0), first)
        b.store(head, None, b.slice((first, second)[restored], (0, 2), (1, 4)))

    inputs = [np.arange(16, dtype=np.int32).reshape(2, 8), np.zeros((1, 4), np.int32)]
    checked(build(body, (2, 8), (1, 4), outputs=2), inputs=inputs)


@pytest.mark.parametrize(
    ("index", "is_forwarded"),
    [
        ((lane(0) + 2, lane(1) + 2), True),
        ((lane(0) + 3, lane(1)), False),
        ((lane(1), lane(0)), False),
        ((2 * lane(0), lane(1)), False),
    ],
    ids=["a corner", "past the edge", "turned", "strided"],
)
def test_a_slice_of_stored_sums_needs_no_scratch(index, is_forwarded):
    def body(b, x, out):
        sums = b.allocate("sums", (6, 4), x.dtype)
        b.store(sums, Window.whole((4, 4)), b.dot(b.load(x), b.load(x), x.dtype))
        b.store(out, None, b.load(sums, Window((2, 2), index)))

    assert bool(find(checked(build(body, (4, 4), (2, 2))), ops.Allocate)) != is_forwarded
