"""Compiling a kernel as XLA lowers it, into a custom call. Backends are imported when first needed."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tilax import _jax
from tilax.errors import LimitError, UnsupportedError
from tilax.ir import ops, to_text, traverse
from tilax.language.params import CostEstimate
from tilax.launch.costs import cost_label, count_cost
from tilax.launch.handlers import configure_cpu, local_gpus, register_handlers
from tilax.launch.labels import named_location
from tilax.launch.placed_effects import is_partitioned, lower_replicated
from tilax.launch.prepared import PreparedKernel
from tilax.launch.stored import stored
from tilax.launch.symbolic import shape_of
from tilax.placement.marks import is_on_host
from tilax.runtime import host, settings, toolchain
from tilax.runtime.cpu import start_building_handler
from tilax.runtime.signature import signature


class Gpu(NamedTuple):
    """The defaults serve a machine that has none."""

    capability: int = 90
    sms: int | None = None
    memory_bytes: int | None = None


class Executable(NamedTuple):
    payload: bytes
    workspace_bytes: int
    cost: CostEstimate  # As counted.
    may_fail: bool


custom_call_p = Primitive("tilax_custom_call")
custom_call_p.multiple_results = True
custom_call_p.def_effectful_abstract_eval(
    lambda *_, prepared: (
        [jax.core.ShapedArray(shape_of(x, prepared), x.dtype) for x in prepared.header.outputs],
        prepared.effects,
    )
)


@_jax.cache(256)
def _executable(prepared: PreparedKernel, gpu: Gpu | None) -> Executable:
    if prepared.debug:
        return _compile(prepared, gpu)
    key: list[str | bytes] = ["code", prepared.fingerprint, repr(prepared.choices), *_machine(prepared, gpu)]
    return stored(key, lambda: _compile(prepared, gpu))


def _machine(prepared: PreparedKernel, gpu: Gpu | None) -> list[str]:
    if gpu is None:
        return [toolchain.describe(), str(host.usable_cpus()), str(settings.cpu_isa())]
    versions = [package.version for package in metadata.distributions(name="triton")]
    # A GPU's functions bear the kernel's name. On a CPU, kernels that differ only in it are one.
    return [f"{gpu.capability} {gpu.sms}", f"checks={prepared.checks}", *versions, prepared.name]


def expect_compiling(prepared: PreparedKernel, platforms: Sequence[str]) -> list[list[str]]:
    """Get ready for code that is compiled later, or that JAX finds in its cache. Returns what that code depends on."""
    if "cpu" in platforms:
        configure_cpu()
    return [_machine(prepared, None if name == "cpu" else _local_gpu() or Gpu()) for name in platforms]


def _compile(prepared: PreparedKernel, gpu: Gpu | None) -> Executable:
    if gpu is None:
        start_building_handler()  # Before the import, which takes about as long.
        from tilax.backends import cpu

        compiled = cpu.compile_kernel(prepared.kernel, choices=prepared.choices)
    else:
        from tilax.backends import cuda
        from tilax.runtime.cuda import with_signature

        compiled = cuda.compile_kernel(
            prepared.kernel, gpu.capability, sms=gpu.sms, checks=prepared.checks, choices=prepared.choices
        )
        results = [*prepared.header.outputs, *_workspace(compiled.workspace_bytes)]
        buffers = signature(prepared.header.inputs, results)
        compiled = replace(compiled, payload=with_signature(compiled.payload, buffers))
    if prepared.debug:
        name = prepared.header.name
        print(f"The optimised IR of {name}:\n{to_text(compiled.optimized)}\n\nThe code of {name}:\n{compiled.source}")
    may_fail = any(isinstance(op, ops.Assert) for op in traverse.walk(compiled.optimized.body))
    return Executable(compiled.payload, compiled.workspace_bytes, count_cost(compiled.optimized), may_fail)


def _workspace(size: int) -> list[Any]:
    """The result that follows the kernel's own, if it needs one."""
    return [jax.core.ShapedArray((size,), np.uint8)] if size else []


def _local_gpu() -> Gpu | None:
    """The GPU to compile for: JAX's default device if that is one, or else the first.

    JAX shares one lowering among all devices, and does not tell it where the program will run. So the code suits every
    GPU here of that capability, and the handler refuses a GPU that it does not suit.
    """
    if not (devices := local_gpus()):
        return None
    default = jax.config.values["jax_default_device"]
    capability = (default if default in devices else devices[0]).compute_capability
    alike = [device for device in devices if device.compute_capability == capability]
    major, minor = map(int, capability.split("."))
    sms = min(getattr(device, "core_count", 0) for device in alike)
    memory_bytes = max((device.memory_stats() or {}).get("bytes_limit", 0) for device in alike)
    return Gpu(10 * major + minor, sms or None, memory_bytes or None)


def _lower_cpu(ctx: _jax.LoweringContext, *operands: Any, prepared: PreparedKernel) -> Sequence[Any]:
    compiled = _executable(prepared, None)
    configure_cpu()
    return _custom_call(ctx, operands, "tilax_cpu", prepared, compiled, prepared.has_side_effects)


def _lower_cuda(ctx: _jax.LoweringContext, *operands: Any, prepared: PreparedKernel) -> Sequence[Any]:
    from tilax.runtime.cuda import is_synchronous

    if is_on_host(_jax.equation_metadata(ctx)):
        return _lower_on_host(ctx, operands, prepared)
    present = _local_gpu()
    compiled = _executable(prepared, present or Gpu())
    if present and present.memory_bytes and compiled.workspace_bytes > present.memory_bytes:
        raise LimitError(
            f"Kernel {prepared.header.name!r} needs more memory than this GPU has.",
            prepared.header.loc,
            cause=f"Its scratch takes {compiled.workspace_bytes:,} bytes, and JAX may use {present.memory_bytes:,}.",
            fix="Use smaller blocks or scratch shapes, or raise XLA_PYTHON_CLIENT_MEM_FRACTION.",
        )
    if present:
        register_handlers("cuda")
    # A kernel that prints or checks must wait for the GPU, so XLA may not capture it in a graph.
    waits = is_synchronous(compiled.payload)
    target = "tilax_cuda_synchronous" if waits else "tilax_cuda"
    return _custom_call(ctx, operands, target, prepared, compiled, waits or prepared.has_side_effects)


def _lower_on_host(ctx: _jax.LoweringContext, operands: Sequence[Any], prepared: PreparedKernel) -> Sequence[Any]:
    """CPU code in a GPU program. The call is cut out of its host region later, and its handler stages the buffers."""
    kernel = prepared.header
    if kernel.team and kernel.team.devices > 1:
        raise UnsupportedError(
            f"{kernel.name} cannot run on the host of a GPU program.",
            kernel.loc,
            cause="It copies or signals between devices, and here those are GPUs.",
            fix="Exchange data between kernels with JAX's collectives, or run on CPU devices with JAX_PLATFORMS=cpu.",
        )
    compiled = _executable(prepared, None)
    configure_cpu()
    if _local_gpu():
        register_handlers("cuda")
    return _custom_call(ctx, operands, "tilax_cuda_host", prepared, compiled, prepared.has_side_effects)


def _custom_call(
    ctx: _jax.LoweringContext,
    operands: Sequence[Any],
    target: str,
    prepared: PreparedKernel,
    compiled: Executable,
    has_effect: bool,
) -> Sequence[Any]:
    if has_effect and is_partitioned(ctx):
        return lower_replicated(ctx, custom_call_p.bind, operands, prepared)
    kernel = prepared.header
    ctx = ctx.replace(avals_out=[*ctx.avals_out, *_workspace(compiled.workspace_bytes)])
    aliases = {i: kernel.outputs.index(x) for i, x in enumerate(kernel.inputs) if x in kernel.outputs}
    lower = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, has_side_effect=has_effect)
    attributes = {} if prepared.symbols else {"cost": cost_label(prepared, compiled.cost)}
    if prepared.shards and compiled.may_fail:
        attributes["shards"] = str(prepared.shards)
    with named_location(kernel.name):
        results: Any = lower(ctx, *operands, kernel=compiled.payload, **attributes)
    return list(results)[: len(kernel.outputs)]


def _refuse_platform(ctx: _jax.LoweringContext, *operands: Any, prepared: PreparedKernel) -> Sequence[Any]:
    raise UnsupportedError(
        f"{prepared.header.name} cannot be compiled for this device.",
        prepared.header.loc,
        cause="Tilax compiles for CPUs and NVIDIA GPUs only.",
        fix="Use JAX's own Pallas on this device, or set JAX_PLATFORMS=cpu.",
    )


mlir.register_lowering(custom_call_p, _refuse_platform)
mlir.register_lowering(custom_call_p, _lower_cpu, platform="cpu")
mlir.register_lowering(custom_call_p, _lower_cuda, platform="cuda")
