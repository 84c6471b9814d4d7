"""Telling XLA of the handlers. They are built on first use, so that importing Tilax runs no compiler."""

import ctypes
import functools
from contextlib import suppress
from typing import Any

import jax
from jaxlib import xla_client

from tilax import _jax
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


@functools.cache
def _offer_handlers() -> None:
    """An export or a serialised executable needs the handlers, though Tilax has lowered none of its kernels."""
    with suppress(SetupError):  # A program with no kernel must run without a compiler. Lowering one reports this.
        register_handlers("cpu")
        if _has_gpu():
            register_handlers("cuda")


def _has_gpu() -> bool:
    try:
        return bool(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return False


def _offer_before_loading() -> None:
    """XLA looks handlers up as it loads an executable, and JAX has no event for that."""
    deserialize = xla_client.Client.deserialize_executable

    @functools.wraps(deserialize)
    def offer_and_deserialize(*args: Any, **kwargs: Any) -> Any:
        _offer_handlers()
        return deserialize(*args, **kwargs)

    xla_client.Client.deserialize_executable = offer_and_deserialize


_jax.after_lowering(_offer_handlers)
_offer_before_loading()
