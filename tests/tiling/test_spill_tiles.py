"""Tiles that go through scratch keep their values, whatever happens to their sources afterwards."""

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, assert_same_results, build, find

from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Window, dtypes, lane, ops
from tilax.tiling.spill_tiles import spill_rigid_tiles

SHAPE = (3, 21)


def rotating(b, x, trips):
    """Each carried tile takes the place of another, and one result is the value from before the last step."""
    first, second = b.loop(0, trips, lambda i, p, q: [b.apply("add", p, q), p], [x, b.apply("mul", x, 3)])
    return b.apply("sub", b.apply("mul", first, 100), second)


def counted_down(b, x, runs):
    def step(count, p, q):
        return b.apply("lt", 0, count), b.apply("sub", count, 1), q, b.apply("add", p, 1)

    return b.loop_while(b.constant(runs, dtypes.BOOL), step, [b.constant(2, I32), x, b.apply("neg", x)])[1]


def earlier_result(b, x):
    """An inner loop's result is carried past the next run of that loop."""

    def step(i, last, before):
        return b.loop(0, i, lambda j, p: [b.apply("add", p, x)], [x])[0], last

    return b.loop(0, 3, step, [x, x])[1]


def tickets(b, x, kind):
    table = b.allocate("table", (5,), I32)
    slot = Affine.of(b.apply("abs", x))
    place = Window(SHAPE, (slot,), (3 - slot,))
    return b.atomic(kind, table, place, b.index(lane(0) * 21 + lane(1), SHAPE, I32))


RIGID = {
    "a loop": lambda b, x: rotating(b, x, 3),
    "a loop of no trips": lambda b, x: rotating(b, x, 0),
    "a while": lambda b, x: counted_down(b, x, True),
    "a while that never runs": lambda b, x: counted_down(b, x, False),
    "an inner loop": earlier_result,
    "a branch": lambda b, x: b.branch(b.constant(False, dtypes.BOOL), lambda: [b.apply("neg", x)], lambda: [x])[0],
    "a ragged scan": lambda b, x: b.cumulative("max", b.apply("sub", x, 9), 1),
    "a ragged scan backwards": lambda b, x: b.cumulative("min", b.apply("add", x, 9), 1, reverse=True),
    "atomics that meet": lambda b, x: tickets(b, x, "add"),
    "exchanges that meet": lambda b, x: tickets(b, x, "xchg"),
    "a shift with a fill": lambda b, x: b.reindex(x, Window(SHAPE, (lane(0), lane(1) - 2), (lane(1) - 2,)), x),
    "a reshape": lambda b, x: b.reshape(b.transpose(x, (1, 0)), SHAPE),
    "one tile joined twice": lambda b, x: b.concatenate([b.slice(x, (0, 0), (3, 7))] * 3, 1),
}


@pytest.mark.parametrize("name", RIGID)
def test_a_spilled_tile_keeps_its_value(name):
    def body(b, x, out):
        b.store(out, None, b.load(x))
        tile = b.load(out)
        b.store(out, None, b.constant(0, I32))
        b.store(out, None, RIGID[name](b, tile))

    kernel = build(body, [(SHAPE, I32)], [(SHAPE, I32)])
    spilled = spill_rigid_tiles(kernel, 8)
    assert len(find(spilled, ops.Allocate)) > len(find(kernel, ops.Allocate))
    assert_same_results(kernel, spilled)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("combiner", ["add", "max", "mul"])
def test_an_infinity_or_nan_reaches_only_the_later_lanes_of_a_scan(combiner, reverse):
    def body(b, x, out):
        b.store(out, None, b.cumulative(combiner, b.load(x), 1, reverse))

    x = np.full(SHAPE, -1, F32)
    x[0, 10], x[1, [3, 17]], x[2, 7] = np.nan, (np.inf, -np.inf), -np.inf
    kernel = build(body, [(SHAPE, F32)], [(SHAPE, F32)])
    np.testing.assert_array_equal(interpret(spill_rigid_tiles(kernel, 8), [x]), interpret(kernel, [x]))
