"""Indices that are linear in runs of lanes: they need no gather, and every run ends where it must."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.cpu.standalone import Machine, every_machine
from jax import lax
from support.statements import find, optimized

import tilax as pl
from tilax.backends import cpu
from tilax.backends.cpu import statements
from tilax.backends.cpu.strides import is_vector
from tilax.ir import ops

N, SIZE = 75, 200
X = np.random.default_rng(0).standard_normal(SIZE, np.float32)
STARTS = np.array([0, 3, 64, 125, 190, -1, -40, -75, -201, -260, 2**31 - 40, 2**31 - 1, -(2**31), 5 - 2**31], np.int32)
LINEAR = {
    "start": lambda i, n: i,
    "descending": lambda i, n: 90 - i,
    "doubled": lambda i, n: 2 * i - 7,
    "long stride": lambda i, n: 9 * i,
    "remainder": lambda i, n: i % 37,
    "truncated remainder": lambda i, n: lax.rem(i, 37),
    "descending remainder": lambda i, n: -i % 37,
    "quotient": lambda i, n: i // 19,
    "low bits": lambda i, n: (i >> 5) * 40 + (i & 31),
    "loaded divisor": lambda i, n: lax.div(i, n) * 3 + lax.rem(i, n),
    "clamp": lambda i, n: jnp.clip(i, 5, 150),
    "choice": lambda i, n: jnp.where(i == 70, 3, i),
    "unsigned": lambda i, n: (i.astype(np.uint32) % np.uint32(50)).astype(np.int32),
}
IRREGULAR = {
    "short period": lambda i, n: i % 15,
    "square": lambda i, n: i * i,
    "scattered bits": lambda i, n: i & 45,
}


def vector_loops(kernel):
    """The ops that run in the usual case, which leaves out the general loops."""
    return [op for nest in find(kernel, statements.LoopNest) for op in nest.ops]


def gathers(kernel):
    accesses = [op for op in vector_loops(kernel) if isinstance(op, ops.Access)]
    return [op for op in accesses if any(is_vector(x) for index in op.window.index for x in index.values)]


def lookups(forms, divisors=(23,)):
    def kernel(starts_ref, divisors_ref, x_ref, out_ref):
        p, q = pl.program_id(0), pl.program_id(1)
        for row, form in enumerate(forms):
            at = form(starts_ref[p] + jnp.arange(N), divisors_ref[q])
            out_ref[p, q, row] = pl.load(x_ref.at[at], ..., mask=(at >= -SIZE) & (at < SIZE), other=9.0)

    args = STARTS, np.array(divisors, np.int32), X
    grid = len(STARTS), len(divisors)
    return optimized(pl.pallas_call(kernel, jnp.zeros((*grid, len(forms), N)), grid=grid), *args), args


@pytest.mark.parametrize("name", [*LINEAR, *IRREGULAR])
def test_only_irregular_indices_are_gathered(name):
    kernel, _ = lookups([(LINEAR | IRREGULAR)[name]])
    assert bool(gathers(kernel)) == (name in IRREGULAR)


@every_machine
def test_runs_end_where_an_index_wraps_carries_or_changes_sign(machine):
    kernel, args = lookups(list(LINEAR.values()), divisors=(23, 1, 2, 0, -1, -30, 2**31 - 1))
    machine.agrees(kernel, list(args))


def test_wide_indices_end_their_runs_at_the_ends_of_int64():
    def kernel(starts_ref, x_ref, out_ref):
        p = pl.program_id(0)
        at = starts_ref[p] + jnp.arange(N)
        out_ref[p, 0] = x_ref[at % 37]
        out_ref[p, 1] = pl.load(x_ref.at[at], ..., mask=(at >= -SIZE) & (at < SIZE))

    starts = np.array([0, -30, 2**63 - 20, -(2**63), 2**32 - 10, 2**40])
    with jax.enable_x64(True):
        compiled = optimized(pl.pallas_call(kernel, np.zeros((6, 2, N), np.float32), grid=6), starts, X)
    Machine(cpu.native()).agrees(compiled, [starts, X])


def test_a_page_table_is_read_once_for_each_page():
    def kernel(start_ref, table_ref, x_ref, out_ref):
        at = start_ref[0] + jnp.arange(N)
        out_ref[...] = x_ref[table_ref[at // 20] * 20 + at % 20]

    args = np.array([13], np.int32), np.array([7, 0, 9, 2, 4], np.int32), X
    call, at = pl.pallas_call(kernel, X[:N]), 13 + np.arange(N)
    assert not gathers(optimized(call, *args))
    np.testing.assert_array_equal(call(*args), X[args[1][at // 20] * 20 + at % 20])


def test_a_sum_has_the_same_bits_wherever_its_runs_end():
    def sums(index):
        def kernel(starts_ref, x_ref, out_ref):
            out_ref[pl.program_id(0)] = x_ref[index(starts_ref[pl.program_id(0)])].sum()

        return pl.pallas_call(kernel, X[:40], grid=40)

    starts = np.arange(40, dtype=np.int32) * 5
    in_runs = sums(lambda start: (start + jnp.arange(190)) % SIZE)(starts, X)
    np.testing.assert_array_equal(in_runs, sums(lambda start: pl.ds(start, 190))(starts, np.tile(X, 2)))


def _segment(bounds_ref, x_ref, out_ref):
    at = bounds_ref[0] + jnp.arange(N)
    out_ref[...] = pl.load(x_ref.at[at], ..., mask=at < bounds_ref[1])


@pytest.mark.parametrize(
    ("start", "end", "bad"),
    [(150, 200, None), (150, 201, 200), (-200, 0, None), (-201, 0, -201), (2**31 - 9, 0, -(2**31))],
)
def test_a_masked_check_has_no_vector_loop_and_reports_the_first_bad_lane(start, end, bad):
    call, bounds = pl.pallas_call(_segment, X[:N]), np.array([start, end], np.int32)
    body = vector_loops(optimized(call, bounds, X))
    (check,) = [op for op in body if isinstance(op, ops.Assert)]
    assert not is_vector(check.condition)
    if bad is None:
        at = start + np.arange(N)
        np.testing.assert_array_equal(call(bounds, X), np.where(at < end, X[at % SIZE], 0))
    else:
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=rf"(?s)test_runs.py:\d+, in _segment.*the index is {bad}\."
        ):
            jax.block_until_ready(call(bounds, X))


def test_a_gather_that_many_rows_read_is_made_once():
    def kernel(at_ref, a_ref, out_ref):
        column = lax.dynamic_index_in_dim(a_ref[...], at_ref[0], 1, keepdims=False)
        out_ref[...] = a_ref[...] * column[None, :] + a_ref[0][at_ref[...] % 32][None, :]

    args = np.arange(32, dtype=np.int32)[::-1].copy(), np.resize(X, (32, 32))
    call = pl.pallas_call(kernel, args[1])
    (product,) = [nest for nest in find(optimized(call, *args), statements.LoopNest) if nest.shape == (32, 32)]
    assert all(region.stride(1) == 1 for region, _ in statements.accesses(product))
    np.testing.assert_array_equal(call(*args), args[1] * args[1][:, 31] + args[1][0, ::-1])
