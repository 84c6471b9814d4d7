"""Rewrites of the IR. Each is a pure function from a kernel to a kernel with the same meaning."""

from tilax.passes.pipeline import optimize
from tilax.passes.refuse import refuse_bad_accesses

__all__ = ["optimize", "refuse_bad_accesses"]
