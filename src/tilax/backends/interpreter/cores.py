"""The semaphores of a team, whose members take turns."""

from collections.abc import Callable

from tilax.errors import DEADLOCK_CAUSE, DEADLOCK_FIX, DEADLOCK_SUMMARY, KernelError
from tilax.ir import ops
from tilax.ir.numerics import Array


class Waits:
    def __init__(self, team: ops.Members) -> None:
        self.team = team
        self.running = team.members
        self._waiting: dict[int, tuple[ops.Wait, Array, int]] = {}

    def wait(self, rank: int, op: ops.Wait, count: Array, needed: int, pause: Callable[[], None]) -> None:
        """Return once `count`, a view of one element, holds `needed`."""
        self._waiting[rank] = op, count, needed
        if not needed:  # A loop that spins makes such waits.
            pause()
        while _is_short(count, needed):
            if sum(_is_short(*wait[1:]) for wait in self._waiting.values()) == self.running:
                raise KernelError(
                    "\n".join([DEADLOCK_SUMMARY, *self._places()]), cause=DEADLOCK_CAUSE, fix=DEADLOCK_FIX
                )
            pause()
        del self._waiting[rank]

    def _places(self) -> list[str]:
        return [
            f"On {self.team.name(rank)}, a wait needs {needed} and finds {count.item()} {op.site}"
            for rank, (op, count, needed) in sorted(self._waiting.items())
            if op.name
        ]


def _is_short(count: Array, needed: int) -> bool:
    return bool((count.item() - needed) & 2**31)  # Counts wrap.
