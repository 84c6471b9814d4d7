"""Runs the IR with NumPy, one op at a time. It is the judge of the passes and of the other backends."""

from tilax.backends.interpreter.machine import interpret

__all__ = ["interpret"]
