"""Serial code becomes a program, and values cross its edges."""

from dataclasses import replace

import pytest
from support.tiled_kernels import I32, assert_same_results, build, sharing

from tilax.ir import Affine, Order, Window, lane
from tilax.tiling.outline_programs import outline_programs


def row(i, size=8):
    return Window((size,), (Affine.of(i), lane(0)))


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


def test_the_search_through_a_long_chain_analyses_each_op_a_few_times():
    def body(b, x, out):
        tile = b.load(x)
        for _ in range(200):
            tile = b.apply("sub", tile, b.reduce("max", tile, [0, 1]))
        b.store(out, None, tile)

    kernel, analysed = build(body, [((8, 8), I32)], [((8, 8), I32)]), []
    outline_programs(kernel, replace(sharing(8, 1), available=lambda program: analysed.extend(program.body.ops) or 1))
    assert len(analysed) < 8 * len(kernel.body.ops)
