"""The FFI handler on the mock driver, called without XLA. test_plugin.py has it under JAX's real plugin."""

import os
import pickle
import re
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import triton
from rig.driver import setup

import tilax
from tilax.backends import cpu
from tilax.backends.cuda import compile_kernel
from tilax.backends.cuda.backend import build
from tilax.errors import SetupError
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, Window, lane, ops
from tilax.ir.dtypes import BFLOAT16, FLOAT32, INT32
from tilax.launch.primitive import trace_kernels
from tilax.runtime import cuda


def run(jobs, capabilities=(90,), driver=setup.DRIVER):
    """The driver calls that each job made, by the job's name. The last holds the handler's error, and the arrays."""
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("call_handler.py")],
        input=pickle.dumps(jobs),
        env=setup.environment(capabilities, driver) | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return pickle.loads(done.stdout)


def product():
    x, y = Buffer("x", (3, 40, 64), BFLOAT16), Buffer("y", (64, 64), BFLOAT16)
    out = Buffer("out", (3, 40, 64), FLOAT32)
    b = Builder()

    def head(i):
        window = Window((64, 64), (Affine.of(i), lane(0), lane(1)), (39 - lane(0),))
        b.store(out, window, b.dot(b.load(x, window), b.load(y), FLOAT32))

    b.loop(0, 3, head, order=Order.PARALLEL)
    return Kernel("product", (x, y), (out,), Block(ops=tuple(b.ops)))


def reporting():
    x = Buffer("x", (), INT32)
    b = Builder()
    value = b.load(x)
    b.emit(ops.Print(("x is ", value)))
    b.emit(ops.Assert(b.apply("lt", value, 0), None, "Too large.", ("it is ", value)))
    return Kernel("reporting", (x,), (), Block(ops=tuple(b.ops)))


def assembled(tmp_path, name, parameters, body, capability=80):
    """A cubin of CUDA 12 from a few lines of PTX."""
    source, cubin = tmp_path / f"{name}.ptx", tmp_path / f"{name}.cubin"
    declared = ", ".join(f".param .u64 {parameter}" for parameter in [*parameters, "scratch", "profile"])
    source.write_text(
        f".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry {name}({declared})\n{{\n{body}\n}}\n"
    )
    subprocess.run(
        [triton.knobs.nvidia.ptxas.path, "-lineinfo", f"-arch=sm_{capability}", source, "-o", cubin], check=True
    )
    return cubin.read_bytes()


def built_with(cubin, major, minor):
    """The cubin, as if another version of CUDA had assembled it. Its header says, or in later formats a note."""
    if cubin[8] < 8:
        return cubin[:20] + struct.pack("<I", 10 * major + minor) + cubin[24:]
    return re.sub(rb"release \d\d\.\d", b"release %d.%d" % (major, minor), cubin)


ADD_COUNTER = """
    .reg .b64 %rd<4>;
    ld.param.u64 %rd1, [counter];
    ld.param.u64 %rd2, [total];
    atom.global.add.u64 %rd3, [%rd2], %rd1;
    ret;
"""
LEFT, RIGHT = (np.random.default_rng(0).integers(-4, 5, shape).astype(BFLOAT16) for shape in [(3, 40, 64), (64, 64)])
PRODUCT = LEFT.astype(np.float32) @ RIGHT.astype(np.float32)
H100, OTHER_H100, A100, A10, T4, B200 = range(6)


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")
    payload = compile_kernel(product(), 90).payload
    job = {"payload": payload, "arrays": [LEFT, RIGHT, np.zeros_like(PRODUCT)], "inputs": 2}
    cubin = assembled(folder, "f", ["counter", "total"], ADD_COUNTER)
    stepped = cuda.PayloadFunction("f", cubin, 5, 32, 0, (cuda.Counter(1), cuda.Pointer(0)))
    reports = compile_kernel(reporting(), 90, checks=True)

    def signed(right, out):
        return job | {"payload": cuda.with_signature(payload, f"bfloat16[7680] {right} -> {out} ")}

    def steps(device, capability=80, **changes):
        payload = cuda.payload(capability, 1, [replace(stepped, **changes)], [(0, (9, 4)), (0, (9, -5))])
        return {"payload": payload, "arrays": [np.zeros(1, np.int64)], "device": device}

    later_format = assembled(folder, "f", ["counter", "total"], ADD_COUNTER, 100)
    assert cubin[8] < 8 <= later_format[8]
    jobs = {
        "first": job,
        "again": job,
        "initialize": job | {"device": OTHER_H100, "only_initialize": True},
        "another context": job | {"device": OTHER_H100},
        "another GPU": job | {"device": A100},
        "old GPU": job | {"device": T4},
        "cut short": job | {"payload": payload[:-1]},
        "another version": job | {"payload": payload[:8] + b"\x63" + payload[9:]},
        "wrong buffers": job | {"arrays": job["arrays"][1:], "inputs": 1},
        "signed": signed("bfloat16[4096]", "float32[7680]"),
        "wrong type": signed("int8[4096]", "float32[7680]"),
        "wrong size": signed("bfloat16[4096]", "float32[2]"),
        "bad cubin": {"payload": cuda.payload(90, 0, [cuda.PayloadFunction("f", b"junk", 1, 32, 0, ())], [])},
        "steps": steps(A10),
        "together": steps(A10, programs=2, together=True),
        "all shared memory": steps(A10, shared_bytes=99 * 1024),
        "more shared memory": steps(A10, shared_bytes=99 * 1024 + 1),
        "more SMs": steps(A10, programs=109, together=True),
        "later minor": steps(A100, cubin=built_with(cubin, 13, 9)),
        "later minor fails": steps(A100, cubin=built_with(cubin, 13, 8)) | {"failing_call": 0},
        "later major": steps(A100, cubin=built_with(cubin, 14, 1)),
        "later format": steps(B200, 100, cubin=later_format),
        "later format and major": steps(B200, 100, cubin=built_with(later_format, 14, 2)),
        "reports": {
            "payload": reports.payload,
            "arrays": [np.int32(7), np.full(reports.workspace_bytes, 255, np.uint8)],
            "inputs": 1,
        },
    }
    return run(jobs, [90, 90, 80, 86, 75, 100])


def names(calls):
    return [call["call"] for call in calls]


def words(launch):
    """Each argument as an integer. For a tensor map, that is the address of its array."""
    return [int.from_bytes(x, "little", signed=True) if isinstance(x, bytes) else x[0] for x in launch["arguments"]]


def test_arguments_match_the_ptx_signature(calls):
    *_, launch, end = calls["first"]
    binary = build(product(), 90).binaries[0]
    assert end["error"] is None
    assert f".entry {launch['name']}(" in binary.ptx and f".reqntid {launch['block'][0]}" in binary.ptx
    assert (launch["grid"], launch["stream"], launch["cooperative"]) == ((3, 1, 1), end["stream"], False)
    stack = [3, 40, 64, 40 * 64, 64, 1]
    x, y, out = (
        [address, *sizes] for address, sizes in zip(end["addresses"], [stack, [64, 64, 64, 1], stack], strict=True)
    )
    assert words(launch) in ([*x, *y, *out, 0, 0], [*y, *x, *out, 0, 0])
    np.testing.assert_array_equal(end["arrays"][-1], PRODUCT)


def test_tensor_maps_describe_the_operands(calls):
    maps = sorted(x[1:4] for x in calls["first"][-2]["arguments"] if not isinstance(x, bytes))
    assert maps == [(2, (64, 40, 3), (128, 5120)), (2, (64, 64), (128,)), (4, (64, 40, 3), (256, 10240))]


def test_a_kernel_is_loaded_once_for_each_context_and_never_waited_for(calls):
    assert names(calls["again"]) == ["map", "map", "map", "launch", "end"]
    assert names(calls["first"]) == ["load", *names(calls["again"])]
    assert names(calls["initialize"]) == ["load", "end"]
    assert names(calls["another context"]) == names(calls["again"])
    np.testing.assert_array_equal(calls["another context"][-1]["arrays"][-1], PRODUCT)


def test_a_signature_that_fits_changes_nothing(calls):
    assert names(calls["signed"]) == names(calls["again"])
    np.testing.assert_array_equal(calls["signed"][-1]["arrays"][-1], PRODUCT)


def test_lowering_signs_a_payload_with_its_buffers():
    x = np.zeros((4, 8), np.float16)
    call = tilax.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[0] > 0), x[0] > 0)
    assert 'float16[32] -> bool[8] "' in tilax.lower_as_mlir(call, x, platforms=["cuda"])


def test_steps_pass_their_counters(calls):
    _, *launches, end = calls["steps"]
    (total,) = end["addresses"]
    assert list(map(words, launches)) == [[4, total, 0, 0], [-5, total, 0, 0]]


@pytest.mark.parametrize("job", ["steps", "all shared memory", "later minor", "later format"])
def test_code_runs_on_a_gpu_and_a_driver_that_just_suffice(calls, job):
    assert calls[job][-1]["error"] is None
    assert calls[job][-1]["arrays"] == [5 * 32 * (4 - 5)]


def test_programs_that_wait_for_each_other_are_launched_cooperatively(calls):
    assert [call["cooperative"] for call in calls["together"] if call["call"] == "launch"] == [True, True]


def test_reports_are_read_after_a_synchronisation(calls):
    assert names(calls["reports"]) == ["load", "fill", "launch", "to host", "synchronize", "print", "end"]
    assert calls["reports"][-2]["text"] == "x is 7"
    assert calls["reports"][-1]["error"].endswith("Too large.\nCause: it is 7")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("another GPU", "compiled for compute capability 9.0, and this GPU has 8.0"),
        ("old GPU", "capability 7.5, is too old for Tilax.\nFix: Use one of capability 8.0"),
        ("more shared memory", "101377 bytes of shared memory, and this GPU has 101376.\nFix:"),
        ("more SMs", "109 SMs at once, and this GPU has 108.\nFix:"),
        (
            "later major",
            "for CUDA 13.0, and Triton built the kernel with CUDA 14.1.\nFix: Install a driver for CUDA 14",
        ),
        ("later format and major", "for CUDA 13.0, and Triton built the kernel with CUDA 14.2."),
        ("later minor fails", "13.0, and Triton built the kernel with CUDA 13.8.\nFix: Install a driver for CUDA 13.8"),
        ("cut short", "damaged"),
        ("another version", "another version"),
        ("wrong buffers", "damaged"),
        ("wrong type", "int8[4096] -> float32[7680], and the call has bfloat16[7680] bfloat16[4096] -> float32[7680]."),
        ("wrong size", "compiled for bfloat16[7680] bfloat16[4096] -> float32[2], and"),
        ("bad cubin", "cuModuleLoadData failed with CUDA error 200: the image is not a cubin"),
    ],
)
def test_refusals(calls, job, message):
    assert names(calls[job]) == ["end"] and message in calls[job][0]["error"]


X = np.random.default_rng(0).integers(-4, 5, (256, 256)).astype(np.float32)


@pytest.fixture(scope="module")
def staged():
    """CPU kernels, run by the handler for the host of a GPU program."""

    def job(body, *operands, **options):
        operands = [x.copy() for x in operands]
        out = operands[0] if "input_output_aliases" in options else np.full_like(operands[0], -1)
        (kernel,) = trace_kernels(tilax.pallas_call(body, out, **options), *operands)
        payload = cpu.compile_kernel(kernel).payload
        return {"payload": payload, "arrays": [*operands, out], "inputs": len(operands), "on_host": True}

    def multiply(x, y, out):
        out[...] = jnp.dot(x[...], y[...])

    def set_one(x, i, out):
        out[i[0]] = 9.0

    rows, whole = tilax.BlockSpec((32, 256), lambda i: (i, 0)), tilax.BlockSpec((256, 256), lambda i: (0, 0))
    product = job(multiply, X, X.T, grid=8, in_specs=[rows, whole], out_specs=rows)
    row = np.arange(4, dtype=np.float32)
    jobs = {
        "product": product,
        "aliased": job(set_one, row, np.int32([2]), input_output_aliases={0: 0}),
        "fault": job(set_one, row, np.int32([4])),
        "damaged": product | {"payload": product["payload"][:-1]},
        "failed copy": product | {"failing_call": 1},
    }
    return run(jobs)


def test_a_host_kernel_runs_between_copies_on_xla_s_stream(staged):
    calls = staged["product"]
    assert names(calls) == ["to host", "to host", "synchronize", "to device", "synchronize", "end"]
    copies = [call for call in calls if call["call"] in ("to host", "to device")]
    assert {(call["bytes"], call["stream"]) for call in copies} == {(X.nbytes, calls[-1]["stream"])}
    assert calls[-1]["error"] is None
    np.testing.assert_array_equal(calls[-1]["arrays"], [X, X.T, X @ X.T])


def test_an_aliased_result_of_a_host_kernel_starts_as_its_operand(staged):
    assert staged["aliased"][-1]["arrays"][-1].tolist() == [0, 1, 9, 3]


@pytest.mark.parametrize(
    ("job", "message"),
    [("fault", "out[i[0]] = 9.0"), ("damaged", "damaged"), ("failed copy", "cuMemcpyDtoHAsync_v2 failed")],
)
def test_a_host_kernel_that_fails_reports_it_and_copies_nothing_back(staged, job, message):
    assert names(staged[job])[-2:] == ["synchronize", "end"] and "to device" not in names(staged[job])
    assert message in staged[job][-1]["error"]


def test_an_unusable_driver_is_named():
    error = run({"old": {"payload": cuda.payload(90, 0, [], [])}}, driver="11.8")["old"][0]["error"]
    assert "which is for CUDA 11.8" in error and "cuTensorMapEncodeTiled" in error
    assert "Fix: Install a driver for CUDA 12" in error


def test_an_old_gpu_is_refused():
    with pytest.raises(SetupError, match=r"capability 7\.5, is too old"):
        compile_kernel(product(), 75)


def test_missing_triton_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SetupError, match=r"tilax\[cuda\]"):
        compile_kernel(product(), 90)


def test_triton_leaves_nothing_in_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path / "cache"))
    assert compile_kernel(reporting(), 80).payload == compile_kernel(reporting(), 80).payload
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert "TRITON_CACHE_DIR" not in os.environ
