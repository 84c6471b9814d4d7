"""What the converter remembers while it emits a GPU's kernel."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tilax.ir import Buffer, Op, Value


@dataclass(frozen=True)
class Level:
    """A team or a loop around the code that is being emitted, and the index along it."""

    name: str
    size: int
    index: Value


@dataclass
class GpuState:
    """It stays as it starts in a converter that only learns which Refs a body touches: then all memory is private."""

    levels: tuple[Level, ...] = ()  # The outermost first.
    # Allocations that move out: for the device, for the block, and for the semaphores that other devices may signal.
    of_device: list[Op] = field(default_factory=list)
    of_block: list[Op] = field(default_factory=list)
    exposed: list[Op] = field(default_factory=list)
    read_only: set[Buffer | None] = field(default_factory=set)  # The operands that nothing writes.
    keyed: dict[Hashable, Any] = field(default_factory=dict)  # Views.
    tilings: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)
    reached: set[Buffer] = field(default_factory=set)  # Those that a block reaches in another block.
    meeting: set[Op] = field(default_factory=set)  # The entries of scopes at which the threads meet.
    copy_starts: list[int] = field(default_factory=list)  # Where among the ops an unfinished asynchronous one began.
