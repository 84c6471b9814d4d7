"""Kernels just on the wrong side of a condition that a shared pass relies on, and some just on the right side."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl

X = np.arange(1, 65, dtype=np.int32).reshape(4, 16)


@pytest.mark.parametrize("bits", [0x7F800001, -2])
def test_constant_keeps_its_bits_as_a_nan(bits):
    def kernel(out_ref):
        out_ref[...] = jnp.broadcast_to(lax.bitcast_convert_type(bits + pl.program_id(0), jnp.float32), (8,))

    out = pl.pallas_call(kernel, np.zeros(8, np.float32), grid=1)()
    np.testing.assert_array_equal(np.asarray(out).view(np.int32), np.full(8, bits))
