"""The compiler's choices that are worth a search. Each backend reads its own."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Choices:
    """The defaults are what an untuned kernel gets. 0 leaves the choice to the backend."""

    dot_depth: int = 0  # Words of a dot's summed axis in one pass.
    dot_panel_kib: int = 0  # The size of its packed right operand.
    task_factor: int = 1  # Programs are cut as if there were this many times the threads.
    tile_shrink: int = 1  # Tiles are at least this many times smaller than the registers allow.
    num_warps: int = 0
    num_stages: int = 0


DEFAULTS = Choices()

# By JAX's name for the platform.
CANDIDATES: dict[str, dict[str, tuple[int, ...]]] = {
    "cpu": {"dot_depth": (0, 128, 256, 1024), "dot_panel_kib": (0, 128, 256, 1024), "task_factor": (1, 4)},
    "gpu": {"tile_shrink": (1, 2, 4), "num_warps": (0, 2, 4, 8, 16), "num_stages": (0, 1, 2, 3, 4, 5)},
}
