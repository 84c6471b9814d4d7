"""Kernels just beyond the conditions under which a program or a tile may be cut."""

import pytest
from support.tiled_kernels import I32, assert_same_results, build

from tilax.ir import Affine, Window, lane
from tilax.tiling.cut import split_programs
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.fit_tiles import Limits, fit_tiles

SMALL, CELL = Limits(64, 2**20), Window((), ())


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
