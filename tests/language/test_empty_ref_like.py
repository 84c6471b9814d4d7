"""`empty_ref_like` of Refs, views and pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu
from tilax.errors import SpecError
from tilax.language.views import memory_space_of

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def described(ref):
    return tuple(ref.shape), ref.dtype, memory_space_of(ref)


def test_it_is_new_memory(backend):
    def kernel(x_ref, out_ref):
        new = pl.empty_ref_like({"block": x_ref, "rows": [x_ref.at[0], x_ref.at[0]]})
        new["block"][...], new["rows"][0][...], new["rows"][1][...] = -x_ref[...], x_ref[1], 2 * x_ref[0]
        out_ref[...] = new["block"][...] * x_ref[...] + new["rows"][0][...] - new["rows"][1][...]

    rows = pl.BlockSpec((2, 6), lambda i: (i, 0))
    got = pl.pallas_call(kernel, X, grid=2, in_specs=[rows], out_specs=rows)(X)
    np.testing.assert_array_equal(got, np.repeat(X[1::2] - 2 * X[::2], 2, 0) - X * X)


@pytest.mark.parametrize("space", [None, pl.ANY, pltpu.VMEM, pltpu.SMEM, pltpu.HBM])
def test_it_keeps_the_shape_the_dtype_and_the_space(space):
    def kernel(x_ref, _out_ref, semaphores):
        i = pl.program_id(0)
        views = [x_ref, x_ref.at[i], x_ref.at[pl.ds(i, 2), ::2], x_ref.reshape(2, 12), x_ref.bitcast(jnp.int32)]
        views += [x_ref.T, pl.select_ref(i, x_ref, x_ref), x_ref.memory_space_cast(pltpu.SMEM), semaphores.at[0]]
        assert list(map(described, pl.empty_ref_like(views))) == list(map(described, views))

    specs = {"in_specs": [pl.BlockSpec(memory_space=space)], "scratch_shapes": [pltpu.SemaphoreType.DMA((2,))]}
    jax.eval_shape(pl.pallas_call(kernel, X, grid=1, **specs), X)


def test_one_like_a_shared_ref_is_the_callers_own(backend):
    def kernel(x_ref, out_ref):
        own = pl.empty_ref_like(pl.get_global(pltpu.SemaphoreType.REGULAR))
        pl.semaphore_signal(own)
        out_ref[...] = x_ref[...] * pl.semaphore_read(own)
        pl.semaphore_wait(own)
        assert memory_space_of(own) is pltpu.SemaphoreType.REGULAR

    np.testing.assert_array_equal(pl.pallas_call(kernel, X, grid=2)(X), X)


@pytest.mark.parametrize("interpret", [False, plgpu.InterpretGPUParams()], ids=["compiled", "checked"])
def test_in_a_gpu_kernel(interpret):
    def body(x_ref, out_ref, smem, barrier):
        new_smem, new_barrier = pl.empty_ref_like((smem, barrier))
        plgpu.copy_gmem_to_smem(x_ref, new_smem, new_barrier)
        plgpu.barrier_wait(new_barrier)
        smem[...], spare = x_ref[...] + 1, pl.empty_ref_like(x_ref)
        spare[...] = new_smem[...] * smem[...]
        out_ref[...] = spare[...]

    call = plgpu.kernel(body, X, scratch_types=[plgpu.SMEM(X.shape, X.dtype), plgpu.Barrier()], interpret=interpret)
    np.testing.assert_array_equal(call(X), X * (X + 1))


def test_a_gradient_passes_through_it(backend):
    def kernel(x_ref, out_ref):
        staging = pl.empty_ref_like(x_ref)
        staging[...] = x_ref[...] ** 2
        pltpu.sync_copy(staging, out_ref)

    np.testing.assert_array_equal(jax.grad(lambda x: pl.pallas_call(kernel, X)(x).sum())(X), 2 * X)


@pytest.mark.parametrize(
    ("argument", "report"),
    [
        (lambda ref: ref[...], "takes a Ref"),
        (lambda ref: (4, 6), "type int"),
        (lambda ref: None, "type NoneType"),
        (lambda ref: ref.at[pl.ds(0, pl.program_id(0) + 1)], "traced size"),
    ],
)
def test_what_is_refused(argument, report):
    def kernel(x_ref, out_ref):
        pl.empty_ref_like(argument(x_ref))

    with pytest.raises(SpecError, match=report) as caught:
        pl.pallas_call(kernel, X, grid=1)(X)
    assert "test_empty_ref_like.py" in str(caught.value)
