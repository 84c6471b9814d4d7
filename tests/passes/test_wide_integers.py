"""Masks, indices and loop bounds at the ends of the 64-bit types, where a backend's own arithmetic would wrap."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, find

import tilax as pl
from tilax import triton as plgpu
from tilax.backends.interpreter import interpret
from tilax.errors import LimitError
from tilax.ir import ops
from tilax.ir.rewrite import rewrite
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize

LEAST, MOST, TOP = -(2**63), 2**63 - 1, 2**64 - 1
X = np.arange(1, 9, dtype=np.float32)
on_targets = pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64():
        yield


def wrapping(b, op):
    """Works out guards and trip counts in int64, as backends do. The interpreter's arithmetic is exact."""
    if isinstance(op, ops.Access | ops.Reindex) and op.window.guards:
        return replace(op, window=replace(op.window, guards=(), mask=b.active(op.window)))
    if isinstance(op, ops.For):
        return replace(op, upper=op.lower + b.apply("min", b.index(op.trips), 99))
    return None


def run(call, target, *args):
    (kernel,) = trace_kernels(call, *args)
    return interpret(rewrite(optimize(kernel, target, verify_each=True), wrapping), args)[0]


def updating(kernel, count, **options):
    """A call whose last operand, of `count`, is also its output."""
    return pl.pallas_call(kernel, X, input_output_aliases={count - 1: 0}, **options)


@on_targets
@pytest.mark.parametrize("compare", [jnp.less, jnp.greater_equal, jnp.equal, jnp.not_equal])
@pytest.mark.parametrize("ends", [np.int64([LEAST, MOST, -1, 0]), np.uint64([0, TOP, MOST, MOST + 1])], ids=["i", "u"])
def test_mask_compares_the_ends_of_a_type(ends, compare, target):
    def kernel(a_ref, b_ref, x_ref, out_ref):
        out_ref[...] = plgpu.load(x_ref, mask=compare(a_ref[...], b_ref[...]), other=0.0)

    a, b, x = np.repeat(ends, 4), np.tile(ends, 4), np.arange(1, 17, dtype=np.float32)
    np.testing.assert_array_equal(run(pl.pallas_call(kernel, x), target, a, b, x), np.where(compare(a, b), x, 0))


def masked_scatter(slots_ref, _, table_ref):
    slots = slots_ref[...]
    plgpu.store(table_ref.at[slots], jnp.zeros(4, np.float32), mask=(slots >= 0) & (slots < 8))


WILD_SLOTS = [np.uint64([0, TOP, 2, MOST + 2]), np.int64([0, LEAST, 2, MOST])]


@on_targets
@pytest.mark.parametrize("slots", WILD_SLOTS)
def test_masked_off_slot_is_not_written(slots, target):
    np.testing.assert_array_equal(run(updating(masked_scatter, 2), target, slots, X), [0, 2, 0, 4, 5, 6, 7, 8])


def test_masked_off_slot_is_not_written_by_compiled_code():
    np.testing.assert_array_equal(updating(masked_scatter, 2)(WILD_SLOTS[0], X), [0, 2, 0, 4, 5, 6, 7, 8])


def by_slice(at, x):
    def kernel(at_ref, _, out_ref):
        plgpu.store(out_ref.at[pl.ds(at_ref[0], 4)], jnp.zeros(4, np.float32), mask=jnp.arange(4) > 0)

    return updating(kernel, 2)(at, x)


def by_block(at, x):
    def kernel(at_ref, _, out_ref):
        out_ref[...] = jnp.zeros_like(out_ref)

    spec = pl.BlockSpec((4,), lambda i, at_ref: (at_ref[0],))
    grid = pl.tpu.PrefetchScalarGridSpec(1, (1,), [pl.no_block_spec], spec)
    return updating(kernel, 2, grid_spec=grid)(at, x)


@pytest.mark.parametrize(
    ("call", "at"),
    [(by_slice, np.uint64([TOP])), (by_block, np.int64([2**62])), (by_block, np.int64([LEAST + 1]))],
)
def test_wild_position_does_not_wrap_into_the_array(call, at):
    np.testing.assert_array_equal(run(call, GPU, at, X), X)
    with pytest.raises(pl.BoundsError, match=str(at[0])):
        run(call, CPU, at, X)


@on_targets
@pytest.mark.parametrize("ends", [(MOST, LEAST), (0, LEAST), (MOST, -5), (MOST - 2, MOST), (LEAST, LEAST + 3)])
def test_loop_between_the_ends_of_int64(ends, target):
    def kernel(ends_ref, _, out_ref):
        first, stop = ends_ref[0], ends_ref[1]

        def step(i, count):
            @pl.when(i == first)
            def _():
                out_ref[0] = np.float32(-1)

            out_ref[1] += 1
            out_ref[2] = np.float32(-3)
            return count + 1

        out_ref[3] = lax.fori_loop(first, stop, step, 0).astype(np.float32)

    trips = len(range(*ends))
    right = [-1, 2 + trips, -3, trips] if trips else [1, 2, 3, 0]
    np.testing.assert_array_equal(run(updating(kernel, 2), target, np.int64(ends), X)[:4], right)


def test_carry_that_steps_by_a_large_constant_needs_no_long_literal():
    step = np.uint64(0x9E3779B97F4A7C15)

    def kernel(out_ref):
        def advance(i, state):
            out_ref[i - 5] = state
            return state + step

        lax.fori_loop(5, 9, advance, np.uint64(TOP))

    call = pl.pallas_call(kernel, np.zeros(4, np.uint64))
    assert run(call, CPU).tolist() == [(TOP + n * int(step)) % 2**64 for n in range(4)]
    optimized = optimize(trace_kernels(call)[0], CPU)
    assert all(op.expression.largest_number < 2**63 for op in find(optimized, ops.Index))


def test_stride_that_would_wrap_is_refused():
    def kernel(at_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(at_ref[0], 5, 2**62)]

    with pytest.raises(LimitError, match="spans too many"):
        trace_kernels(pl.pallas_call(kernel, X[:5]), np.int32([0]), X)


def test_compiled_comparison_of_indices_near_the_ends_of_int64():
    def kernel(ends_ref, out_ref):
        high, low = (jnp.arange(8) + jnp.minimum(ends_ref[n], MOST - 100) for n in range(2))
        out_ref[0] = high < low

        def step(i, count):
            out_ref[1 + i] = count < jnp.arange(8)
            return count + 1

        lax.fori_loop(0, 2, step, ends_ref[1])

    out = pl.pallas_call(kernel, np.zeros((3, 8), bool))(np.int64([MOST, LEAST]))
    np.testing.assert_array_equal(out, np.repeat([[False], [True], [True]], 8, 1))
