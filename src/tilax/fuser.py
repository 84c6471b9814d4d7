"""Pallas's fuser. Its names import, and refuse to be used."""

from tilax.language.refusals import Refused

__getattr__ = Refused(
    "fuser", "Tilax has no fuser.", "Apply the surrounding operations inside the kernel, or around the call."
).__getattr__
