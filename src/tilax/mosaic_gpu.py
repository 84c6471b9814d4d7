"""The Mosaic GPU dialect: kernels of threads and warps, with barriers, asynchronous copies and tensor cores."""

from tilax.call.gpu_kernel import kernel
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
from tilax.language.gpu.memory import GMEM, REGS, SMEM, TMEM, MemorySpace, SwizzleTransform, TilingTransform, Transform
from tilax.language.gpu.notes import commit_smem
from tilax.language.gpu.params import CompilerParams, LoweringSemantics, TraceScope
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
from tilax.language.gpu.teams import Mesh, WarpMesh, warp_map
from tilax.language.gpu.views import OOBFillMode, cluster_ref, im2col_ref, transpose_ref
from tilax.language.memory import SemaphoreType
from tilax.language.refusals import Refused

__all__ = [
    "GMEM",
    "REGS",
    "SMEM",
    "TMEM",
    "Barrier",
    "ClusterBarrier",
    "CompilerParams",
    "CopyPartition",
    "LoweringSemantics",
    "MemorySpace",
    "Mesh",
    "OOBFillMode",
    "PeerMemRef",
    "RefUnion",
    "SemaphoreSignal",
    "SemaphoreType",
    "SwizzleTransform",
    "TilingTransform",
    "TraceScope",
    "Transform",
    "WarpMesh",
    "alloc_semaphore",
    "async_store_smem",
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
    "cluster_ref",
    "commit_smem",
    "commit_smem_to_gmem_group",
    "copy_gmem_to_smem",
    "copy_smem_to_gmem",
    "get_barrier_semaphore",
    "im2col_ref",
    "kernel",
    "multicast_ref",
    "multimem_load_reduce",
    "multimem_store",
    "remote_ref",
    "semaphore_signal",
    "semaphore_signal_multicast",
    "semaphore_signal_parallel",
    "semaphore_wait",
    "transpose_ref",
    "wait_gmem_to_smem",
    "wait_smem_to_gmem",
    "warp_map",
]

__getattr__ = Refused("mosaic_gpu", "Tilax lacks this part of the dialect.", "Write it with other calls.").__getattr__
