"""A sum that is rescaled as its maximum rises is finite, or NaN, in the same rows as the plain sum."""

import numpy as np
import pytest
from support.tiled_kernels import (
    BF16,
    F32,
    I32,
    attention,
    build,
    find,
    fit,
    trips,
    unary,
)

from tilax.backends.interpreter import interpret
from tilax.ir import Order, dtypes, lane, ops, verify
from tilax.tiling.fit_tiles import Limits, fit_tiles

F16, LARGEST = np.dtype(np.float16), np.finfo(np.float32).max


def rows(length):
    """Logits, values and a mask, for a row of each kind. The head of a row spans several chunks."""

    def row(head, tail):
        return np.where(np.arange(length) < 160, head, tail)

    everywhere, nowhere, wave = row(True, True), row(False, False), np.sin(np.arange(length))
    one_infinity = np.arange(length) == 70
    cases = [
        (wave + np.arange(length) / 50, 2 + wave, wave > 0),
        (row(-np.inf, wave), 2 + wave, everywhere),
        (row(-np.inf, -np.inf), 2 + wave, nowhere),
        (row(-np.inf, -np.inf), 2 + wave, row(True, False)),
        (row(-LARGEST, wave), row(-3e38, 2), everywhere),
        (row(-1e30, -1e30), 2 + wave, everywhere),
        (row(0, 60), row(3e38, 1), everywhere),
        (row(0, 16), row(1e5, 1), everywhere),
        (row(0, 60), row(1e20, 1), everywhere),
        (row(-np.inf, 0), row(np.inf, 1), row(False, True)),
        (np.where(one_infinity, np.inf, wave), 2 + wave, ~one_infinity),
        (row(np.nan, 0), 2 + wave, nowhere),
    ]
    x, y, keep = map(np.stack, zip(*cases, strict=True))
    return [(x[n].astype(F32), y[n].astype(F32), keep[n]) for n in range(len(cases))]


def summed(b, terms, start):
    total = b.reduce("add", b.convert(terms, F32), [1])
    return b.apply("add", start, total) if start else total


def dotted(b, weights, y, start, dtype=F32):
    return b.dot(b.convert(weights, dtype), b.convert(b.transpose(y, (1, 0)), dtype), F32, start)


def masked(b, keep, terms):
    return b.select(keep, terms, b.constant(0, F32))


# The sum, and how many loops it takes: alone, and as a step of an online softmax.
SUMS = {
    "weights": (lambda b, w, y, keep, start: summed(b, w, start), 1, 1),
    "weighted": (lambda b, w, y, keep, start: summed(b, b.apply("mul", w, y), start), 1, 1),
    "dot": (lambda b, w, y, keep, start: dotted(b, w, y, start), 1, 1),
    "bfloat16 dot": (lambda b, w, y, keep, start: dotted(b, w, y, start, BF16), 1, 1),
    "float16 dot": (lambda b, w, y, keep, start: dotted(b, w, b.apply("min", y, 3), start, F16), 1, 1),
    "scaled dot": (lambda b, w, y, keep, start: dotted(b, b.apply("mul", w, 1000), y, start), 1, 1),
    "masked": (lambda b, w, y, keep, start: summed(b, masked(b, keep, b.apply("mul", w, y)), start), 2, 1),
    "masked dot": (lambda b, w, y, keep, start: dotted(b, masked(b, keep, w), y, start), 2, 1),
    "narrowed": (lambda b, w, y, keep, start: summed(b, b.convert(b.apply("mul", w, y), F16), start), 2, 2),
    "two factors": (lambda b, w, y, keep, start: summed(b, b.apply("mul", b.apply("mul", w, y), y), start), 2, 2),
    "weighted dot": (lambda b, w, y, keep, start: dotted(b, b.apply("mul", w, y), y, start), 2, 2),
}


@pytest.mark.parametrize("is_online, length", [(False, 256), (True, 230)])
@pytest.mark.parametrize("name", SUMS)
def test_a_rescaled_sum_equals_the_plain_one(name, is_online, length):
    total, *loops = SUMS[name]

    def body(b, x_ref, y_ref, keep_ref, old_peak_ref, old_total_ref, out):
        x, start = b.load(x_ref), None
        peak = b.reduce("max", x, [1])
        if is_online:
            old_peak = b.load(old_peak_ref)
            peak = b.apply("max", old_peak, peak)
            start = b.apply("mul", b.load(old_total_ref), b.apply("exp", b.apply("sub", old_peak, peak)))
        weights = b.apply("exp", b.apply("sub", x, peak))
        b.store(out, None, total(b, weights, b.load(y_ref), b.load(keep_ref), start))

    row, cell = ((1, length), F32), ((1, 1), F32)
    kernel = build(body, [row, row, ((1, length), dtypes.BOOL), cell, cell], [cell])
    fitted = fit_tiles(kernel, Limits(64, 2**20))
    verify(fitted)
    for number, operands in enumerate(rows(length)):
        for old in [(-np.inf, 0), (0, LARGEST)][: 1 + is_online]:
            inputs = [x[None] for x in operands] + [np.full((1, 1), x, F32) for x in old]
            (got,), (want,) = interpret(fitted, inputs), interpret(kernel, inputs)
            if np.isinf(want):
                assert not np.isfinite(got), (number, old)
            else:
                np.testing.assert_allclose(got, want, rtol=1e-2, err_msg=f"row {number} after {old}")
    assert len(trips(fitted, Order.SEQUENTIAL)) == loops[is_online]


def fitted_and_plain(total, x, y, old_peak=None):
    """The sum in one rescaling loop, and as it was written. `old_peak` starts the maximum, but not the sum."""

    def body(b, x_ref, y_ref, out):
        x = b.load(x_ref)
        peak = b.reduce("max", x, [1])
        if old_peak is not None:
            peak = b.apply("max", old_peak, peak)
        b.store(out, None, total(b, b.apply("exp", b.apply("sub", x, peak)), b.load(y_ref), None, None))

    kernel = build(body, [((1, len(x)), F32)] * 2, [((1, 1), F32)])
    fitted = fit_tiles(kernel, Limits(64, 2**20))
    assert len(trips(fitted, Order.SEQUENTIAL)) == 1
    inputs = [np.broadcast_to(operand, (1, len(x))).astype(F32) for operand in (x, y)]
    return interpret(fitted, inputs), interpret(kernel, inputs)


@pytest.mark.parametrize("old_peak", [np.inf, LARGEST, -np.inf, np.nan])
@pytest.mark.parametrize("name", ["weights", "dot"])
def test_a_maximum_may_start_anywhere(name, old_peak):
    for x, y, _ in rows(230):
        got, want = fitted_and_plain(SUMS[name][0], x, y, float(old_peak))
        np.testing.assert_allclose(got, want, rtol=1e-2)


@pytest.mark.parametrize("types", [(F32,), (F16,), (BF16,), (F16, BF16), (BF16, F16), (F16, F32)], ids=str)
def test_small_weights_and_values_survive_the_headroom(types):
    def total(b, weights, y, *_):
        for dtype in types:
            weights = b.convert(weights, dtype)
        return dotted(b, weights, y, None, types[-1])

    is_peak = np.arange(256) == 0
    least_weight, least_value = (-9, 1e-3) if F16 in types else (-78, 1e-34)
    for x, y in (np.where(is_peak, 0, least_weight), ~is_peak), (np.zeros(256), least_value):
        np.testing.assert_allclose(*fitted_and_plain(total, x, y), rtol=1e-4)


@pytest.mark.parametrize("side, first_key", [(128, 0), (100, 0), (128, 70)])
def test_a_softmax_computes_its_scores_once(side, first_key):
    """With `first_key`, whole chunks of -inf come before the first finite score."""
    kernel = attention(2 * side, side, 8, first_key=first_key)
    fitted = fit(kernel, 128 * 32, tolerance=1e-5)
    assert len(find(fitted, ops.Dot)) == 2
    assert trips(fitted, Order.SEQUENTIAL) == [8]


def test_a_softmax_of_nothing_but_minus_infinity_is_still_nan():
    def body(b, x, out):
        row = b.load(x)
        b.store(out, None, b.reduce("add", b.apply("exp", b.apply("sub", row, b.reduce("max", row, [0]))), [0]))

    fitted = fit(unary(body, (256,), (1,), F32), 64, tolerance=1e-4)
    assert trips(fitted, Order.SEQUENTIAL) == [4]
    assert np.isnan(interpret(fitted, [np.full(256, -np.inf, np.float32)])).all()


@pytest.mark.parametrize(
    "term",
    [
        lambda b, weights, peak: b.apply("mul", weights, weights),
        lambda b, weights, peak: b.apply("mul", weights, peak),
        lambda b, weights, peak: b.apply("add", weights, 1),
    ],
    ids=["squared", "times the peak", "shifted"],
)
def test_sums_that_are_not_proportional_wait_for_the_maximum(term):
    def body(b, x, out):
        row = b.apply("add", b.load(x), b.convert(b.apply("shr", b.index(lane(0), (256,), I32), 6), F32))
        peak = b.reduce("max", row, [0])
        b.store(out, None, b.reduce("add", term(b, b.apply("exp", b.apply("sub", row, peak)), peak), [0]))

    assert trips(fit(unary(body, (256,), (1,), F32), 64, tolerance=1e-4), Order.SEQUENTIAL) == [4, 4]


def test_a_start_that_is_not_shrunk_is_not_rescaled():
    def body(b, x, out):
        row = b.apply("add", b.load(x), b.convert(b.apply("shr", b.index(lane(0), (256,), I32), 6), F32))
        peak = b.reduce("max", row, [0])
        b.store(out, None, b.apply("add", peak, b.reduce("add", b.apply("exp", b.apply("sub", row, peak)), [0])))

    assert trips(fit(unary(body, (256,), (1,), F32), 64, tolerance=1e-4), Order.SEQUENTIAL) == [4]
