"""Tilax: Pallas kernels, compiled for CPUs and NVIDIA GPUs."""

from tilax.call.cores import core_map, kernel
from tilax.call.export import lower_as_mlir, pallas_export_experimental
from tilax.call.pallas_call import pallas_call
from tilax.compat.install import install
from tilax.errors import BoundsError, KernelError, RaceError, TilaxError, TilaxWarning, UnsupportedError
from tilax.language.access import Slice, ds, dslice, load, store, swap
from tilax.language.annotations import Ref
from tilax.language.arithmetic import (
    align_to,
    broadcast_to,
    cdiv,
    dot,
    max_contiguous,
    multiple_of,
    next_power_of_2,
    reciprocal,
    strides_from_shape,
)
from tilax.language.control import loop, when
from tilax.language.cost import estimate_cost
from tilax.language.debug import (
    debug_check,
    debug_checks_enabled,
    debug_print,
    enable_debug_checks,
    enable_poison_buffers,
)
from tilax.language.grid import num_programs, program_id
from tilax.language.memory import ANY, HOST, MemoryRef, MemorySpace, semaphore
from tilax.language.params import CompilerParams, CostEstimate
from tilax.language.scoped import empty, empty_like, empty_ref_like, get_global, run_scoped, run_state, with_scoped
from tilax.language.semaphores import DeviceIdType, semaphore_read, semaphore_signal, semaphore_wait
from tilax.language.specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    BoundedSlice,
    Buffered,
    Element,
    GridSpec,
    Indirect,
    RevisitMode,
    Squeezed,
    no_block_spec,
    squeezed,
)
from tilax.language.tpu.hints import delay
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
from tilax.language.views import pad_ref, select_ref
from tilax.launch.checking import checked
from tilax.launch.primitive import call_p as pallas_call_p
from tilax.stepping.switch import eager

# isort: split
from tilax import compute_on, fuser, mosaic_gpu, ops, tpu, tpu_sc, triton  # These are built on the names above.
from tilax.inspection import explain
from tilax.tuning import autotune

__all__ = [
    "ANY",
    "HOST",
    "BlockDim",
    "BlockSpec",
    "Blocked",
    "BoundedSlice",
    "BoundsError",
    "Buffered",
    "CompilerParams",
    "CostEstimate",
    "DeviceIdType",
    "Element",
    "GridSpec",
    "Indirect",
    "KernelError",
    "MemoryRef",
    "MemorySpace",
    "RaceError",
    "Ref",
    "RevisitMode",
    "Slice",
    "Squeezed",
    "TilaxError",
    "TilaxWarning",
    "UnsupportedError",
    "align_to",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xchg",
    "atomic_xor",
    "autotune",
    "broadcast_to",
    "cdiv",
    "checked",
    "compute_on",
    "core_map",
    "debug_check",
    "debug_checks_enabled",
    "debug_print",
    "delay",
    "dot",
    "ds",
    "dslice",
    "eager",
    "empty",
    "empty_like",
    "empty_ref_like",
    "enable_debug_checks",
    "enable_poison_buffers",
    "estimate_cost",
    "explain",
    "fuser",
    "get_global",
    "install",
    "kernel",
    "load",
    "loop",
    "lower_as_mlir",
    "max_contiguous",
    "mosaic_gpu",
    "multiple_of",
    "next_power_of_2",
    "no_block_spec",
    "num_programs",
    "ops",
    "pad_ref",
    "pallas_call",
    "pallas_call_p",
    "pallas_export_experimental",
    "program_id",
    "reciprocal",
    "run_scoped",
    "run_state",
    "select_ref",
    "semaphore",
    "semaphore_read",
    "semaphore_signal",
    "semaphore_wait",
    "squeezed",
    "store",
    "strides_from_shape",
    "swap",
    "tpu",
    "tpu_sc",
    "triton",
    "when",
    "with_scoped",
]
