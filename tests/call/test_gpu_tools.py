"""`explain`, `autotune` and the CUDA backend, on a matmul in the Mosaic GPU dialect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import launch

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.backends.cuda.backend import build
from tilax.launch.primitive import trace_kernels

SLOTS, DEPTH = 2, 64


def matmul(a, b, rows=64):
    """Thread 2 fills rings by hand. Each of the others multiplies its own rows by the columns that they share."""
    rings = [plgpu.SMEM((SLOTS, *shape), a.dtype) for shape in ((2 * rows, DEPTH), (DEPTH, 128))]
    barriers = [plgpu.Barrier(num_arrivals=2, num_barriers=SLOTS)] * 2
    grid = {"m": len(a) // (2 * rows), "n": b.shape[1] // 128}

    @launch(jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype), *rings, *barriers, grid=grid, threads=3)
    def call(a_ref, b_ref, out_ref, a_ring, b_ring, full, free):
        thread, top = lax.axis_index("thread"), lax.axis_index("m") * 2 * rows
        columns, steps = pl.ds(lax.axis_index("n") * 128, 128), len(b) // DEPTH

        def fill(step):
            slot, depth = lax.rem(step, SLOTS), pl.ds(step * DEPTH, DEPTH)
            pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(free.at[slot]))
            plgpu.copy_gmem_to_smem(a_ref.at[pl.ds(top, 2 * rows), depth], a_ring.at[slot], full.at[slot])
            plgpu.copy_gmem_to_smem(b_ref.at[depth, columns], b_ring.at[slot], full.at[slot])

        def multiply(acc):
            @pl.loop(0, steps)
            def _(step):
                slot = lax.rem(step, SLOTS)
                plgpu.barrier_wait(full.at[slot])
                plgpu.wgmma(acc, a_ring.at[slot, pl.ds(thread * rows, rows)], b_ring.at[slot])
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(free.at[slot])

            out_ref[pl.ds(top + thread * rows, rows), columns] = acc[...].astype(out_ref.dtype)

        pl.when(thread == 2)(lambda: pl.loop(0, steps)(fill))
        pl.when(thread < 2)(lambda: pl.run_scoped(multiply, plgpu.ACC((rows, 128))))

    return call(a, b)


def square(side):
    return [jax.ShapeDtypeStruct((side, side), jnp.float16)] * 2


@pytest.mark.parametrize(("capability", "instructions"), [(90, ["cp.async.bulk.tensor", "wgmma"]), (80, ["mma.sync"])])
def test_a_gpu_gets_its_own_instructions_with_no_spill_or_workspace(capability, instructions):
    (kernel,) = trace_kernels(matmul, *square(4096))
    built = build(kernel, capability)
    assert (built.spilled_bytes, built.module.workspace.size) == (0, 0)
    assert [name for name in instructions if name not in built.binaries[-1].ptx] == []


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_explain_says_what_became_of_the_producer(target):
    report = str(pl.explain(matmul, target)(*square(512)))
    assert "a_ref is read in place of its copy in a_ring" in report
    assert "take turns" not in report


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_autotune_searches_a_kernels_tiles(backend, tmp_path):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype(np.float16)
    tuned = pl.autotune({"rows": [32, 64]}, file=tmp_path / "tuning.json", compiler=False, progress=False)(matmul)
    np.testing.assert_array_equal(jax.jit(tuned)(a, b), np.float32(a) @ np.float32(b))
    assert '"rows"' in (tmp_path / "tuning.json").read_text()
