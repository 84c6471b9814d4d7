"""What this machine's CPU can do."""

import ctypes
import os
import platform
import sys
from functools import cache
from pathlib import Path

# Linux's name for each feature, and the `hw.optional` key under which macOS reports it.
_MACOS_KEYS = {
    **{name: name for name in ("sse2", "sse4_1", "sse4_2", "f16c", "fma", "bmi1", "bmi2")},
    **{name: name for name in ("avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl", "avx512vbmi")},
    "avx": "avx1_0",
    "avx2": "avx2_0",
    "fp": "floatingpoint",
    "asimd": "neon",
    "asimdhp": "arm.FEAT_FP16",
    "asimddp": "arm.FEAT_DotProd",
    "atomics": "arm.FEAT_LSE",
    "bf16": "arm.FEAT_BF16",
    "i8mm": "arm.FEAT_I8MM",
}


def architecture() -> str:
    """Such as "x86_64" or "aarch64"."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def system() -> str:
    """Where a library that is built here can be loaded, such as "linux-x86_64"."""
    return f"{sys.platform}-{architecture()}"


def usable_cpus() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def cpu_features() -> frozenset[str]:
    """The CPU's features, named as in Linux's /proc/cpuinfo. Without that file, those that every such CPU has."""
    baseline = frozenset({"x86_64": {"sse", "sse2"}, "aarch64": {"fp", "asimd"}}.get(architecture(), ()))
    if sys.platform == "darwin":
        return baseline | {name for name, key in _MACOS_KEYS.items() if _sysctl(f"hw.optional.{key}")}
    try:
        return baseline | parse_cpuinfo(Path("/proc/cpuinfo").read_text(errors="replace"))
    except OSError:
        return baseline


def parse_cpuinfo(text: str) -> frozenset[str]:
    """The features that all cores share, since a thread may move to any of them."""
    fields = (line.partition(":") for line in text.splitlines())
    cores = [frozenset(value.split()) for name, _, value in fields if name.strip() in ("flags", "Features")]
    return frozenset.intersection(*cores) if cores else frozenset()


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
