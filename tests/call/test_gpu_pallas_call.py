"""`pallas_call` in the Mosaic GPU dialect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, fetch, interpreted, ints

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu

X = counting(3, 4, 8)


def semantics(*entries, **options):
    return plgpu.CompilerParams(dimension_semantics=entries, **options)


@compiled_too
def test_program_id_sees_every_axis_and_scratch_lasts_along_the_sequential_ones(backend):
    @jax.jit
    def place():
        return 100 * pl.program_id(0) + 10 * pl.program_id(1) + pl.num_programs(0)

    def kernel(x_ref, out_ref, *, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros(8, np.int32)))
        total[...] += x_ref[...]
        out_ref[...] = 1000 * total[...] + place()

    spec = pl.BlockSpec((None, None, 8), lambda k, i: (k, i, 0))
    options = {"scratch_shapes": {"total": plgpu.SMEM((8,), np.int32)}, "in_specs": [spec], "out_specs": spec}
    call = pl.pallas_call(kernel, X, grid=(3, 4), compiler_params=semantics("sequential", "parallel"), **options)
    k, i, _ = np.indices(X.shape)
    np.testing.assert_array_equal(call(X), 1000 * X.cumsum(0) + 100 * k + 10 * i + 3)


@interpreted
def test_a_spec_selects_the_dialect_and_aliases_survive_vmap(backend):
    def kernel(refs, out_ref, barrier):
        fetch(refs["whole"].at[lax.axis_index("i") + 1], out_ref, barrier)
        out_ref[...] -= refs["block"][...]

    spec = plgpu.BlockSpec((None, 4, 8), lambda i: (i, 0, 0))
    call = pl.pallas_call(
        kernel,
        X,
        grid=(("i", 2),),
        in_specs=[{"block": spec, "whole": pl.BlockSpec(memory_space=plgpu.GMEM)}],
        out_specs=spec,
        scratch_shapes=[plgpu.Barrier()],
        input_output_aliases={0: 0},
    )
    results = jax.vmap(lambda whole: call({"block": X, "whole": whole}))(np.stack([2 * X, 3 * X]))
    np.testing.assert_array_equal(results, [[*(n * X[1:] - X[:2]), X[2]] for n in (2, 3)])


@interpreted
def test_prefetched_indices_and_a_traced_sequential_axis(backend):
    def kernel(order_ref, x_ref, out_ref):
        pl.when(pl.program_id(0) == 0)(lambda: out_ref.set(jnp.full((4, 8), pl.num_programs(0))))
        out_ref[...] += x_ref[...]

    @jax.jit
    def run(steps):
        picked = pl.BlockSpec((None, 4, 8), lambda k, order_ref: (order_ref[k], 0, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (steps,), [picked])
        call = pl.pallas_call(kernel, [ints(4, 8)], grid_spec=spec, compiler_params=semantics("sequential"))
        return call(np.int32([2, 0, 1]), X)

    (out,) = run(2)
    np.testing.assert_array_equal(out, 2 + X[2] + X[0])


@pytest.mark.parametrize(
    ("kernel", "options", "error", "text"),
    [
        (print, {"grid": 2, "compiler_params": semantics()}, ValueError, "does not match the grid"),
        (print, {"grid": (jnp.int32(2),)}, NotImplementedError, "traced size"),
        (print, {"in_specs": []}, ValueError, "in_specs does not match"),
        (lambda x_ref, out_ref: 1, {}, ValueError, "must return None"),
        (lambda x_ref: None, {}, TypeError, "wrong parameters"),
    ],
)
def test_mistakes_name_their_line(kernel, options, error, text):
    with pytest.raises(error, match=rf"(?s){text}.*test_gpu_pallas_call.py.*Fix: "):
        pl.pallas_call(kernel, X, **{"compiler_params": plgpu.CompilerParams(), **options})(X)
