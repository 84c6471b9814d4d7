"""`vmap` of a call equals one call for each element."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.ir import Order, ops, traverse
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def scaled_sum(x, y):
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] + y_ref[...] * (pl.program_id(0) + pl.num_programs(0))

    spec = pl.BlockSpec((2, 4), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct((5, 4), np.float32)
    return pl.pallas_call(kernel, out, grid=3, in_specs=[spec, spec], out_specs=spec)(x, y)


def test_nested_batches_on_any_axes_are_hidden_from_the_kernel(backend):
    def batched(f):
        return jax.vmap(jax.vmap(f, (1, None), 2), (3, 1))

    x, y = numbers(5, 2, 4, 3), numbers(5, 3, 4)
    expected = batched(lambda x, y: x + y * (jnp.arange(5)[:, None] // 2 + 3))(x, y)
    np.testing.assert_array_equal(batched(scaled_sum)(x, y), expected)


def running_sum(steps, rows, x, start):
    """Adds `x[rows[i]]` up in scratch, and writes each partial sum over a row of `start`."""

    def kernel(rows_ref, x_ref, start_ref, out_ref, total_ref):
        total_ref[...] += x_ref[...]
        out_ref[...] = total_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        (steps,),
        [pl.BlockSpec((None, 4), lambda i, rows: (rows[i], 0)), pl.BlockSpec(memory_space=pl.ANY)],
        pl.BlockSpec((None, 4), lambda i, rows: (i, 0)),
        [pltpu.VMEM((4,), np.float32)],
    )
    return pl.pallas_call(kernel, start, grid_spec=spec, input_output_aliases={2: 0})(rows, x, start)


@pytest.mark.parametrize("start_axis", [None, 2])
def test_grid_sizes_prefetch_scratch_and_aliases_are_per_element(backend, start_axis):
    steps, rows, x = np.int32([3, 0, 2]), np.int32([[2, 0, 1], [0, 0, 0], [1, 1, 2]]), numbers(3, 4)
    start = -numbers(3, 4) if start_axis is None else -numbers(3, 4, 3)
    expected = np.stack([start] * 3) if start_axis is None else np.moveaxis(start, 2, 0).copy()
    for b, n in enumerate(steps):
        expected[b, :n] = np.cumsum(x[rows[b, :n]], 0)
    result = jax.vmap(running_sum, (0, 1, None, start_axis))(steps, rows.T, x, start)
    np.testing.assert_array_equal(result, expected)


def test_a_kernel_sees_the_index_of_a_named_batch(backend):
    def kernel(out_ref):
        out_ref[...] = jnp.full(2, jax.lax.axis_index("b") * jax.lax.axis_size("b"))

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((2,), np.int32))
    np.testing.assert_array_equal(jax.vmap(call, axis_size=3, axis_name="b")(), [[0, 0], [3, 3], [6, 6]])


def test_empty_and_unused_batches():
    assert jax.vmap(scaled_sum)(numbers(0, 5, 4), numbers(0, 5, 4)).shape == (0, 5, 4)
    x = numbers(5, 4)
    result = jax.vmap(lambda shift: scaled_sum(x, 0 * x) + shift)(numbers(2))
    np.testing.assert_array_equal(result, [x, x + 1])


def test_the_batch_runs_in_parallel_around_a_serial_grid():
    def call(x):
        return running_sum(3, jnp.arange(3), x, x)

    (kernel,) = trace_kernels(jax.vmap(call), numbers(64, 3, 4))
    loops = [op for op in traverse.walk(optimize(kernel, Target(can_stop=True)).body) if isinstance(op, ops.For)]
    assert loops[0].order is Order.PARALLEL and loops[0].upper.constant == 64


def copied(x):
    def kernel(x_ref, out_ref, sem):
        pltpu.async_copy(x_ref.at[1 - pl.program_id(0)], out_ref, sem).wait()

    rows, whole = pl.BlockSpec((None, 4), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)
    scratch = [pltpu.SemaphoreType.DMA]
    return pl.pallas_call(kernel, x, grid=2, in_specs=[whole], out_specs=rows, scratch_shapes=scratch)(x)


def test_copies_and_semaphores_are_per_element(backend):
    x = numbers(3, 2, 4)
    np.testing.assert_array_equal(jax.vmap(copied)(x), x[:, ::-1])


@pytest.mark.slow
def test_a_batched_call_compiles_for_a_gpu():
    pytest.importorskip("triton")
    steps, rows, x = np.int32([3, 0, 2]), np.zeros((3, 3), np.int32), numbers(3, 4)
    batched = jax.vmap(running_sum, (0, 0, None, None))
    assert "tilax_cuda" in pl.lower_as_mlir(batched, steps, rows, x, x, platforms=["cuda"])
