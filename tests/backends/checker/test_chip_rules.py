"""The checker reports what Tilax defines and a real chip punishes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.checker.screening import outcome

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.ir import ops, traverse
from tilax.launch.options import use_backend
from tilax.launch.primitive import trace_kernels

X = np.arange(64, dtype=np.float32).reshape(16, 4)
ROW = np.arange(8, dtype=np.float32)


def copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]


def blocked(index_map=lambda k, i: (i, 0), grid=(2, 2), block=(8, 4), mode=None, semantics=None, params=None, **more):
    more.setdefault("compiler_params", pltpu.CompilerParams(dimension_semantics=semantics))
    more.setdefault("interpret", pltpu.InterpretParams(**params or {}))
    spec = pl.BlockSpec(block, index_map, pipeline_mode=mode)
    return pl.pallas_call(copy, X, grid=grid, in_specs=[spec], out_specs=spec, **more)


def pipelined(x):
    def kernel(x_ref, o_ref):
        spec = pl.BlockSpec((8, 4), lambda k, i: (i, 0))
        pltpu.emit_pipeline(copy, grid=(2, 2), in_specs=[spec], out_specs=[spec])(x_ref, o_ref)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(kernel, x, in_specs=[anywhere], out_specs=anywhere, interpret=pltpu.InterpretParams())(x)


def batched(call):
    return lambda x: jax.vmap(call)(jnp.stack([x, x]))[1]


ELEMENTS = pl.Element(8), pl.Element(4)
TWO_CORES = {"semantics": ("parallel", "arbitrary"), "params": {"num_cores_or_threads": 2}}
RETURNS = {
    "plain": blocked(),
    "immediate": blocked(mode=pl.Buffered(2, revisit=pl.RevisitMode.IMMEDIATE)),
    "vmap": batched(blocked()),
    "parallel": blocked(semantics=("parallel", "arbitrary")),
    "within a core": blocked(grid=(4, 2), **TWO_CORES),
    "elements": blocked(lambda i: (i % 2 * 8, 0), 3, ELEMENTS),
    "shuffled": blocked(lambda i: (i // 8, 0), 16, semantics=("parallel",), params={"random_seed": 0}),
}
STAYS = {
    "consecutive": blocked(lambda i, k: (i, 0)),
    "any order": blocked(mode=pl.Buffered(1, revisit=pl.RevisitMode.ANY)),
    "aliased": blocked(input_output_aliases={0: 0}),
    "vmap": batched(blocked(lambda i, k: (i, 0))),
    "whole": blocked(None, block=None),
    "a core each": blocked(**TWO_CORES),
    "overlapping elements": blocked(lambda i: (4 * i, 0), 3, ELEMENTS),
    "unshuffled": blocked(lambda i: (i // 8, 0), 16, semantics=("parallel",)),
    "triton": blocked(compiler_params=plgpu.CompilerParams()),
    "pipeline": pipelined,
}


@pytest.mark.parametrize("name", RETURNS)
def test_a_return_to_an_output_block_is_reported(name):
    with pytest.raises(pl.KernelError, match=r"(?s)Revisited block \(\d, 0\) of o_ref.*test_chip_rules.*Cause.*Fix"):
        RETURNS[name](X)


@pytest.mark.parametrize("name", STAYS)
def test_no_return_is_reported(name):
    np.testing.assert_array_equal(STAYS[name](X), X)


def test_only_interpret_params_forbid_a_return():
    with pl.checked():
        np.testing.assert_array_equal(blocked(interpret=False)(X), X)


def test_the_screen_finds_a_return_and_nothing_else():
    report, _ = outcome(lambda: RETURNS["vmap"](X), screened=True)
    assert "grid point (1, 0), vmap element 0 returns to it, after the grid left it at grid point (0, 0)" in report
    found, was_interpreted = outcome(lambda: STAYS["vmap"](X), screened=True)
    assert not was_interpreted
    np.testing.assert_array_equal(found, X)


def load(x_ref, o_ref, index, mask):
    o_ref[...] = plgpu.load(x_ref.at[index], mask=mask, other=0.0)


def store(x_ref, o_ref, index, mask):
    o_ref[...] = x_ref[...]
    plgpu.store(o_ref.at[index], x_ref[...], mask=mask)


def atomic(x_ref, o_ref, index, mask):
    o_ref[...] = x_ref[...]
    plgpu.atomic_add(o_ref, index, x_ref[...], mask=mask)


def scalar(x_ref, o_ref, index, mask):
    o_ref[...] = x_ref[...] + plgpu.load(x_ref.at[pl.program_id(0) - 1], mask=mask[0], other=0.0)


def shifted(access, *, is_masked=False, params=plgpu.CompilerParams()):  # noqa: B008
    def kernel(x_ref, o_ref):
        left = jnp.arange(8) - 1
        access(x_ref, o_ref, left, left >= 0 if is_masked else left < 8)

    return pl.pallas_call(kernel, ROW, grid=1, compiler_params=params)


@pytest.mark.parametrize("access", [load, store, atomic, scalar])
def test_a_live_lane_at_a_negative_index_is_reported(access):
    with pytest.raises(pl.KernelError, match=r"(?s)negative index.*plgpu.*the index is -1.*Fix"), pl.checked():
        shifted(access)(ROW)
    with pl.checked():
        masked, plain = shifted(access, is_masked=True)(ROW), shifted(access, params=None)(ROW)
    with use_backend("interpreter"), pl.enable_debug_checks():
        np.testing.assert_array_equal(shifted(access)(ROW), plain)
        np.testing.assert_array_equal(shifted(access, is_masked=True)(ROW), masked)


def test_a_literal_index_counts_from_the_end():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[-1] + x_ref[-2, jnp.arange(4)]

    with pl.checked():
        found = pl.pallas_call(kernel, X[0], compiler_params=plgpu.CompilerParams())(X)
    np.testing.assert_array_equal(found, X[-1] + X[-2])


def test_the_screen_finds_a_negative_index_and_nothing_else():
    assert "negative index" in outcome(lambda: shifted(load)(ROW), screened=True)[0]
    found, was_interpreted = outcome(lambda: shifted(load, is_masked=True)(ROW), screened=True)
    assert not was_interpreted
    np.testing.assert_array_equal(found, [0, *ROW[:-1]])


def test_compiled_code_has_neither_rule():
    with pl.enable_debug_checks():
        (kernel,) = trace_kernels(blocked(interpret=False), X)
        np.testing.assert_array_equal(shifted(load)(ROW), np.roll(ROW, 1))
    assert not any(isinstance(op, ops.Visit) for op in traverse.walk(kernel.body))
