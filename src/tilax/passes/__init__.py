"""Rewrites of the IR. Each is a pure function from a kernel to a kernel with the same meaning."""

from tilax.passes.pipeline import optimize

__all__ = ["optimize"]
