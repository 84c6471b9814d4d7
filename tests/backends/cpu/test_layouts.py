"""Vectors run along the axis that suits a tile, and a loop over columns works on rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import assert_same_results, find

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends import cpu
from tilax.ir import ops, traverse
from tilax.launch.primitive import trace_kernels


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 4, shape).astype(np.float32)


def checked(kernel, out, *inputs, **options):
    """The kernel after the CPU's passes, which must keep its results."""
    (traced,) = trace_kernels(pl.pallas_call(kernel, out, **options), *inputs)
    optimized = cpu.optimize(traced, 1)
    assert_same_results(traced, optimized, list(inputs))
    return optimized


def applied(function, *inputs):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return checked(kernel, jax.eval_shape(function, *inputs), *inputs)


def crosses_lanes(kernel):
    return any(max(op.axes) == len(op.source.shape) - 1 for op in find(kernel, ops.Reduce))


def test_a_carried_state_is_turned_once_outside_its_loop():
    def kernel(a_ref, x_ref, out_ref):
        a = a_ref[...]

        def step(t, state):
            state = jnp.maximum(state - a, x_ref[t][:, None])
            out_ref[t] = state.sum(1)
            return state

        lax.fori_loop(0, 12, step, a)

    optimized = checked(kernel, numbers(12, 64), numbers(64, 16), numbers(12, 64))
    (loop,) = find(optimized, ops.For)
    assert [value.shape for value in loop.carried] == [(16, 64)]
    assert not crosses_lanes(optimized)
    assert all(op.result.size <= 64 for op in find(loop, ops.Reindex))


def test_scratch_turns_with_its_tiles():
    def kernel(x_ref, out_ref, scratch):
        @pl.loop(0, 12)
        def _(t):
            scratch[:, t % 3] += x_ref[t]
            out_ref[t] = scratch[...].max(1)

    x = numbers(12, 64)
    optimized = checked(kernel, x, x, scratch_shapes=[pltpu.VMEM((64, 3), np.float32)])
    assert [buffer.shape for buffer in traverse.scratch(optimized.body)] == [(3, 64)]


@pytest.mark.parametrize(("columns", "turns"), [(3, True), (128, False)])
def test_only_short_rows_are_turned(columns, turns):
    assert crosses_lanes(applied(lambda x: x - x.max(1, keepdims=True), numbers(64, columns))) != turns


@pytest.mark.parametrize(("side", "dots"), [(3, 0), (16, 1)])
def test_tiny_matrices_are_multiplied_across_their_batch(side, dots):
    x = numbers(32, side, side)
    assert len(find(applied(lambda x, y: x @ y + x, x, x[::-1]), ops.Dot)) == dots


def test_a_long_axis_is_cut_to_fit_the_cache():
    optimized = applied(lambda x: x - x.max(1, keepdims=True), numbers(5000, 3))
    assert [op.source.shape for op in find(optimized, ops.Reduce)] == [(3, 640)]


def test_a_store_whose_lanes_meet_keeps_their_order():
    def kernel(x_ref, places_ref, out_ref):
        x = x_ref[...]
        out_ref[places_ref[...]] = x * 4 - x.max(1, keepdims=True) + x.sum(1, keepdims=True)

    places = (np.arange(192, dtype=np.int32) // 2).reshape(64, 3)
    optimized = checked(kernel, numbers(96), numbers(64, 3), places)
    assert not crosses_lanes(optimized)
    assert [op.window.shape for op in find(optimized, ops.Store)] == [(64, 3)]


def walk(step):
    """How many accesses to its operands are still columns, after a loop of `step(x_ref, out_ref, t)`."""

    def kernel(x_ref, _, out_ref):
        out_ref[0, 0] = lax.fori_loop(1, 70, lambda t, last: step(x_ref, out_ref, t) or x_ref[0, t] - last, 0.0)

    x = numbers(128, 70)
    (traced,) = trace_kernels(pl.pallas_call(kernel, x, input_output_aliases={1: 0}), x, x)
    in_order = [name for name in cpu.OPTIONAL if name not in ("stage_columns", "hoist_scalars")]
    optimized = cpu.optimize(traced, 1, without=in_order)
    assert_same_results(traced, optimized, [x, x + 1])
    accesses = find(find(optimized, ops.For)[0], ops.Load | ops.Store)
    return sum(op.buffer in optimized.operands and op.window.shape == (128,) for op in accesses)


def copy(x_ref, out_ref, t):
    out_ref[:, t] = x_ref[:, 69 - t]


def update(x_ref, out_ref, t):
    out_ref[:, t] += x_ref[:, t]


def recur(x_ref, out_ref, t):
    out_ref[:, t] = out_ref[:, t - 1] + x_ref[:, t]


def recur_from_afar(x_ref, out_ref, t):
    out_ref[:, t] = out_ref[:, 69 - t] + x_ref[:, t]


def overwrite_then_recur(x_ref, out_ref, t):
    out_ref[5, t - 1] = 7.0
    recur(x_ref, out_ref, t)


def sometimes(x_ref, out_ref, t):
    column = x_ref[:, t]
    pl.when(column[0] > 1)(lambda: out_ref.__setitem__((slice(None), t), column))


@pytest.mark.parametrize(
    ("step", "left"),
    [(copy, 0), (update, 0), (recur, 0), (recur_from_afar, 2), (overwrite_then_recur, 2), (sometimes, 1)],
)
def test_columns_are_staged_unless_steps_meet_or_skip_them(step, left):
    assert walk(step) == left


def test_staged_columns_stay_rows_when_the_last_chunk_is_short():
    def kernel(x_ref, out_ref):
        def step(t, state):
            out_ref[:, t] = state = jnp.maximum(state - 1, x_ref[:, t])
            return state

        lax.fori_loop(0, 100, step, jnp.zeros(64))

    optimized = checked(kernel, numbers(64, 100), numbers(64, 100))
    accesses = find(find(optimized, ops.For)[-1], ops.Load | ops.Store)
    assert [op.window.index[-1].lanes for op in accesses] == [{0: 1}] * 2


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_column_past_the_end_is_an_error_and_is_not_read_early(backend):
    def kernel(count_ref, x_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, count_ref[0], lambda t, total: total * 0.5 + x_ref[:, t], jnp.zeros(16))

    call, x = pl.pallas_call(kernel, numbers(16)), numbers(16, 20)
    (traced,) = trace_kernels(call, np.array([20], np.int32), x)
    (staged,) = (op for op in find(cpu.optimize(traced, 1), ops.Load) if len(op.window.shape) == 2)
    assert len(staged.window.guards) == 2
    np.testing.assert_allclose(call(np.array([20], np.int32), x), x @ 0.5 ** np.arange(20)[::-1], rtol=1e-6)
    with pytest.raises(Exception, match=r"(?s)out of bounds.*the index is 20\."):
        jax.block_until_ready(call(np.array([21], np.int32), x))


@pytest.mark.parametrize(
    ("written", "rereads", "columns"),
    [(6, False, 0), (5, False, 5), (6, True, 7)],
    ids=["all", "one missed", "one read back"],
)
def test_the_fields_of_short_rows_move_together(written, rereads, columns):
    def kernel(x_ref, _, out_ref):
        for field in range(written):
            more = out_ref[:, 5] if rereads and field == 2 else 1
            out_ref[:, field] = x_ref[:, field] * x_ref[:, field - 1] + more

    x = numbers(32, 6)
    optimized = checked(kernel, x, x, x + 1, input_output_aliases={1: 0})
    accesses = find(optimized, ops.Load | ops.Store)
    assert sum(op.buffer in optimized.operands and op.window.shape == (32,) for op in accesses) == columns


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_check_that_is_turned_reports_the_bad_index(backend):
    def kernel(places_ref, table_ref, out_ref):
        out_ref[...] = jnp.exp(table_ref[places_ref[...]]).sum(1)

    places, table = numbers(64, 3).astype(np.int32), numbers(4)
    call = pl.pallas_call(kernel, numbers(64))
    (traced,) = trace_kernels(call, places, table)
    assert [op.condition.shape for op in find(cpu.optimize(traced, 1), ops.Assert)] == [(3, 64)]
    np.testing.assert_allclose(call(places, table), np.exp(table[places]).sum(1), rtol=1e-6)
    places[50, 1] = 44
    with pytest.raises(Exception, match=r"(?s)out of bounds.*table_ref\[places_ref.*the index is 44\."):
        jax.block_until_ready(call(places, table))


def test_a_carried_tile_whose_columns_are_read_is_turned():
    def step(j, a):
        column = lax.dynamic_index_in_dim(a, j, 1, keepdims=False)
        return jnp.minimum(a, column[:, None] + column[None, :])

    (loop,) = find(applied(lambda a: lax.fori_loop(0, 32, step, a), numbers(32, 32)), ops.For)
    reads = [op for op in find(loop, ops.Reindex) if op.source is loop.carried[0]]
    assert reads and all(loop.counter in read.window.index[0].values for read in reads)
