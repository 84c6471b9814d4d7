"""Sampling the stacks of a CPU kernel's threads. cpu_sampler.h takes the samples."""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from tilax.runtime import toolchain

# A sample costs up to 100 microseconds in a busy virtual machine. Calls might keep in step with a round number.
PERIOD_SECONDS = 3.97e-3
_SAMPLE = np.dtype([("running", "i8"), ("started", "i8"), ("is_page_fault", "i8"), ("frames", "i8", 14)])
_MOST_SAMPLES = 1 << 16

_one_at_a_time = threading.Lock()


@dataclass
class Samples:
    """The frames are innermost first. Each is counted from the kernel's symbol `tx_kernel`."""

    taken: np.ndarray = field(default_factory=lambda: np.zeros(0, _SAMPLE))
    seconds: float = 0  # For which some thread ran the kernel.


def can_sample() -> bool:
    return hasattr(toolchain.build_handler("cpu_handler.c"), "tx_cpu_start_sampling")


@contextmanager
def sampling(payload: bytes) -> Iterator[Samples]:
    """Sample the runs of a kernel, if it has run before. The result is filled in when the block ends."""
    handler = toolchain.build_handler("cpu_handler.c")
    start, stop = handler.tx_cpu_start_sampling, handler.tx_cpu_stop_sampling
    start.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
    start.restype = stop.restype = ctypes.c_int64
    # From the heap, this would take the memory that the kernel's outputs reuse, and they would pay for fresh pages.
    result, room = Samples(), np.frombuffer(mmap.mmap(-1, _MOST_SAMPLES * _SAMPLE.itemsize, mmap.MAP_PRIVATE), _SAMPLE)
    with _one_at_a_time:
        origin = start(payload, round(PERIOD_SECONDS * 1e9), room.ctypes.data, len(room))
        try:
            yield result
        finally:
            result.seconds = stop() / 1e9 if origin else 0
    result.taken = room[room["running"] > 0]
    result.taken["frames"] -= origin
