"""The Mosaic GPU dialect, `jax.experimental.pallas.mosaic_gpu`. It runs on every backend."""

from tilax.call.gpu_kernel import kernel
from tilax.call.gpu_pipeline import emit_pipeline
from tilax.call.gpu_pipeline_threads import PipelinePipeline, emit_pipeline_warp_specialized
from tilax.language.gpu.atomics import atomic_add, atomic_and, atomic_max, atomic_min, atomic_or, atomic_xor
from tilax.language.gpu.barriers import (
    Barrier,
    ClusterBarrier,
    barrier_arrive,
    barrier_arrive_and_wait,
    barrier_test,
    barrier_wait,
)
from tilax.language.gpu.copies import (
    CopyPartition,
    async_store_smem,
    commit_smem_to_gmem_group,
    copy_gmem_to_smem,
    copy_smem_to_gmem,
    wait_gmem_to_smem,
    wait_smem_to_gmem,
)
from tilax.language.gpu.devices import PeerMemRef, multicast_ref, multimem_load_reduce, multimem_store, remote_ref
from tilax.language.gpu.foreign import RefType, ShapeDtypeStruct, as_torch_kernel, inline_mgpu, transform_ref
from tilax.language.gpu.hints import (
    async_prefetch,
    broadcasted_iota,
    griddepcontrol_launch_dependents,
    griddepcontrol_wait,
    layout_cast,
    load,
    max,
    min,
    print_layout,
    prod,
    set_max_registers,
    store,
    sum,
)
from tilax.language.gpu.interpret import InterpretGPUParams, force_gpu_interpret_mode, set_gpu_interpret_mode
from tilax.language.gpu.layouts import Layout, Replicated, Tiling, TMEMLayout, find_swizzle
from tilax.language.gpu.layouts import SomeLayout as SomeLayout  # Libraries annotate with it.
from tilax.language.gpu.memory import GMEM, REGS, SMEM, TMEM, MemorySpace, SwizzleTransform, TilingTransform, Transform
from tilax.language.gpu.notes import commit_smem
from tilax.language.gpu.operand_formats import format_tcgen05_sparse_metadata
from tilax.language.gpu.params import CompilerParams, LoweringSemantics, TraceScope
from tilax.language.gpu.products import WGMMAAccumulatorRef, mma, wgmma, wgmma_accumulator_load, wgmma_wait
from tilax.language.gpu.scheduling import (
    NDLoopInfo,
    TryClusterCancelResult,
    dynamic_scheduling_loop,
    nd_loop,
    planar_snake,
    query_cluster_cancel,
    try_cluster_cancel,
)
from tilax.language.gpu.scopes import RefUnion
from tilax.language.gpu.semaphores import (
    SemaphoreSignal,
    alloc_semaphore,
    get_barrier_semaphore,
    semaphore_signal,
    semaphore_signal_multicast,
    semaphore_signal_parallel,
    semaphore_wait,
)
from tilax.language.gpu.specs import BlockSpec
from tilax.language.gpu.teams import Mesh, WarpMesh, warp_map
from tilax.language.gpu.tensor_memory import (
    async_copy_scales_to_tmem,
    async_copy_smem_to_tmem,
    async_copy_sparse_metadata_to_tmem,
    async_load_tmem,
    async_store_tmem,
    commit_tmem,
    tcgen05_commit_arrive,
    tcgen05_mma,
    wait_load_tmem,
)
from tilax.language.gpu.views import OOBFillMode, cluster_ref, im2col_ref, transpose_ref
from tilax.language.memory import SemaphoreType

ACC = WGMMAAccumulatorRef

__all__ = [
    "ACC",
    "GMEM",
    "REGS",
    "SMEM",
    "TMEM",
    "Barrier",
    "BlockSpec",
    "ClusterBarrier",
    "CompilerParams",
    "CopyPartition",
    "InterpretGPUParams",
    "Layout",
    "LoweringSemantics",
    "MemorySpace",
    "Mesh",
    "NDLoopInfo",
    "OOBFillMode",
    "PeerMemRef",
    "PipelinePipeline",
    "RefType",
    "RefUnion",
    "Replicated",
    "SemaphoreSignal",
    "SemaphoreType",
    "ShapeDtypeStruct",
    "SwizzleTransform",
    "TMEMLayout",
    "Tiling",
    "TilingTransform",
    "TraceScope",
    "Transform",
    "TryClusterCancelResult",
    "WGMMAAccumulatorRef",
    "WarpMesh",
    "alloc_semaphore",
    "as_torch_kernel",
    "async_copy_scales_to_tmem",
    "async_copy_smem_to_tmem",
    "async_copy_sparse_metadata_to_tmem",
    "async_load_tmem",
    "async_prefetch",
    "async_store_smem",
    "async_store_tmem",
    "atomic_add",
    "atomic_and",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "barrier_arrive",
    "barrier_arrive_and_wait",
    "barrier_test",
    "barrier_wait",
    "broadcasted_iota",
    "cluster_ref",
    "commit_smem",
    "commit_smem_to_gmem_group",
    "commit_tmem",
    "copy_gmem_to_smem",
    "copy_smem_to_gmem",
    "dynamic_scheduling_loop",
    "emit_pipeline",
    "emit_pipeline_warp_specialized",
    "find_swizzle",
    "force_gpu_interpret_mode",
    "format_tcgen05_sparse_metadata",
    "get_barrier_semaphore",
    "griddepcontrol_launch_dependents",
    "griddepcontrol_wait",
    "im2col_ref",
    "inline_mgpu",
    "kernel",
    "layout_cast",
    "load",
    "max",
    "min",
    "mma",
    "multicast_ref",
    "multimem_load_reduce",
    "multimem_store",
    "nd_loop",
    "planar_snake",
    "print_layout",
    "prod",
    "query_cluster_cancel",
    "remote_ref",
    "semaphore_signal",
    "semaphore_signal_multicast",
    "semaphore_signal_parallel",
    "semaphore_wait",
    "set_gpu_interpret_mode",
    "set_max_registers",
    "store",
    "sum",
    "tcgen05_commit_arrive",
    "tcgen05_mma",
    "transform_ref",
    "transpose_ref",
    "try_cluster_cancel",
    "wait_gmem_to_smem",
    "wait_load_tmem",
    "wait_smem_to_gmem",
    "warp_map",
    "wgmma",
    "wgmma_accumulator_load",
    "wgmma_wait",
]
