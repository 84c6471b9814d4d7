"""Ring collectives in the TPU style, to run inside `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax

import tilax as pl
from tilax import tpu as pltpu

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def over_devices(count, function, out_spec=jax.P("x")):  # noqa: B008
    mesh = jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:count])
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=out_spec, check_vma=False))


def _ring():
    me, size = lax.axis_index("x"), lax.axis_size("x")
    return me, size, (me + size - 1) % size, (me + 1) % size


def shift(x):
    """Each device gets the shard of the one before it."""

    def kernel(x_ref, out_ref, sent, received):
        pltpu.async_remote_copy(x_ref, out_ref, sent, received, _ring()[3], pl.DeviceIdType.LOGICAL).wait()

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), scratch_shapes=[DMA, DMA])(x)


def all_gather(x):
    def kernel(x_ref, out_ref, sent, received):
        me, size, _, right = _ring()
        pltpu.sync_copy(x_ref, out_ref.at[me])

        @pl.loop(0, size - 1)
        def _(step):
            piece = out_ref.at[(me - step) % size]
            pltpu.async_remote_copy(piece, piece, sent, received, {"x": right}).wait()

    out = jax.ShapeDtypeStruct((lax.axis_size("x"), *x.shape), x.dtype)
    return pl.pallas_call(kernel, out, scratch_shapes=[DMA, DMA])(x)


def all_reduce(x):
    """The grid's steps pass each shard round the ring, through two slots."""

    def kernel(x_ref, out_ref, slots, sent, received, freed):
        step, (_, size, left, right) = pl.program_id(0), _ring()

        @pl.when(step == 0)
        def _():
            slots[0] = out_ref[...] = x_ref[...]

        pl.when(step > 0)(lambda: pl.semaphore_wait(freed))
        pltpu.async_remote_copy(slots.at[step % 2], slots.at[1 - step % 2], sent, received, (right,)).wait()
        pl.when(step < size - 2)(lambda: pl.semaphore_signal(freed, device_id=(left,)))
        out_ref[...] += slots[1 - step % 2]

    scratch = [pltpu.VMEM((2, *x.shape), x.dtype), DMA, DMA, REGULAR]
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out, grid=lax.axis_size("x") - 1, scratch_shapes=scratch)(x)


def reduce_scatter(x):
    """`x` has a piece for each device along its first axis."""

    def kernel(x_ref, out_ref, inbox, sent, received):
        me, size, left, right = _ring()
        barrier = pltpu.get_barrier_semaphore()
        for neighbour in (left, right):
            pl.semaphore_signal(barrier, device_id=neighbour)
        pl.semaphore_wait(barrier, 2)
        out_ref[...] = x_ref[left]
        for step in range(size - 1):
            pltpu.async_remote_copy(out_ref, inbox.at[step], sent, received.at[step], right).wait()
            out_ref[...] = inbox[step] + x_ref[jnp.mod(me - step - 2, size)]

    scratch = [pltpu.VMEM(x.shape, x.dtype), DMA, DMA((len(x),))]
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape[1:], x.dtype), scratch_shapes=scratch)(x)
