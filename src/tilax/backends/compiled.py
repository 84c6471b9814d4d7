"""What a compiling backend hands back."""

from dataclasses import dataclass

from tilax.ir import Kernel


@dataclass(frozen=True, slots=True)
class Compiled:
    """An XLA custom call on the kernel's inputs and outputs."""

    payload: bytes  # All that the backend's handler needs, so that an exported program runs in a new process.
    source: str  # The generated code.
    optimized: Kernel
    workspace_bytes: int = 0  # If nonzero, the call has one more result: a uint8 array of this size.
