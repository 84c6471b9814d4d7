"""Telling XLA of the handlers. They are built on first use, so that importing Tilax runs no compiler."""

import ctypes
import functools
from contextlib import suppress
from typing import Any

import jax

from tilax.compat.patches import before_loading
from tilax.errors import SetupError


@functools.cache
def register_handlers(platform: str) -> None:
    """Register the handlers for "cpu" or "cuda"."""
    if platform == "cpu":
        from tilax.runtime import cpu

        stages = {"instantiate": _capsule(cpu.instantiator()), "execute": _capsule(cpu.handler())}
        jax.ffi.register_ffi_target("tilax_cpu", stages, platform="cpu")
    else:
        from tilax.runtime import cuda

        for target, synchronous in ("tilax_cuda", False), ("tilax_cuda_synchronous", True):
            handler = _capsule(cuda.handler(synchronous=synchronous))
            jax.ffi.register_ffi_target(target, {"initialize": handler, "execute": handler}, platform="CUDA")
        jax.ffi.register_ffi_target("tilax_cuda_host", _capsule(cuda.host_handler()), platform="CUDA")


def _capsule(address: int) -> Any:
    return jax.ffi.pycapsule(ctypes.cast(address, ctypes.CFUNCTYPE(None)))


@functools.cache
def configure_cpu() -> None:
    """The environment's settings count as they are at the first kernel, which may come after the handler."""
    from tilax.runtime import cpu

    register_handlers("cpu")
    cpu.configure()


def _offer_handlers() -> None:
    """An export or a serialised executable needs the handlers, though Tilax has lowered none of its kernels."""
    with suppress(SetupError):  # It may hold no kernel after all, or only be printed.
        register_handlers("cpu")
        if local_gpus():
            register_handlers("cuda")


def local_gpus() -> list[Any]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return []
    return [device for device in devices if device.platform != "cpu"]  # A CPU may stand in for a GPU.


before_loading(b"tilax_c", _offer_handlers)  # The name of each target starts so.
