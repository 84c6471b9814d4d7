"""Runs the jobs pickled on standard input against the mock driver, and pickles what came of them."""

import contextlib
import ctypes
import pickle
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import jax
import numpy as np
from rig.driver import kernels

from tilax.runtime import cuda
from tilax.runtime.toolchain import build_library, load_library

XLA_TYPES = {"int32": 4, "int64": 5, "uint8": 6, "float32": 11, "bfloat16": 16}

driver = kernels.library()
xla = load_library(build_library(Path(__file__).with_name("call_as_xla.c").read_text(), [f"-I{jax.ffi.include_dir()}"]))
xla.call.restype = ctypes.c_char_p


def handle_from(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


class Printed:
    """Stands for standard output, and puts each line among the calls."""

    def __init__(self, calls):
        self.calls = calls

    def write(self, text):
        if text.strip():
            self.calls.append({"call": "print", "text": text})

    def flush(self):
        pass


def run(payload, arrays=(), inputs=0, device=0, on_host=False, only_initialize=False, failing_call=None):
    """`arrays` are the operands and then the results. One array may be there twice."""
    driver.cuCtxSetCurrent(handle_from(driver.cuDevicePrimaryCtxRetain, device))
    stream = handle_from(driver.cuStreamCreate, 0)
    allocations = {id(x): handle_from(driver.cuMemAlloc_v2, c_size_t(x.nbytes)).value for x in arrays}
    addresses = [allocations[id(x)] for x in arrays]
    for x, address in zip(arrays, addresses, strict=True):
        ctypes.memmove(address, x.tobytes(), x.nbytes)
    table = np.int64([[allocations[id(x)], XLA_TYPES[x.dtype.name], x.size] for x in arrays])
    driver.cuCtxSetCurrent(None)

    handler = cuda.host_handler() if on_host else cuda.handler(synchronous=cuda.is_synchronous(payload))
    arguments = only_initialize, payload, c_size_t(len(payload)), stream, inputs, len(arrays) - inputs, table.ctypes
    with kernels.recording(failing_call) as calls, contextlib.redirect_stdout(Printed(calls)):
        error = xla.call(c_void_p(handler), *arguments)
    assert not handle_from(driver.cuCtxGetCurrent), "the context was left pushed"

    after = [
        np.frombuffer(ctypes.string_at(address, x.nbytes), x.dtype).reshape(x.shape)
        for x, address in zip(arrays, addresses, strict=True)
    ]
    end = {"error": error and error.decode(), "arrays": after, "addresses": addresses, "stream": stream.value}
    return [*calls, {"call": "end", **end}]


if __name__ == "__main__":
    kernels.attach()
    pickle.dump({name: run(**job) for name, job in pickle.load(sys.stdin.buffer).items()}, sys.stdout.buffer)
