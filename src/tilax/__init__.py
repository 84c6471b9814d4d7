"""Tilax: Pallas kernels, compiled for CPUs and NVIDIA GPUs."""

from tilax._install import install
from tilax.call.pallas_call import pallas_call
from tilax.call.primitive import call_p as pallas_call_p
from tilax.errors import BoundsError, KernelError, TilaxError, TilaxWarning
from tilax.language.access import Slice, ds, dslice, load, store, swap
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
from tilax.language.grid import num_programs, program_id
from tilax.language.memory import ANY, HOST, MemoryRef, MemorySpace
from tilax.language.params import CompilerParams, CostEstimate
from tilax.language.specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    Buffered,
    Element,
    GridSpec,
    RevisitMode,
    Squeezed,
    no_block_spec,
    squeezed,
)

# isort: split
from tilax import ops, tpu, triton  # These are built on the names above.

__all__ = [
    "ANY",
    "HOST",
    "BlockDim",
    "BlockSpec",
    "Blocked",
    "BoundsError",
    "Buffered",
    "CompilerParams",
    "CostEstimate",
    "Element",
    "GridSpec",
    "KernelError",
    "MemoryRef",
    "MemorySpace",
    "RevisitMode",
    "Slice",
    "Squeezed",
    "TilaxError",
    "TilaxWarning",
    "align_to",
    "broadcast_to",
    "cdiv",
    "dot",
    "ds",
    "dslice",
    "install",
    "load",
    "loop",
    "max_contiguous",
    "multiple_of",
    "next_power_of_2",
    "no_block_spec",
    "num_programs",
    "ops",
    "pallas_call",
    "pallas_call_p",
    "program_id",
    "reciprocal",
    "squeezed",
    "store",
    "strides_from_shape",
    "swap",
    "tpu",
    "triton",
    "when",
]
