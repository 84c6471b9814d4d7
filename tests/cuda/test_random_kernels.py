"""Random kernels give the interpreter's results, with no race among a program's threads."""

import numpy as np
import pytest
from passes.random_kernels import random_case
from split.test_random_cuts import RandomKernel

from tilax.backends.cuda import compile_kernel, simulate
from tilax.backends.interpreter import interpret
from tilax.errors import BoundsError

SEEDS = [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)]


def assert_agrees(kernel, inputs, seed, checks):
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
        kernel, rng = RandomKernel(seed).kernel(), np.random.default_rng(seed)
        assert_agrees(kernel, [rng.integers(-4, 5, x.shape).astype(x.dtype) for x in kernel.inputs], seed, checks=False)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)], ids=str)
def test_they_compile(seeds):
    for seed in seeds:
        for kernel in random_case(seed)[0], RandomKernel(seed).kernel():
            compiled = compile_kernel(kernel, 80 + seed % 2 * 10, checks=seed % 3 == 0)
            assert compiled.payload.count(b"\x7fELF") == compiled.source.count("program_id")
