"""Semaphores of threads, blocks and devices, and views of other devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, fetch, interpreted, ints, launch, send

import tilax as pl
from tilax import mosaic_gpu as plgpu

REGULAR = plgpu.SemaphoreType.REGULAR
X = counting(4, 8)


@interpreted
def test_each_allocation_has_its_own_owner_and_need_not_end_at_zero(backend):
    @launch(ints(2, 2, 2), REGULAR, grid={"i": 2}, threads=2)
    def run(out_ref, of_block):
        @pl.with_scoped(REGULAR((2,)))
        def count(of_thread):
            plgpu.semaphore_signal_parallel(
                plgpu.SemaphoreSignal(of_block, device_id=None),
                plgpu.SemaphoreSignal(of_thread.at[1], device_id=None, inc=5),
            )
            plgpu.semaphore_wait(of_block, 2, decrement=False)
            for n, semaphore in enumerate([of_block, of_thread.at[1]]):
                out_ref[lax.axis_index("i"), lax.axis_index("thread"), n] = pl.semaphore_read(semaphore)

        count()

    np.testing.assert_array_equal(run(), np.broadcast_to([2, 5], (2, 2, 2)))


@compiled_too
def test_a_block_can_wait_for_a_later_one_in_each_launch_and_element(backend):
    @launch(X, grid={"row": 4}, compiler_params=plgpu.CompilerParams(collective_id=0))
    def sums_from_end(x_ref, out_ref):
        row, done = lax.axis_index("row"), pl.get_global(REGULAR)
        plgpu.semaphore_signal(plgpu.get_barrier_semaphore().at[1023])
        plgpu.semaphore_wait(plgpu.get_barrier_semaphore().at[1023], 4, decrement=False)
        pl.semaphore_wait(done, 3 - row, decrement=False)
        out_ref[row] = x_ref[row] + lax.cond(row < 3, lambda: out_ref[row + 1], lambda: jnp.zeros(8, np.int32))
        pl.semaphore_signal(done)

    run, batch = jax.jit(jax.vmap(sums_from_end)), np.stack([X, 3 * X])
    for x in batch, -batch:
        np.testing.assert_array_equal(run(x), np.cumsum(x[:, ::-1], 1)[:, ::-1])


@compiled_too
def test_an_allocated_semaphore_keeps_its_count_between_kernels(backend):
    @jax.jit
    def run():
        semaphores = plgpu.alloc_semaphore((2,))
        launch((), grid={"i": 3})(lambda passed: pl.semaphore_signal(passed.at[1], 2))(semaphores)

        @launch(ints())
        def take(out_ref):
            pl.semaphore_wait(semaphores.at[1])
            out_ref[...] = pl.semaphore_read(semaphores.at[1])

        return take(), take()

    assert run() == (5, 4)


def on_devices(call, **axes):
    """Each device gets one row of `X`."""
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), (jax.sharding.AxisType.Auto,) * len(axes))
    spec = jax.P(tuple(axes))
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec))(X)


@compiled_too
def test_each_block_sends_to_the_next_device_and_signals_its_twin(backend):
    @launch(ints(1, 8), plgpu.SMEM((4,), np.int32), plgpu.Barrier(), REGULAR, grid={"half": 2})
    def run(x_ref, out_ref, tile, barrier, landed):
        part, following = pl.ds(4 * lax.axis_index("half"), 4), (lax.axis_index("x") + 1) % 4
        fetch(x_ref.at[0, part], tile, barrier)
        send(tile, plgpu.remote_ref(out_ref, following).at[0, part])
        pl.semaphore_signal(landed, device_id=following)
        pl.semaphore_wait(landed)
        out_ref[0, part] += plgpu.remote_ref(x_ref.at[0], {"x": following})[part]

    np.testing.assert_array_equal(on_devices(run, x=4), np.roll(X, 1, 0) + np.roll(X, -1, 0))


@interpreted
def test_multicast_reaches_the_devices_along_its_axes(backend):
    @launch(ints(1, 5, 8), plgpu.SMEM((8,), np.int32))
    def run(x_ref, out_ref, tile):
        done, x, y = pl.get_global(REGULAR), lax.axis_index("x"), lax.axis_index("y")
        tile[...] = -x_ref[0]
        plgpu.multimem_store(x_ref[0], out_ref.at[0, y], "y")
        send(tile, plgpu.multicast_ref(out_ref, "x").at[0, 2 + x])
        plgpu.semaphore_signal_multicast(done, collective_axes=("x", "y"))
        pl.semaphore_wait(done, 4)
        out_ref[0, 4] = plgpu.multimem_load_reduce(x_ref.at[0], collective_axes=("x", "y"), reduction_op="add")

    expected = [[X[2 * x], X[2 * x + 1], -X[y], -X[2 + y], X.sum(0)] for x in range(2) for y in range(2)]
    np.testing.assert_array_equal(on_devices(run, x=2, y=2), expected)


@compiled_too
def test_an_allocated_semaphore_is_signalled_from_another_device(backend):
    def count(x):
        semaphore = plgpu.alloc_semaphore()

        @launch(ints(1))
        def run(x_ref, out_ref):
            pl.semaphore_signal(semaphore, x_ref[0, 0], device_id=3 - lax.axis_index("x"))
            pl.semaphore_wait(semaphore, decrement=False)
            out_ref[0] = pl.semaphore_read(semaphore)

        return run(x)

    np.testing.assert_array_equal(on_devices(count, x=4), X[::-1, 0])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, t: plgpu.remote_ref(t, 0), "needs a Ref in GMEM"),
        (lambda x, t: plgpu.multicast_ref(plgpu.remote_ref(x, 0), "x"), "caller's own device"),
        (lambda x, t: t.set(plgpu.multicast_ref(x, "x")[0]), "can only be written"),
        (lambda x, t: plgpu.multicast_ref(x, "z"), "axes of an enclosing shard_map"),
        (lambda x, t: plgpu.semaphore_signal(x.at[0, 0]), "plgpu.SemaphoreType.REGULAR"),
        (lambda x, t: plgpu.semaphore_wait(pl.get_global(REGULAR), memory_scope="block"), "memory_scope"),
        (lambda x, t: plgpu.get_barrier_semaphore(), "needs a collective_id"),
        (lambda x, t: plgpu.alloc_semaphore(), "within a kernel"),
    ],
)
def test_bad_input_is_reported_at_its_line(use, message):
    with pytest.raises(ValueError, match=f"(?s)(?=.*test_gpu_semaphores.py).*{message}"):
        on_devices(launch((), plgpu.SMEM((8,), np.int32))(use), x=4)
