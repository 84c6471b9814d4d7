"""Operands and grids at the extremes. Those too large to hold are compiled, and run only where they are touched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax.backends import cuda
from tilax.backends.cuda import simulator
from tilax.backends.cuda.backend import _candidates, build
from tilax.backends.cuda.device import describe
from tilax.launch.options import use_backend
from tilax.launch.primitive import trace_kernels


def doubled(x, block, grid):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + x_ref[...]

    spec = pl.BlockSpec(block, lambda *point: point)
    return pl.pallas_call(kernel, x, grid=grid, in_specs=[spec], out_specs=spec)(x)


def test_offsets_past_32_bits_reach_their_elements(monkeypatch):
    rows, columns = 2**17 + 1, 2**15

    def kernel(at_ref, x_ref, out_ref):
        out_ref[...] = x_ref[at_ref[0], -8:] + x_ref[-8:, 5] + x_ref[at_ref[...], 7]

    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((8,), jnp.int8))
    at, x = np.arange(rows - 1, 0, -(2**14) - 1, np.int32), np.zeros((rows, columns), np.int8)
    x[-1, -8:], x[-8:, 5], x[at, 7] = np.arange(24).reshape(3, 8)
    (traced,) = trace_kernels(call, at, jax.ShapeDtypeStruct(x.shape, x.dtype))
    allocate = simulator._allocate  # Its copy would touch every page.
    monkeypatch.setattr(
        simulator, "_allocate", lambda b, data: x.view(np.uint8).ravel() if data is x else allocate(b, data)
    )
    np.testing.assert_array_equal(cuda.simulate(traced)([at, x])[0], x[-1, -8:] + x[-8:, 5] + x[at, 7])
    assert build(traced, 80).binaries


@pytest.mark.parametrize(
    "shape, block",
    [((2**33 + 5,), (1024,)), ((2**17, 2**16), (1, 1)), ((2**17, 2**16), (2**17, 2**16))],
    ids=["long", "more points than a launch has programs", "one block"],
)
def test_a_huge_operand_compiles_to_one_launch_with_no_workspace(shape, block):
    grid = tuple(map(pl.cdiv, shape, block))
    (kernel,) = trace_kernels(lambda x: doubled(x, block, grid), jax.ShapeDtypeStruct(shape, jnp.float32))
    module = build(kernel, 90).module
    (function,) = module.functions
    assert 1024 <= function.programs < 2**31 and "tl.int64" in function.source and not module.workspace.size


@pytest.mark.parametrize("steps", [0, 3, 1100])
def test_a_dynamic_grid_takes_its_steps_beside_an_empty_operand(steps):
    def kernel(x_ref, empty_ref, out_ref, nothing_ref):
        out_ref[...] = x_ref[...] + pl.num_programs(0) + empty_ref[...].sum()
        nothing_ref[...] = empty_ref[...]

    def run(n, x, empty):
        specs = [pl.BlockSpec((1,), lambda i: (i,)), pl.BlockSpec()]
        call = pl.pallas_call(
            kernel, [x, empty], grid=(n,), in_specs=specs, out_specs=specs, input_output_aliases={0: 0}
        )
        return call(x, empty)

    arguments = jnp.int32(steps), jnp.arange(1200), jnp.zeros((0, 4), jnp.int32)
    with use_backend("triton-interpreter"):
        got, nothing = jax.jit(lambda *a: run(*a))(*arguments)
    np.testing.assert_array_equal(got, np.arange(1200) + steps * (np.arange(1200) < steps))
    assert nothing.shape == (0, 4)
    assert cuda.compile_kernel(*trace_kernels(run, *arguments), 90).payload


def test_a_long_loop_body_is_not_repeated_to_remove_its_branches():
    def kernel(x_ref, out_ref):
        @pl.loop(0, 8)
        def _(i):
            pl.when(i == 0)(lambda: out_ref.__setitem__(0, x_ref[0]))
            for row in range(20):
                out_ref[row + 1] = out_ref[x_ref[i, row]] + x_ref[row]

    x = jnp.arange(32 * 32).reshape(32, 32) % 21
    (traced,) = trace_kernels(pl.pallas_call(kernel, x, input_output_aliases={0: 0}), x)
    _, module = next(_candidates(traced, describe(90), checks=False))
    assert sum(function.source.count("tl.store") for function in module.functions) < 2 * 20
