"""However a user spells a softmax, its maximum and its sums share one loop, and special values come out as they did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.task_kernels import attend, whole
from support.tiled_kernels import F32, find
from tiling.test_online_softmax import LARGEST, rows

import tilax as pl
from tilax.backends.cuda.device import describe
from tilax.backends.cuda.tiling import tilings
from tilax.backends.interpreter import interpret
from tilax.ir import ops, verify
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target
from tilax.tiling.fit_tiles import Limits, fit_tiles

LENGTH, C = 230, 0.36

# Of the scores and a reference.
WEIGHTS = {
    "plain": lambda s, m: jnp.exp(s - m),
    "scaled": lambda s, m: jnp.exp((s - m) * C),
    "divided": lambda s, m: jnp.exp((s - m) / 3),
    "distributed": lambda s, m: jnp.exp2(s * C - m * C),
    "negated twice": lambda s, m: jnp.exp(-C * (m - s)),
    "added": lambda s, m: jnp.exp(-m + s),
}
# Of the maximum, and of another number for each row.
GUARDS = {
    "none": lambda m, other: m,
    "finite": lambda m, other: jnp.where(jnp.isfinite(m), m, 0),
    "not -inf": lambda m, other: jnp.where(m == -jnp.inf, 0, m),
    "above -inf": lambda m, other: jnp.where(m > -jnp.inf, m, -1e30),
    "floor": lambda m, other: jnp.maximum(m, -1e30),
    "earlier maximum": lambda m, other: jnp.maximum(other, m),
    "both": lambda m, other: jnp.where(jnp.isneginf(jnp.maximum(other, m)), 0, jnp.maximum(other, m)),
}
# Of the weights, their sum with no axis kept, and the values.
NORMALISED = {
    "divided": lambda w, total, y: w / total[:, None] * y,
    "divided last": lambda w, total, y: w * y / total[:, None],
    "one over": lambda w, total, y: w * (1 / total[:, None]) * y,
    "one over, first": lambda w, total, y: (1 / total)[:, None] * w * y,
    "one over, last": lambda w, total, y: w * y * (1 / total)[:, None],
    "jnp.reciprocal": lambda w, total, y: w * jnp.reciprocal(total)[:, None] * y,
    "pl.reciprocal": lambda w, total, y: w * pl.reciprocal(total[:, None], approx=True) * y,
    "integer_pow": lambda w, total, y: w * lax.integer_pow(total[:, None], -1) * y,
    "pow": lambda w, total, y: w * total[:, None] ** -1.0 * y,
}


def check(function, loops, others=(0,), cases=None):
    """`function(scores, values, mask, other)`, for one row of each kind, in `loops` loops of totals."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1])).reshape(2, 1)

    shapes = [np.zeros((2, LENGTH), dtype) for dtype in (F32, F32, bool)] + [np.zeros((2, 1), F32)]
    (traced,) = trace_kernels(pl.pallas_call(kernel, shapes[-1]), *shapes)
    plain = optimize(traced, Target(can_stop=False))
    fitted = fit_tiles(plain, Limits(128, 2**20))
    verify(fitted)
    assert sum(bool(loop.inits) for loop in find(fitted, ops.For)) == loops
    for number, operands in enumerate(cases or rows(LENGTH)):
        for other in others:
            inputs = [np.stack([x, x]) for x in operands] + [np.full((2, 1), other, F32)]
            (got,), (want,) = interpret(fitted, inputs), interpret(plain, inputs)
            if np.isinf(want).all():
                assert not np.isfinite(got).any(), (number, other)
            else:
                np.testing.assert_allclose(got, want, rtol=1e-2, err_msg=f"row {number} beside {other}")


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_each_exponent_with_each_guard(weight, guard):
    def total(s, y, _, other):
        reference = GUARDS[guard](s.max(1), other[:, 0])
        return (WEIGHTS[weight](s, reference[:, None]) * y).sum(1)

    has_other = guard in ("earlier maximum", "both")
    check(total, 1, (-np.inf, -1e30, 30, np.inf, np.nan) if has_other else (0,))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("guard", ["none", "finite", "not -inf", "floor"])
@pytest.mark.parametrize("weight", ["plain", "distributed"])
def test_a_step_of_the_kernels_own_online_softmax(weight, guard, is_masked):
    def total(s, y, keep, old):
        reference = GUARDS[guard](jnp.maximum(old, s.max(1, keepdims=True)), None)
        terms = WEIGHTS[weight](s, reference) * y
        return WEIGHTS[weight](old, reference) * 5 + jnp.where(keep | (not is_masked), terms, 0).sum(1, keepdims=True)

    check(total, 2 if is_masked and guard == "finite" else 1, (-np.inf, -2e30, 30, np.inf, np.nan))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_normalised_softmax_goes_into_a_dot(dtype):
    def mean(s, y, *_):
        return jnp.dot(jax.nn.softmax(s).astype(dtype), y[:1].T.astype(dtype), preferred_element_type=F32)

    check(mean, 1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_weights_times_the_reciprocal_of_their_sum_go_into_a_dot(dtype):
    def mean(s, y, *_):
        weights = jnp.exp(s - s.max(1, keepdims=True))
        shares = weights * (1 / weights.sum(1, keepdims=True))
        return jnp.dot(shares.astype(dtype), y[:1].T.astype(dtype), preferred_element_type=F32)

    check(mean, 1)


def weighted_mean(spelling, guard):
    def mean(s, y, _, other):
        weights = jnp.exp(s - GUARDS[guard](s.max(1), other[:, 0])[:, None])
        return NORMALISED[spelling](weights, weights.sum(1), y).sum(1)

    return mean


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("spelling", ["divided", "divided last", "one over", "one over, last"])
def test_weights_that_are_divided_by_their_sum(spelling, guard):
    replaces_nan = guard in ("finite", "above -inf")
    check(weighted_mean(spelling, guard), 2 if replaces_nan else 1, (-np.inf, 30, np.inf, np.nan))


@pytest.mark.parametrize("spelling", NORMALISED)
def test_each_spelling_of_the_division(spelling):
    check(weighted_mean(spelling, "none"), 1)


@pytest.mark.parametrize("head, tail", [(-95, 0), (-93, -91), (-95, -95), (-200, -200)])
def test_a_sum_whose_reciprocal_overflows(head, tail):
    """Far under the floor, the sum is subnormal in the leading chunks, or to the end."""
    is_head = np.arange(LENGTH) < 160
    cases = [(np.where(is_head, head, tail).astype(F32), np.where(is_head, 5, 1).astype(F32), is_head)]
    check(weighted_mean("one over", "earlier maximum"), 1, cases=cases)


def test_the_reciprocal_of_another_number_is_a_plain_factor():
    check(lambda s, y, _, other: (jnp.exp(s - s.max(1, keepdims=True)) * (1 / other)).sum(1), 1, (3,))


# Of the weights, their sum and the values.
NOT_NORMALISED = {
    "two over": lambda w, total, y: w * (2 / total),
    "another power": lambda w, total, y: w * total**-2.0,
    "twice": lambda w, total, y: w * (1 / total) * (1 / total),
    "both ways": lambda w, total, y: w * (1 / total) / total,
    "a shifted sum": lambda w, total, y: w * (1 / (total + 1)),
    "another sum": lambda w, total, y: w * (1 / (w * y).sum(1, keepdims=True)),
    "the sum of another row": lambda w, total, y: w * (1 / total)[::-1],
    "rounded first": lambda w, total, y: w.astype(jnp.bfloat16).astype(F32) * (1 / total),
}


@pytest.mark.parametrize("name", NOT_NORMALISED)
def test_any_other_factor_waits_for_the_sum(name):
    def total(s, y, *_):
        weights = jnp.exp(s - s.max(1, keepdims=True))
        return NOT_NORMALISED[name](weights, weights.sum(1, keepdims=True), y).sum(1)

    check(total, 2)


def test_logsumexp():
    check(lambda s, *_: jax.nn.logsumexp(s, axis=1), 1)


def test_logsumexp_keeps_the_sign_of_an_infinity():
    def is_infinite(s, *_):
        total = jax.nn.logsumexp(s, axis=1)
        return jnp.where(jnp.isinf(total), jnp.sign(total), 0)

    check(is_infinite, 1)


def test_a_masked_chunk_does_not_overflow_a_distributed_scale():
    scores = np.where(np.arange(LENGTH) < 160, -0.9 * LARGEST, 1).astype(F32)
    cases = [(scores, scores, scores > 0)]
    check(lambda s, *_: jnp.exp2(s * 1.44 - s.max(1, keepdims=True) * 1.44).sum(1), 1, cases=cases)


BEYOND = {
    "a negative scale": lambda s, m, y, other: jnp.exp((s - m) * -C),
    "a scale of zero": lambda s, m, y, other: jnp.exp((s - m) * 0),
    "a scale of unknown sign": lambda s, m, y, other: jnp.exp((s - m) * other),
    "unequal scales": lambda s, m, y, other: jnp.exp(s * C - m),
    "a sum": lambda s, m, y, other: jnp.exp(s + m),
    "a ceiling": lambda s, m, y, other: jnp.exp(s - jnp.minimum(m, 5)),
    "a guard that some numbers fail": lambda s, m, y, other: jnp.exp(s - jnp.where(m < 50, m, 0)),
    "a guard that only infinities pass": lambda s, m, y, other: jnp.exp(s - jnp.where(jnp.isinf(m), m, 0)),
    "a guard on another number": lambda s, m, y, other: jnp.exp(s - jnp.where(jnp.isfinite(other), m, 0)),
    "a fill of NaN": lambda s, m, y, other: jnp.exp(s - jnp.where(jnp.isfinite(m), m, jnp.nan)),
    "a floor made of the maximum": lambda s, m, y, other: jnp.exp(s - jnp.maximum(m, 2 * m)),
    "the maximum of another row": lambda s, m, y, other: jnp.exp(s - m[::-1]),
    "a divisor that is another sum": lambda s, m, y, other: (w := jnp.exp(s - m)) / (w * y).sum(1, keepdims=True),
}


@pytest.mark.parametrize("name", BEYOND)
def test_any_other_sum_waits_for_the_maximum(name):
    check(lambda s, y, _, other: BEYOND[name](s, s.max(1, keepdims=True), y, other).sum(1), 2, (-1,))


@pytest.mark.parametrize("backend", ["triton-interpreter", "ptx"], indirect=True)
def test_plain_attention_on_a_gpu(backend):
    run, shapes, _ = whole(attend, (64, 16), (1000, 16), (1000, 16))
    inputs = [np.random.default_rng(n).standard_normal(shape, F32) for n, shape in enumerate(shapes)]
    np.testing.assert_allclose(run(*inputs), attend(*inputs), atol=1e-5)


def test_plain_attention_computes_its_scores_once_on_a_gpu():
    run, shapes, _ = whole(attend, *[(8192, 128)] * 3)
    (kernel,) = trace_kernels(run, *(jax.ShapeDtypeStruct(shape, F32) for shape in shapes))
    target = Target(can_stop=False)
    tiled = next(tilings(optimize(kernel, target), target, describe(90))).kernel
    assert len(find(tiled, ops.Dot)) == 2 and not find(tiled, ops.Allocate)
