"""The CUDA backend: Triton source, compiled ahead of time and launched by Tilax's own handler."""

from tilax.backends.cuda.backend import compile_kernel, simulate

__all__ = ["compile_kernel", "simulate"]
