"""Short ways to launch a Mosaic GPU kernel, and to look at its IR."""

import jax
import numpy as np
import pytest

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.frontend import build_kernel
from tilax.ir import traverse

interpreted = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
compiled_too = pytest.mark.parametrize("backend", ["interpreter", "cpu"], indirect=True)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def counting(*shape, dtype=np.int32):
    """1, 2, 3 and so on, so that no element looks like the zeros outside an array."""
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def launch(out_type, *scratch, grid=None, cluster=None, threads=None, **options):
    """A decorator. `grid` and `cluster` map names to sizes, and the axis of threads is "thread"."""
    for level, axes in (("grid", grid), ("cluster", cluster)):
        if axes:
            options |= {level: tuple(axes.values()), f"{level}_names": tuple(axes)}
    if threads:
        options |= {"num_threads": threads, "thread_name": "thread"}
    return plgpu.kernel(out_type=out_type, scratch_types=scratch, **options)


def fetch(source, tile, barrier, **options):
    plgpu.copy_gmem_to_smem(source, tile, barrier, **options)
    plgpu.barrier_wait(barrier)


def send(tile, target, **options):
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, target, **options)
    plgpu.wait_smem_to_gmem(0)


def program_of(call, *args):
    (eqn,) = [eqn for eqn in jax.make_jaxpr(call)(*args).eqns if eqn.primitive is pl.pallas_call_p]
    return eqn.params["program"]


def ops_of(call, *args):
    """Every op that the frontend gives, in program order."""
    return list(traverse.walk(build_kernel(program_of(call, *args)).body))
