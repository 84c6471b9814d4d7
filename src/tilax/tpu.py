"""The TPU dialect, `jax.experimental.pallas.tpu`. It runs on every backend."""

import sys

from tilax.call.pipeline import (
    PipelineStep,
    emit_pipeline,
    emit_pipeline_with_allocations,
    emit_pipeline_with_async_prefetch,
    get_pipeline_schedule,
    make_pipeline_allocations,
)
from tilax.errors import LoweringException
from tilax.language.access import load_view as load
from tilax.language.access import store_view as store
from tilax.language.arithmetic import reciprocal
from tilax.language.memory import ANY, HOST, CoreMemorySpace, SemaphoreType, dma_semaphore, semaphore
from tilax.language.memory import TpuMemorySpace as MemorySpace
from tilax.language.params import CoreType, GridDimensionSemantics, SideEffectType
from tilax.language.params import TpuCompilerParams as CompilerParams
from tilax.language.scoped import has_memory_space, with_memory_space_constraint
from tilax.language.semaphores import (
    DeviceIdType,
    get_barrier_semaphore,
    semaphore_read,
    semaphore_signal,
    semaphore_wait,
)
from tilax.language.specs import PrefetchScalarGridSpec
from tilax.language.tpu.arrays import conv, einshape, repeat, roll
from tilax.language.tpu.bits import (
    bitcast,
    join_bits,
    pack_elementwise,
    pack_fp6,
    split_bits,
    stochastic_round,
    unpack_elementwise,
    unpack_fp6,
)
from tilax.language.tpu.buffered import BufferedRef, BufferedRefBase, BufferType, Tiling
from tilax.language.tpu.copies import async_copy, async_remote_copy, make_async_copy, make_async_remote_copy, sync_copy
from tilax.language.tpu.cores import TensorCoreMesh, core_barrier, create_tensorcore_mesh, run_on_first_core
from tilax.language.tpu.hints import (
    ACC,
    annotate,
    delay,
    matmul_acc_lhs,
    matmul_lhs_fifo,
    matmul_pop,
    matmul_pop_fifo,
    matmul_push_rhs,
    request_p_state,
    touch,
    trace_value,
)
from tilax.language.tpu.info import ChipVersion, TpuInfo, get_tpu_info, get_tpu_info_for_chip, is_tpu_device
from tilax.language.tpu.interpret import (
    InterpretParams,
    force_tpu_interpret_mode,
    reset_tpu_interpret_mode_state,
    set_tpu_interpret_mode,
)
from tilax.language.tpu.random import (
    prng_random_bits,
    prng_seed,
    sample_block,
    stateful_bernoulli,
    stateful_bits,
    stateful_normal,
    stateful_uniform,
    to_pallas_key,
)

# Older spellings.
KernelType = CoreType
core = sys.modules[__name__]

VMEM = MemorySpace.VMEM
SMEM = MemorySpace.SMEM
HBM = MemorySpace.HBM
CMEM = MemorySpace.CMEM
VMEM_SHARED = MemorySpace.VMEM_SHARED
SEMAPHORE = MemorySpace.SEMAPHORE

PARALLEL = GridDimensionSemantics.PARALLEL
ARBITRARY = GridDimensionSemantics.ARBITRARY
CORE_PARALLEL = GridDimensionSemantics.CORE_PARALLEL
SUBCORE_PARALLEL = GridDimensionSemantics.SUBCORE_PARALLEL

__all__ = [
    "ACC",
    "ANY",
    "ARBITRARY",
    "CMEM",
    "CORE_PARALLEL",
    "HBM",
    "HOST",
    "PARALLEL",
    "SEMAPHORE",
    "SMEM",
    "SUBCORE_PARALLEL",
    "VMEM",
    "VMEM_SHARED",
    "BufferType",
    "BufferedRef",
    "BufferedRefBase",
    "ChipVersion",
    "CompilerParams",
    "CoreMemorySpace",
    "CoreType",
    "DeviceIdType",
    "GridDimensionSemantics",
    "InterpretParams",
    "KernelType",
    "LoweringException",
    "MemorySpace",
    "PipelineStep",
    "PrefetchScalarGridSpec",
    "SemaphoreType",
    "SideEffectType",
    "TensorCoreMesh",
    "Tiling",
    "TpuInfo",
    "annotate",
    "async_copy",
    "async_remote_copy",
    "bitcast",
    "conv",
    "core",
    "core_barrier",
    "create_tensorcore_mesh",
    "delay",
    "dma_semaphore",
    "einshape",
    "emit_pipeline",
    "emit_pipeline_with_allocations",
    "emit_pipeline_with_async_prefetch",
    "force_tpu_interpret_mode",
    "get_barrier_semaphore",
    "get_pipeline_schedule",
    "get_tpu_info",
    "get_tpu_info_for_chip",
    "has_memory_space",
    "is_tpu_device",
    "join_bits",
    "load",
    "make_async_copy",
    "make_async_remote_copy",
    "make_pipeline_allocations",
    "matmul_acc_lhs",
    "matmul_lhs_fifo",
    "matmul_pop",
    "matmul_pop_fifo",
    "matmul_push_rhs",
    "pack_elementwise",
    "pack_fp6",
    "prng_random_bits",
    "prng_seed",
    "reciprocal",
    "repeat",
    "request_p_state",
    "reset_tpu_interpret_mode_state",
    "roll",
    "run_on_first_core",
    "sample_block",
    "semaphore",
    "semaphore_read",
    "semaphore_signal",
    "semaphore_wait",
    "set_tpu_interpret_mode",
    "split_bits",
    "stateful_bernoulli",
    "stateful_bits",
    "stateful_normal",
    "stateful_uniform",
    "stochastic_round",
    "store",
    "sync_copy",
    "to_pallas_key",
    "touch",
    "trace_value",
    "unpack_elementwise",
    "unpack_fp6",
    "with_memory_space_constraint",
]
