"""The commands that look at this machine's set-up: `tilax doctor` and `tilax cache`."""

import argparse
import platform
import shlex
import textwrap
from collections.abc import Callable
from importlib import metadata
from typing import Any

import jax
import numpy as np

from tilax.backends.cpu.isa import native
from tilax.call.pallas_call import pallas_call
from tilax.errors import SetupError, TilaxError
from tilax.launch.handlers import local_gpus
from tilax.launch.options import Options
from tilax.runtime import cache, cuda, host, settings, toolchain


def run(arguments: argparse.Namespace) -> int:
    """Show what Tilax finds on this machine, and whether it works."""
    parts: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "Compiler": lambda: ", then ".join(map(shlex.join, toolchain.find_compilers())),
        "CPU": _cpu,
        "GPU": _gpu,
        "Cache": _cache,
        "Kernel": _kernel,
    }
    failed = False
    for name, describe in parts.items():
        try:
            text = describe()
        except (TilaxError, RuntimeError) as error:
            text, failed = f"FAILED: {error}", True
        print(f"{name:10}{textwrap.indent(text, ' ' * 10).lstrip()}", flush=True)
    return int(failed)


def show_or_clear_cache(arguments: argparse.Namespace) -> int:
    """Show or clear the disk cache of compiled kernels."""
    print(_cache(clear=arguments.action == "clear"))
    return 0


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _versions() -> str:
    packages = [f"{name} {_version(name) or 'absent'}" for name in ("tilax", "jax", "jaxlib", "triton")]
    return ", ".join([f"Python {platform.python_version()}", *packages])


def _cpu() -> str:
    isa = native()
    return f"{host.system()}, {host.usable_cpus()} usable cores, code for {isa.name} ({' '.join(isa.features)})"


def _gpu() -> str:
    if not (devices := local_gpus()):
        return "JAX finds no NVIDIA GPU. To use one, install JAX's CUDA build and the extra tilax[cuda]."
    if _version("triton") is None:
        raise SetupError("JAX has a GPU, but Triton is not installed.", fix="Install the extra tilax[cuda].")
    kinds = ", ".join(f"{device.device_kind} (compute capability {device.compute_capability})" for device in devices)
    text = f"{kinds}, with a driver for CUDA {cuda.driver_version()}"
    if len({device.compute_capability for device in devices}) > 1:
        text += "\nThese differ, and a program runs on one kind. Choose it with CUDA_VISIBLE_DEVICES."
    return text


def _cache(*, clear: bool = False) -> str:
    try:
        entries = cache.entries()
        for path in entries if clear else ():
            path.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(
            f"The cache in {cache.directory()} cannot be used.",
            cause=f"{error.strerror or error}.",
            fix="Set TILAX_CACHE_DIR to a folder of your own.",
        ) from None
    held = f"{len(entries)} entries, {sum(entries.values()) / 2**20:.1f} MiB"
    state = f"removed {held}" if clear else f"{held} of at most {settings.cache_bytes() // 2**20}"
    return f"{cache.directory()}: {state}"


def _kernel() -> str:
    def double(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = 2 * x_ref[...]

    x = np.arange(256, dtype=np.float32)
    doubled = np.asarray(pallas_call(double, x)(x))  # `array_equal` would swallow an error of the run.
    if not np.array_equal(doubled, 2 * x):
        raise SetupError("A kernel that doubles an array gave a wrong result.", fix="Try another C compiler in CC.")
    backend = chosen if isinstance(chosen := Options.resolve().backend, str) else "checker"
    return f"gives the right result on {jax.default_backend()} ({backend})"
