"""Programs are reordered, unless they wait for each other."""

import numpy as np
from support.tiled_kernels import F32, I32, assert_same_results, build, find, matmul, trips

from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Order, Window, lane, ops
from tilax.tiling.order_programs import order_programs, start_longest_first


def test_programs_walk_in_bands_of_rows():
    kernel = matmul(48, 8, 40, (8, 8, 8), F32)
    banded = order_programs(kernel, 9)
    assert trips(banded, Order.PARALLEL) == [2, 5, 3]
    assert_same_results(kernel, banded)


def test_the_longest_programs_start_first(capsys):
    def body(b, i, x, out):
        b.loop(0, i + 1, lambda _: b.emit(ops.Print((b.index(i),))))

    interpret(order_programs(build(body, [((1,), F32)], [((1,), F32)], (3,)), 4), [np.zeros(1, np.float32)])
    assert capsys.readouterr().out.split() == ["2", "2", "2", "1", "1", "0"]


def test_programs_that_wait_for_earlier_ones_keep_their_order():
    def body(b, i, flags):
        def wait(j):
            flag = Window((), (Affine.of(j),))
            b.loop_while(b.holds(i), lambda: [b.apply("ne", b.load(flags, flag, volatile=True), 1)])

        b.loop(0, i, wait)
        b.store(flags, Window((), (i,)), b.constant(1, I32))

    (programs, waits) = find(order_programs(build(body, [], [((4,), I32)], (4,)), 2), ops.For)
    assert waits.upper == Affine.of(programs.counter)


def row(i, size=8):
    return Window((size,), (Affine.of(i), lane(0)))


def test_a_triangle_of_growing_programs_can_be_reordered():
    def body(b, i, x, out):
        def program(j):
            (total,) = b.loop(0, i + j, lambda k, t: [b.apply("add", t, b.load(x, row(k)))], [b.full((8,), 0, I32)])
            b.store(out, Window((8,), (i, Affine.of(j), lane(0))), total)

        b.loop(0, i + 1, program, order=Order.PARALLEL)

    kernel = build(body, [((8, 8), I32)], [((4, 4, 8), I32)], (4,))
    assert_same_results(kernel, start_longest_first(kernel))
