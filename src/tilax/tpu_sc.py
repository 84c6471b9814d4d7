"""The SparseCore dialect. Its names import, as portable code needs, and refuse to be used."""

from tilax.language.refusals import Refused

__getattr__ = Refused(
    "tpu_sc",
    "SparseCore kernels drive hardware that only a TPU has.",
    "Write the kernel in the TPU dialect. Refs can be indexed by arrays, to gather and scatter.",
).__getattr__
