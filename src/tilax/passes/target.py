"""What the passes need to know about the machine."""

from typing import NamedTuple


class Target(NamedTuple):
    can_stop: bool  # Whether a failed Assert can end the kernel. If not, Asserts are dropped and their masks remain.
