"""Scheduling a Mosaic GPU kernel, and judging the result by the checker, which runs its threads as they are."""

from typing import NamedTuple

import jax
import numpy as np
from support.gpu_kernels import program_of

import tilax as pl
from tilax.backends import checker
from tilax.backends.checks import Checks
from tilax.backends.interpreter import interpret
from tilax.frontend import build_kernel
from tilax.ir import Kernel, ops, traverse
from tilax.passes.lower_language import lower_language
from tilax.passes.manager import recorded_passes


class Schedule(NamedTuple):
    kernel: Kernel
    passes: set[str]  # Those that changed it.
    output: np.ndarray

    def reads(self, space):
        return any(isinstance(op, ops.Load) and op.buffer.space == space for op in traverse.walk(self.kernel.body))


def scheduled(call, *args):
    kernel = build_kernel(program_of(call, *args))
    with recorded_passes() as histories:
        lowered = lower_language(kernel)
    outputs = interpret(lowered, args)
    np.testing.assert_equal(outputs, checker.check(kernel, args, Checks()))
    return Schedule(lowered, {name for name, _ in histories[0][1:]}, outputs[0])


def thread(n):
    """Run the decorated function in thread `n`."""
    return pl.when(jax.lax.axis_index("thread") == n)
