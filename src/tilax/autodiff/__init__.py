"""Derivatives of a call: forward mode on its jaxpr, and reverse mode as the transpose of that kernel's IR."""
