"""Pallas's fuser."""

from tilax.language.refusals import Refused

__getattr__ = Refused("fuser", "Tilax has no fuser.", "Apply the surrounding operations in the kernel.").__getattr__
