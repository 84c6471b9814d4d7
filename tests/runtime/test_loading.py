"""Which buffers a compiled kernel accepts, and when its code comes and goes."""

import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import serialize_executable

import tilax as pl
from tilax.backends import cpu
from tilax.launch.handlers import configure_cpu
from tilax.launch.primitive import trace_kernels
from tilax.runtime import toolchain
from tilax.runtime.cpu import payload
from tilax.runtime.signature import named_types, signature

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)

X = np.arange(48, dtype=np.float32)


def scaled(factor):
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(factor * x_ref[...]), X)


def run(code, operands, results):
    configure_cpu()
    return jax.block_until_ready(jax.ffi.ffi_call("tilax_cpu", results)(*operands, kernel=code))


@pytest.mark.parametrize(
    ("operands", "results", "found"),
    [
        ([X[:47]], [X], "float32[47] -> float32[48]"),
        ([X.view(np.int32)], [X], "int32[48] -> float32[48]"),
        ([X], [X.astype(np.float16)], "float32[48] -> float16[48]"),
        ([X], [np.tile(X, (10, 1))], "float32[48] -> float32[480]"),
        ([], [X, X], "-> float32[48] float32[48]"),
        ([X, X[0]], [X], "float32[48] float32[1] -> float32[48]"),
    ],
)
def test_other_buffers_are_refused(backend, operands, results, found):
    code = cpu.compile_kernel(*trace_kernels(scaled(2), X)).payload
    message = f"compiled for float32[48] -> float32[48], and the call has {found}."
    with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape(message)):
        run(code, operands, results)
    np.testing.assert_array_equal(run(code, [X], X), 2 * X)


def xla_has(name):
    try:
        jax.device_put(np.ones(2, getattr(ml_dtypes, name)))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def test_a_type_is_passed_if_xla_has_it_and_else_refused(backend):
    """The handler has no name for these. JAX 0.12.1 has float8_e5m3fnu, and 0.10.2 float6, ahead of their XLA."""
    for name in {name for name in dir(jax.numpy) if re.fullmatch(r"float[468]_\w+", name)} - named_types():
        narrow, wide = np.ones(4, getattr(ml_dtypes, name)), np.ones(4, np.float32)
        for x, out in (narrow, wide), (wide, narrow):
            call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...].astype(out_ref.dtype)), out)
            if xla_has(name):
                np.testing.assert_array_equal(np.asarray(call(x)).astype(np.float32), wide)
                continue
            with pytest.raises(pl.UnsupportedError, match=f"(?s)_ref has dtype {name}, which XLA.*test_loading.py"):
                call(x)


def test_the_handler_knows_every_type_by_its_name(backend):
    small = [name for name in dir(jax.numpy) if re.fullmatch(r"bfloat16|float[48]_\w+|u?int[24]", name)]
    small = list(filter(xla_has, small))  # The others never reach a handler.
    names = [
        *small,
        "bool",
        "float16",
        "float32",
        "float64",
        *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
    ]
    operands = [np.ones((n, 2), getattr(ml_dtypes, name, name)) for n, name in enumerate(names)]
    source = f"""
        #include "kernel_abi.h"
        static int run(tx_call *call, char *arena) {{ return *(int32_t *)call->buffers[{len(names)}] = 7, 0; }}
        const tx_kernel_info tx_kernel = {{TX_ABI_VERSION, 0, 0, run}};
        const char tx_signature[] = "{signature(operands, [np.int32(0)])}";"""
    with jax.enable_x64(True):
        assert run(payload(toolchain.build_library(source), []), operands, np.int32(0)) == 7


def loaded():
    """The files of the kernels that are mapped."""
    gc.collect()
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "tilax-kernel" in line}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kernel_is_unloaded_with_the_last_executable_that_holds_it(backend):
    before, call = loaded(), scaled(41)
    first, second = (jax.jit(lambda x, n=n: call(x) + n) for n in (1, 2))
    np.testing.assert_array_equal([first(X), second(X)], [41 * X + 1, 41 * X + 2])
    (kernel,) = loaded() - before
    del first
    assert kernel in loaded()
    np.testing.assert_array_equal(second(X), 41 * X + 2)
    del second
    assert kernel not in loaded()
    np.testing.assert_array_equal(call(X), 41 * X)


LOAD = """
import pickle, sys
import jax, numpy as np
from jax._src import xla_bridge
from jax.experimental.serialize_executable import deserialize_and_load
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
import tilax
assert not started and not xla_bridge.backends_are_initialized()
program = deserialize_and_load(*pickle.load(sys.stdin.buffer), execution_devices=jax.devices()[:1])
print(program(np.ones(48, np.float32)).sum())
"""


def test_a_serialised_executable_loads_where_nothing_was_lowered(backend, tmp_path):
    stored = pickle.dumps(serialize_executable.serialize(jax.jit(scaled(2)).lower(X).compile()))
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "TILAX_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", LOAD], input=stored, env=environment) == b"96.0\n"


def test_a_fault_in_a_file_whose_name_is_not_utf8(backend):
    names = {}
    source = "def kernel(at_ref, x_ref, out_ref):\n    out_ref[...] = x_ref[at_ref[0]]"
    exec(compile(source, os.fsdecode(b"/caf\xe9/pick.py"), "exec"), names)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)out of bounds.*/caf.+/pick.py:2"):
        jax.block_until_ready(pl.pallas_call(names["kernel"], X[0])(np.int32([48]), X))


def test_a_fault_outside_jit_has_one_type_whatever_ran_before(backend):
    pick = pl.pallas_call(lambda at_ref, x_ref, out_ref: out_ref.set(x_ref[at_ref[0]]), X[0])
    inside, outside, x = jax.block_until_ready(jax.device_put((np.int32([3]), np.int32([48]), X)))
    assert pick(inside, x) == pick(inside, x) == 3
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of bounds"):
        jax.block_until_ready(pick(outside, x))
