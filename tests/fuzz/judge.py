"""The interpreter, made as unforgiving as a machine: index arithmetic wraps, and parallel loops run backwards."""

import contextlib
from unittest import mock

import numpy as np

from tilax.backends.interpreter import windows
from tilax.backends.interpreter.machine import Machine, initial_memory, poison


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


@contextlib.contextmanager
def index_arithmetic_in_64_bits():
    scalar, tile = windows.scalar, windows.tile

    def wrapped_tile(*arguments):
        exact = tile(*arguments)
        return np.asarray(wrapped(exact), np.int64) if exact.dtype == object else exact

    with mock.patch.multiple(windows, scalar=lambda *arguments: wrapped(scalar(*arguments)), tile=wrapped_tile):
        yield


class Memory(dict):
    """Scratch that the backend lays out itself has no `Allocate`."""

    def __missing__(self, buffer):
        return self.setdefault(buffer, poison(buffer))


def run(kernel, inputs, body, kind=Machine):
    """The outputs, once `body(machine)` has run."""
    machine = kind(Memory(initial_memory(kernel, inputs)), reverse_parallel=True)
    with np.errstate(all="ignore"), index_arithmetic_in_64_bits():
        body(machine)
    return [machine.memory[buffer] for buffer in kernel.outputs]
