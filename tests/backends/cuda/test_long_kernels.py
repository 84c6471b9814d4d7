"""A long kernel is printed as several functions, which must mean the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax.backends import cuda
from tilax.backends.cuda.backend import build
from tilax.backends.interpreter import interpret
from tilax.launch.primitive import trace_kernels

ROWS = 36


def kernel(counts_ref, x_ref, copy_ref, total_ref):
    copy_ref[...] = jnp.zeros_like(copy_ref)
    for row in range(ROWS):

        @pl.when(counts_ref[row] > 0)
        def _(row=row):
            copy_ref[counts_ref[row]] += x_ref[row]

    def outer(i, carry):
        total, steps = carry
        return lax.fori_loop(0, counts_ref[i], lambda j, total: 2 * total + copy_ref[j], total), steps + i

    total, steps = lax.fori_loop(0, counts_ref[1], outer, (x_ref[0], 0))
    total_ref[...] = total + steps


@pytest.fixture
def case():
    counts = np.int32(np.arange(ROWS) * 3 % 5)
    x = np.arange(ROWS * 32, dtype=np.int32).reshape(ROWS, 32)
    call = pl.pallas_call(kernel, [x, jax.ShapeDtypeStruct((32,), x.dtype)])
    return *trace_kernels(call, counts, x), [counts, x]


def test_functions_compute_what_the_kernel_does(case, no_races):
    traced, inputs = case
    for got, want in zip(cuda.simulate(traced)(inputs), interpret(traced, inputs), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_calls_reach_the_machine_code(case):
    assert any("call.uni" in binary.ptx for binary in build(case[0], 80).binaries)
