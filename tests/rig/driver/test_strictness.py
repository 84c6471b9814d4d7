"""The mock driver refuses what a real one may. A mock that let these pass would make its users' tests empty."""

import json
import subprocess
import sys

import pytest

from rig.driver import setup

pytest.importorskip("triton")

PROGRAM = """
import json, sys
from ctypes import addressof, byref, c_char_p, c_size_t, c_void_p
from rig.driver import kernels

kernels.attach()
cu, reasons = kernels.library(), {}

def new(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle

def attempt(name, status):
    text = c_char_p()
    cu.cuGetErrorString(status, byref(text))
    reasons[name] = text.value.decode() if status else None

def launch(argument, stream, shared=0):
    arguments = (c_void_p * 1)(addressof(argument))
    return cu.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, shared, stream, arguments, None)

image, out = open(sys.argv[1], "rb").read(), byref(c_void_p())
attempt("no context", cu.cuModuleLoadData(out, image))
cu.cuCtxSetCurrent(new(cu.cuDevicePrimaryCtxRetain, 1))
attempt("architecture", cu.cuModuleLoadData(out, image))
other_stream, other_memory = new(cu.cuStreamCreate, 0), new(cu.cuMemAlloc_v2, c_size_t(4))

cu.cuCtxSetCurrent(new(cu.cuDevicePrimaryCtxRetain, 0))
function = new(cu.cuModuleGetFunction, new(cu.cuModuleLoadData, image), b"store")
stream, memory = new(cu.cuStreamCreate, 0), new(cu.cuMemAlloc_v2, c_size_t(4))
attempt("right", launch(memory, stream))
attempt("other stream", launch(memory, other_stream))
attempt("other memory", launch(other_memory, stream))
attempt("past the end", launch(c_void_p(memory.value + 4), stream))
attempt("shared memory", launch(memory, stream, 49153))
attempt("shared memory limit", cu.cuFuncSetAttribute(function, 8, 163 * 1024 + 1))
attempt("unmodelled", cu.cuMemAllocManaged(out, c_size_t(4), 1))

cu.cuStreamBeginCapture_v2(stream, 1)
attempt("captured context", cu.cuStreamGetCtx(stream, out))
attempt("captured wait", cu.cuStreamSynchronize(stream))
attempt("captured load", cu.cuModuleLoadData(out, image))
attempt("captured allocation", cu.cuMemAlloc_v2(out, c_size_t(4)))
attempt("spoiled capture", cu.cuStreamEndCapture(stream, out))

cu.cuStreamBeginCapture_v2(stream, 1)
launch(memory, stream)
graph = c_void_p()
cu.cuStreamEndCapture(stream, byref(graph))
executable = new(cu.cuGraphInstantiateWithFlags, graph, 0)
attempt("replay", cu.cuGraphLaunch(executable, stream))
cu.cuMemFree_v2(memory)
attempt("stale replay", cu.cuGraphLaunch(executable, stream))
print(json.dumps(reasons))
"""

STORE = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry store(.param .u64 to)
{
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [to];
    st.global.u32 [%rd1], 7;
    ret;
}
"""


@pytest.fixture(scope="module")
def reasons(tmp_path_factory):
    """Why the driver refused each attempt, or None."""
    import triton

    folder = tmp_path_factory.mktemp("store")
    source, cubin = folder / "store.ptx", folder / "store.cubin"
    source.write_text(STORE)
    subprocess.run([triton.knobs.nvidia.ptxas.path, "-lineinfo", "-arch=sm_80", source, "-o", cubin], check=True)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, cubin], env=setup.environment([80, 90]))
    return json.loads(output)


def test_right_calls_succeed(reasons):
    assert reasons["right"] is None and reasons["replay"] is None


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        ("no context", "needs a current context"),
        ("architecture", "for sm_80, and the device is sm_90"),
        ("other stream", "loaded on device 0, and the stream is that of device 1"),
        ("other memory", "Fault in store"),
        ("past the end", "Fault in store"),
        ("shared memory", "49153 bytes of shared memory"),
        ("shared memory limit", "on a device with 166912"),
        ("unmodelled", "cuMemAllocManaged is not modelled"),
        ("captured context", "cuStreamGetCtx during a capture"),
        ("captured wait", "cuStreamSynchronize during a capture"),
        ("captured load", "cuModuleLoadData during a capture"),
        ("captured allocation", "cuMemAlloc_v2 during a capture"),
        ("spoiled capture", "invalidated the capture"),
        ("stale replay", "Fault in store"),
    ],
)
def test_refusals(reasons, attempt, reason):
    assert reason in reasons[attempt]
