"""Kernels just on the wrong side of a condition that a shared pass relies on, and some just on the right side."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from passes.support import build, checked, find, grid, when
from tilax.ir import Affine, Window, lane, ops
from tilax.ir.dtypes import INT32
from tilax.passes.peel_loops import peel_loops

X = np.arange(1, 65, dtype=np.int32).reshape(4, 16)


@pytest.mark.parametrize("bits", [0x7F800001, -2])
def test_constant_keeps_its_bits_as_a_nan(bits):
    def kernel(out_ref):
        out_ref[...] = jnp.broadcast_to(lax.bitcast_convert_type(bits + pl.program_id(0), jnp.float32), (8,))

    out = pl.pallas_call(kernel, np.zeros(8, np.float32), grid=1)()
    np.testing.assert_array_equal(np.asarray(out).view(np.int32), np.full(8, bits))


@pytest.mark.parametrize("is_stored", [False, True])
def test_last_step_does_not_load_again_what_another_program_may_have_changed(is_stored):
    def body(b, shared, flag, out):
        def step(k):
            value = b.load(shared)
            if is_stored:
                value = b.dot(value, value, INT32)
                b.store(shared, None, value)
            b.atomic("xchg", flag, Window.whole(()), b.constant(1, INT32))
            when(b, "eq", k, 2, lambda: b.store(out, None, value))

        grid(b, (3,), step)

    peeled = peel_loops(build(body, (4, 4), (), (4, 4), outputs=3))
    [loop] = find(peeled, ops.For)
    assert not find(loop, ops.If) and find(peeled, ops.Load) == find(loop, ops.Load)


def test_rows_that_repeat_do_not_count_as_covering_scratch():
    """Two steps of two lanes each could fill four rows, but here both lanes of a step are one row."""

    def body(b, x, out):
        rows = b.allocate("rows", X.shape, INT32)
        b.store(rows, None, b.load(x))

        def step(t):
            twice = Window((2, 16), (Affine.of(t), lane(1)))
            b.store(rows, twice, b.apply("mul", b.load(rows, twice), 3))

        b.loop(0, 2, step)
        b.store(out, None, b.load(rows))

    checked(build(body, X.shape, X.shape), inputs=[X, 0 * X])
