"""What the checker is asked to look for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Response: TypeAlias = Literal["raise", "warn", "ignore"]


@dataclass(frozen=True)
class Checks:
    """Stands where the name of a backend may."""

    races: Response = "raise"
    copies: Response = "raise"  # To a buffer that is touched while a copy is in flight.
    undefined: Response = "raise"  # To unwritten memory or padding in an output.
    allows_unwritten: bool = False  # Whether the kernel may leave parts of an output alone.
    revisits: bool = False  # Whether the grid may not return to an output block, as on a TPU.
    nans: bool = False
    reads_out_of_bounds: bool = False  # Whether they give what unwritten memory holds, rather than raise.
    fills_with_nan: bool = False  # Whether unwritten memory and padding hold NaN or the largest integer, or zero.
    seed: int | None = None  # Shuffles parallel axes.
    cores: int = 1  # Among which the recorder is told that parallel axes are shared.
    recorder: Callable[..., Any] | None = None
    owner: int | None = None  # The thread whose `checked()` block is told of faults.
    unused: frozenset[int] = frozenset()  # The results that nothing reads, which count as scratch.
