"""A few programs whose dots share an operand become one."""

import pytest
from support.tiled_kernels import I32, assert_same_results, build, find

from tilax.ir import Affine, Window, lane, ops, verify
from tilax.tiling import join_tiles as module
from tilax.tiling.join_tiles import join_tiles

OPERANDS = [((24, 8), I32), ((8, 24), I32)], [((16, 24, 24), I32)]


def joined_dots(body, count=2, programs=16, **options):
    kernel = build(body, *OPERANDS, grid=(programs, count))
    joined = join_tiles(kernel, **options)
    verify(joined)
    assert_same_results(kernel, joined)
    return [op.result.shape for op in find(joined, ops.Dot)]


def product(b, x, y, row, column, guards=()):
    lhs = b.load(x, Window((4, 8), (lane(0) + row, lane(1)), guards))
    return b.dot(lhs, b.load(y, Window((8, 4), (lane(0), lane(1) + column))), I32)


def put(b, out, i, t, value, column=0):
    b.store(out, Window(value.shape, (i, lane(0) + 4 * t, lane(1) + column)), value)


@pytest.mark.parametrize(
    ("rows", "columns", "guard", "shape"),
    [
        (4, 0, None, (8, 4)),
        (0, 4, None, (4, 8)),
        (4, 0, lambda t: 5 - lane(0) - 4 * t, (8, 4)),
        (5, 0, None, (4, 4)),
        (4, 4, None, (4, 4)),
        (4, 0, lambda t: 2 - lane(0), (4, 4)),
        (4, 0, lambda t: t - 1, (4, 4)),
    ],
    ids=["rows", "columns", "ragged end", "a gap", "nothing shared", "a guard on each", "a guard on one"],
)
def test_programs_join_only_along_one_long_axis(rows, columns, guard, shape):
    def body(b, i, t, x, y, out):
        put(b, out, i, t, product(b, x, y, rows * t, columns * t, (guard(t),) if guard else ()))

    assert joined_dots(body) == [shape]


@pytest.mark.parametrize(
    ("count", "programs", "side", "rows"), [(4, 16, 16, 16), (5, 16, 99, 4), (2, 15, 99, 4), (4, 16, 15, 4)]
)
def test_the_limits_of_a_join(monkeypatch, count, programs, side, rows):
    monkeypatch.setattr(module, "_LONGEST_SIDE", side)
    assert joined_dots(lambda b, i, t, x, y, out: put(b, out, i, t, product(b, x, y, 4 * t, 0)), count, programs) == [
        (rows, 4)
    ]


@pytest.mark.parametrize(
    ("count", "programs", "side", "rows"), [(8, 8, 8, 8), (8, 7, 8, 4), (8, 8, 7, 4), (6, 8, 8, 4), (7, 16, 99, 2)]
)
def test_a_long_loop_joins_in_groups_that_divide_it(monkeypatch, count, programs, side, rows):
    monkeypatch.setattr(module, "_LONGEST_SIDE", side)

    def body(b, i, t, x, y, out):
        lhs = b.load(x, Window((2, 8), (lane(0) + 2 * t, lane(1)), (12 - lane(0) - 2 * t,)))
        total = b.apply("add", b.dot(lhs, b.load(y), I32), b.index(lane(0) + 2 * t, (2, 1), I32))
        b.store(out, Window((2, 24), (i, lane(0) + 2 * t, lane(1))), total)

    assert joined_dots(body, count, programs, in_groups=True) == [(rows, 24)]


EPILOGUES = {
    "a sum down the rows": lambda b, t, x: b.apply("add", x, b.reduce("add", x, [0])),
    "a scan down the rows": lambda b, t, x: b.cumulative("add", x, 0),
    "the rows reversed": lambda b, t, x: b.reindex(x, Window((4, 4), (3 - lane(0), lane(1)))),
    "its own transpose": lambda b, t, x: b.apply("sub", x, b.transpose(x, (1, 0))),
    "the counter": lambda b, t, x: b.apply("mul", x, b.index(t + 2, (), I32)),
    "a local iota": lambda b, t, x: b.apply("mul", x, b.index(lane(0), (4, 1), I32)),
    "a global iota": lambda b, t, x: b.apply("mul", x, b.index(lane(0) + 4 * t, (4, 1), I32)),
    "a branch of its own": lambda b, t, x: b.branch(b.holds(t - 1), lambda: [b.apply("neg", x)], lambda: [x])[0],
    "a loop of its own": lambda b, t, x: b.loop(0, t + 1, lambda _, y: [b.apply("add", y, x)], [x])[0],
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_what_cannot_be_stacked_is_repeated(name):
    def body(b, i, t, x, y, out):
        put(b, out, i, t, EPILOGUES[name](b, t, product(b, x, y, 4 * t, 0)))

    assert joined_dots(body) == [(8, 4)]
    assert joined_dots(body, 6, in_groups=True) == [(24 if name == "a global iota" else 4, 4)]


@pytest.mark.parametrize("start", ["zeros", "a shared tile", "later for each"])
def test_a_carried_tile_is_stacked_if_its_start_can_be(start):
    def body(b, i, t, x, y, out):
        def step(k, total, turned):
            part = product(b, x, y, 4 * t, Affine.of(k))
            return [b.apply("add", total, part), b.apply("add", b.transpose(turned, (1, 0)), part)]

        first = b.load(x, Window.whole((4, 4))) if start == "a shared tile" else b.full((4, 4), 0, I32)
        lower = t if start == "later for each" else 0
        for n, result in enumerate(b.loop(lower, lower + 3, step, [first, first])):
            put(b, out, i, t, result, 4 * n)

    assert joined_dots(body) == [(4, 4) if start == "later for each" else (8, 4)]
