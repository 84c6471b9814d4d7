"""The least forms of random kernels that once failed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl


def test_store_masked_by_a_tile_of_one_element(backend):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.zeros(2, jnp.int32)
        for n in range(2):
            pl.store(o_ref, pl.ds(n, 1), jnp.ones(1, jnp.int32), mask=x_ref[n : n + 1] > 3)

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((2,), jnp.int32))
    np.testing.assert_array_equal(call(np.array([5, 3], np.int32)), [1, 0])


def test_edge_block_of_a_parallel_axis_keeps_its_overhang_under_atomics(backend):
    def kernel(o_ref):
        o_ref[...] = jnp.ones(4, jnp.int32)
        pl.atomic_add(o_ref, ..., jnp.ones(4, jnp.int32))
        o_ref[0] = o_ref[3]

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((6,), jnp.int32),
        grid=2,
        out_specs=pl.BlockSpec((4,), lambda i: (1 - i,)),
        compiler_params=pl.tpu.CompilerParams(dimension_semantics=("parallel",)),
    )
    np.testing.assert_array_equal(call(), np.full(6, 2))


@pytest.mark.filterwarnings("error::tilax.TilaxWarning")
def test_a_dynamic_axis_of_one_step_has_no_conflict():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + pl.program_id(0)

    x, parallel = np.int32([4, 5]), pl.tpu.CompilerParams(dimension_semantics=("parallel",))
    run = jax.jit(lambda steps: pl.pallas_call(kernel, x, grid=(steps,), compiler_params=parallel)(x))
    np.testing.assert_array_equal(run(1), x)
    np.testing.assert_array_equal(run(3), x + 2)
