"""Reverse mode, as the transpose of a kernel that is linear in some of its inputs."""

from tilax.autodiff.backward.kernels import backward_kernels

__all__ = ["backward_kernels"]
