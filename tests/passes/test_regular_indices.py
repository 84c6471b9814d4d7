"""Indices that only look irregular become affine, for every target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, checked_call, find

import tilax as pl
from tilax.analysis.windows import is_gather
from tilax.ir import ops

X = np.arange(200, dtype=np.int32) ** 2
each_target = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])


def loading(index, target, mask=None):
    """The optimised kernel, which is checked against the unoptimised one."""

    def kernel(x_ref, out_ref):
        at = pl.program_id(0) * 16 + jnp.arange(16)
        out_ref[pl.program_id(0)] = pl.load(x_ref.at[index(at)], ..., mask=mask and mask(at))

    return checked_call(pl.pallas_call(kernel, np.zeros((9, 16), np.int32), grid=9), X, target=target)[0]


def is_gathered(kernel):
    return any(is_gather(load.window) for load in find(kernel, ops.Load))


@each_target
@pytest.mark.parametrize(
    ("index", "mask", "is_affine"),
    [
        (lambda at: at - 5, lambda at: at >= 5, True),
        (lambda at: at - 5, lambda at: at >= 4, False),
        (lambda at: at - 5, lambda at: at < 5, True),
        (lambda at: jnp.minimum(at, 100), lambda at: at <= 100, True),
        (lambda at: jnp.minimum(at, 100), lambda at: at <= 101, False),
        (lambda at: jnp.where(at < 70, at, 0), lambda at: at < 70, True),
        (lambda at: jnp.where(at < 70, at, 0), lambda at: at < 71, False),
    ],
)
def test_a_mask_settles_a_wrap_or_a_clamp(index, mask, is_affine, target):
    assert is_gathered(loading(index, target, mask)) != is_affine


@each_target
@pytest.mark.parametrize(
    ("index", "is_affine"),
    [
        (lambda at: at % 48, True),
        (lambda at: (at + 32) % 48, True),
        (lambda at: at // 48 * 50 + at % 48, True),
        (lambda at: (at + 1) % 48, False),
        (lambda at: at % 40, False),
        (lambda at: lax.rem(at - 16, 48), False),
    ],
)
def test_a_division_is_scalar_where_no_lane_carries(index, is_affine, target):
    assert is_gathered(loading(index, target)) != is_affine


@pytest.mark.parametrize(("shift", "is_floored"), [(0, False), (1, True)])
def test_a_floored_division_of_what_is_not_negative_needs_no_correction(shift, is_floored):
    kernel = loading(lambda at: (at - shift) // 7 + 1, CPU)
    assert any(op.function == "select" for op in find(kernel, ops.Elementwise)) == is_floored


@pytest.mark.parametrize(("advance", "is_affine"), [(lambda at: at + 16, True), (lambda at: at + at % 2, False)])
def test_carried_offsets_follow_the_counter(advance, is_affine):
    def kernel(x_ref, out_ref):
        state = jnp.arange(16), jnp.zeros(16, np.int32)
        at, total = lax.fori_loop(0, 9, lambda _, c: (advance(c[0]), c[1] + x_ref[c[0]]), state)
        out_ref[...] = total + at

    assert is_gathered(checked_call(pl.pallas_call(kernel, X[:16]), X)[0]) != is_affine


@pytest.mark.parametrize(("second", "checks"), [(100, 1), (101, 2)])
def test_a_masked_check_is_made_once(second, checks):
    def kernel(x_ref, y_ref, out_ref):
        at = x_ref[1] + jnp.arange(16)
        out_ref[...] = pl.load(x_ref.at[at], ..., mask=at < 100) + pl.load(y_ref.at[at], ..., mask=at < second)

    assert len(find(checked_call(pl.pallas_call(kernel, X[:16]), X, X)[0], ops.Assert)) == checks


@pytest.mark.parametrize(("test", "copies"), [(jnp.equal, 1), (jnp.less_equal, 2)])
def test_a_loop_is_not_split_where_an_iota_equals_its_counter(test, copies):
    def kernel(x_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, 16, lambda n, x: jnp.where(test(jnp.arange(8), n), x * 3, x + 1), x_ref[:8])

    optimized, _ = checked_call(pl.pallas_call(kernel, X[:8]), X)
    assert sum(op.function == "mul" for op in find(optimized, ops.Elementwise)) == copies


@each_target
@pytest.mark.parametrize(("group", "rows"), [(16, 1), (8, 16)])
def test_a_row_that_every_lane_picks_is_loaded_once(group, rows, target):
    def kernel(scales_ref, out_ref):
        at = pl.program_id(0) * 16 + jnp.arange(16)
        out_ref[pl.program_id(0)] = scales_ref[at[:, None] // group, jnp.arange(10)[None, :]]

    call = pl.pallas_call(kernel, np.zeros((9, 16, 10), np.int32), grid=9)
    (load,) = find(checked_call(call, X.reshape(20, 10), target=target)[0], ops.Load)
    assert load.result.shape == (rows, 10)


@each_target
def test_carried_wide_offsets_wrap_as_they_did(target):
    def kernel(x_ref, out_ref):
        def step(_, state):
            at, count = state
            return at + 2**62, count + (at < x_ref[...])

        out_ref[...] = lax.fori_loop(0, 7, step, (jnp.zeros(16, np.int64), jnp.zeros(16, np.int64)))[1]

    x = np.arange(16) - 8
    with jax.enable_x64(True):
        _, counts = checked_call(pl.pallas_call(kernel, x), x, target=target)
    np.testing.assert_array_equal(counts, 3 + 2 * (x > 0))
