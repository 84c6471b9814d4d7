"""Steps of attention whose scores are all masked do no dot."""

import numpy as np
import pytest
from support.tiled_kernels import BF16, F32, assert_same_results, block, build, find

from tilax.backends.interpreter import interpret
from tilax.ir import Affine, dtypes, lane, ops
from tilax.passes.target import Target
from tilax.tiling.skip_masked_tiles import skip_masked_tiles

GPU = Target(can_stop=False)


SIDE, STEPS, HEAD = 32, 4, 8


def dots(kernel):
    return [(*dot.result.shape, dot.lhs.shape[-1]) for dot in find(kernel, ops.Dot)]


def causal(row, column):
    return row - column


def masked_products(visible=causal, fill=0, dtype=F32, finish=lambda b, scores, weights: weights):
    def body(b, i, q, k, v, out):
        def step(j, acc):
            keys, values = (b.load(ref, block(ref, (SIDE, HEAD), j, 0)) for ref in (k, v))
            scores = b.dot(b.load(q, block(q, (SIDE, HEAD), i, 0)), b.transpose(keys, (1, 0)), F32)
            mask = b.holds(visible(lane(0) + i * SIDE, lane(1) + Affine.of(j) * SIDE), scores.shape)
            weights = finish(b, scores, b.select(mask, scores, b.constant(fill, F32)))
            return [b.dot(b.convert(weights, dtype), values, F32, acc)]

        (acc,) = b.loop(0, STEPS, step, [b.full((SIDE, HEAD), 0, F32)])
        b.store(out, block(out, (SIDE, HEAD), i, 0), acc)

    shape = STEPS * SIDE, HEAD
    return build(body, [(shape, dtype)] * 3, [(shape, F32)], (STEPS,))


@pytest.mark.parametrize("dtype", [F32, BF16, dtypes.FLOAT16])
@pytest.mark.parametrize("fill", [0, 3])
@pytest.mark.parametrize(
    "visible",
    [causal, lambda row, column: row - column + 1, lambda row, column: column - row, lambda row, column: 40 - column],
)
def test_masked_steps_do_no_full_dot(visible, fill, dtype):
    kernel = masked_products(visible, fill, dtype)
    skipped = skip_masked_tiles(kernel, GPU)
    assert sorted(dots(skipped)) == sorted([*dots(kernel), (16, HEAD, SIDE)])
    assert_same_results(kernel, skipped)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_values_in_masked_steps_count_as_they_did(value):
    kernel = masked_products()
    q, k, v = np.ones((3, STEPS * SIDE, HEAD), np.float32)
    v[-SIDE:, 2] = value
    (got,), (want,) = (interpret(x, [q, k, v]) for x in (skip_masked_tiles(kernel, GPU), kernel))
    assert np.isnan(want[0, 2]) != np.isfinite(value)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    "kernel",
    [
        masked_products(lambda row, column: row - column + (STEPS - 1) * SIDE - SIDE + 1),
        masked_products(finish=lambda b, scores, weights: b.apply("add", scores, weights)),
        masked_products(
            finish=lambda b, _, weights: b.apply("add", weights, b.convert(b.index(lane(1), (1, 32)), F32))
        ),
        masked_products(dtype=np.dtype("float8_e4m3fn")),
    ],
    ids=["one lane is visible", "the scores are needed", "the weights differ", "float8"],
)
def test_steps_that_need_a_dot_stay_in_their_loop(kernel):
    assert skip_masked_tiles(kernel, GPU) is kernel
