"""Finding and running a C compiler, and reading the CPU's features."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from threading import current_thread

import pytest

from tilax.errors import InternalError, SetupError
from tilax.runtime import cpu, host, toolchain


@pytest.fixture(autouse=True)
def _clean(tmp_path, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)


def answer(n):
    source = f"#include <math.h>\nint answer(double x) {{ return {n} + cbrt(x); }}"
    return toolchain.load_library(toolchain.build_library(source, ["-O1"])).answer(ctypes.c_double(0))


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_libraries_are_told_apart():
    assert [answer(1), answer(2), answer(1)] == [1, 2, 1]


def test_loading_without_memory_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert [answer(3), answer(4)] == [3, 4]
    with pytest.raises(SetupError, match="cannot load"):
        toolchain.load_library(b"not a library")


def test_a_warm_hit_starts_no_process(monkeypatch):
    answer(5)
    monkeypatch.delattr(subprocess, "Popen")
    assert answer(5) == 5


def test_the_key_holds_the_source_flags_compiler_and_cpu(tmp_path, monkeypatch):
    log = tmp_path / "log"
    wrapper = f'echo >> {shlex.quote(str(log))}; exec {shlex.join(toolchain.find_compilers()[0])} "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "odd name" / "cc", wrapper))

    def compilations(source="int x;", flags=()):
        toolchain.build_library(source, flags)
        return len(log.read_text())

    assert [compilations(), compilations(), compilations("int y;"), compilations(flags=["-O2"])] == [1, 1, 2, 3]
    script(tmp_path / "odd name" / "cc", f"# A new release.\n{wrapper}")
    assert compilations() == 4
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset({"other"}))
    assert [compilations(), compilations()] == [5, 5]


def test_cc_may_hold_arguments(monkeypatch):
    monkeypatch.setenv("CC", shlex.join([*toolchain.find_compilers()[0], "-DSEVEN=7"]))
    assert answer("SEVEN") == 7


@pytest.mark.parametrize("name", ["undeclared", "undeclared()"])
def test_bad_generated_code_is_an_internal_error(name):
    with pytest.raises(InternalError, match=r"(?s)rejected generated code.*undeclared"):
        answer(name)


def test_units_are_compiled_with_their_own_flags_and_linked():
    caller = toolchain.Unit("int part(void); int answer(void) { return N + part(); }", ["-DN=40"])
    part = toolchain.Unit("int part(void) { return N; }", ["-DN=2"])
    assert toolchain.load_library(toolchain.build_units([caller, part])).answer() == 42
    with pytest.raises(InternalError, match=r"(?s)rejected generated code.*tilax1\.c"):
        toolchain.build_units([caller, part._replace(flags=[])])


def test_the_handler_is_built_once_though_another_thread_began(monkeypatch):
    builds = []
    build = toolchain.handler_library
    monkeypatch.setattr(toolchain, "handler_library", lambda name: builds.append(current_thread()) or build(name))
    monkeypatch.setattr(toolchain, "build_handler", functools.cache(toolchain.build_handler.__wrapped__))
    monkeypatch.setattr(cpu, "_HEAD_START_SECONDS", 0.05)
    cpu.start_building_handler.__wrapped__()
    assert cpu.instantiator()
    assert [thread.name for thread in builds] == ["tilax-handler"]


def test_no_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(SetupError, match=r"(?s)needs a C compiler.*apt install gcc.*tilax\[zig\]"):
        answer(0)


@pytest.mark.parametrize("setting", ["no-such-compiler", "cc 'unclosed"])
def test_a_wrong_cc_is_not_passed_over(monkeypatch, setting):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(SetupError, match=f"CC is .{setting}"):
        answer(0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("echo no developer tools; exit 1", "no developer tools"),
        ("exit 0", "made no library"),
        ("echo No space left on device; exit 1", "TMPDIR"),
    ],
)
def test_a_broken_compiler_is_a_setup_error(tmp_path, monkeypatch, body, message):
    monkeypatch.setenv("CC", script(tmp_path / "cc", body))
    with pytest.raises(SetupError, match=message):
        answer(0)


def test_no_temporary_folder_is_a_setup_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(SetupError, match="TMPDIR"):
        answer(0)


@pytest.mark.parametrize("has_broken_cc", [False, True])
def test_zig_stands_in_for_cc(tmp_path, monkeypatch, has_broken_cc):
    pytest.importorskip("ziglang")
    if has_broken_cc:
        script(tmp_path / "cc", "exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("gcc") is None
    assert answer(8) == 8
    assert toolchain.build_handler.__wrapped__("cpu_handler.c").tx_cpu_handler


def test_the_handler_compiles_without_warnings(monkeypatch):
    strict = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-strict-prototypes", "-Werror"]
    monkeypatch.setenv("CC", shlex.join([*toolchain.find_compilers()[0], *strict]))
    assert toolchain.build_handler.__wrapped__("cpu_handler.c").tx_cpu_handler


def test_features_are_those_of_every_core():
    assert host.parse_cpuinfo("flags\t: sse2 avx2\nvmx flags\t: ept\n\nflags\t: avx2 sse2 avx512f\n") == {
        "sse2",
        "avx2",
    }
    assert host.parse_cpuinfo("processor\t: 0\nFeatures\t: fp asimd asimddp\n") == {"fp", "asimd", "asimddp"}
    assert host.parse_cpuinfo("") == set()
    assert host.cpu_features() & {"sse2", "asimd"}
