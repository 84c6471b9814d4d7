"""A comparison with an iota reads or writes one row of a value, and not all of it."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.statements import checked, find

import tilax as pl
from tilax.backends.cpu.statements import LoopNest

X = np.random.default_rng(0).integers(-9, 9, (12, 24)).astype(np.float32)
X[3], X[4, :3] = -0.0, (np.nan, np.inf, -np.inf)
PLACES = np.array([3, 4, 0, 11, 12, -1, 23, 24, 2**31 - 1, -(2**31), 5, 1], np.int32)
ROW, COLUMN = (lambda axis=axis: lax.broadcasted_iota(np.int32, X.shape, axis) for axis in (0, 1))


def whole_passes(kernel):
    """The nests that visit every lane of X."""
    return sum(math.prod(nest.shape) == X.size and not nest.guards for nest in find(kernel, LoopNest))


@pytest.mark.parametrize(
    ("reduction", "is_picked"),
    [
        (lambda x, j, js: jnp.where(ROW() == j, x, 0).sum(0), True),
        (lambda x, j, js: jnp.where(COLUMN() != j, 0, x).sum(1), True),
        (lambda x, j, js: jnp.where((ROW() == j) & (x > 1), x, 2).max(0), True),
        (lambda x, j, js: jnp.where(COLUMN() == js[:, None], x, 0).sum(1), True),
        (lambda x, j, js: jnp.where((ROW() == j) & (COLUMN() == 2), x, 0).sum(keepdims=True), True),
        (lambda x, j, js: jnp.where(ROW() == j, x, 1).sum(0), False),
        (lambda x, j, js: jnp.where(ROW() == j, x, 0).sum(1), False),
        (lambda x, j, js: jnp.where(ROW() == j, x, 0).sum(keepdims=True), False),
        (lambda x, j, js: jnp.where(ROW() == js[:, None], x, 0).sum(0), False),
        (lambda x, j, js: jnp.where(ROW() // 2 == j, x, 0).sum(0), False),
        (lambda x, j, js: jnp.where((ROW() == j) | (x > 7), x, 0).sum(0), False),
    ],
)
def test_a_reduction_that_keeps_one_lane_reads_only_that(reduction, is_picked):
    def kernel(x_ref, places_ref, out_ref):
        def step(n):
            out_ref[n] = reduction(x_ref[...], places_ref[n], places_ref[...])

        pl.loop(0, len(PLACES))(step)

    shape = len(PLACES), *reduction(X, 0, PLACES).shape
    assert whole_passes(checked(pl.pallas_call(kernel, jnp.zeros(shape)), X, PLACES)) == (not is_picked)


@pytest.mark.parametrize(
    ("update", "is_partial"),
    [
        (lambda a, j: jnp.where(ROW() == j, a[5] + 1, a), True),
        (lambda a, j: jnp.where(COLUMN() != j, a, a[::-1]), True),
        (lambda a, j: jnp.where((ROW() > j) & (a < 3), a + 1, a), True),
        (lambda a, j: lax.dynamic_update_slice(a, a[:2] + 1, (j, 0)), True),
        (lambda a, j: jnp.where(ROW() == j, a, a + 1), False),
        (lambda a, j: jnp.where((ROW() == j) | (a > 7), -a, a), False),
    ],
)
def test_an_update_writes_only_what_it_changes(update, is_partial):
    def kernel(x_ref, places_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, len(PLACES), lambda n, a: update(a, places_ref[n]), x_ref[...])

    in_and_out = 2
    assert whole_passes(checked(pl.pallas_call(kernel, X), X, PLACES)) - in_and_out == (not is_partial)


@pytest.mark.parametrize(("shift", "is_partial"), [(0, True), (1, False)])
def test_a_store_of_what_was_loaded_from_the_same_place_is_an_update(shift, is_partial):
    def kernel(x_ref, places_ref, out_ref):
        out_ref[...] = jnp.tile(x_ref[...], (2, 1))
        at = places_ref[0]
        out_ref[pl.ds(at + shift, 12)] = jnp.where(ROW() == at, 7, out_ref[pl.ds(at, 12)])

    assert bool(whole_passes(checked(pl.pallas_call(kernel, np.tile(X, (2, 1))), X, PLACES))) != is_partial


@pytest.mark.parametrize(("terms", "nests"), [(4, 1), (6, 3)])
@pytest.mark.parametrize("reduction", [jnp.sum, jnp.max])
def test_a_reduction_of_a_few_terms_is_written_out(reduction, terms, nests):
    # The rows of -0.0 stay in a group of their own: the maximum of 0.0 and -0.0 may be either.
    x = X[[3] * terms + list(range(terms, 12))].reshape(-1, terms, 24)
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(-reduction(x_ref[...], 1)), x[:, 0])
    assert len(find(checked(call, x), LoopNest)) == nests


@pytest.mark.parametrize(("terms", "steps"), [(12, 3), (10, 10)])
def test_a_wide_total_takes_four_terms_at_a_time(terms, steps):
    x = np.tile(X[:terms], (1, 20))
    kernel = checked(pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...].sum(0)), x[0]), x)
    assert (steps, 480) in [nest.shape for nest in find(kernel, LoopNest)]
