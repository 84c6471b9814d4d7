"""The TPU dialect, `jax.experimental.pallas.tpu`. It runs on every backend."""

from tilax.errors import LoweringException
from tilax.language.access import load_view as load
from tilax.language.access import store_view as store
from tilax.language.arithmetic import reciprocal
from tilax.language.memory import ANY, HOST
from tilax.language.memory import TpuMemorySpace as MemorySpace
from tilax.language.params import CoreType, GridDimensionSemantics, SideEffectType
from tilax.language.params import TpuCompilerParams as CompilerParams
from tilax.language.specs import PrefetchScalarGridSpec

KernelType = CoreType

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
    "CompilerParams",
    "CoreType",
    "GridDimensionSemantics",
    "KernelType",
    "LoweringException",
    "MemorySpace",
    "PrefetchScalarGridSpec",
    "SideEffectType",
    "load",
    "reciprocal",
    "store",
]
