"""Tilax's own build, with GCC, Clang and Zig, for each set of features that an Arm processor may have."""

import importlib.util
import itertools
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.standalone import ARM_CLANG, ARM_GCC, DRIVER, QEMU, Machine, build, needs

from tilax.backends import cpu
from tilax.backends.cpu.isa import ISAS
from tilax.ir import Window, dtypes
from tilax.runtime import toolchain

NEON = ISAS["neon"]
FEATURE_SETS = [
    features for n in range(len(NEON.extensions) + 1) for features in itertools.combinations(NEON.extensions, n)
]
# QEMU's oldest core with these features, on which any later instruction traps.
OLDEST_CORES = {(): "cortex-a53", ("asimddp",): "cortex-a76"}
MACH_O = b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"  # For 64-bit Arm.

needs_zig = pytest.mark.skipif(importlib.util.find_spec("ziglang") is None, reason="needs the extra `zig`")
LINUX_COMPILERS = {"gcc": needs(*ARM_GCC), "clang": needs("clang"), "zig": needs_zig}


@pytest.fixture
def use_compiler(monkeypatch):
    def use(name, system="linux-gnu"):
        monkeypatch.delenv("CC", raising=False)
        zig = (*toolchain.find_compilers()[-1], "-target", f"aarch64-{system}")
        monkeypatch.setenv("CC", shlex.join({"gcc": ARM_GCC, "clang": ARM_CLANG, "zig": zig}[name]))

    return use


def link(library, program, *sources):
    """GCC's linker fails if the library needs a symbol that the C library lacks, as one from a compiler's runtime."""
    shared = program.with_suffix(".so")
    shared.write_bytes(library)
    subprocess.run(
        [*ARM_GCC, *sources, "-Wl,--no-as-needed,--no-allow-shlib-undefined", shared, "-o", program], check=True
    )


class LibraryMachine(Machine):
    """Builds a kernel into a library as Tilax does, and then runs that."""

    def build(self, source, program):
        link(toolchain.build_library(source, [*cpu.FLAGS, *self.isa.flags]), program, *DRIVER)


def emulator(features):
    libc = subprocess.run([*ARM_GCC, "-print-file-name=libc.so.6"], capture_output=True, text=True, check=True).stdout
    return QEMU, "-L", Path(libc.strip()).resolve().parents[1], "-cpu", OLDEST_CORES.get(features, "max")


def kernel_and_inputs():
    """Each kind of dot, and what compilers like to leave to their runtimes: half floats, division and atomics."""
    rng = np.random.default_rng(0)
    types = np.float32, ml_dtypes.bfloat16, np.float16, np.int8, np.uint8, np.int64
    inputs = [rng.integers(1, 9, (8, 8)).astype(dtype) for dtype in types]

    def body(b, singles, *others):
        *factors, wide = map(b.load, (singles, *others))
        results = {x.dtype: b.dot(x, x, dtypes.FLOAT32 if dtypes.is_float(x.dtype) else dtypes.INT32) for x in factors}
        table = b.allocate("table", wide.shape, wide.dtype)
        b.store(table, None, wide)
        b.atomic("add", table, Window.whole(wide.shape), wide)
        results["quotients"] = b.apply("div", b.load(table), b.transpose(wide, (1, 0)))
        results["roots"] = b.convert(b.apply("sqrt", factors[0]), dtypes.FLOAT16)
        return results

    return build(body, inputs), inputs


def linux_builds():
    for (compiler, is_present), features in itertools.product(LINUX_COMPILERS.items(), FEATURE_SETS):
        is_quick = features == NEON.extensions and compiler != "gcc"  # The other tests here use GCC.
        marks = [is_present] + [pytest.mark.slow] * (not is_quick)
        yield pytest.param(compiler, features, marks=marks, id="-".join([compiler, *features]))


@needs(*ARM_GCC, QEMU)
@pytest.mark.parametrize(("compiler", "features"), list(linux_builds()))
def test_a_kernel_runs_on_the_oldest_core_with_its_features(use_compiler, compiler, features):
    use_compiler(compiler)
    LibraryMachine(NEON.extended(frozenset(features)), emulator=emulator(features)).agrees(*kernel_and_inputs())


@needs_zig
@pytest.mark.slow
@pytest.mark.parametrize("features", FEATURE_SETS, ids="-".join)
def test_zig_builds_a_kernel_for_apple_silicon(use_compiler, features):
    """Apple's format allows no symbol that the system lacks, so a library that links also loads."""
    use_compiler("zig", "macos")
    isa = NEON.extended(frozenset(features))
    source = cpu.prelude(isa) + cpu.generate(kernel_and_inputs()[0], isa)
    assert toolchain.build_library(source, [*cpu.FLAGS, *isa.flags]).startswith(MACH_O)


@needs_zig
def test_zig_builds_the_handler_for_apple_silicon(use_compiler):
    use_compiler("zig", "macos")
    assert toolchain.handler_library("cpu_handler.c").startswith(MACH_O)


@needs(*ARM_GCC, QEMU)
@pytest.mark.slow
@pytest.mark.parametrize("handler", ["cpu", "cuda"])
@pytest.mark.parametrize("compiler", [pytest.param(name, marks=mark) for name, mark in LINUX_COMPILERS.items()])
def test_a_handler_loads_on_the_oldest_core(use_compiler, tmp_path, compiler, handler):
    use_compiler(compiler)
    main, program = tmp_path / "main.c", tmp_path / "main"
    main.write_text("int main(void) { return 0; }")
    link(toolchain.handler_library(f"{handler}_handler.c"), program, main)
    subprocess.run([*emulator(()), "-E", "LD_BIND_NOW=1", program], check=True)


@pytest.mark.parametrize(
    ("compiler", "flag"),
    [
        (("/opt/zig", "cc"), "-mcpu=baseline+v8_2a+dotprod"),
        ((sys.executable, "-m", "ziglang", "cc"), "-mcpu=baseline+v8_2a+dotprod"),
        (("/usr/bin/zig-cc",), "-mcpu=baseline+v8_2a+dotprod"),
        (("/home/zig/gcc", "-I/opt/zig"), "-march=armv8.2-a+dotprod"),
        (("/usr/bin/zigzag-gcc",), "-march=armv8.2-a+dotprod"),
    ],
)
def test_only_zig_gets_its_own_spelling(compiler, flag):
    assert toolchain.spelled_for(compiler, ["-O2", *NEON.extended(frozenset({"asimddp"})).flags]) == ["-O2", flag]
