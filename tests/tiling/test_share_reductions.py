"""Split-K, and kernels just beyond its conditions."""

from dataclasses import replace

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, assert_same_results, build, find, sharing

from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Window, lane, ops, verify
from tilax.tiling.share_reductions import share_reductions


def row(i, size=8):
    return Window((size,), (Affine.of(i), lane(0)))


STEPS = {
    "adds": lambda b, total, term, i, out: b.apply("add", term, total),
    "is subtracted": lambda b, total, term, i, out: b.apply("sub", term, total),
    "doubles": lambda b, total, term, i, out: b.apply("add", b.apply("add", total, total), term),
    "mixes": lambda b, total, term, i, out: b.apply("max", b.apply("add", total, term), 0),
    "is stored": lambda b, total, term, i, out: b.store(out, row(i), total) or b.apply("add", total, term),
    "passes through memory": lambda b, total, term, i, out: (
        b.store(out, row(i + 1), term) or b.apply("add", total, b.load(out, row(i)))
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_loop_is_shared_only_if_it_is_a_plain_total(name):
    def body(b, _, x, out):
        def step(i, total):
            return [STEPS[name](b, total, b.load(x, row(i)), Affine.of(i), out)]

        b.store(out, row(0), b.load(x, row(0)))
        b.store(out, row(15), b.loop(0, 13, step, [b.load(x, row(14))])[0])

    kernel = build(body, [((16, 8), I32)], [((16, 8), I32)], (1,))
    shared = share_reductions(kernel, sharing(64))
    assert (shared is not kernel) == (name == "adds")
    assert_same_results(kernel, shared)


def test_what_follows_a_shared_sum_does_not_reread_what_was_overwritten():
    def body(b, _, x, out):
        old = b.load(out)
        b.store(out, None, b.load(x))
        b.store(out, None, b.apply("add", old, b.reduce("add", b.apply("add", old, b.load(x)), [0])))

    kernel = build(body, [((100,), I32)], [((100,), I32)], (1,))
    kernel = replace(kernel, inputs=kernel.inputs + kernel.outputs)
    assert_same_results(kernel, share_reductions(kernel, sharing(64)))


def awkward_columns(length):
    """Columns whose totals have the same bits in any order."""
    x = np.tile(np.array([-0.0, 0.0, -np.inf, np.inf, -1, 1, 2, -3], F32), (length, 1))
    x[-1, 4:7], x[0, 6] = (-np.inf, np.nan, np.inf), -np.inf
    return x


def assert_same_floats(before, after, inputs):
    verify(after)
    assert after is not before
    (got,), (want,) = interpret(after, inputs), interpret(before, inputs)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.parametrize("function", ["add", "sub", "max", "min"])
def test_a_share_of_no_trips_changes_no_total(function):
    def body(b, _, x, bounds, out):
        lower, upper = (b.load(bounds, Window((), (Affine.of(n),))) for n in (0, 1))
        (total,) = b.loop(lower, upper, lambda i, t: [b.apply(function, t, b.load(x, row(i)))], [b.load(x, row(0))])
        b.store(out, None, total)

    kernel = build(body, [((13, 8), F32), ((2,), I32)], [((8,), F32)], (1,))
    shared = share_reductions(kernel, sharing(8))
    for bounds in (0, 13), (10, 13), (5, 5), (9, 2), (2**31 - 1, -(2**31)):
        assert_same_floats(kernel, shared, [awkward_columns(13), np.array(bounds, I32)])


@pytest.mark.parametrize("total", ["add", "max", "min", "dot"])
def test_the_padding_of_a_ragged_share_changes_no_total(total):
    def body(b, _, x, out):
        terms = b.apply("div", 1, b.load(x))  # Past the end, they are infinite.
        if total == "dot":
            b.store(out, None, b.dot(b.transpose(terms, (1, 0)), terms, F32, b.constant(-0.0, F32)))
        else:
            b.store(out, None, b.reduce(total, terms, [0]))

    kernel = build(body, [((13, 8), F32)], [((8, 8), F32)], (1,))
    with np.errstate(divide="ignore"):
        x = 1 / awkward_columns(13)
    assert_same_floats(kernel, share_reductions(kernel, sharing(2)), [x])


def test_the_results_of_earlier_loops_reach_the_parts_and_the_ending():
    def body(b, i, x, out):
        def horner(k, total):
            return [b.apply("add", b.apply("mul", total, 3), b.load(x, row(k)))]

        (factor,) = b.loop(0, i + 2, horner, [b.full((8,), 0, I32)])
        (total,) = b.loop(0, 16, lambda k, t: [b.apply("add", t, b.apply("mul", factor, b.load(x, row(k))))], [factor])
        b.store(out, row(i), b.apply("sub", total, factor))

    kernel = build(body, [((16, 8), I32)], [((3, 8), I32)], (3,))
    shared = share_reductions(kernel, sharing(8))
    assert ("passed", (3, 8)) in [(op.buffer.name, op.buffer.shape) for op in find(shared, ops.Allocate)]
    assert_same_results(kernel, shared)


def test_scratch_that_a_loop_shares_with_its_surroundings_stops_the_sharing():
    def body(b, _, x, out):
        kept = b.allocate("kept", x.shape, I32)
        b.store(kept, None, b.load(x))
        b.store(
            out, None, b.loop(0, 16, lambda k, t: [b.apply("add", t, b.load(kept, row(k)))], [b.load(x, row(0))])[0]
        )

    kernel = build(body, [((16, 8), I32)], [((8,), I32)], (2,))
    assert share_reductions(kernel, sharing(8)) is kernel
