"""Kernels on either side of each condition of the rewrites that turn a tiled kernel into Triton."""

import ml_dtypes
import numpy as np
import pytest

from tilax.backends.cuda import barriers, launches, outlining, scratch
from tilax.backends.cuda.epilogues import halve_epilogues
from tilax.backends.cuda.streaming import streaming_stages
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Buffer, Order, Window, dtypes, lane, ops, traverse, verify
from tilax.ir.dtypes import FLOAT32, INT32

L0, L1, L2 = lane(0), lane(1), lane(2)


def counting(shape, dtype=np.int32):
    """Small numbers, of which no two neighbours are equal."""
    return (np.arange(np.prod(shape, dtype=int)) * 7 % 11 - 3).reshape(shape).astype(dtype)


def window(shape, *index, guards=(), mask=None):
    return Window(shape, tuple(map(Affine.of, index)), tuple(guards), mask)


def row(i):
    return window((8,), i, L0)


def each(b, lower, upper, body):
    b.loop(lower, upper, lambda i: body(Affine.of(i)) and None, order=Order.PARALLEL)


def repeat(b, lower, upper, body):
    b.loop(lower, upper, lambda i: body(Affine.of(i)) and None)


# Accesses.

MEETINGS = {  # A window on 8 x 16 elements, and whether its lanes must take turns.
    "rows that abut": (window((3, 4), 0, L0 * 4 + L1), False),
    "rows that overlap by one": (window((3, 4), 0, L0 * 3 + L1), True),
    "rows that overlap backwards": (window((3, 4), 0, 6 - L0 * 3 + L1), True),
    "equal steps": (window((2, 2), L0 + L1, L0 + L1), True),
    "an axis that moves nothing": (window((3, 4), 0, L1), True),
    "two axes that overlap beside a third": (window((2, 3, 3), L0, L1 * 2 + L2), True),
}


@pytest.mark.parametrize("name", MEETINGS)
def test_lanes_take_turns_only_where_they_may_meet(check, name):
    place, meet = MEETINGS[name]

    def body(b, stored, swapped, values):
        b.store(stored, place, b.load(values))
        return [stored, swapped, b.atomic("xchg", swapped, place, b.load(values))]

    values = np.arange(100, 100 + np.prod(place.shape), dtype=np.int32).reshape(place.shape)
    (function,) = check(body, counting((8, 16)), counting((8, 16)), values).functions
    assert (" in range(" in function.source) == meet


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_atomics_end_on_nan_and_tell_zeros_apart(check, dtype):
    def body(b, x, values):
        values, zero = b.load(values), b.constant(0, x.dtype)
        found = [b.atomic(kind, x, window((5,), n, L0), values) for n, kind in enumerate(["max", "add", "xchg"])]
        return [x, *found, b.atomic("cas", x, window((5,), 3, L0), values, zero)]

    x = np.tile(np.array([np.nan, -0.0, 0.0, -np.inf, 1], dtype), (4, 1))
    check(body, x, np.array([1, -2, -3, np.inf, np.nan], dtype))


def test_an_access_to_an_empty_operand_touches_nothing(check):
    def body(b, x):
        nowhere, one = window((3,), L0, guards=[-1 - L0]), b.constant(1, INT32)
        b.store(x, nowhere, one)
        return [x, b.load(x, nowhere), b.load(x, nowhere, one), b.atomic("add", x, nowhere, one)]

    check(body, np.zeros(0, np.int32))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2])
def test_packed_rows_that_are_not_whole_bytes(check, dtype):
    def body(b, x, at):
        at, odd = Affine.of(b.load(at)), b.apply("eq", b.apply("and", b.index(L1, (1, 4), INT32), 1), 1)
        places = [
            window((2, 4), L0 * 4, L1),  # Whole bytes, as the rest are but for one thing.
            window((2, 4), L0, L1),
            window((2, 4), L0 * 4, L1 + 1),
            window((2, 4), L0 * 4, L1 + at),
            window((2, 4), L0 * 4, 3 - L1),
            window((2, 4), L0 * 4, L1, guards=[2 - L1]),
            window((2, 4), L0 * 4, L1, mask=odd),
            window((2, 6), L0 * 4, L1),
            window((2, 1), L0 * 4, 0),
        ]
        return [b.load(x, place, b.constant(1, x.dtype)) for place in places]

    check(body, counting((5, 7)).astype(dtype), np.array(3, np.int32))


# Barriers. The `check` fixture fails on a race.


def copy(b, x, source, target):
    b.store(x, row(target), b.apply("add", b.load(x, row(source)), 1))


def fill(b, x, target):
    b.store(x, row(target), b.index(target + L0, (8,), INT32))


def rest(b, x):
    """Something that needs a barrier of its own."""
    copy(b, x, 15, 15)


def modulo(b, i, n):
    return Affine.of(b.apply("rem", b.index(i), n))


RACES = {
    "two trips apart": lambda b, x, no: repeat(b, 0, 6, lambda i: copy(b, x, i, i + 2)),
    "counting down": lambda b, x, no: repeat(b, 0, 6, lambda i: copy(b, x, 9 - i, 8 - i)),
    "at different speeds": lambda b, x, no: repeat(b, 0, 4, lambda i: copy(b, x, i + 4, i * 2 + 5)),
    "an index that comes round": lambda b, x, no: repeat(b, 0, 4, lambda i: fill(b, x, modulo(b, i, 3))),
    "an inner loop that starts again": lambda b, x, no: repeat(
        b, 0, 2, lambda i: repeat(b, 0, 3, lambda j: fill(b, x, i * 2 + j))
    ),
    "a parallel loop that starts again": lambda b, x, no: repeat(
        b, 0, b.apply("add", b.convert(no, INT32), 2), lambda i: each(b, 0, 3, lambda j: fill(b, x, i + j))
    ),
    "after the last trip": lambda b, x, no: (repeat(b, 0, 3, lambda i: fill(b, x, i)), copy(b, x, 0, 9)),
    "around a loop of no trips": lambda b, x, no: (
        fill(b, x, Affine()),
        repeat(b, 0, b.convert(no, INT32), lambda i: rest(b, x)),
        copy(b, x, 0, 1),
    ),
    "around a branch not taken": lambda b, x, no: (
        fill(b, x, Affine()),
        b.branch(no, lambda: rest(b, x)),
        copy(b, x, 0, 1),
    ),
    "one shared element": lambda b, x, no: (
        b.store(x, window((4,), 0, L0), b.constant(9, INT32)),
        b.store(x, window((4,), 0, 6 - L0), b.constant(8, INT32)),
    ),
}


@pytest.mark.parametrize("name", RACES)
def test_a_barrier_lies_on_every_path_between_accesses_that_meet(check, name):
    def body(b, x, no):
        RACES[name](b, x, b.load(no))
        return [x]

    check(body, counting((16, 8)), np.array(False))


def test_a_barrier_is_not_forgotten_among_many_accesses(check, monkeypatch):
    def body(b, x):
        for n in range(4):
            fill(b, x, Affine.of(n))
        return [x, b.load(x, row(3)), b.load(x, row(0))]

    monkeypatch.setattr(barriers, "_MOST_PENDING", 2)
    check(body, counting((4, 8)))


# Descriptors.

BOXES = {  # A load from 24 x 2 x 16 floats, and whether the copy engine can make it.
    "inside": (lambda b, at: (window((16, 8), L0, 1, L1 + 4), None), True),
    "transposed": (lambda b, at: (window((8, 16), L1, 0, L0), None), True),
    "before the first row": (lambda b, at: (window((16, 8), L0 - at, 0, L1, guards=[L0 - at]), None), True),
    "ragged at the last row": (lambda b, at: (window((12, 8), L0 + 12, 0, L1), None), True),
    "ragged inside": (lambda b, at: (window((12, 8), L0, 0, L1), None), False),
    "short of the edge": (lambda b, at: (window((16, 8), L0 + 16, 0, L1, guards=[6 - L0]), None), False),
    "at the edge of a merged axis": (lambda b, at: (window((16, 8), L0, 0, L1 + 12, guards=[3 - L1]), None), False),
    "at the edge of the last": (lambda b, at: (window((16, 8), L0, 1, L1 + 12, guards=[3 - L1]), None), True),
    "filled with -0": (lambda b, at: (window((16, 8), L0 + 16, 0, L1, guards=[7 - L0]), -0.0), False),
    "unaligned": (lambda b, at: (window((16, 8), L0, 0, L1 + at * 2), None), False),
    "strided": (lambda b, at: (window((8, 8), L0 * 2, 0, L1), None), False),
    "masked whole": (lambda b, at: (window((16, 8), L0, 0, L1, mask=b.holds(-at)), None), True),
    "masked by rows": (lambda b, at: (window((16, 8), L0, 0, L1, mask=b.holds(L0 - at, (16, 8))), None), False),
}


def with_a_dot(b, x):
    """Only a launch that feeds the tensor cores takes descriptors."""
    square = b.convert(b.index(L0 - L1, (32, 32), INT32), x.dtype)
    return b.reduce("add", b.dot(square, square, FLOAT32), [0])


def boxes(module):
    return sum(spelling.startswith("tensordesc") for function in module.functions for spelling in function.signature)


@pytest.mark.parametrize("name", BOXES)
def test_the_copy_engine_loads_only_what_it_clips_alike(check, name):
    make, is_box = BOXES[name]

    def body(b, x, at):
        place, other = make(b, Affine.of(b.load(at)))
        tile = b.load(x, place, None if other is None else b.constant(other, FLOAT32))
        return [b.reshape(b.apply("mul", tile, 2), (tile.size,)), b.reduce("add", tile, [0]), with_a_dot(b, x)]

    assert boxes(check(body, counting((24, 2, 16), np.float32), np.array(3, np.int32))) == is_box


@pytest.mark.parametrize("name, count", [("alone", 1), ("before the first row", 0), ("read back", 0), ("added to", 0)])
def test_the_copy_engine_stores_only_what_nothing_else_touches(check, name, count):
    def body(b, x):
        rows = L0 - 4 if name == "before the first row" else L0 + 12
        place = window((16, 8), rows, L1, guards=[rows if name == "before the first row" else 23 - rows])
        b.store(x, place, b.convert(b.index(L0 * 8 + L1, (16, 8), INT32), FLOAT32))
        if name == "added to":
            b.emit(ops.Atomic(None, "add", x, row(12), b.constant(1, FLOAT32)))
        return [x, with_a_dot(b, x), *([b.load(x, row(12))] if name == "read back" else [])]

    assert boxes(check(body, counting((24, 8), np.float32))) == count


# Dots.


@pytest.mark.parametrize("shape", [(1, 5, 3), (5, 5, 1), (3, 3, 3), (40, 5, 40), (20, 17, 20)], ids=str)
def test_an_infinity_in_a_dot_never_meets_padding(check, shape):
    m, k, n = shape

    def body(b, x, y, start):
        lhs, rhs = (b.apply("div", 1, b.load(operand)) for operand in (x, y))  # Their padding is infinite.
        return [b.dot(lhs, rhs, FLOAT32, b.load(start))]

    x, y = np.full((2, m, k), 0.5, np.float32), np.full((2, k, n), 0.25, np.float32)
    x[1, 0, -1] = 0
    check(body, x, y, counting((2, 1, n), np.float32))


@pytest.mark.parametrize("dtype, result", [("uint8", "int32"), ("uint8", "uint32"), ("int8", "int32")])
def test_a_dot_of_extreme_bytes_wraps(check, dtype, result):
    def body(b, x, y):
        return [b.dot(b.load(x), b.load(y), np.dtype(result), b.constant(2**31 - 1, np.dtype(result)))]

    ends = np.array(dtypes.limits(np.dtype(dtype)), dtype)
    check(body, ends[counting((2, 12, 17)) % 2], ends[counting((2, 17, 12)) % 2])


# Epilogues.

EPILOGUES = {  # What is stored to 8 x 8 elements of `out`, through which window, and whether it is halved.
    "plain": (lambda b, x, out: b.load(x), window((8, 8), L0, L1), True),
    "in two roles": (lambda b, x, out: symmetric(b, b.load(x)), window((8, 8), L0, L1), True),
    "mirrored in place": (lambda b, x, out: b.load(out, window((8, 8), L0, 7 - L1)), window((8, 8), L0, L1), True),
    "read before a store": (lambda b, x, out: overwritten(b, x), window((8, 8), L0, L1), True),
    "scanned": (lambda b, x, out: b.cumulative("add", b.load(x), 1), window((8, 8), L0, L1), True),
    "columns that meet": (lambda b, x, out: b.load(x), window((8, 8), 0, L0 + L1, guards=[7 - L0 - L1]), False),
    "an odd width": (lambda b, x, out: b.load(x, window((8, 7), L0, L1)), window((8, 7), L0, L1), False),
}


def symmetric(b, tile):
    return b.apply("add", tile, b.transpose(tile, (1, 0)))


def overwritten(b, x):
    old = b.load(x)
    b.store(x, None, b.constant(0, x.dtype))
    return old


@pytest.mark.parametrize("name", EPILOGUES)
def test_the_second_half_of_an_epilogue_sees_what_the_first_did(kernel_of, name):
    value, place, is_halved = EPILOGUES[name]

    def body(b, x, out):
        b.store(out, place, b.apply("mul", value(b, x, out), 3))
        return [x, out]

    inputs = [counting((8, 8)), counting((8, 8)) + 20]
    kernel = kernel_of(body, inputs)
    halved = halve_epilogues(kernel, 32)
    verify(halved)
    stores = [op for op in halved.body.ops if isinstance(op, ops.Store) and op.buffer is kernel.outputs[1]]
    assert len(stores) == 1 + is_halved
    np.testing.assert_array_equal(interpret(halved, inputs), interpret(kernel, inputs))


# Launches.


def a_condition_that_its_branch_changes(b, x, n):
    def then():
        each(b, 0, 4, lambda i: b.store(x, row(i), b.constant(5, INT32)))
        each(b, 0, 4, lambda i: copy(b, x, i, i + 4))

    b.branch(b.apply("lt", b.load(x, window((), 0, 0)), 0), then, lambda: each(b, 0, 8, lambda i: fill(b, x, i)))


def a_tile_that_outlives_its_source(b, x, n):
    old = b.apply("mul", b.load(x, row(0)), 2)
    each(b, 0, 4, lambda i: fill(b, x, i))
    each(b, 4, 8, lambda i: b.store(x, row(i), old))


def scratch_that_is_fresh_at_each_step(b, x, n):
    def step(k):
        fresh = b.allocate("fresh", (2, 8), INT32)
        each(b, 0, 2, lambda i: copy(b, fresh, i, i))
        each(b, 0, 2, lambda i: b.store(x, row(k * 2 + i + 4), b.load(fresh, row(1 - i))))

    repeat(b, -2, 1, step)


def add_to_cell(b, x, i, j):
    b.store(x, window((), i, j), b.apply("add", b.load(x, window((), i, j)), 100))


def nest(inner_lower, inner_upper, outer_upper=lambda n: 4):
    def body(b, x, n):
        def rows(i):
            each(b, inner_lower(i, n), inner_upper(i, n), lambda j: add_to_cell(b, x, i, j))

        each(b, 1, outer_upper(n), rows)

    return body


SCHEDULES = {  # `n` is 2.
    "a condition that its branch changes": a_condition_that_its_branch_changes,
    "a tile that outlives its source": a_tile_that_outlives_its_source,
    "scratch that is fresh at each step": scratch_that_is_fresh_at_each_step,
    "a triangle": nest(lambda i, n: 0, lambda i, n: i),
    "a band": nest(lambda i, n: i, lambda i, n: i + n),
    "an empty inner loop": nest(lambda i, n: 3, lambda i, n: 3),
    "two negative extents": nest(lambda i, n: 0, lambda i, n: -n, lambda n: -n),
    "steps that never run": lambda b, x, n: repeat(b, 2, 0, lambda k: each(b, 0, 2, lambda i: fill(b, x, k + i))),
    "too many steps": lambda b, x, n: repeat(b, 0, 4, lambda k: each(b, 0, 2, lambda i: copy(b, x, i, i))),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_launches_see_values_as_one_kernel_did(check, monkeypatch, name):
    def body(b, x, n):
        SCHEDULES[name](b, x, Affine.of(b.load(n)))
        return [x]

    monkeypatch.setattr(launches, "_MAX_REPEATS", 3)
    monkeypatch.setattr("tilax.backends.cuda.lower._RESIDENT_PROGRAMS", 4)
    check(body, counting((8, 8)), np.array(2, np.int32))


# Movement.


def test_moves_just_beyond_what_registers_can_do(check):
    def body(b, x, at):
        x, at = b.load(x), Affine.of(b.load(at))
        wild = at * 2**32
        places = [
            window((5, 4), L0, L1 + at * 4),
            window((5, 4), L0, L1 + at * 2),
            window((5, 8), L0, L1 + 8, guards=[3 - L1]),
            window((5, 6), L0, L1 + 6),
            window((5, 4), L0, L1 * 2),
            window((7, 9), L0, L1, guards=[4 - L0]),
            window((12, 5), L0, L1, guards=[4 - L0]),
            window((5, 4), L0, L1 + wild, guards=[8 - wild]),
            window((2, 2), L0 + L1, 3),
        ]
        moved = [b.reindex(x, place) for place in places]
        moved += [b.reshape(x, shape) for shape in [(5, 3, 4), (5, 4, 3), (15, 4), (60,)]]
        moved += [b.concatenate([moved[0], moved[1], moved[0]], axis) for axis in (0, 1)]
        return moved + [b.reduce("add", tile, range(len(tile.shape))) for tile in moved]

    check(body, counting((5, 12)), np.array(1, np.int32))


def test_a_tile_that_is_cut_in_registers_has_data_for_padding(check):
    def body(b, x):
        x = b.load(x)
        cut = [b.slice(x, (0, 0), (5, 5)), b.reindex(x, window((5, 7), L0, L1, guards=[4 - L1]))]
        return [b.reduce("add", tile, [0]) for tile in cut] + [b.cumulative("add", cut[0], 0, reverse=True)]

    check(body, counting((7, 5)))


# Numbers.


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_ranges_that_just_reach_an_unsafe_operand(check, dtype):
    def body(b, x):
        x, width = b.load(x), dtypes.bits(x.dtype)

        def between(low, high):
            return b.index(L1 + low, (1, high - low + 1), x.dtype)

        divided = [b.apply(name, x, between(low, 2)) for name in ("div", "rem") for low in (-1, 0, 1)]
        counts = [between(0, width - 1), between(1, width), between(-1, 2)]
        shifted = [b.apply(name, x, count) for name in ("shl", "shr", "sar") for count in counts]
        narrowed = [b.convert(between(*ends), np.dtype(ml_dtypes.int4)) for ends in [(-8, 7), (0, 8), (-9, 0)]]
        return divided + shifted + narrowed

    check(body, np.array([*dtypes.limits(np.dtype(dtype)), 5], dtype)[:, None])


# Outlining, scratch, streaming and the printer.


@pytest.mark.parametrize("many_accesses", [0, 64])
def test_carried_values_exchange_places_in_and_out_of_functions(check, monkeypatch, many_accesses):
    def body(b, x):
        def outer(i, first, second, count):
            def inner(j, left, right):
                return right, b.apply("add", left, b.load(x, row(j)))

            def note():
                spare = b.allocate("spare", (1, 8), INT32)
                copy(b, spare, 0, 0)
                b.store(x, row(Affine.of(i) + 4), b.load(spare, row(0)))
                return [b.apply("add", count, 1)]

            left, _ = b.loop(0, i, inner, [first, first])
            return second, left, *b.branch(b.apply("ne", i, 1), note, lambda: [count])

        return [x, *b.loop(0, 4, outer, [b.load(x, row(6)), b.load(x, row(7)), b.constant(0, INT32)])]

    monkeypatch.setattr(outlining, "MANY_ACCESSES", many_accesses)
    (function,) = check(body, counting((8, 8))).functions
    assert ("noinline" in function.source) == (many_accesses == 0)


@pytest.mark.parametrize("shape", [(), (9,), (3, 3), (5, 1, 2), (2, 11)], ids=str)
def test_scratch_is_cleared_to_its_end_and_no_further(check, monkeypatch, shape):
    def body(b):
        out = Buffer("out", (2, *shape), INT32)

        def program(i):
            first, second = (b.allocate(name, shape, INT32) for name in ("first", "second"))
            b.store(first, None, b.constant(7, INT32))
            whole = Window.whole(shape)
            b.store(out, window(shape, i, *whole.index), b.apply("add", b.load(first), b.load(second)))

        each(b, 0, 2, program)
        return [out]

    monkeypatch.setattr(scratch, "_ZEROED_AT_ONCE", 4)
    check(body)


@pytest.mark.parametrize("obstacle", [None, "written", "volatile", "branch"])
def test_a_loop_loads_ahead_only_from_memory_that_stays_the_same(kernel_of, obstacle):
    def body(b, x):
        def step(i, total):
            if obstacle == "written":
                fill(b, x, Affine.of(i) + 1)
            if obstacle == "branch":
                b.branch(b.apply("eq", i, 3), lambda: b.emit(ops.Print(("three",))))
            return [b.apply("add", total, b.load(x, row(i), volatile=obstacle == "volatile"))]

        return [x, *b.loop(0, 31, step, [b.full((8,), 0, INT32)])]

    kernel = kernel_of(body, [counting((32, 8))])
    loops = [op for op in traverse.walk(kernel.body) if isinstance(op, ops.For)]
    assert list(streaming_stages(kernel.body)) == ([] if obstacle else loops)
