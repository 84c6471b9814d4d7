"""The passes, in order."""

from __future__ import annotations

from collections.abc import Collection

from tilax.ir import Kernel, verify
from tilax.passes.target import Target


def optimize(kernel: Kernel, target: Target, *, without: Collection[str] = ()) -> Kernel:
    """Prepare a kernel for a backend. `without` names optional passes to leave out."""
    verify(kernel)
    return kernel
