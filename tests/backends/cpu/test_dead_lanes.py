"""A dot skips lanes that nothing needs, and padding. Each kernel here is just past what allows that."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.ir import Affine, Window, dtypes, lane

F32 = dtypes.FLOAT32


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, 4, shape).astype(np.float32)


def first_rows(b, tile, count):
    return b.select(b.holds(Affine.of(count) - 1 - lane(0), tile.shape), tile, b.constant(0, F32))


@pytest.mark.parametrize("taken", [True, False])
def test_a_row_count_that_comes_out_of_the_branch_or_loop_that_holds_the_dot(taken):
    def body(b, n, x):
        count = b.load(n)

        def product_and_count():
            return b.dot(b.load(x), b.load(x), F32), b.apply("mul", count, count)

        positive = b.apply("lt", 0, count)
        unchanged = b.load(x), count
        branched = b.branch(positive, product_and_count, lambda: unchanged)
        nested = b.branch(positive, lambda: b.branch(positive, product_and_count, lambda: unchanged), product_and_count)
        looped = b.loop(0, count, lambda *_: product_and_count(), unchanged)
        return {n: first_rows(b, *pair) for n, pair in enumerate([branched, nested, looped])}

    inputs = [np.array(3 if taken else -3, np.int32), numbers(16, 16)]
    Machine(cpu.native()).agrees(build(body, inputs), inputs)


def test_padding_that_differs_from_one_matrix_of_a_batch_to_the_next():
    def body(b, x, y):
        def kept(buffer, guard):
            return b.load(buffer, Window(buffer.shape, Window.whole(buffer.shape).index, (guard,)))

        growing = [7 + 8 * lane(0) - lane(axis) for axis in (2, 1)]
        return {"growing": b.dot(kept(x, growing[0]), kept(y, growing[1]), F32)}

    inputs = [numbers(3, 16, 24), numbers(3, 24, 16, seed=1)]
    Machine(cpu.native()).agrees(build(body, inputs), inputs)
