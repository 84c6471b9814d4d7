"""Kernels just beyond the conditions under which a tile or a program may be cut."""

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, assert_same_results, build, find, trips

from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Affine, Order, Window, lane, ops, traverse
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.fit_tiles import Limits, fit_tiles
from tilax.tiling.merge_loops import merge_loops
from tilax.tiling.order_programs import order_programs
from tilax.tiling.split_dimensions import split_programs

SMALL, CELL = Limits(64, 2**20), Window((), ())


def test_a_tile_that_was_read_under_a_lock_is_not_read_again_after_it():
    def body(b, i, lock, shared, out):
        one, zero = b.constant(1, I32), b.constant(0, I32)
        b.loop_while(b.apply("eq", one, 1), lambda: [b.apply("ne", b.atomic("cas", lock, CELL, one, zero), 0)])
        b.store(shared, None, b.index(lane(0) + i, (256,), I32))
        seen = b.load(shared)
        b.emit(ops.Atomic(None, "xchg", lock, CELL, zero))
        b.store(out, Window((256,), (i, lane(0))), b.apply("mul", seen, 2))

    kernel = build(body, [], [((), I32), ((256,), I32), ((2, 256), I32)], (2,))
    everything = list(traverse.walk(fit_tiles(kernel, SMALL).body))
    (release,) = [n for n, op in enumerate(everything) if getattr(op, "kind", "") == "xchg"]
    reads = [n for n, op in enumerate(everything) if isinstance(op, ops.Load) and op.buffer is kernel.outputs[1]]
    assert reads and max(reads) < release


def test_a_check_that_is_cut_still_comes_before_the_access_that_relies_on_it():
    def body(b, at, table, out):
        positions = b.load(at)
        b.emit(ops.Assert(b.apply("lt", positions, 8), None, "past the table"))
        first = b.load(at, Window((4,), (lane(0),)))
        b.store(out, None, b.load(table, Window((4,), (Affine.of(first),))))

    fitted = fit_tiles(build(body, [((256,), I32), ((8,), I32)], [((4,), I32)]), SMALL)
    with pytest.raises(KernelError, match="past the table"):
        interpret(fitted, [np.full(256, 10**9, I32), np.zeros(8, I32)])


def test_a_factor_waits_for_the_whole_product():
    def body(b, x, out):
        b.store(out, None, b.apply("mul", b.reduce("mul", b.load(x), [0]), 2.0**100))

    x = np.ones(256, F32)
    x[0], x[-1] = 2.0**60, 2.0**-60
    assert interpret(fit_tiles(build(body, [((256,), F32)], [((1,), F32)]), SMALL), [x])[0] == 2.0**100


def test_programs_that_wait_for_earlier_ones_keep_their_order():
    def body(b, i, flags):
        def wait(j):
            flag = Window((), (Affine.of(j),))
            b.loop_while(b.holds(i), lambda: [b.apply("ne", b.load(flags, flag, volatile=True), 1)])

        b.loop(0, i, wait)
        b.store(flags, Window((), (i,)), b.constant(1, I32))

    (programs, waits) = find(order_programs(build(body, [], [((4,), I32)], (4,)), 2), ops.For)
    assert waits.upper == Affine.of(programs.counter)


def shifted(by, size=128):
    return Window((size,), (lane(0) + by,))


def _shift_in_place(b, x, out):
    b.store(out, None, b.load(x))
    b.store(out, shifted(1), b.apply("add", b.load(out, shifted(0)), 1))


def _reverse_in_place(b, x, out):
    b.store(out, None, b.load(x))
    b.store(out, None, b.load(out, Window((256,), (255 - lane(0),))))


def _outlive_a_write(b, x, out):
    b.store(out, None, b.load(x))
    old = b.load(out)
    b.store(out, None, b.apply("mul", old, 3))
    b.store(out, None, b.apply("sub", b.load(out), old))


def _outlive_a_later_trip(b, x, out):
    b.store(out, None, b.load(x))
    old = b.load(out)
    b.loop(0, 3, lambda _: b.store(out, None, b.apply("add", b.load(out), old)))


def _read_one_lane_of_the_output(b, x, out):
    b.store(out, None, b.load(x))
    b.store(out, None, b.apply("add", b.load(out), b.load(out, Window((), (Affine.of(200),)))))


def _slide_the_window(b, x, out):
    b.store(out, None, b.load(x))
    b.loop(0, 3, lambda i: b.store(out, shifted(i), b.apply("mul", b.load(out, shifted(i)), b.load(x, shifted(5)))))


def _sum_then_overwrite(b, x, out):
    b.store(out, None, b.load(x))
    total = b.reduce("add", b.load(out, Window((256,), (255 - lane(0),))), [0])
    b.store(out, None, b.full((256,), 7, I32))
    b.store(out, shifted(0, 2), total)


def _shift_through_scratch(b, x, out):
    scratch = b.allocate("scratch", (256,), I32)
    b.store(scratch, shifted(3), b.load(x, shifted(0)))
    b.store(out, None, b.load(scratch))


def _loop_of_no_trips(b, x, out):
    (kept,) = b.loop(3, 1, lambda _, tile: [b.apply("add", tile, 1)], [b.load(x)])
    b.store(out, None, kept)


@pytest.mark.parametrize(
    "body, can_split",
    [
        (_shift_in_place, False),
        (_reverse_in_place, False),
        (_outlive_a_write, True),
        (_outlive_a_later_trip, True),
        (_read_one_lane_of_the_output, False),
        (_slide_the_window, False),
        (_sum_then_overwrite, False),
        (_shift_through_scratch, False),
        (_loop_of_no_trips, True),
    ],
)
def test_chunks_see_memory_as_the_whole_tile_did(body, can_split):
    kernel = build(body, [((256,), I32)], [((256,), I32)])
    assert bool(ProgramBody(kernel.body).dimensions) == can_split
    assert_same_results(kernel, split_programs(kernel, lambda program: dict.fromkeys(program.dimensions, 48)))
    assert_same_results(kernel, fit_tiles(kernel, SMALL))


@pytest.mark.parametrize("obstacle", [None, "reads the total", "writes the scale", "restarts"])
def test_loops_merge_only_if_the_outer_one_does_nothing_of_its_own(obstacle):
    def body(b, x, scale, out):
        def outer(_, total):
            factor = b.load(scale)

            def inner(_, acc):
                if obstacle == "writes the scale":
                    b.store(scale, None, b.apply("add", factor, 1))
                return [
                    b.dot(b.apply("mul", b.load(x), factor), total if obstacle == "reads the total" else y, I32, acc)
                ]

            return b.loop(0, 3, inner, [y if obstacle == "restarts" else total])

        y = b.load(x)
        b.store(scale, None, b.constant(2, I32))
        b.store(out, None, b.loop(1, 3, outer, [y])[0])

    kernel = build(body, [((4, 4), I32)], [((), I32), ((4, 4), I32)])
    merged = merge_loops(kernel)
    assert trips(merged, Order.SEQUENTIAL) == ([2, 3] if obstacle else [6])
    assert_same_results(kernel, merged)
