"""What the passes need to know about the machine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Target:
    can_stop: bool  # Whether a failed Assert can end the kernel. If not, Asserts are dropped and their masks remain.
