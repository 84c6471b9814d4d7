"""The Triton dialect, `jax.experimental.pallas.triton`. It runs on every backend."""

from tilax.language.access import load_view as load
from tilax.language.access import store_view as store
from tilax.language.arithmetic import dot, max_contiguous
from tilax.language.params import TritonCompilerParams as CompilerParams
from tilax.language.triton.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from tilax.language.triton.gpu import (
    CUSTOM_CALL_TARGET_NAME,
    GpuInfo,
    GpuVersion,
    approx_tanh,
    debug_barrier,
    elementwise_inline_asm,
    get_gpu_info,
    get_gpu_info_from_version,
    is_gpu_device,
)

__all__ = [
    "CUSTOM_CALL_TARGET_NAME",
    "CompilerParams",
    "GpuInfo",
    "GpuVersion",
    "approx_tanh",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xchg",
    "atomic_xor",
    "debug_barrier",
    "dot",
    "elementwise_inline_asm",
    "get_gpu_info",
    "get_gpu_info_from_version",
    "is_gpu_device",
    "load",
    "max_contiguous",
    "store",
]
