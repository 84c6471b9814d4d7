"""Steps along a contracted axis become long dots."""

import pytest
from support.tiled_kernels import I32, assert_same_results, build, find

from tilax.ir import Affine, Window, lane, ops
from tilax.tiling.join_dot_steps import join_dot_steps


@pytest.mark.parametrize(
    "stride, limit, joins",
    [(4, lambda k: 9 - lane(1) - 4 * k, True), (3, lambda k: Affine(), False), (4, lambda k: 2 - lane(1), False)],
    ids=["ragged end", "overlapping steps", "a guard on each step"],
)
def test_dot_steps_join_only_along_one_long_axis(stride, limit, joins):
    def body(b, x, y, out):
        def step(counter, acc):
            k = Affine.of(counter)
            lhs = b.load(x, Window((2, 4), (lane(0), lane(1) + stride * k), (limit(k),)))
            return [b.dot(lhs, b.load(y, Window((4, 2), (lane(0) + 4 * k, lane(1)))), I32, acc)]

        b.store(out, None, b.loop(1, 3, step, [b.full((2, 2), 1, I32)])[0])

    kernel = build(body, [((2, 12), I32), ((12, 2), I32)], [((2, 2), I32)])
    joined = join_dot_steps(kernel)
    assert bool(find(joined, ops.For)) != joins
    assert_same_results(kernel, joined)


@pytest.mark.parametrize("obstacle", [None, "one feeds the other", "they swap", "one is no dot", "one steps twice"])
def test_the_accumulators_of_a_gated_layer_join_together(obstacle):
    def body(b, x, w, v, out):
        def step(counter, gate, up):
            k = Affine.of(counter)
            lhs = b.load(x, Window((4, 4), (lane(0), lane(1) + 4 * k)))
            first = b.load(w, Window((4, 4), (lane(0) + 4 * k, lane(1))))
            second = b.load(v, Window((4, 4), (lane(0) + (8 if obstacle == "one steps twice" else 4) * k, lane(1))))
            gate = b.dot(lhs, first, I32, gate)
            if obstacle == "one is no dot":
                return [gate, b.apply("add", up, second)]
            up = b.dot(gate if obstacle == "one feeds the other" else lhs, second, I32, up)
            return [up, gate] if obstacle == "they swap" else [gate, up]

        gate, up = b.loop(0, 3, step, [b.full((4, 4), n, I32) for n in (1, 2)])
        b.store(out, None, b.apply("sub", gate, up))

    kernel = build(body, [((4, 12), I32), ((12, 4), I32), ((24, 4), I32)], [((4, 4), I32)])
    joined = join_dot_steps(kernel)
    assert [dot.lhs.shape[-1] for dot in find(joined, ops.Dot)] == [12, 12] if not obstacle else joined is kernel
    assert_same_results(kernel, joined)


def test_dot_steps_that_use_their_counter_as_a_number_stay():
    def body(b, x, out):
        def step(counter, acc):
            tile = b.load(x, Window((2, 4), (lane(0), lane(1) + 4 * Affine.of(counter))))
            return [b.dot(b.apply("add", tile, b.convert(counter, I32)), b.transpose(tile, (1, 0)), I32, acc)]

        b.store(out, None, b.loop(0, 3, step, [b.full((2, 2), 0, I32)])[0])

    kernel = build(body, [((2, 12), I32)], [((2, 2), I32)])
    assert join_dot_steps(kernel) is kernel
