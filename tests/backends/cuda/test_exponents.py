"""Folding a softmax's scale into its exponent: where it is done, and that extreme scores keep their weights."""

import numpy as np
import pytest
from support.tiled_kernels import BF16, F32, build, find

from tilax.backends.cuda.exponents import fold_exponents
from tilax.backends.interpreter import interpret
from tilax.ir import lane, ops, verify
from tilax.passes.remove_dead_code import remove_dead_code

LARGEST = np.finfo(np.float32).max
ROWS = np.array(
    [
        [0.5, -3, 7, 7],
        [3e10, 3e10, 2.9e10, -3e10],
        [-1e30, -1e30, -1e30, -1e30],
        [LARGEST, -LARGEST, 0, LARGEST],
        [-LARGEST, -np.inf, -LARGEST, -np.inf],
        [-np.inf, -np.inf, -np.inf, -np.inf],
        [1, np.inf, -np.inf, 2],
        [1, np.nan, 3, 2],
    ],
    np.float32,
)
SCORES = np.tile(ROWS, (5, 1))
EARLIER = np.repeat(np.array([-np.inf, -LARGEST, 1.5, 4e10, np.inf], np.float32), len(ROWS))[:, None]


def scaled(factor=0.3):
    return lambda b, s: b.apply("mul", s, factor)


def masked(fill):
    return lambda b, s: b.select(b.holds(lane(1) - 1, s.shape), scaled()(b, s), b.constant(fill, F32))


def running(b, peak, earlier):
    return b.apply("max", earlier, peak)


def guarded(test):
    def bound(b, peak, earlier):
        top = running(b, peak, earlier)
        return b.select(b.apply("eq", top, test), b.constant(0, F32), top)

    return bound


def through_a_vector(b, peak, earlier):
    return b.reshape(running(b, *(b.reshape(x, x.shape[:1]) for x in (peak, earlier))), peak.shape)


def softmax(scores, bound=running, exp="exp", dtype=BF16, use=lambda b, weights, early: weights):
    def body(b, x, earlier, flag, out, peaks, sums):
        early = b.apply("lt", b.load(flag), 1)
        s = scores(b, b.load(x))
        peak = b.reduce("max", s, [1])
        weights = b.apply(exp, b.apply("sub", s, bound(b, peak, b.load(earlier))))
        b.store(out, None, b.convert(use(b, weights, early), dtype))
        b.store(peaks, None, peak)
        b.store(sums, None, b.reduce("add", weights, [1]))

    column = EARLIER.shape, F32
    return build(body, [(SCORES.shape, F32), column, ((), F32)], [(SCORES.shape, dtype), column, column])


def folded(kernel):
    """The kernel after the pass, which has been held to the one before."""
    after = fold_exponents(kernel)
    verify(after)
    for flag in (0, 1):
        inputs = [SCORES, EARLIER, np.array(flag, np.float32)]
        (weights, peaks, sums), want = interpret(after, inputs), interpret(kernel, inputs)
        np.testing.assert_allclose(weights.astype(np.float32), want[0].astype(np.float32), rtol=2**-7)
        np.testing.assert_array_equal(peaks, want[1])
        np.testing.assert_allclose(sums, want[2], rtol=2e-6)
    return after


def tile_multiplies(kernel):
    steps = find(remove_dead_code(kernel), ops.Elementwise)
    ones = {op.result for op in find(kernel, ops.Constant) if op.value == 1}
    return sum(op.function == "mul" and op.result.shape == SCORES.shape and op.operands[1] not in ones for op in steps)


@pytest.mark.parametrize("exp", ["exp", "exp2"])
@pytest.mark.parametrize("bound", [running, guarded(-np.inf), through_a_vector, lambda b, peak, _: peak])
@pytest.mark.parametrize(
    "scores",
    [scaled(), scaled(2.0**-64), masked(-np.inf), lambda b, s: b.apply("add", scaled()(b, scaled(0.5)(b, s)), 0)],
)
def test_the_scale_goes_into_the_exponent(scores, bound, exp):
    kernel = softmax(scores, bound, exp)
    after = folded(kernel)
    assert after is not kernel and tile_multiplies(after) == 1


@pytest.mark.parametrize(
    "kernel",
    [
        softmax(scaled(1.5)),
        softmax(scaled(-0.5)),
        softmax(scaled(0)),
        softmax(scaled(2.0**-65)),
        softmax(masked(-1e30)),
        softmax(lambda b, s: b.apply("add", scaled()(b, s), 1)),
        softmax(scaled(), lambda b, peak, earlier: earlier),
        softmax(scaled(), lambda b, peak, earlier: b.apply("min", earlier, peak)),
        softmax(scaled(), guarded(4e10)),
        softmax(scaled(), lambda b, peak, _: b.reindex(peak, ops.Window(peak.shape, (39 - lane(0), ops.Affine())))),
        softmax(scaled(), dtype=F32),
    ],
)
def test_it_stays_out_just_beyond_each_condition(kernel):
    assert fold_exponents(kernel) is kernel


def times(early, late=1, also=lambda b, weights, product: product):
    def use(b, weights, is_early):
        factor = b.select(is_early, b.constant(early, F32), b.constant(late, F32))
        return also(b, weights, b.apply("mul", weights, factor))

    return use


@pytest.mark.parametrize("scores", [scaled(), lambda b, s: s])
def test_headroom_goes_into_the_exponent(scores):
    kernel = softmax(scores, use=times(2.0**-10))
    after = folded(kernel)
    assert tile_multiplies(after) == 1 and "exp" not in [op.function for op in find(after, ops.Elementwise)]


@pytest.mark.parametrize(
    "use",
    [
        times(0.3),
        times(2.0**-33),
        times(2),
        times(0.5, late=0.25),
        times(0.5, also=lambda b, weights, product: b.apply("mul", weights, product)),
        lambda b, weights, early: times(0.5)(b, weights, b.apply("not", early)),
    ],
)
def test_other_factors_stay_out(use):
    kernel = softmax(lambda b, s: s, use=use)
    assert fold_exponents(kernel) is kernel
