"""Ready-made kernels. They are written against Tilax's public API alone, as yours are."""

from tilax.ops._matmul import matmul

__all__ = ["matmul"]
