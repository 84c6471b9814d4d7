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
