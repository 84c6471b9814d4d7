"""Random IR, with the backend's thresholds turned down so that small tiles meet every strategy."""

import random
from dataclasses import replace

import numpy as np
import pytest
from backends.cpu.standalone import Machine, SplitMachine
from tiling.test_random_cuts import RandomKernel

from tilax.backends import cpu
from tilax.backends.cpu import c_program, fuse, library, lower_dot
from tilax.ir import dtypes


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))])
def test_lowering_keeps_meaning(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(fuse, "_STRIP_BYTES", rng.choice([1, 500, 2000]))
    monkeypatch.setattr(lower_dot, "_DEEPEST_WORDS", rng.choice([16, 512]))
    monkeypatch.setattr(c_program, "_LONG_KERNEL", rng.choice([0, 0, 400]))
    drawn = RandomKernel(seed)
    drawn.sides = [rng.choice([3, 8, 13, 17, 20, 27]) for _ in drawn.sides]
    drawn.outputs = [replace(x, shape=(x.shape[0], *drawn.shape())) for x in drawn.outputs]
    kernel = drawn.kernel()
    numbers = np.random.default_rng(seed)
    inputs = [numbers.integers(-9, 10, buffer.shape, dtypes.INT32) for buffer in kernel.inputs]
    monkeypatch.setattr(c_program, "_WORTH_A_CALL", rng.choice([0, 256]))
    monkeypatch.setattr(library, "_LONG_GLUE", rng.choice([0, 1500]))
    rng.choice([Machine, SplitMachine])(cpu.native()).agrees(cpu.optimize(kernel, 1) if seed % 2 else kernel, inputs)
