"""Tiles come to fit a limit, with little scratch and little repeated work."""

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, assert_same_results, build, find, fit, largest_tile, matmul, trips, unary

from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Affine, Order, Window, lane, ops
from tilax.tiling.axis_graph import AxisGraph
from tilax.tiling.fit_tiles import Limits, fit_tiles


@pytest.mark.parametrize("k, block_k, steps", [(512, 256, 16), (500, 256, 16), (400, 200, 14)])
def test_a_deep_dot_in_a_loop_becomes_one_loop(k, block_k, steps):
    fitted = fit(matmul(16, k, 16, (16, 16, block_k), I32), 4096, 16 * 32 * 4)
    assert trips(fitted, Order.SEQUENTIAL) == [steps]
    (loop,), (dot,) = [op for op in find(fitted, ops.For) if op.inits], find(fitted, ops.Dot)
    assert (dot.lhs.shape, dot.acc, loop.body.yields) == ((16, 32), loop.carried[0], (dot.result,))


def test_each_stage_of_reduction_gets_one_loop_and_no_scratch():
    def body(b, x, out):
        row = b.load(x)
        low, high = (b.reduce(combiner, row, [0]) for combiner in ("min", "max"))
        spread = b.reduce("add", b.apply("mul", b.apply("sub", row, low), b.apply("sub", high, row)), [0])
        b.store(out, None, b.apply("add", row, spread))

    fitted = fit(unary(body, (1000,)), 128)
    assert trips(fitted, Order.SEQUENTIAL) == [8, 8, 8]
    assert not find(fitted, ops.Allocate)


def test_rows_and_a_sum_over_them_share_a_loop():
    def body(b, x, out, sums):
        rows = b.load(x)
        centred = b.apply("sub", rows, b.reduce("max", rows, [1]))
        b.store(out, None, centred)
        b.store(sums, None, b.reduce("add", centred, [0]))

    fitted = fit(build(body, [((30, 64), I32)], [((30, 64), I32), ((1, 64), I32)]), 256)
    assert trips(fitted, Order.SEQUENTIAL) == [8]
    assert len(find(fitted, ops.Load)) == 1


def test_a_transpose_in_place_goes_through_scratch_and_an_update_does_not():
    def transpose(b, x, out):
        b.store(out, Window((32, 32), (31 - lane(0), lane(1))), b.load(x))
        b.store(out, None, b.transpose(b.load(out), (1, 0)))

    def update(b, x, out):
        b.store(out, Window((32, 32), (31 - lane(0), lane(1))), b.load(x))
        b.store(out, None, b.apply("mul", b.load(out), 3))

    assert len(find(fit(unary(transpose, (32, 32)), 128), ops.Allocate)) == 1
    assert not find(fit(unary(update, (32, 32)), 128), ops.Allocate)


def test_large_carried_values_exchange_places():
    def body(b, x, out):
        start = [b.load(x), b.full((32, 32), 1, I32)]
        first, second = b.loop(0, 5, lambda _, one, two: [two, b.apply("add", one, two)], start)
        b.store(out, None, b.apply("sub", first, b.transpose(second, (1, 0))))

    fit(unary(body, (32, 32)), 128)


def test_the_last_of_the_lanes_that_meet_still_wins():
    def body(b, x, out):
        values = b.load(x)
        slots = b.apply("and", values, 7)
        b.store(out, Window((4, 300), (Affine.of(slots),)), b.index(lane(0) * 300 + lane(1), (4, 300), I32))

    fit(unary(body, (4, 300), (8,)), 64)


def test_a_check_ignores_the_lanes_past_a_ragged_end():
    def body(b, x, out):
        values = b.load(x)
        b.emit(ops.Assert(b.apply("lt", 0, values), None, "not positive", kind="check"))
        b.store(out, None, values)

    fitted = fit_tiles(unary(body, (100,)), Limits(32, 1024))
    assert largest_tile(fitted) == 32
    values = np.ones(100, np.int32)
    np.testing.assert_array_equal(interpret(fitted, [values])[0], values)
    values[99] = 0
    with pytest.raises(KernelError, match="not positive"):
        interpret(fitted, [values])


def test_a_long_chain_of_stages_grows_linearly():
    def chain(stages):
        def body(b, x, out):
            row = b.load(x)
            for _ in range(stages):
                row = b.apply("xor", b.apply("sub", row, b.reduce("max", row, [0])), 5)
            b.store(out, None, row)

        return len(find(fit(unary(body, (128,)), 64), ops.Op))

    assert chain(80) < 2.3 * chain(40)


@pytest.mark.parametrize(
    "link",
    [
        lambda b, x, n: b.cumulative("add", x, n % 2),
        lambda b, x, n: b.dot(x, x, I32),
        lambda b, x, n: b.apply("add", x, b.cumulative("add", x, n % 2)),
    ],
    ids=["scans", "dots", "residual scans"],
)
def test_a_long_chain_takes_few_rounds_of_planning(link, monkeypatch):
    def rounds(length):
        def body(b, x, out):
            tile = b.load(x)
            for n in range(length):
                tile = link(b, tile, n)
            b.store(out, None, tile)

        flows = []
        monkeypatch.setattr("tilax.tiling.dimensions.AxisGraph", lambda block: flows.append(block) or AxisGraph(block))
        fit(unary(body, (16, 16)), 64)
        return len(flows)

    assert rounds(60) < 20


@pytest.mark.parametrize("tile", [64, 512])
def test_a_batched_dot_fits(tile):
    def body(b, x, out):
        stack = b.load(x)
        b.store(out, None, b.dot(stack, b.transpose(stack, (0, 2, 1)), I32))

    fit(unary(body, (3, 20, 70), (3, 20, 20)), tile, 4 * tile)


def dots(kernel):
    return [(*dot.result.shape, dot.lhs.shape[-1]) for dot in find(kernel, ops.Dot)]


def test_only_operands_that_come_from_dots_obey_their_limit():
    def body(b, q, k, v, chained, plain):
        b.store(chained, None, b.dot(b.dot(b.load(q), b.load(k), F32), b.load(v), F32))
        b.store(plain, None, b.dot(b.load(q), b.load(k), F32))

    kernel = build(body, [((64, 64), F32)] * 3, [((64, 64), F32)] * 2)
    cut = fit_tiles(kernel, Limits(2**14, 2**16, chained=64 * 32))
    assert dots(cut) == [(64, 32, 64), (64, 64, 32), (64, 64, 64)]
    assert_same_results(kernel, cut)


def test_a_scan_along_the_contracted_axis_of_a_carried_dot_fits():
    def body(b, x, out):
        scanned = b.cumulative("max", b.load(x), 1)
        columns = b.load(x, Window((12, 2), (lane(1), lane(0))))
        b.store(
            out, None, b.loop(0, 2, lambda _, acc: [b.dot(scanned, columns, I32, acc)], [b.full((6, 2), 1, I32)])[0]
        )

    fit(unary(body, (6, 12), (6, 2)), 32)
