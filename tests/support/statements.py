"""The CPU backend's statements for a call."""

import numpy as np

from tilax.backends import cpu
from tilax.backends.cpu import statements
from tilax.backends.interpreter import interpret
from tilax.launch.primitive import trace_kernels

_KEEP_AXES = ("join_programs", "assign_layouts")


def optimized(call, *args):
    """The one kernel of `call`, with its axes as they were written."""
    (kernel,) = trace_kernels(call, *args)
    return cpu.optimize(kernel, 1, without=_KEEP_AXES)


def find(kernel, kind):
    return [op for op in statements.walk(cpu.to_statements(kernel, cpu.native()).body) if isinstance(op, kind)]


def checked(call, *args):
    """As `optimized`, once the compiled call has given the interpreter's very bits."""
    kernel = optimized(call, *args)
    for got, want in zip(np.atleast_1d(call(*args))[None], interpret(kernel, list(args)), strict=True):
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want))
    return kernel
