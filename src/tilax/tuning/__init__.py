"""Searching for the fastest block sizes and compiler choices."""

from tilax.tuning.decorator import autotune

__all__ = ["autotune"]
