"""Scratch that carries rows into and out of a loop."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.passes import CPU, GPU, checked, find

import tilax as pl
from tilax import tpu as pltpu
from tilax.ir import ops
from tilax.launch.primitive import trace_kernels

ROWS, WIDTH = 8, 16
X = np.random.default_rng(0).integers(1, 100, (2 * ROWS + 3, WIDTH + 5), np.int32)


def scan(
    fill=lambda x: 2 * x + x[:1],
    read=lambda t: t,
    write=None,
    steps=ROWS,
    finish=lambda rows, x: rows,
    meanwhile=lambda out_ref: None,
):
    def kernel(x_ref, out_ref, rows_ref):
        rows_ref[...] = fill(x_ref[...])

        def step(t, state):
            state = 3 * state + rows_ref[pl.ds(read(t), 1)]
            rows_ref[pl.ds((write or read)(t), 1)] = state
            return state

        lax.fori_loop(0, steps, step, jnp.ones((1, WIDTH), jnp.int32))
        meanwhile(out_ref)
        out_ref[...] = finish(rows_ref[...], x_ref[...])

    block = pl.BlockSpec((ROWS, WIDTH), lambda i, j: (i, j))
    scratch = [pltpu.VMEM((ROWS, WIDTH), jnp.int32)]
    call = pl.pallas_call(kernel, X, grid=(3, 2), in_specs=[block], out_specs=block, scratch_shapes=scratch)
    [traced] = trace_kernels(call, X)
    return traced


BY_ROWS = {
    "forwards": {},
    "backwards": {"read": lambda t: ROWS - 1 - t},
    "gated afterwards": {"finish": lambda rows, x: rows * x + lax.broadcasted_iota(jnp.int32, x.shape, 0)},
}
NOT_BY_ROWS = {
    "writes the next row": {"write": lambda t: (t + 1) % ROWS},
    "revisits rows": {"read": lambda t: t // 2},
    "stops early": {"steps": ROWS - 1},
    "mixes rows before": {"fill": lambda x: jnp.cumsum(x, 0)},
    "mixes rows afterwards": {"finish": lambda rows, x: rows + rows[::-1]},
    "writes the output first": {"meanwhile": lambda out_ref: out_ref.at[0].set(jnp.zeros(WIDTH, jnp.int32))},
}


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", BY_ROWS)
def test_a_scan_needs_no_scratch(name, target):
    assert not find(checked(scan(**BY_ROWS[name]), target, [X]), ops.Allocate)


@pytest.mark.parametrize("name", NOT_BY_ROWS)
def test_other_loops_keep_their_meaning(name):
    checked(scan(**NOT_BY_ROWS[name]), CPU, [X])
