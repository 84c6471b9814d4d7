"""Atomics become plain updates of private tables."""

import pytest
from support.tiled_kernels import I32, assert_same_results, build, find

from tilax.backends import cpu
from tilax.ir import Affine, Order, Window, lane, ops
from tilax.tiling.privatise_atomics import privatise_atomics


def test_atomics_go_to_private_tables_and_those_that_add_nothing_go():
    def body(b, i, j, x, table):
        values = b.load(x, Window((64,), (lane(0) + i * 64 * 7 + j * 64,)))
        bins = Window((64,), (Affine.of(b.apply("and", values, 7)),))
        for value in (values, b.constant(0, I32)):
            b.emit(ops.Atomic(None, "add", table, bins, value))

    kernel = build(body, [((64 * 35,), I32)], [((8,), I32)], (5, 7))
    optimized = cpu.optimize(kernel, 2)
    (atomic,) = find(optimized, ops.Atomic)
    assert atomic.buffer not in kernel.outputs
    assert "__atomic" not in cpu.generate(optimized, cpu.native())
    assert_same_results(kernel, optimized)


@pytest.mark.parametrize(("stride", "in_place"), [(64, True), (63, False)])
def test_atomics_that_never_meet_need_no_tables(stride, in_place):
    def body(b, i, x, out):
        for _ in range(16):
            b.emit(ops.Atomic(None, "add", out, Window((64,), (lane(0) + i * stride,)), b.load(x)))

    kernel = build(body, [((64,), I32)], [((64 * 8,), I32)], (8,))
    optimized = cpu.optimize(kernel, 2)
    assert not find(optimized, ops.Atomic)
    assert bool(find(optimized, ops.Allocate)) != in_place
    assert_same_results(kernel, optimized)


def row(i, size=8):
    return Window((size,), (Affine.of(i), lane(0)))


@pytest.mark.parametrize("rows_meet", [True, False])
def test_an_inner_loop_that_loses_its_atomics_is_no_longer_parallel(rows_meet):
    def body(b, i, x, table):
        values, own = b.load(x, row(i)), row(0 if rows_meet else i)
        b.loop(0, 5, lambda _: b.emit(ops.Atomic(None, "add", table, own, values)), order=Order.PARALLEL)

    kernel = build(body, [((2, 8), I32)], [((500, 8), I32)], (2,))
    private = privatise_atomics(kernel, 2)
    assert not find(private, ops.Atomic)
    assert find(private, ops.For)[-1].order is Order.SEQUENTIAL
    assert_same_results(kernel, private)


def test_a_triangle_of_programs_gets_private_tables():
    def body(b, i, x, table):
        b.loop(
            0, i + 1, lambda j: b.emit(ops.Atomic(None, "add", table, row(0), b.load(x, row(j)))), order=Order.PARALLEL
        )

    kernel = build(body, [((6, 8), I32)], [((1, 8), I32)], (6,))
    private = privatise_atomics(kernel, 2)
    assert not find(private, ops.Atomic) and find(private, ops.Allocate)
    assert_same_results(kernel, private)
