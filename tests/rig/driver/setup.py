"""Building the mock libraries, and the environment in which a process finds them in the place of NVIDIA's."""

import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

DRIVER = "13.0"

_HERE = Path(__file__).resolve().parent
# On the import path, the plugin would cost every process a second, and print a traceback about cuDNN.
_PLUGIN_FOLDER = Path(sys.prefix, "rig-plugin")
_PLUGIN_PACKAGES = ("jax-cuda13-plugin", "jax-cuda13-pjrt")
_MOST_DEVICES = 8
_XLA_FLAGS = (
    "--xla_gpu_enable_command_buffer=-CONDITIONAL,-WHILE",  # The mock's graphs have no conditional nodes.
    "--xla_gpu_autotune_level=0",
    f"--xla_gpu_gemm_rewrite_size_threshold={2**62}",  # Products become plain loops, as there is no cuBLAS.
)

# These succeed and do nothing. Streams are synchronous, all devices share one address space, and handles are never
# freed. Any other function that the C files lack is refused.
_HARMLESS = """
    cuInit cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxSetFlags_v2 cuCtxEnablePeerAccess
    cuEventQuery cuEventSynchronize cuEventDestroy_v2 cuStreamWaitEvent cuStreamDestroy_v2
    cuFuncSetCacheConfig cuModuleUnload cuGraphDestroy cuGraphExecDestroy
    cuMemRelease cuMemSetAccess cuMemAddressFree cuMemHostRegister_v2 cuMemHostUnregister
""".split()  # noqa: SIM905


def has_plugin():
    found = metadata.distributions(name=_PLUGIN_PACKAGES[0], path=[str(_PLUGIN_FOLDER), *sys.path])
    return getattr(next(iter(found), None), "version", None) == metadata.version("jaxlib")


def install_plugin():
    packages = [f"{name}=={metadata.version('jaxlib')}" for name in _PLUGIN_PACKAGES]
    options = ["--quiet", "--no-deps", "--upgrade", "--target", _PLUGIN_FOLDER]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)


def environment(capabilities=(90,), driver=DRIVER):
    """This process's environment, with a GPU for each of `capabilities` and a driver for that version of CUDA."""
    version = re.fullmatch(r"(\d+)\.(\d+)", driver)
    if not version:
        raise ValueError(f"a driver's version looks like 12.8, not {driver!r}")
    if not 1 <= len(capabilities) <= _MOST_DEVICES:
        raise ValueError(f"there can be 1 to {_MOST_DEVICES} devices")
    # Before CUDA 12, there was no such function.
    built = _build(["-DcuTensorMapEncodeTiled=absent"] if int(version[1]) < 12 else [])

    def before(name, *entries, separator=os.pathsep):
        return separator.join(filter(None, [*map(str, entries), os.environ.get(name)]))

    return os.environ | {
        "RIG_CAPABILITIES": ",".join(map(str, capabilities)),
        "RIG_DRIVER_VERSION": str(1000 * int(version[1]) + 10 * int(version[2])),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", built),
        "PYTHONPATH": before("PYTHONPATH", _HERE / "site", _HERE.parents[1], _PLUGIN_FOLDER),
        "XLA_FLAGS": before("XLA_FLAGS", f"--xla_gpu_cuda_data_dir={built}", *_XLA_FLAGS, separator=" "),
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        # An allocation for each array, so that the emulator sees an access past its end. JAX 0.10 pools them anyway.
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    }


def _build(flags):
    """A folder that holds the libraries, and what XLA needs of a CUDA toolkit. Triton's wheel supplies the latter."""
    toolkit = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia"
    sources = [path.read_bytes() for path in sorted(_HERE.glob("*.[ch]"))]
    key = repr([sources, Path(__file__).read_bytes(), flags, toolkit, metadata.version("triton")])
    built = _HERE / "__pycache__" / f"cuda-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if built.exists():
        return built
    built.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
        folder = Path(scratch, "cuda")
        _write_toolkit(folder, toolkit)
        (folder / "rest.c").write_text(_other_functions((toolkit / "include/cuda.h").read_text()))
        command = ["cc", "-shared", "-fPIC", "-O1", "-pthread", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
        files = [*sorted(_HERE.glob("*.c")), "rest.c"]
        subprocess.run([*command, *flags, "-D_GNU_SOURCE", f"-I{toolkit}/include", *files], cwd=folder, check=True)
        for name in ("libcudart.so.13", "libnvidia-ml.so.1", "libcudnn.so.9"):
            (folder / name).symlink_to("libcuda.so.1")
        try:
            folder.rename(built)
        except OSError:
            if not built.exists():  # Otherwise another process was first.
                raise
    return built


def _write_toolkit(folder, toolkit):
    libdevice, ptxas = folder / "nvvm/libdevice/libdevice.10.bc", folder / "bin/ptxas"
    libdevice.parent.mkdir(parents=True)
    libdevice.symlink_to(toolkit / "lib/libdevice.10.bc")
    # With line information, which Triton asks for too, a cubin holds its own PTX.
    ptxas.parent.mkdir()
    ptxas.write_text(f'#!/bin/sh\nexec {shlex.quote(str(toolkit / "bin/ptxas"))} -lineinfo "$@"\n')
    ptxas.chmod(0o755)


def _other_functions(header):
    """C for every function that cuda.h names. They are weak, so those of the C files win."""
    lines = ["int unmodelled(const char *name);"]
    for name in sorted(set(re.findall(r"\bcu[A-Z]\w+", header))):
        result = "0" if name in _HARMLESS else f'unmodelled("{name}")'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ return {result}; }}")
    return "\n".join(lines)
