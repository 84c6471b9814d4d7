"""Running IR from an XLA program: as a custom call to compiled code, or as a callback to an interpreter.

Backends are imported when they are first needed, so that importing Tilax stays quick.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Effect, Primitive
from jax.interpreters import mlir

from tilax import _jax
from tilax.backends.checks import Checks
from tilax.backends.choices import Choices
from tilax.backends.compiled import Compiled
from tilax.call.checking import run_checked, screened
from tilax.call.fingerprint import fingerprint
from tilax.call.selection import COMPILED, INTERPRETER, Backend
from tilax.call.stored import Executable, stored
from tilax.errors import LimitError, SetupError, UnsupportedError
from tilax.ir import Buffer, DType, Kernel, dtypes, to_text
from tilax.placement.marks import is_on_host
from tilax.runtime import host, toolchain


class Gpu(NamedTuple):
    """The defaults serve a machine that has none."""

    capability: int = 90
    sms: int | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class KernelEffect(Effect):
    """Keeps a call whose results are unused."""


_jax.allow_effect(KernelEffect)


@dataclass(frozen=True)
class Launch:
    """A kernel that is ready for a backend. Equal launches share their compiled code."""

    kernel: Kernel = field(compare=False, repr=False)
    fingerprint: bytes
    result_types: tuple[DType, ...]  # As the user sees them. The kernel's own may be wider.
    has_side_effects: bool
    checks: bool  # Whether a GPU reports faults, at the price of waiting for the kernel.
    debug: bool
    choices: Choices
    # Why only the interpreter can run it, if that is so.
    refusal: UnsupportedError | None = field(compare=False, repr=False)


def launch(prepared: Launch, backend: Backend, operands: Sequence[jax.Array]) -> list[jax.Array]:
    kernel = prepared.kernel
    held = [_to_storage(x, buffer) for x, buffer in zip(operands, kernel.inputs, strict=True)]

    def interpreted() -> list[jax.Array]:
        words = _callback_p.bind(*map(_to_words, held), prepared=prepared, backend=backend)
        return [_from_words(x, buffer) for x, buffer in zip(words, kernel.outputs, strict=True)]

    if backend == COMPILED:
        results = _custom_call_p.bind(*held, prepared=prepared)
    elif isinstance(backend, Checks) and (screen := screened(kernel, backend)):
        quick = replace(prepared, kernel=screen, fingerprint=fingerprint(screen))
        *unsuspected, alarm = _custom_call_p.bind(*held, prepared=quick)
        results = lax.cond(alarm, interpreted, lambda: unsuspected)
    else:
        results = interpreted()
    return [_from_storage(x, dtype) for x, dtype in zip(results, prepared.result_types, strict=True)]


def _to_storage(x: jax.Array, buffer: Buffer) -> jax.Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else lax.convert_element_type(x, buffer.dtype)


def _from_storage(x: jax.Array, dtype: DType) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, impl=_jax.key_impl(dtype))
    return lax.complex(x[..., 0], x[..., 1]) if dtype.kind == "c" else lax.convert_element_type(x, dtype)


def _effects(prepared: Launch) -> set[Effect]:
    return {KernelEffect()} if prepared.has_side_effects else set()


# Compiled code.

_custom_call_p = Primitive("tilax_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_effectful_abstract_eval(
    lambda *_, prepared: ([jax.core.ShapedArray(x.shape, x.dtype) for x in prepared.kernel.outputs], _effects(prepared))
)


@functools.cache
def register_handlers(platform: str) -> None:
    """Tell XLA of the handlers for "cpu" or "cuda", which are built on first use."""
    if platform == "cpu":
        from tilax.runtime import cpu

        addresses = {"tilax_cpu": cpu.handler()}
    else:
        from tilax.runtime import cuda

        addresses = {
            "tilax_cuda": cuda.handler(),
            "tilax_cuda_synchronous": cuda.handler(synchronous=True),
            "tilax_cuda_host": cuda.host_handler(),
        }
    for target, address in addresses.items():
        capsule = jax.ffi.pycapsule(ctypes.cast(address, ctypes.CFUNCTYPE(None)))
        jax.ffi.register_ffi_target(target, capsule, platform="CUDA" if platform == "cuda" else platform)


@functools.cache
def _offer_handlers() -> None:
    """A program loaded by `jax.export` needs the handlers, though Tilax has lowered none of its kernels."""
    with suppress(SetupError):  # A program with no kernel must run without a compiler. Lowering one reports this.
        register_handlers("cpu")
        if _local_gpu():
            register_handlers("cuda")


_jax.after_lowering(_offer_handlers)


@functools.cache
def _configure_cpu() -> None:
    """The environment's settings count as they are at the first kernel, which may come after the handler."""
    from tilax.runtime import cpu

    register_handlers("cpu")
    cpu.configure()


@_jax.cache(256)
def _executable(prepared: Launch, gpu: Gpu | None) -> Executable:
    if prepared.debug:
        compiled = _compile(prepared, gpu)
        return Executable(compiled.payload, compiled.workspace_bytes)
    if gpu is None:
        machine = [toolchain.describe(), str(host.usable_cpus()), os.environ.get("TILAX_CPU_ISA", "")]
    else:
        versions = [package.version for package in metadata.distributions(name="triton")]
        machine = [f"{gpu.capability} {gpu.sms}", f"checks={prepared.checks}", *versions]
    return stored([prepared.fingerprint, repr(prepared.choices), *machine], lambda: _compile(prepared, gpu))


def _compile(prepared: Launch, gpu: Gpu | None) -> Compiled:
    if gpu is None:
        from tilax.backends import cpu

        compiled = cpu.compile_kernel(prepared.kernel, choices=prepared.choices)
    else:
        from tilax.backends import cuda

        compiled = cuda.compile_kernel(
            prepared.kernel, gpu.capability, sms=gpu.sms, checks=prepared.checks, choices=prepared.choices
        )
    if prepared.debug:
        name = prepared.kernel.name
        print(f"The optimised IR of {name}:\n{to_text(compiled.optimized)}\n\nThe code of {name}:\n{compiled.source}")
    return compiled


def _local_gpu() -> Gpu | None:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, device.compute_capability.split("."))
    return Gpu(
        10 * major + minor, getattr(device, "core_count", None), (device.memory_stats() or {}).get("bytes_limit")
    )


def _lower_cpu(ctx: _jax.LoweringContext, *operands: Any, prepared: Launch) -> Sequence[Any]:
    compiled = _executable(prepared, None)
    _configure_cpu()
    return _custom_call(ctx, operands, "tilax_cpu", prepared.kernel, compiled, prepared.has_side_effects)


def _lower_cuda(ctx: _jax.LoweringContext, *operands: Any, prepared: Launch) -> Sequence[Any]:
    from tilax.runtime.cuda import is_synchronous

    if is_on_host(_jax.equation_metadata(ctx)):
        return _lower_on_host(ctx, operands, prepared)
    present = _local_gpu()
    compiled = _executable(prepared, present or Gpu())
    if present and present.memory_bytes and compiled.workspace_bytes > present.memory_bytes:
        raise LimitError(
            f"Kernel {prepared.kernel.name!r} needs more memory than this GPU has.",
            prepared.kernel.loc,
            cause=f"Its scratch takes {compiled.workspace_bytes:,} bytes, and JAX may use {present.memory_bytes:,}.",
            fix="Use smaller blocks or scratch shapes, or raise XLA_PYTHON_CLIENT_MEM_FRACTION.",
        )
    if present:
        register_handlers("cuda")
    # A kernel that prints or checks must wait for the GPU, so XLA may not capture it in a graph.
    waits = is_synchronous(compiled.payload)
    target = "tilax_cuda_synchronous" if waits else "tilax_cuda"
    return _custom_call(ctx, operands, target, prepared.kernel, compiled, waits or prepared.has_side_effects)


def _lower_on_host(ctx: _jax.LoweringContext, operands: Sequence[Any], prepared: Launch) -> Sequence[Any]:
    """CPU code in a GPU program. The call is cut out of its host region later, and its handler stages the buffers."""
    kernel = prepared.kernel
    if kernel.team and kernel.team.devices > 1:
        raise UnsupportedError(
            f"{kernel.name} cannot run on the host of a GPU program.",
            kernel.loc,
            cause="It copies or signals between devices, and here those are GPUs.",
            fix="Exchange data between kernels with JAX's collectives, or run on CPU devices with JAX_PLATFORMS=cpu.",
        )
    compiled = _executable(prepared, None)
    _configure_cpu()
    if _local_gpu():
        register_handlers("cuda")
    return _custom_call(ctx, operands, "tilax_cuda_host", kernel, compiled, prepared.has_side_effects)


def _custom_call(
    ctx: _jax.LoweringContext,
    operands: Sequence[Any],
    target: str,
    kernel: Kernel,
    compiled: Executable,
    has_effect: bool,
) -> Sequence[Any]:
    if compiled.workspace_bytes:
        ctx = ctx.replace(avals_out=[*ctx.avals_out, jax.core.ShapedArray((compiled.workspace_bytes,), np.uint8)])
    aliases = {i: kernel.outputs.index(x) for i, x in enumerate(kernel.inputs) if x in kernel.outputs}
    lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, has_side_effect=has_effect)
    results: Any = lower(ctx, *operands, kernel=compiled.payload)
    return list(results)[: len(kernel.outputs)]


def _refuse_platform(ctx: _jax.LoweringContext, *operands: Any, prepared: Launch) -> Sequence[Any]:
    raise UnsupportedError(
        f"{prepared.kernel.name} cannot be compiled for this device.",
        prepared.kernel.loc,
        cause="Tilax compiles for CPUs and NVIDIA GPUs only.",
        fix="Use JAX's own Pallas on this device, or set JAX_PLATFORMS=cpu.",
    )


mlir.register_lowering(_custom_call_p, _refuse_platform)
mlir.register_lowering(_custom_call_p, _lower_cpu, platform="cpu")
mlir.register_lowering(_custom_call_p, _lower_cuda, platform="cuda")


# Interpreters. A callback runs on a thread that may not have 64-bit types on, so those cross as pairs of words.

_callback_p = Primitive("tilax_callback")
_callback_p.multiple_results = True
_callback_p.def_effectful_abstract_eval(
    lambda *_, prepared, backend: (list(map(_word_type, prepared.kernel.outputs)), _effects(prepared))
)


def _word_type(buffer: Buffer) -> _jax.Aval:
    if dtypes.bits(buffer.dtype) == 64:
        return jax.core.ShapedArray((*buffer.shape, 2), np.uint32)
    return jax.core.ShapedArray(buffer.shape, buffer.dtype)


def _to_words(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.uint32) if dtypes.bits(x.dtype) == 64 else x


def _from_words(x: jax.Array, buffer: Buffer) -> jax.Array:
    return x if x.dtype == buffer.dtype else lax.bitcast_convert_type(x, buffer.dtype)


def _viewed(x: Any, like: Any) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(like.dtype).reshape(like.shape)


@_jax.cache(256)
def _interpreter(prepared: Launch, backend: Backend) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    if isinstance(backend, Checks):
        return functools.partial(run_checked, prepared.kernel, backend)
    if backend == INTERPRETER:
        from tilax.backends.interpreter import interpret
        from tilax.passes import refuse_bad_accesses

        refuse_bad_accesses(prepared.kernel)
        return functools.partial(interpret, prepared.kernel)
    from tilax.backends.cuda import simulate

    return simulate(prepared.kernel, checks=prepared.checks)


def _lower_callback(ctx: _jax.LoweringContext, *operands: Any, prepared: Launch, backend: Backend) -> Sequence[Any]:
    run, result_types = _interpreter(prepared, backend), ctx.avals_out

    def callback(*words: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(_viewed, run(list(map(_viewed, words, prepared.kernel.inputs))), result_types))

    return _jax.emit_callback(ctx, callback, operands)


mlir.register_lowering(_callback_p, _lower_callback)
