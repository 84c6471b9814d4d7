"""Following the blocks of each output, to find a return to one that a TPU has already written out."""

from collections.abc import Hashable

from tilax.backends.checker import reports
from tilax.backends.checker.places import Place
from tilax.ir import ops


class Visits:
    def __init__(self) -> None:
        self._present: dict[Hashable, tuple[int, ...]] = {}
        self._last_seen: dict[Hashable, Place] = {}

    def record(self, op: ops.Visit, index: tuple[int, ...], place: Place, core: int) -> None:
        """Each core has buffers of its own, and each element of a `vmap` has its own blocks."""
        walk = op.output, core, tuple(count for axis, count in place.steps if axis is None)
        if self._present.get(walk) != index and (earlier := self._last_seen.get((walk, index))):
            raise reports.revisit(op, index, place, earlier)
        self._present[walk], self._last_seen[walk, index] = index, place
