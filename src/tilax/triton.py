"""The Triton dialect, `jax.experimental.pallas.triton`. It runs on every backend."""

from tilax.language.access import load_view as load
from tilax.language.access import store_view as store
from tilax.language.arithmetic import dot, max_contiguous
from tilax.language.params import TritonCompilerParams as CompilerParams

__all__ = ["CompilerParams", "dot", "load", "max_contiguous", "store"]
