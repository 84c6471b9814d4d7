"""Counting the kernels that run, for the closing line of `pytest --tilax`.

The count is one word in a file, which every process under a test maps. The handlers add to it, so a call counts
wherever its program came from: a lowering, one of JAX's caches or an export.
"""

import ctypes
import functools
import mmap
import os

from tilax_hook import COUNTER_VARIABLE


@functools.cache
def _counter() -> ctypes.c_uint64 | None:
    path = os.environ.get(COUNTER_VARIABLE)
    if path is None or not os.path.exists(path):  # A process may outlive the tests that started it.
        return None
    with open(path, "r+b") as file:
        return ctypes.c_uint64.from_buffer(mmap.mmap(file.fileno(), 0))


def count_calls_of(handler: ctypes.CDLL) -> None:
    if (counter := _counter()) is not None:
        handler.tx_count_calls_at(ctypes.byref(counter))


def count_call() -> None:
    """For a kernel that runs in Python."""
    if (counter := _counter()) is not None:
        counter.value += 1
