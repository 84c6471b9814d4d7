"""The rules of `checker.order` for one core, as IR."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilax.ir import Affine, Buffer, Builder, Value, Window, dtypes, linearize, ops

_RING = 128  # How many copies may start while one is in flight, short of a false alarm.
_NEVER = 2**30


class Steps:
    """Numbers the steps of parallel loops."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._count = b.allocate("steps", (), dtypes.INT32)
        self._open: list[tuple[Value, Value]] = []  # The numbers of each loop's first step and of its present one.

    def now(self) -> Value:
        return self.b.load(self._count)

    def next(self) -> Value:
        return self.b.apply("add", self.now(), 1)

    @contextmanager
    def step(self, first: Value) -> Iterator[None]:
        self.b.store(self._count, None, present := self.next())
        self._open.append((first, present))
        yield
        self._open.pop()

    def conflicts(self, stamps: Value) -> Value:
        b, found = self.b, self.b.constant(False, dtypes.BOOL)
        for first, present in self._open:
            found = b.apply("or", found, b.apply("and", b.apply("le", first, stamps), b.apply("lt", stamps, present)))
        return found


class Copies:
    """Numbers the copies. A ring holds the semaphore of each recent one, and how much must yet be taken from it."""

    def __init__(self, b: Builder, alarm: Callable[[Value], None]) -> None:
        self.b, self._alarm = b, alarm
        self._count = b.allocate("copies", (), dtypes.INT32)
        self._ahead, self._semaphores = (b.allocate(name, (_RING,), dtypes.INT32) for name in ("ahead", "semaphores"))
        self._first_keys: dict[Buffer, int] = {}
        self.current: Value | None = None  # The one that is making accesses.

    @contextmanager
    def copy(self) -> Iterator[None]:
        b = self.b
        self.current = b.apply("add", b.load(self._count), 1)
        b.store(self._count, None, self.current)
        self._alarm(b.apply("lt", 0, b.load(self._ahead, self._slot(self.current))))
        b.store(self._ahead, self._slot(self.current), b.constant(_NEVER, dtypes.INT32))
        yield
        self.current = None

    def follow(self, op: ops.Signal | ops.Wait) -> None:
        """After the count has changed."""
        b, key = self.b, self._key(op.buffer, op.window)
        if isinstance(op, ops.Wait):
            ahead, is_on_it = b.load(self._ahead), b.apply("eq", b.load(self._semaphores), key)
            b.store(self._ahead, None, b.select(is_on_it, b.apply("max", b.apply("sub", ahead, op.taken), 0), ahead))
        elif op.ends:
            slot = self._slot(b.load(self._count))
            b.store(self._ahead, slot, b.load(op.buffer, op.window))
            b.store(self._semaphores, slot, key)

    def in_flight(self, stamps: Value) -> Value:
        b = self.b
        is_recent = b.apply("lt", b.apply("max", b.apply("sub", b.load(self._count), _RING), 0), stamps)
        found = b.apply("and", is_recent, b.apply("lt", 0, b.load(self._ahead, self._slot(stamps))))
        return b.apply("and", found, b.apply("ne", stamps, self.current)) if self.current else found

    def _slot(self, numbers: Value) -> Window:
        return Window(numbers.shape, (Affine.of(self.b.apply("and", numbers, _RING - 1)),))

    def _key(self, buffer: Buffer, window: Window) -> Value:
        first = self._first_keys.setdefault(buffer, 1 + sum(other.size for other in self._first_keys))
        return self.b.index(linearize(window.index, buffer.shape) + first, (), dtypes.INT32)
