"""Runs what the CUDA backend compiles in the PTX emulator, with no driver: it does the handler's job in Python."""

import functools
import math
import struct

import numpy as np

from rig import ptx
from tilax.backends.cuda import backend, simulator
from tilax.runtime import cuda as runtime
from tilax.runtime import cuda_log


def simulate(kernel, checks=False, capability=90):
    """A function from inputs to outputs, which runs the very code that a GPU of this capability would be given."""
    built = backend.build(kernel, capability, checks=checks)
    return functools.partial(run, built.tiling.kernel, built.module, built.binaries)


def run(kernel, module, binaries, inputs):
    """The kernel's outputs. `binaries` has the assembled form of each of the module's functions."""
    given = dict(zip(kernel.inputs, inputs, strict=True))
    arrays = {buffer: simulator._allocate(buffer, given.get(buffer)) for buffer in (*kernel.operands, module.workspace)}
    memory = ptx.Memory()
    for array in arrays.values():
        if array.size:
            memory.map(array.ctypes.data, array.size)
    addresses = [arrays[buffer].ctypes.data for buffer in (*kernel.inputs, *kernel.outputs, module.workspace)]
    log = arrays[module.workspace][: 8 * module.log.buffer.size].view(np.uint64) if module.log else None

    functions = [backend._packaged(*pair, module) for pair in zip(module.functions, binaries, strict=True)]
    for number, counters in module.steps:
        function = functions[number]
        entry = _load(binaries[number].ptx).entries[function.name]
        arguments = [x for parameter in function.parameters for x in _arguments(parameter, addresses, counters)]
        arguments += [bytes(8), bytes(8)]  # Triton's own two scratch pointers, which are null.
        if module.log:
            log[: cuda_log.FAULT] = 0
        grid, block = (function.programs, 1, 1), (function.threads, 1, 1)
        ptx.launch(entry, memory, arguments, grid, block, function.shared_bytes, function.together)
        if module.log:
            cuda_log.replay(module.log.sites, log)
    return [simulator._result(buffer, arrays[buffer], given.get(buffer)) for buffer in kernel.outputs]


def descriptor_arguments(address, element_bytes, shape, box, swizzle):
    """What Triton passes for a descriptor of a row-major array: its tensor map, its shape, and its strides."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    byte_strides = [stride * element_bytes for stride in strides[-2::-1]]
    tensor_map = ptx.TensorMap(address, element_bytes, shape[::-1], byte_strides, box[::-1], swizzle)
    return [tensor_map.encode(), *(struct.pack("<i", n) for n in shape), *(struct.pack("<q", n) for n in strides)]


def _arguments(parameter, addresses, counters):
    match parameter:
        case runtime.Pointer(slot):
            return [struct.pack("<Q", addresses[slot])]
        case runtime.Counter(position):
            return [struct.pack("<q", counters[position])]
        case runtime.TensorMap(slot, element_bytes, swizzle, shape, box):
            return descriptor_arguments(addresses[slot], element_bytes, shape, box, swizzle)
    raise TypeError(f"The launcher cannot pass {parameter}")


_load = functools.lru_cache(32)(ptx.Module)
