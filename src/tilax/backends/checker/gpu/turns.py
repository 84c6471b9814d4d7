"""Running the members of nested teams as coroutines, in a fixed order."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilax.errors import Location


class Waiter(NamedTuple):
    """One line of a report of a deadlock."""

    text: str
    loc: Location | None


@dataclass(frozen=True, slots=True)
class Obstacle:
    """Why a member has stopped."""

    is_cleared: Callable[[], bool]
    waiters: Callable[[], Iterable[Waiter]]


PAUSE = Obstacle(lambda: True, tuple)  # It could go on, but polls, so everyone else gets a turn first.
Turns: TypeAlias = Generator[Obstacle, None, None]


def together(members: Iterable[Turns]) -> Turns:
    """Run each member until it stops, round after round. The team stops when none can go on, or one polls."""
    stopped = dict.fromkeys(members, PAUSE)

    def is_cleared() -> bool:
        return any(obstacle.is_cleared() for obstacle in stopped.values())

    def waiters() -> list[Waiter]:
        return [waiter for obstacle in stopped.values() for waiter in obstacle.waiters()]

    while stopped:
        for member, obstacle in list(stopped.items()):
            if not obstacle.is_cleared():
                continue
            if (following := next(member, None)) is None:
                del stopped[member]
            else:
                stopped[member] = following
        if any(obstacle is PAUSE for obstacle in stopped.values()):
            yield PAUSE
        elif stopped and not is_cleared():
            yield Obstacle(is_cleared, waiters)
