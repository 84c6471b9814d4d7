"""Loops are coalesced only if the outer one does nothing of its own."""

import pytest
from support.tiled_kernels import I32, assert_same_results, build, trips

from tilax.ir import Order
from tilax.tiling.merge_loops import merge_loops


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
