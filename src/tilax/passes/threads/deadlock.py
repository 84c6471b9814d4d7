"""The report of a deadlock among threads, in compiled code."""

import functools
from collections.abc import Sequence

from tilax.ir import Affine, Buffer, Builder, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.passes.threads.frames import Frames
from tilax.passes.threads.members import Seat

TAKING_TURNS = "The threads wait for each other, so they take turns, and keep their values in memory meanwhile."
_SUMMARY = "Deadlock: every thread that has not finished is waiting."
_UNFINISHED = "The threads did not finish, though a rehearsal showed that they would. This is a bug in Tilax."
_CAUSE = "No one is left to make the arrivals or signals that these waits need."
_FIX = (
    "Give each phase as many arrivals as its barrier's num_arrivals, counting one for each copy, "
    "and make them before anything that waits for that phase."
)
_FIX_OF_MEETINGS = (
    "Let every thread of the block enter each collective run_scoped, and call each pipeline, equally often."
)


def is_end_of_turns(op: Op) -> bool:
    """Whether `op` is the check that follows the turns of threads that wait for each other."""
    return isinstance(op, ops.Assert) and (op.summary == _UNFINISHED or any(isinstance(x, tuple) for x in op.cause))


def may_deadlock(kernel: Kernel) -> bool:
    """Whether a scheduled kernel checks for a deadlock at a wait of the user's that is not known to end."""
    return any(isinstance(op, ops.Assert) and op.fix == _FIX for op in traverse.walk(kernel.body))


def check_wait(b: Builder, wait: ops.Wait, seat: Seat) -> None:
    """What `wait` does if no one else can run."""
    count = b.load(wait.buffer, wait.window)
    is_ready = b.apply("le", 0, b.apply("sub", count, wait.needed))
    fix = _FIX_OF_MEETINGS if wait.barrier and not wait.barrier.is_users else _FIX
    b.emit(
        ops.Assert(
            is_ready, None, _SUMMARY, (_CAUSE, *_describe(b, wait, _who(seat), wait.needed, count)), fix, "check"
        )
    )
    if wait.barrier is None:
        b.store(wait.buffer, wait.window, b.apply("sub", count, wait.taken))


class Waiters:
    """A table with a row for each wait, which says in which round it was last short, by how much, and for whom."""

    def __init__(self, b: Builder, frames: Frames, waits: int) -> None:
        self._b, self._frames, self._rows = b, frames, max(waits, 1)
        self._round = frames.variable("round", (), dtypes.INT32, ())
        self._columns: list[Buffer] = []
        self._waits: list[tuple[ops.Wait, Seat]] = []

    def round(self) -> Value:
        """The first is 1."""
        return self._b.load(self._round)

    def begin_round(self) -> None:
        self._b.store(self._round, None, self._b.apply("add", self.round(), 1))

    def note(self, wait: ops.Wait, seat: Seat, count: Value) -> None:
        numbers = [self.round(), wait.needed, count, *_grid_indices(seat)]
        while len(self._columns) < len(numbers):
            self._columns.append(self._frames.variable("waiters", (self._rows,), dtypes.INT32, ()))
        for column, number in zip(self._columns, numbers, strict=False):
            self._b.store(column, Window((), (Affine.of(len(self._waits)),)), number)
        self._waits.append((wait, seat))

    def _row(self, n: int) -> list[Value]:
        """Whether it was short in the last round, then its other numbers."""
        latest, *numbers = (self._b.load(column, Window((), (Affine.of(n),))) for column in self._columns)
        return [self._b.apply("eq", latest, self.round()), *numbers]

    def report(self, is_done: Value, *, names_waiters: bool) -> None:
        """Without `names_waiters`, nothing reads the table, and it is dead code."""
        loc = next((wait.loc for wait, _ in self._waits), None)
        if not names_waiters:
            self._b.emit(ops.Assert(is_done, None, _UNFINISHED, kind="check", loc=loc))
            return
        lines = []
        for n, (wait, seat) in enumerate(self._waits):
            is_short, needed, count, *indices = self._row(n)
            waiter = _who(seat, indices[: len(_grid_indices(seat))])
            lines.append((is_short, *_describe(self._b, wait, waiter, needed, count)))
        self._b.emit(ops.Assert(is_done, None, _SUMMARY, (_CAUSE, *lines), _FIX, "check", loc=loc))

    def sleep(self, signals: Buffer, window: Window, seen: Value, is_polling: Value) -> None:
        """Wait for any device's next signal, at the line of a wait that is short. One who polls only gives way."""
        b, zero = self._b, self._b.constant(0, dtypes.INT32)
        needed = b.select(is_polling, zero, b.apply("add", seen, 1))
        for n, (wait, seat) in enumerate(self._waits):
            name = wait.name and f"the count of all signals, while {_who(seat)[0]} waits on {wait.name}"
            sleep = ops.Wait(signals, window, needed, zero, name, loc=wait.loc)
            b.branch(self._row(n)[0], functools.partial(b.emit, sleep))


def _grid_indices(seat: Seat) -> list[Value]:
    return [crew.body.params[0] for crew, _ in seat if isinstance(crew, ops.Team)]


def _who(seat: Seat, indices: Sequence[Value] = ()) -> ops.Text:
    """Such as "warp 1 of thread 0 of grid point (3, 2)". `indices` are those along the teams that are not forks."""
    names = [f"{crew.level} {n}" for crew, n in seat if isinstance(crew, ops.Fork) and len(crew.members) > 1]
    text: list[str | Value] = [" of ".join(reversed(names)) or "the thread"]
    for n, index in enumerate(indices):
        text += ", " if n else " of grid point (", index
    return (*text, *")" * bool(indices))


def _describe(b: Builder, wait: ops.Wait, waiter: ops.Text, needed: Value, count: Value) -> ops.Text:
    place = f":\n{wait.loc.excerpt()}" if wait.loc else "."
    if not wait.name:
        return "\nHere ", *waiter, f" polls in vain{place}"
    if wait.barrier is None:
        return "\nHere ", *waiter, " needs ", needed, f" on {wait.name}, which holds ", count, place
    arrivals = wait.barrier.arrivals
    phase = b.apply("sub", b.apply("div", needed, 2 * arrivals), 1)  # From 0, as the checker counts them.
    made = b.apply("div", b.apply("add", b.apply("sub", count, needed), 2 * arrivals), 2)
    made = b.apply("max", made, b.constant(0, dtypes.INT32))
    return (
        "\nHere ",
        *waiter,
        " awaits phase ",
        phase,
        f" of {wait.name}, which has ",
        made,
        f" of its {arrivals} arrivals{place}",
    )
