"""The CPU handler, on kernels that are written in C by hand."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

from tilax.errors import SetupError
from tilax.runtime import cpu, host, toolchain

TEMPLATE = """
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include "kernel_abi.h"
#define IN ((const int32_t *)call->buffers[0])
#define OUT ((int32_t *)call->buffers[1])
static int task(tx_call *call, const void *closure, int64_t i, char *arena) {{ {task} return 0; }}
static int run(tx_call *call, char *arena) {{ {main} }}
const tx_kernel_info tx_kernel = {{{abi}, {main_bytes}, {task_bytes}, run}};
"""
LOOP = "return call->parallel(call, task, arena, IN[0], IN[1]);"  # The input is the count and the cost.
HEAVY = 10**9
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module", autouse=True)
def _registered():
    capsule = jax.ffi.pycapsule(ctypes.cast(cpu.handler(), ctypes.CFUNCTYPE(None)))
    jax.ffi.register_ffi_target("handler_under_test", capsule, platform="cpu")


@pytest.fixture
def configure():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name, value: (patch.setenv(name, value), cpu.configure())
    cpu.configure()


def library(task="", main=LOOP, main_bytes=0, task_bytes=0, abi="TX_ABI_VERSION"):
    source = TEMPLATE.format(task=task, main=main, main_bytes=main_bytes, task_bytes=task_bytes, abi=abi)
    return toolchain.build_library(source, ["-O1"])


def launcher(payload, size):
    call = jax.ffi.ffi_call("handler_under_test", jax.ShapeDtypeStruct((size,), np.int32))
    jitted = jax.jit(lambda x: call(x, kernel=payload))
    return lambda *values: np.asarray(jitted(jax.device_put(np.int32(values), jax.devices("cpu")[0])))


def kernel(size, *args, **kwargs):
    return launcher(cpu.payload(library(*args, **kwargs), []), size)


def test_each_iteration_runs_once():
    run = kernel(100_003, "__atomic_fetch_add(&OUT[i], 1, __ATOMIC_RELAXED);", f"memset(OUT, 0, 400012); {LOOP}")
    for count in (-1, 0, 1, 2, 17, 100_003):
        for cost in (0, 5, 3000, HEAVY):
            np.testing.assert_array_equal(run(count, cost), np.arange(100_003) < count)


def test_which_threads_take_part(configure):
    run = kernel(200, "usleep(1000); OUT[i] = (uintptr_t)pthread_self() >> 12;")
    configure("TILAX_NUM_THREADS", "")
    assert len(set(run(200, 1))) == 1
    assert len(set(run(200, HEAVY))) >= min(2, CORES)
    configure("TILAX_NUM_THREADS", "1")
    assert len(set(run(200, HEAVY))) == 1


@pytest.mark.parametrize("value", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_count_is_refused(configure, value):
    with pytest.raises(SetupError, match="TILAX_NUM_THREADS"):
        configure("TILAX_NUM_THREADS", value)


def test_all_threads_treat_subnormals_as_xla_does():
    run = kernel(100, "volatile float tiny = 1e-40f; usleep(200); OUT[i] = tiny * 1e30f != 0;")
    on_cpu = jax.device_put(np.float32(1e-40), jax.devices("cpu")[0])
    assert set(run(100, HEAVY)) == {int(jax.jit(lambda x: x * 1e30)(on_cpu) != 0)}
    assert np.float32(1e-40) * np.float32(1e30) != 0


@pytest.mark.parametrize("task_bytes", [100, 3 << 20, 65 << 20])
def test_arenas_are_aligned_and_private(task_bytes):
    task = f"""
        arena[0] = arena[{task_bytes} - 1] = i;
        usleep(200);
        OUT[i] = (uintptr_t)arena % TX_ARENA_ALIGNMENT == 0 && (uintptr_t)closure % TX_ARENA_ALIGNMENT == 0
                 && arena[0] == i && arena[{task_bytes} - 1] == i && *(const char *)closure == 111;"""
    run = kernel(50, task, f"arena[0] = 111; {LOOP}", main_bytes=1, task_bytes=task_bytes)
    assert run(50, HEAVY).all() and run(50, 1).all()


@pytest.mark.parametrize("which", ["main_bytes", "task_bytes"])
def test_running_out_of_memory_is_an_error(which):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"RESOURCE_EXHAUSTED.*out of memory.*\n.*{2**60} bytes"):
        kernel(1, **{which: 2**60})(4, HEAVY)


def test_the_lowest_iteration_reports_its_fault():
    task = """
        char report[64];
        sprintf(report, "100%%s fault in %d.", (int)i);
        if (i == 5) usleep(20000);
        if (i >= 5) return call->fail(call, report);
        OUT[0] = 0;"""
    run = kernel(1, task)
    for count, cost in [(50, 1), (50, HEAVY), (10**6, 100), (2**31 - 1, HEAVY)]:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"100%s fault in 5\."):
            run(count, cost)
    assert run(5, HEAVY) == 0


def test_a_report_that_is_not_utf8_is_made_so():
    report = r"caf\351 \303\251 \355\240\200 \360\237\230\200 \342\202"
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"caf\? é \?\?\? \U0001f600 \?\?"):
        kernel(1, main=f'return call->fail(call, "{report}");')(0)


def test_lines_are_printed_whole(capfd):
    kernel(1, 'call->print(call, "a %s line and more", 9);')(500, HEAVY)
    assert capfd.readouterr().out == "a %s line\n" * 500


def test_many_python_threads_at_once():
    task = "*(volatile int *)arena = IN[2]; if (i % 16 == 0) usleep(1); OUT[i] = *(int *)arena + *(int *)closure + i;"
    run = kernel(64, task, f"*(int *)arena = IN[2]; {LOOP}", main_bytes=4, task_bytes=4)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda n: run(64, HEAVY, n), range(800)))
    np.testing.assert_array_equal(results, 2 * np.arange(800)[:, None] + np.arange(64))


@pytest.fixture(scope="module")
def fake_xla():
    source = Path(__file__).with_name("fake_xla.c").read_text()
    flags = ["-D_GNU_SOURCE", "-DMOST_LOADED=2", f"-I{jax.ffi.include_dir()}", "-pthread", "-ldl"]
    image = toolchain.build_library(source, flags)
    fake = toolchain.load_library(image)
    fake.tx_cpu_configure(host.system().encode(), 100, 1)
    return fake


@pytest.mark.parametrize("task_bytes", [4, 65 << 20])
@pytest.mark.parametrize("pool", ["busy", "inline", "threads", "absent"])
def test_concurrent_calls_finish_on_any_pool(fake_xla, pool, task_bytes):
    """XLA runs one program at a time on a device, so only a stand-in makes these cases certain."""
    task = """
        if (i == IN[3]) return call->fail(call, "asked to fail");
        *(volatile int *)arena = IN[2];
        if (i % 16 == 0) usleep(1);
        OUT[i] += *(int *)arena + *(int *)closure + i;"""
    payload = cpu.payload(library(task, f"*(int *)arena = IN[2]; {LOOP}", 4, task_bytes), [])

    def call(n):
        given, out = np.int32([64, HEAVY, n, -1 if n % 5 else 30]), np.zeros(64, np.int32)
        kind = ["busy", "inline", "threads", "absent"].index(pool)
        helpers = fake_xla.call_with_pool(kind, payload, len(payload), given.ctypes, out.ctypes)
        assert helpers == (-1 if n % 5 == 0 else 0 if pool == "absent" else 7)
        finished = 30 if helpers < 0 else 64
        np.testing.assert_array_equal(out[:finished], 2 * n + np.arange(finished))

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, range(60)))


def test_idle_kernels_make_room_for_others_while_calls_are_running(fake_xla):
    main = "static int calls; OUT[1] = __atomic_fetch_add(&calls, 1, 0); usleep(IN[0]); OUT[0] = {}; return 0;"
    payloads = [cpu.payload(library(main=main.format(n)), []) for n in range(4)]

    def call(n, microseconds=0):
        given, out = np.int32([microseconds]), np.full(2, -1, np.int32)
        assert fake_xla.call_with_pool(0, payloads[n], len(payloads[n]), given.ctypes, out.ctypes) == 0
        assert out[0] == n
        return out[1]

    # A count starts again once its library has been unloaded.
    assert [call(n) for n in (0, 1, 0, 2, 0, 1)] == [0, 0, 1, 0, 2, 0]
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda n: call(n % 4, 1000 * (n % 5 == 0)), range(300)))


@linux_only
def test_kernels_are_told_apart_and_loaded_once():
    def counter(start):
        return cpu.payload(library(main=f"static int calls = {start}; OUT[0] = calls++; return 0;"), [])

    launcher(counter(0), 1)(0)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert [launcher(counter(start), 1)(0)[0] for start in (10, 20, 10, 30, 20)] == [10, 20, 11, 30, 21]
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda code: cpu.payload(code, ["av"]), "built for av, which this machine lacks"),
        (lambda code: cpu.payload(code, [])[:-1], "damaged"),
        (lambda code: cpu.payload(code, [])[:-1] + b"\xff", "damaged"),
        (lambda code: cpu.payload(code, []).replace(b"CPU\x01", b"CPU\x63", 1), "another version"),
        (lambda code: cpu.payload(library(abi=0), []), "another version"),
        (lambda code: b"TILAX", "not a kernel for a CPU"),
        (lambda code: cpu.payload(b"not a library", []), "cannot load"),
    ],
)
def test_a_bad_payload_is_an_error(make, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        launcher(make(library(main="return 0; /* Never loaded whole. */")), 1)(0)


def test_a_payload_from_another_system_is_refused(monkeypatch):
    code = library()
    with monkeypatch.context() as patch:
        patch.setattr(host, "system", lambda: "plan9-mips")
        foreign = cpu.payload(code, [])
    with pytest.raises(jax.errors.JaxRuntimeError, match="built for plan9-mips"):
        launcher(foreign, 1)(0, 0)


FRESH_PROCESS = """
import ctypes, pathlib, sys, jax, numpy as np
from tilax.runtime import cpu
jax.ffi.register_ffi_target("t", jax.ffi.pycapsule(ctypes.cast(cpu.handler(), ctypes.CFUNCTYPE(None))), platform="cpu")
call = jax.ffi.ffi_call("t", jax.ShapeDtypeStruct((2**21,), np.int32))
out = call(np.int32([0]), kernel=pathlib.Path(sys.argv[1]).read_bytes()).block_until_ready()
for line in open("/proc/self/smaps"):
    if "-" in line.split()[0]:
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
    elif line.startswith("VmFlags") and start <= out.unsafe_buffer_pointer() + 2**22 < end:
        print(np.asarray(out)[0], "hg" in line.split())
"""


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no transparent huge pages")
@pytest.mark.parametrize("setting", ["", "0"])
def test_a_new_process_runs_a_payload_and_asks_for_huge_pages(tmp_path, setting):
    (tmp_path / "payload").write_bytes(cpu.payload(library(main="OUT[0] = 42; return 0;"), []))
    environment = os.environ | {"TILAX_HUGE_PAGES": setting, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", FRESH_PROCESS, tmp_path / "payload"]
    assert subprocess.check_output(command, env=environment, text=True) == f"42 {setting != '0'}\n"
