"""The passes that shape attention for a GPU: masked tiles, transposed chains of dots and repeated loads."""

from dataclasses import replace

import numpy as np
import pytest
from support.tiled_kernels import BF16, F32, I32, assert_same_results, block, build, find

from tilax.backends.cuda.repeats import load_repeats
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Window, dtypes, lane, lanes, ops, verify
from tilax.passes.target import Target
from tilax.tiling.fit_tiles import Limits, fit_tiles
from tilax.tiling.skip_masked_tiles import skip_masked_tiles
from tilax.tiling.transpose_dots import transpose_dots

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


def transposed_chain(keep_scores=False, batch=()):
    order = (*range(len(batch)), len(batch) + 1, len(batch))

    def body(b, x, y, row, z, out, kept):
        scores = b.dot(b.load(x), b.load(y), F32, b.load(row))
        weights = b.select(b.holds(lanes(scores.shape)[-1] - 3, scores.shape), scores, b.load(row))
        b.store(out, None, b.dot(b.transpose(b.apply("mul", weights, scores), order), b.load(z), F32))
        b.store(kept, None, scores if keep_scores else b.constant(0, F32))

    inputs, outputs = [(6, 4), (4, 10), (1, 10), (6, 5)], [(10, 5), (6, 10)]
    return build(body, *([((*batch, *shape), F32) for shape in shapes] for shapes in (inputs, outputs)))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_chain_is_computed_the_way_round_that_it_is_used(batch):
    kernel = transposed_chain(batch=batch)
    changed = transpose_dots(kernel)
    assert dots(changed) == [(*batch, 10, 6, 4), (*batch, 10, 5, 6)]
    assert_same_results(kernel, changed)


def test_a_product_is_not_computed_both_ways_round():
    kernel = transposed_chain(keep_scores=True)
    assert transpose_dots(kernel) is kernel


def test_only_operands_that_come_from_dots_obey_their_limit():
    def body(b, q, k, v, chained, plain):
        b.store(chained, None, b.dot(b.dot(b.load(q), b.load(k), F32), b.load(v), F32))
        b.store(plain, None, b.dot(b.load(q), b.load(k), F32))

    kernel = build(body, [((64, 64), F32)] * 3, [((64, 64), F32)] * 2)
    cut = fit_tiles(kernel, Limits(2**14, 2**16, chained=64 * 32))
    assert dots(cut) == [(64, 32, 64), (64, 64, 32), (64, 64, 64)]
    assert_same_results(kernel, cut)


def repeated(axes, wide, shape, load=lambda b, x, window: b.load(x, window)):
    """Blocks of a ragged array, broadcast to `wide` and reshaped."""

    def body(b, i, x, out):
        tile = b.reshape(b.broadcast(load(b, x, block(x, (48, 24), i, 0)), wide, axes), shape)
        b.store(out, block(out, shape, i, *[0] * (len(shape) - 1)), tile)

    return build(body, [((90, 24), I32)], [((2 * shape[0], *shape[1:]), I32)], (2,))


@pytest.mark.parametrize(
    ("axes", "wide", "shape"),
    [
        ((0, 2), (48, 5, 24), (48, 120)),
        ((0, 1), (48, 24, 5), (48, 120)),
        ((1, 2), (4, 48, 24), (192, 24)),
        ((3, 1), (2, 24, 3, 48, 1), (48, 1, 144)),
        ((0, 2), (48, 4, 24), (4608,)),
    ],
)
def test_a_repeated_load_becomes_one_load(axes, wide, shape):
    kernel = repeated(axes, wide, shape)
    changed = load_repeats(kernel)
    assert not find(changed, ops.Reshape)
    assert_same_results(kernel, changed)


def masked_load(b, x, window):
    return b.load(x, replace(window, mask=b.apply("lt", b.load(x, window), 2)))


def copied_load(b, x, window):
    scratch = b.allocate("copy", window.shape, I32)
    b.store(scratch, None, b.load(x, window))
    tile = b.load(scratch)
    b.store(scratch, Window.whole(window.shape), b.constant(0, I32))
    return tile


@pytest.mark.parametrize(
    "kernel",
    [
        repeated((0, 2), (48, 5, 24), (72, 80)),
        repeated((0, 2), (48, 3, 24), (48, 72)),
        repeated((0, 2), (48, 5, 24), (48, 120), masked_load),
        repeated((0, 2), (48, 5, 24), (48, 120), copied_load),
        repeated((0, 2), (48, 5, 24), (48, 120), lambda b, x, window: b.load(x, window, volatile=True)),
    ],
    ids=["axes are split", "small", "masked", "overwritten", "volatile"],
)
def test_other_reshapes_stay(kernel):
    verify(kernel)
    assert load_repeats(kernel) is kernel
