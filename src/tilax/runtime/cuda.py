"""The CUDA handler, and the payload that tells it what to launch. `cuda_handler.c` declares the same layout."""

import ctypes
import hashlib
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from tilax.runtime import cpu, cuda_log, host
from tilax.runtime.calls import count_calls_of
from tilax.runtime.toolchain import build_handler

MAX_COUNTERS = 4

_MAGIC = b"TILAXGPU"
_VERSION = 1
_HEADER = struct.Struct("<8sq32s8q")
_FUNCTION = struct.Struct("<9q")
_PARAMETER = struct.Struct("<11q")
_STEP = struct.Struct(f"<{1 + MAX_COUNTERS}q")


@dataclass(frozen=True, slots=True)
class Pointer:
    slot: int  # Among the call's operands, then its results.


@dataclass(frozen=True, slots=True)
class Counter:
    position: int  # Among the step's counters.


@dataclass(frozen=True, slots=True)
class TensorMap:
    slot: int
    element_bytes: int
    swizzle: int
    shape: tuple[int, ...]  # Row-major, of rank 2 or 3.
    box: tuple[int, ...]


Parameter: TypeAlias = Pointer | Counter | TensorMap


@dataclass(frozen=True, slots=True)
class PayloadFunction:
    name: str
    cubin: bytes
    programs: int
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    together: bool = False  # Whether its programs wait for each other, so that all must be resident at once.


def payload(
    capability: int,
    buffers: int,
    functions: Sequence[PayloadFunction],
    steps: Sequence[tuple[int, Sequence[int]]],
    sites: bytes = b"",
    log_bytes: int = 0,
) -> bytes:
    """A header, a table of functions, a table of steps, and then all that the tables point at."""
    heap_start = _HEADER.size + len(functions) * _FUNCTION.size + len(steps) * _STEP.size
    heap = bytearray()

    def place(data: bytes) -> int:
        heap.extend(data)
        return heap_start + len(heap) - len(data)

    tables = bytearray()
    for f in functions:
        name, cubin = place(f.name.encode() + b"\0"), place(f.cubin)
        parameters = place(b"".join(map(_packed, f.parameters)))
        launch = f.programs, f.threads, f.shared_bytes
        tables += _FUNCTION.pack(name, cubin, len(f.cubin), *launch, parameters, len(f.parameters), f.together)
    for function, counters in steps:
        tables += _STEP.pack(function, *counters, *[0] * (MAX_COUNTERS - len(counters)))
    sites_at = place(sites + b"\0")
    body = bytes(tables + heap)
    counts = _HEADER.size + len(body), capability, buffers, len(functions), len(steps)
    return (
        _HEADER.pack(_MAGIC, _VERSION, hashlib.sha256(body).digest(), *counts, sites_at, len(sites), log_bytes) + body
    )


def with_signature(payload: bytes, signature: str) -> bytes:
    """Append the signature of the call's buffers, which the handler then checks. A payload of 0.1.0 has none."""
    magic, version, digest, size, *rest = _HEADER.unpack_from(payload)
    text = signature.encode()
    return _HEADER.pack(magic, version, digest, size + len(text), *rest) + payload[_HEADER.size :] + text


def _packed(parameter: Parameter) -> bytes:
    match parameter:
        case Pointer():
            words = [0, parameter.slot]
        case Counter():
            words = [1, parameter.position]
        case TensorMap():
            unused = [0] * (3 - len(parameter.shape))
            words = [2, parameter.slot, parameter.element_bytes, parameter.swizzle, len(parameter.shape)]
            words += [*parameter.shape, *unused, *parameter.box]
    return _PARAMETER.pack(*words, *[0] * (_PARAMETER.size // 8 - len(words)))


def is_synchronous(payload: bytes) -> bool:
    """Whether the kernel prints or checks, so that its handler must wait for it and no CUDA graph can hold it."""
    return bool(_HEADER.unpack_from(payload)[-1])


def driver_version() -> str | None:
    """The version of CUDA that NVIDIA's driver is for, such as "12.8"."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def handler(*, synchronous: bool = False) -> int:
    """The address of the XLA FFI handler for payloads that are `synchronous`, or for the rest.

    It serves two of XLA's stages: at `initialize` it only loads the code, and at `execute` it launches that.
    """
    function = _library().tx_cuda_synchronous if synchronous else _library().tx_cuda
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def host_handler() -> int:
    """The address of the XLA FFI handler that runs a CPU payload on copies of a GPU's buffers."""
    _library().tx_cuda_set_host(ctypes.c_void_p(cpu.handler()), ctypes.c_int64(host.usable_cpus()))
    return ctypes.cast(_library().tx_cuda_host, ctypes.c_void_p).value or 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
def _replay(sites: bytes, log: int, log_bytes: int, message: int, capacity: int) -> int:
    """Called by the handler with a launch's log. On a fault, fills in `message` and returns 1."""
    try:
        cuda_log.replay(cuda_log.decode(sites), np.frombuffer(ctypes.string_at(log, log_bytes), np.uint64))
    except Exception as error:
        text = f"tilax.{type(error).__name__}: {error}".encode(errors="replace")[: capacity - 1]
        ctypes.memmove(message, text + b"\0", len(text) + 1)
        return 1
    return 0


@cache
def _library() -> ctypes.CDLL:
    library = build_handler("cuda_handler.c")
    library.tx_cuda_set_replay(_replay)
    count_calls_of(library)
    return library
