"""A gradient is stored without being cleared only if each of its elements is stored exactly once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_backward_kernels import backward_kernels as kernels_of_suite

import tilax as pl
from tilax.analysis.effects import accesses
from tilax.autodiff.backward import backward_kernels
from tilax.backends.interpreter import interpret
from tilax.ir import ops
from tilax.launch.primitive import trace_kernels


@pytest.mark.parametrize(
    ("first", "second", "stores", "loads"),
    [
        (np.s_[0::2], np.s_[1::2], 2, 0),
        (np.s_[0:10:3], np.s_[1:11:3], 3, 0),  # They leave a gap.
        (np.s_[0:10:2], np.s_[2:12:2], 3, 2),  # They meet.
        (np.s_[0:8:2], np.s_[1:11:3], 3, 2),  # They meet at 4.
    ],
)
def test_interleaved_reads(first, second, stores, loads):
    x = np.ones((3, 12), np.float32)
    seed = np.arange(x[:, first].size, dtype=np.float32).reshape(3, -1)

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[first] + 2 * x_ref[second]

    rows = [pl.BlockSpec((None, a.shape[1]), lambda i: (i, 0)) for a in (x, seed)]
    call = pl.pallas_call(kernel, seed, grid=3, in_specs=rows[:1], out_specs=rows[1])
    (backward,) = backward_kernels(*trace_kernels(call, x), [0], [0], 1)
    kinds = [type(op) for op in accesses(backward.kernel.body.ops)[backward.kernel.outputs[0]]]
    assert (kinds.count(ops.Store), kinds.count(ops.Load)) == (stores, loads)
    expected = jax.grad(lambda x: jnp.vdot(x[:, first] + 2 * x[:, second], seed))(jnp.asarray(x))
    np.testing.assert_array_equal(interpret(backward.kernel, [seed])[0], expected)


def test_private_tables_for_a_weight_leave_the_other_gradient_stored_once():
    (kernel,) = kernels_of_suite("rms-norm", "cpu", 2)
    assert [type(op) for op in accesses(kernel.body.ops)[kernel.outputs[0]]] == [ops.Store]
