"""Random kernels give the interpreter's results, with no race among a program's threads."""

import functools

import numpy as np
import pytest
from rig import launcher
from support.random_kernels import random_case
from tiling.test_random_cuts import RandomKernel

from tilax.backends.cuda import simulate
from tilax.backends.interpreter import interpret
from tilax.errors import BoundsError

SEEDS = [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)]


def tile_case(seed):
    kernel, rng = RandomKernel(seed).kernel(), np.random.default_rng(seed)
    return kernel, [rng.integers(-4, 5, x.shape).astype(x.dtype) for x in kernel.inputs]


def assert_agrees(kernel, inputs, seed, checks, simulate=simulate):
    try:
        expected = interpret(kernel, inputs)
    except BoundsError:
        with pytest.raises(BoundsError):
            simulate(kernel, checks=True)(inputs)
        return
    for got, want in zip(simulate(kernel, checks=checks)(inputs), expected, strict=True):
        np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_memory_and_control_flow(seeds, no_races):
    for seed in seeds:
        assert_agrees(*random_case(seed), seed, checks=seed % 4 == 0)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_tiles(seeds, no_races):
    for seed in seeds:
        assert_agrees(*tile_case(seed), seed, checks=False)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=str)
def test_their_ptx_agrees_too(seeds):
    for seed in seeds:
        as_ptx = functools.partial(launcher.simulate, capability=80 + seed % 2 * 10)
        for kernel, inputs in random_case(seed), tile_case(seed):
            assert_agrees(kernel, inputs, seed, checks=seed % 3 == 0, simulate=as_ptx)
