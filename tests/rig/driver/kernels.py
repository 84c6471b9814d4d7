"""The Python half of the mock driver: it loads code, runs launches in the emulator, and records calls for tests."""

import collections
import contextlib
import ctypes
import functools
import itertools
import struct
import threading
import traceback
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p

from rig import ptx
from rig.driver.cubin import Cubin

_INVALID_VALUE, _INVALID_IMAGE, _NO_BINARY_FOR_GPU, _NOT_FOUND, _LAUNCH_FAILED = 1, 200, 209, 500, 719
_HOST = -1
_MAP = struct.Struct("<8sQQ3B5x5Q4Q5H")  # As launches.c writes it.
_SMALL_ARRAY_BYTES = 128 * 1024

_cubins = []
_memories = collections.defaultdict(lambda: (ptx.Memory(), set()))  # For each device, with the ranges that it maps.
_one_at_a_time = threading.RLock()
_recordings = []


class Refusal(Exception):
    """Its arguments are the driver's status, and the reason."""


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def attach():
    """Let the driver load and run code."""
    _hooks()[:4] = [ctypes.cast(hook, c_void_p) for hook in (_load, _describe, _read_global, _execute)]


@contextlib.contextmanager
def recording(failing_call=None):
    """Gives a list, which gets a dict for each load, map, copy, fill, wait, capture, graph and launch.

    The call that would be at position `failing_call` fails instead, once, unless it is a launch.
    """
    calls = []
    _recordings.append((calls, {failing_call}))
    _hooks()[4] = ctypes.cast(_note, c_void_p)
    try:
        yield calls
    finally:
        _recordings.pop()
        if not _recordings:
            _hooks()[4] = None


def _hooks():
    return (c_void_p * 5).in_dll(library(), "python")


def _hook(failure, *types):
    """Makes a function callable from C. It returns 0, or fails with the status `failure` unless it names another."""

    def decorate(function):
        @ctypes.CFUNCTYPE(c_int, *types)
        def call(*arguments):
            try:
                with _one_at_a_time:
                    return function(*arguments) or 0
            except Refusal as refusal:
                status, reason = refusal.args
            except BaseException:  # ctypes would swallow it, and the call could seem to succeed.
                status, reason = failure, traceback.format_exc(limit=-2)
            return library().refuse_with_text(status, reason.encode())

        return call

    return decorate


@_hook(_INVALID_VALUE, c_char_p, c_size_t, c_void_p)
def _note(name, size, stream):
    call = {"call": name.decode(), "bytes": size, "stream": stream}
    for calls, failures in _recordings:
        if len(calls) in failures:
            failures.clear()
            raise Refusal(_INVALID_VALUE, "the test asked for a failure")
        calls.append(call)


@_hook(_INVALID_IMAGE, c_void_p, c_int, c_int, POINTER(c_int))
def _load(image, capability, driver_version, number):
    if ctypes.string_at(image, 4) != b"\x7fELF":
        raise Refusal(_INVALID_IMAGE, "the image is not a cubin")
    cubin = Cubin(image)
    if not cubin.runs_on(capability):
        raise Refusal(_NO_BINARY_FOR_GPU, f"the code is for sm_{cubin.capability}, and the device is sm_{capability}")
    if cubin.toolkit[0] > driver_version // 1000:
        raise Refusal(_INVALID_IMAGE, f"the code needs a driver for CUDA {cubin.toolkit[0]}")
    number[0] = len(_cubins)
    _cubins.append(cubin)


@functools.cache
def _parsed(text):
    return ptx.Module(text)


def _entry(number, name):
    if not _cubins[number].ptx:
        raise Refusal(_NOT_FOUND, f"the cubin of {name.decode()} holds no PTX, as it was built without -lineinfo")
    return _parsed(_cubins[number].ptx).entries[name.decode()]


@_hook(_NOT_FOUND, c_int, c_char_p, POINTER(c_int), POINTER(c_int * 1024))
def _describe(number, name, count, sizes):
    found = _entry(number, name).parameter_sizes
    count[0] = len(found)
    sizes[0][: len(found)] = found


@_hook(_NOT_FOUND, c_int, c_char_p, POINTER(c_size_t), c_void_p)
def _read_global(number, name, size, to):
    contents = _cubins[number].variable(name.decode())
    if contents is None:
        return _NOT_FOUND  # That is an answer, and no complaint.
    size[0] = len(contents)
    if to:
        ctypes.memmove(to, contents, len(contents))


@_hook(_LAUNCH_FAILED, c_int, c_char_p, POINTER(c_uint), c_bool, c_void_p, c_void_p, c_int, POINTER(c_int64 * 3), c_int)
def _execute(number, name, sizes, cooperative, packed, stream, device, allocations, count):
    entry = _entry(number, name)
    starts = itertools.accumulate(entry.parameter_sizes, initial=packed)
    arguments = [ctypes.string_at(start, size) for start, size in zip(starts, entry.parameter_sizes, strict=False)]
    arguments = [_tensor_map(x) if x.startswith(b"MOCK MAP") else x for x in arguments]
    grid, block, shared_bytes = tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6]
    for calls, _ in _recordings:
        where = {"stream": stream, "device": device, "grid": grid, "block": block, "cooperative": cooperative}
        calls.append({"call": "launch", "name": name.decode(), "arguments": arguments, **where})
    memory = _memory(device, {(start, size) for start, size, owner in allocations[:count] if owner in (device, _HOST)})
    encoded = [x if isinstance(x, bytes) else ptx.TensorMap(*x).encode() for x in arguments]
    try:
        ptx.launch(entry, memory, encoded, grid, block, shared_bytes, cooperative=cooperative)
    except (ptx.Fault, ptx.Unsupported) as error:
        raise Refusal(_LAUNCH_FAILED, f"{type(error).__name__} in {name.decode()}: {error}") from None


def _memory(device, live):
    """The emulator's view of a device, in which just the ranges `live` are mapped."""
    memory, mapped = _memories[device]
    for start, _ in mapped - live:
        memory.unmap(start)
    for start, size in live - mapped:
        memory.map(start, size)
    _memories[device] = memory, live
    return memory


def _tensor_map(encoded):
    """The arguments of `ptx.TensorMap`."""
    _, flags, address, element_bytes, rank, swizzle, *rest = _MAP.unpack_from(encoded)
    sizes, strides, box = tuple(rest[:rank]), tuple(rest[5 : 4 + rank]), tuple(rest[9 : 9 + rank])
    if flags >> 21 & 1 and sizes[-1] * (element_bytes, *strides)[-1] < _SMALL_ARRAY_BYTES:
        raise Refusal(_LAUNCH_FAILED, "bit 85 is set in the tensor map of a small array")
    return address, element_bytes, sizes, strides, box, swizzle
