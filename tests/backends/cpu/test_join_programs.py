"""Small programs run many at a time, and each still does what it did alone."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import assert_same_results, build, find

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends import cpu
from tilax.backends.cpu.join_programs import join_programs
from tilax.ir import Affine, Order, Window, dtypes, ops, to_text
from tilax.launch.primitive import trace_kernels

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
N = 41  # No width divides it.
X = np.random.default_rng(0).integers(-4, 9, N).astype(np.int32)
TABLE = np.arange(8, dtype=np.int32) * 3


def for_each(body, count=N):
    """A program for each element, which gives `body(element, table_ref)`."""

    def kernel(x_ref, table_ref, out_ref):
        i = pl.program_id(0)
        out_ref[i] = body(x_ref[i], table_ref) + (jnp.exp(jnp.float32(i)) > 1)  # Enough work to be worth joining.

    return pl.pallas_call(kernel, X, grid=count)


def optimized(call, *inputs, threads=1):
    (kernel,) = trace_kernels(call, *inputs)
    return kernel, cpu.optimize(kernel, threads)


def is_joined(kernel):
    return all(op.window.shape for op in find(kernel, ops.Store))


def guarded_lookup(x, table_ref):
    return lax.cond((x >= 0) & (x < 8), lambda: table_ref[x], lambda: x)


def lookup_that_no_program_makes(x, table_ref):
    """Its index is the same for all programs, and out of bounds."""
    return lax.cond(x > 100, lambda: table_ref[table_ref[7]], lambda: x)


def halvings(x, table_ref):
    return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] // 2, c[1] + table_ref[c[0] - 1]), (x, 0))[1]


def ragged_loop(x, table_ref):
    return lax.fori_loop(x // 2, x, lambda k, total: total * 3 + table_ref[k], x)


def shifted_loop(x, _):
    return lax.fori_loop(x, x + 3, lambda k, total: total * 3 + k, 0)


def own_scratch(x, _):
    def scoped(ref):
        ref[...] = jnp.arange(2)
        pl.when(x > 2)(lambda: ref.__setitem__(x % 2, x))
        return ref[...].sum()

    return pl.run_scoped(scoped, pltpu.VMEM((2,), np.int32))


@pytest.mark.parametrize(
    "body", [guarded_lookup, lookup_that_no_program_makes, halvings, ragged_loop, shifted_loop, own_scratch]
)
def test_programs_that_disagree_keep_to_their_own_paths(body, monkeypatch):
    monkeypatch.setattr(sys.modules[join_programs.__module__], "_LEAST_GAIN", 0)
    kernel, joined = optimized(for_each(body), X, TABLE)
    assert is_joined(joined)
    assert_same_results(kernel, joined, [X, TABLE])


@on_cpu
def test_a_bad_index_is_reported_at_its_line(backend):
    def lookup(x, table_ref):
        return table_ref[x]  # The culprit.

    call, x = for_each(lookup), np.abs(X) % 8
    assert is_joined(optimized(call, x, TABLE)[1])
    np.testing.assert_array_equal(call(x, TABLE), TABLE[x] + (np.arange(N) > 0))
    x[N - 1] = 77
    with pytest.raises(Exception, match=r"(?s)out of bounds.*The culprit.*the index is 77\."):
        jax.block_until_ready(call(x, TABLE))


@pytest.mark.parametrize("count", [0, 1, 40])
def test_a_grid_of_traced_size_ends_where_it_says(count):
    def call(count, x):
        def kernel(x_ref, out_ref):
            out_ref[pl.program_id(0)] = x_ref[pl.program_id(0)] + 1

        return pl.pallas_call(kernel, x, grid=(count,), input_output_aliases={0: 0})(x)

    kernel, joined = optimized(call, np.int32(count), X)
    assert is_joined(joined)
    assert_same_results(kernel, joined, [np.full(kernel.inputs[0].shape, count, np.int32), X])


def test_the_axis_that_is_contiguous_is_joined_whatever_its_place_in_the_grid():
    def kernel(x_ref, out_ref):
        at = pl.program_id(1), pl.program_id(0)
        out_ref[at] = x_ref[at] + 1

    x = np.zeros((64, 64), np.float32)
    (store,) = find(optimized(pl.pallas_call(kernel, x, grid=x.shape), x)[1], ops.Store)
    assert [bool(index.lanes) for index in store.window.index] == [False, True]


def test_rows_that_share_a_matrix_become_one_dot():
    def kernel(x_ref, w_ref, out_ref):
        out_ref[pl.program_id(0)] = x_ref[pl.program_id(0)] @ w_ref[...]

    x, w = (np.arange(n * 16, dtype=np.float32).reshape(n, 16) % 5 for n in (32, 16))
    kernel, joined = optimized(pl.pallas_call(kernel, x, grid=32), x, w)
    assert [op.result.shape for op in find(joined, ops.Dot)] == [(16, 16)]
    assert_same_results(kernel, joined, [x, w])


def test_programs_that_fill_their_vectors_stay_apart():
    block, x = pl.BlockSpec((128,), lambda i: (i,)), np.zeros(128 * 64, np.float32)
    call = pl.pallas_call(lambda x, out: out.set(jnp.exp(x[...])), x, grid=64, in_specs=[block], out_specs=block)
    assert [op.window.shape for op in find(optimized(call, x)[1], ops.Store)] == [(128,)]


def test_the_number_of_threads_does_not_choose_the_width():
    assert len({to_text(optimized(for_each(halvings), X, TABLE, threads=n)[1]) for n in (1, 64)}) == 1


@pytest.mark.parametrize(("distance", "joins"), [(0, True), (1, False)])
def test_steps_within_a_program_are_joined_unless_one_reads_what_another_writes(distance, joins):
    def kernel(_, out_ref):
        out_ref[0] = 5

        @pl.loop(1, N)
        def _(n):
            out_ref[n] = out_ref[n - distance] * 3 + 1

    block, x = pl.BlockSpec((None, N), lambda i: (i, 0)), np.stack([X, -X])
    call = pl.pallas_call(kernel, x, grid=2, in_specs=[block], out_specs=block, input_output_aliases={0: 0})
    kernel, joined = optimized(call, x)
    assert any(op.window.shape for op in find(joined, ops.Store)) == joins
    assert_same_results(kernel, joined, [x])


def element(position):
    return Window((), (Affine.of(position),))


@pytest.mark.parametrize(
    ("extra", "joins"),
    [
        (lambda b, out, i: None, True),
        (lambda b, out, i: b.atomic("add", out, element(i), b.constant(1, dtypes.INT64)), False),
        (lambda b, out, i: b.load(out, element(i), volatile=True), False),
        (lambda b, out, i: b.emit(ops.Print((i,))), False),
        (lambda b, out, i: b.index(Affine.of(b.load(out, element(i))) + 1), False),
    ],
    ids=["plain", "used atomic", "volatile load", "print", "index near 2**63"],
)
def test_what_cannot_be_done_in_lanes_is_left_alone(extra, joins):
    def body(b, out):
        def program(i):
            extra(b, out, i)
            b.store(out, element(i), i)

        b.loop(0, 64, program, order=Order.PARALLEL)

    kernel = build(body, (64,), dtype=dtypes.INT64)
    assert (join_programs(kernel) is not kernel) == joins
