"""Scratch reads as zeros where nothing wrote it, though only the slots in use are cleared."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends import cpu
from tilax.backends.cpu.defer_zeroing import defer_zeroing
from tilax.ir import Order, ops, traverse
from tilax.ir.rewrite import rewrite
from tilax.launch.primitive import trace_kernels

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
ROWS = np.arange(1, 1025, dtype=np.float32).reshape(4, 256)


def staging(read=lambda ref, slot: ref[slot], slots=8, width=256):
    """Each step `(to, count, origin)` writes `count` rows to one slot, and gives what another holds."""

    def kernel(steps_ref, x_ref, out_ref, scratch):
        @pl.loop(0, len(steps_ref))
        def _(n):
            rows = pl.ds(0, steps_ref[n, 1])
            pltpu.sync_copy(x_ref.at[rows, :width], scratch.at[steps_ref[n, 0], rows])
            out_ref[n] = read(scratch, steps_ref[n, 2])

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((4, 4, width), np.float32),
        scratch_shapes=[pltpu.VMEM((slots, 4, width), np.float32)],
        compiler_params=pltpu.CompilerParams(disable_bounds_checks=True),
    )


def optimized(call, without=()):
    (kernel,) = trace_kernels(call, np.zeros((4, 3), np.int32), ROWS)
    return cpu.optimize(kernel, 1, without)


def is_deferred(kernel):
    return any(buffer.name == "cleared" for buffer in traverse.scratch(kernel.body))


@on_cpu
def test_what_no_copy_wrote_is_zero_whatever_an_earlier_call_left(backend):
    call = jax.jit(staging())
    assert is_deferred(optimized(call))
    call(np.array([[slot, 4, slot] for slot in (0, 2, 5, 7)], np.int32), ROWS)
    steps = np.array([[2, 3, 5], [7, 0, 2], [2, 1, 2], [0, 4, 2**30]], np.int32)
    expected = np.zeros((4, 4, 256), np.float32)
    expected[1:3, :3] = ROWS[:3]
    np.testing.assert_array_equal(call(steps, ROWS), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"read": lambda ref, slot: ref[pl.ds(slot, 4), 0]},
        {"read": lambda ref, slot: ref[slot + jnp.arange(4) ** 2, 0]},
        {"read": lambda ref, slot: ref[slot] + 1},
        {"slots": 7},
        {"width": 63},
    ],
    ids=["across slots", "a gather of slots", "arithmetic", "few slots", "small slots"],
)
def test_other_scratch_is_cleared_at_once(options):
    assert not is_deferred(optimized(staging(**options)))


def test_scratch_that_a_parallel_loop_shares_is_cleared_at_once():
    def as_parallel(_, op):
        return replace(op, order=Order.PARALLEL) if isinstance(op, ops.For) else None

    kernel = optimized(staging(), without=["defer_zeroing"])
    assert is_deferred(defer_zeroing(kernel)) and not is_deferred(defer_zeroing(rewrite(kernel, as_parallel)))


@on_cpu
def test_each_core_clears_its_own_slots(backend):
    def kernel(steps_ref, x_ref, out_ref, scratch):
        core = jax.lax.axis_index("core")
        scratch[steps_ref[core, 0]] = -x_ref[...]
        out_ref[core] = scratch[steps_ref[core, 2]]

    out, scratch = jax.ShapeDtypeStruct((2, *ROWS.shape), np.float32), pltpu.VMEM((8, *ROWS.shape), np.float32)
    call = pl.kernel(kernel, out, mesh=pltpu.create_tensorcore_mesh("core", num_cores=2), scratch_types=[scratch])
    assert is_deferred(optimized(call))
    np.testing.assert_array_equal(call(np.array([[3, 0, 3], [5, 0, 3]], np.int32), ROWS), [-ROWS, 0 * ROWS])
