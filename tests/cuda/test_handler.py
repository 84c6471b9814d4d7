"""The FFI handler, against a mock of the driver."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton

import tilax
from tilax.backends import cpu
from tilax.backends.cuda import compile_kernel
from tilax.backends.cuda.backend import build
from tilax.call import trace_kernels
from tilax.errors import SetupError
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, Window, lane, ops
from tilax.ir.dtypes import BFLOAT16, FLOAT32, INT32
from tilax.runtime import cuda, cuda_log
from tilax.runtime.toolchain import build_library

HERE = Path(__file__).parent


def run(folder, jobs, *flags):
    """The driver calls that each job made, by the job's name. The last one holds the handler's error."""
    headers = [jax.ffi.include_dir(), Path(triton.__file__).parent / "backends/nvidia/include"]
    flags = [*flags, "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in headers)]
    mock = folder / "mock.so"
    mock.write_bytes(build_library((HERE / "mock_driver.c").read_text(), flags))
    output = subprocess.run(
        [sys.executable, HERE / "call_handler.py", mock],
        input=pickle.dumps(list(jobs.values())),
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout.decode()
    calls = [[]]
    for line in output.splitlines():
        calls[-1].append(json.loads(line) if line.startswith("{") else {"call": "print", "text": line})
        if calls[-1][-1]["call"] == "end":
            calls.append([])
    return dict(zip(jobs, calls, strict=False))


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


def parameter_bytes(ptx):
    declarations = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1].split(",")
    return [128 if "[128]" in text else int(re.search(r"\.[ub](\d+)", text)[1]) // 8 for text in declarations]


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    payload = compile_kernel(product(), 90).payload
    job = {"payload": payload, "buffers": (2, 1), "sizes": parameter_bytes(build(product(), 90).binaries[0].ptx)}
    log = np.zeros(cuda_log.RECORDS + 2, np.uint64)
    log[[cuda_log.USED, cuda_log.FAULTS, cuda_log.FAULT, cuda_log.FAULT + 1, -1]] = 2, 1, 1, 7, 7
    stepped = cuda.Function("f", b"\x7fELF", 5, 32, 0, (cuda.Counter(1), cuda.Pointer(0)))
    jobs = {
        "first": job,
        "again": job,
        "another context": job | {"stream": 2},
        "another GPU": job | {"stream": 3, "capability": 80},
        "cut short": job | {"payload": payload[:-1]},
        "another version": job | {"payload": payload[:8] + b"\x63" + payload[9:]},
        "wrong buffers": job | {"buffers": (1, 1)},
        # The mock's buffers are scalars with no type.
        "signed": job | {"payload": cuda.with_signature(payload, "other[1] other[1] -> other[1] ")},
        "wrong type": job | {"payload": cuda.with_signature(payload, "other[1] int8[1] -> other[1] ")},
        "wrong size": job | {"payload": cuda.with_signature(payload, "other[1] other[1] -> other[2] ")},
        "bad cubin": {
            "payload": cuda.payload(90, 0, [cuda.Function("f", b"junk", 1, 32, 0, ())], []),
            "buffers": (0, 0),
        },
        "steps": {
            "payload": cuda.payload(80, 1, [stepped], [(0, (9, 4)), (0, (9, -5))]),
            "buffers": (0, 1),
            "sizes": [8] * 4,
            "capability": 86,
        },
        "reports": {
            "payload": compile_kernel(reporting(), 90, checks=True).payload,
            "buffers": (1, 1),
            "log": log.tobytes(),
        },
    }
    return run(tmp_path_factory.mktemp("driver"), jobs)


def names(calls):
    return [call["call"] for call in calls]


def test_arguments_match_the_ptx_signature(calls):
    *_, launch, end = calls["first"]
    binary = build(product(), 90).binaries[0]
    assert end["error"] is None
    assert f".entry {launch['name']}(" in binary.ptx and f".reqntid {launch['threads']}" in binary.ptx
    assert (launch["programs"], launch["stream"]) == (3, 1)
    stack = [3, 40, 64, 40 * 64, 64, 1]
    x, y, out, scratch = [4096, *stack], [8192, 64, 64, 64, 1], [12288, *stack], [0, 0]
    assert launch["words"] in ([*x, *y, *out, *scratch], [*y, *x, *out, *scratch])


def test_tensor_maps_describe_the_operands(calls):
    maps = sorted(call["axes"] for call in calls["first"] if call["call"] == "map")
    assert maps == [[[64, 2], [40, 128], [3, 5120]], [[64, 2], [64, 128]], [[64, 4], [40, 256], [3, 10240]]]


def test_a_kernel_is_loaded_once_for_each_context_and_never_waited_for(calls):
    assert names(calls["again"]) == ["map", "map", "map", "launch", "end"]
    assert names(calls["first"]) == names(calls["another context"]) == ["load", *names(calls["again"])]


def test_a_signature_that_fits_changes_nothing(calls):
    assert calls["signed"] == calls["again"]


def test_lowering_signs_a_payload_with_its_buffers():
    x = np.zeros((4, 8), np.float16)
    call = tilax.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[0] > 0), x[0] > 0)
    assert 'float16[32] -> bool[8] "' in tilax.lower_as_mlir(call, x, platforms=["cuda"])


def test_steps_pass_their_counters(calls):
    assert [call["words"] for call in calls["steps"] if call["call"] == "launch"] == [[4, 4096, 0, 0], [-5, 4096, 0, 0]]


def test_reports_are_read_after_a_synchronisation(calls):
    assert names(calls["reports"]) == ["load", "clear", "launch", "synchronize", "print", "end"]
    assert calls["reports"][-2]["text"] == "x is 7"
    assert calls["reports"][-1]["error"].endswith("Too large.\nCause: it is 7")


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("another GPU", "compiled for compute capability 9.0, and this GPU has 8.0"),
        ("cut short", "damaged"),
        ("another version", "another version"),
        ("wrong buffers", "damaged"),
        ("wrong type", "for other[1] int8[1] -> other[1], and the call has other[1] other[1] -> other[1]."),
        ("wrong size", "compiled for other[1] other[1] -> other[2], and"),
        ("bad cubin", "cuModuleLoadData failed with CUDA error 200: mock failure"),
    ],
)
def test_refusals(calls, job, message):
    assert names(calls[job]) == ["end"] and message in calls[job][0]["error"]


X = np.random.default_rng(0).integers(-4, 5, (256, 256)).astype(np.float32)


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """CPU kernels, run by the handler for the host of a GPU program."""

    def job(body, *operands, **options):
        operands = [x.copy() for x in operands]
        out = operands[0] if "input_output_aliases" in options else np.full_like(operands[0], -1)
        (kernel,) = trace_kernels(tilax.pallas_call(body, out, **options), *operands)
        return {"payload": cpu.compile_kernel(kernel).payload, "arrays": [*operands, out], "inputs": len(operands)}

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
        "failed copy": product | {"failing_copy": 2},
    }
    return run(tmp_path_factory.mktemp("driver"), jobs)


def test_a_host_kernel_runs_between_copies_on_xla_s_stream(staged):
    calls = staged["product"]
    assert names(calls) == ["to host", "to host", "synchronize", "to device", "synchronize", "end"]
    assert {(call["bytes"], call["stream"]) for call in calls if "bytes" in call} == {(X.nbytes, 7)}
    assert calls[-1]["error"] is None
    np.testing.assert_array_equal(calls[-1]["arrays"], [X, X.T, X @ X.T])


def test_an_aliased_result_of_a_host_kernel_starts_as_its_operand(staged):
    assert staged["aliased"][-1]["arrays"][-1] == [0, 1, 9, 3]


@pytest.mark.parametrize(
    ("job", "message"),
    [("fault", "out[i[0]] = 9.0"), ("damaged", "damaged"), ("failed copy", "cuMemcpyDtoHAsync_v2 failed")],
)
def test_a_host_kernel_that_fails_reports_it_and_copies_nothing_back(staged, job, message):
    assert names(staged[job])[-2:] == ["synchronize", "end"] and "to device" not in names(staged[job])
    assert message in staged[job][-1]["error"]


def test_an_unusable_driver_is_named(tmp_path):
    job = {"payload": cuda.payload(90, 0, [], []), "buffers": (0, 0)}
    error = run(tmp_path, {"old": job}, "-DOLD_DRIVER")["old"][0]["error"]
    assert "cuTensorMapEncodeTiled" in error and "Fix: Install a driver" in error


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
