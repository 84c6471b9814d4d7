"""Saying where something happened: on which core, at which grid point, and to which elements."""

from dataclasses import dataclass

import numpy as np

from tilax.ir import Buffer
from tilax.ir.numerics import Array


@dataclass(frozen=True, slots=True)
class Place:
    member: str = ""  # Of a team.
    steps: tuple[tuple[int | None, int], ...] = ()  # The grid axis and count of each open loop. None is a vmap.

    def __str__(self) -> str:
        grids: list[list[int]] = []
        for axis, count in self.steps:
            if axis is not None:
                grids += [[]] if axis == 0 else []
                grids[-1].append(count)
        parts = [f"{'pipeline step' if n else 'grid point'} {tuple(point)}" for n, point in enumerate(grids)]
        parts += [f"vmap element {count}" for axis, count in self.steps if axis is None]
        return " of ".join([", ".join(parts)] * bool(parts) + [self.member] * bool(self.member)) or "the only program"


NOWHERE = Place()


def elements(buffer: Buffer, offsets: Array) -> str:
    """The box around some elements, as an index. The axes of devices and cores are not the user's."""
    hidden = len(buffer.owners)
    if len(buffer.shape) <= hidden:
        return f"{buffer.name}[...]"
    index = np.unravel_index(offsets, buffer.shape)[hidden:]
    spans = [(int(positions.min()), int(positions.max()) + 1) for positions in index]
    box = ", ".join(str(start) if stop - start == 1 else f"{start}:{stop}" for start, stop in spans)
    count = np.unique(np.ravel_multi_index(index, buffer.shape[hidden:])).size
    is_full = count == np.prod([stop - start for start, stop in spans])
    return f"{buffer.name}[{box}]" if is_full else f"{count} elements of {buffer.name}[{box}]"
