"""The Mosaic GPU dialect. Its names import, as portable code needs, and refuse to be used."""

from tilax.language.refusals import Refused

__getattr__ = Refused(
    "mosaic_gpu",
    "The Mosaic GPU dialect programs the warps and tensor cores of particular GPUs by hand.",
    "Write the kernel in the TPU or the Triton dialect, which Tilax compiles for GPUs too.",
).__getattr__
