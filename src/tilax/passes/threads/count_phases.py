"""Lowering barriers to counters: one that only grows, and a private count of each waiter's waits.

    arrive @full[%s]                    signal @full[%s], 2
    await @full[%s]             =>      %k = add (load @waits[%s]), 1
                                        store @waits[%s], %k
                                        wait @full[%s], mul %k, 2 * arrivals

An arrival counts 2, as two blocks may each make half of one. A loop that polls gains a pause, which is a wait with no
name, so that the other members get their turns.
"""

import functools

from tilax.ir import Block, Buffer, Kernel, Op, Window, dtypes, ops, traverse
from tilax.ir.rewrite import Replacement, Rewriter
from tilax.passes.threads.members import Crew, Seat, blocks_until, roots, seats

_Waiter = tuple[int | None, int | None]  # A thread, and one of its warps or all those that never wait alone.


def count_phases(kernel: Kernel) -> Kernel:
    return _Counter(kernel).run(kernel)


def is_pause(op: Op) -> bool:
    return isinstance(op, ops.Wait) and not op.name


def _waiter(seat: Seat) -> _Waiter:
    members = {crew.level: n for crew, n in seat}
    return members.get("thread"), members.get("warp")


class _Counter(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._seats = {op: seat for root in roots(kernel.body) for op, seat in seats(root.op).items()}
        self._counts: dict[Buffer, dict[_Waiter, Buffer]] = {}
        for op in traverse.walk(kernel.body):
            if isinstance(op, ops.Await):
                counts = self._counts.setdefault(op.buffer, {})
                counts[_waiter(self._seats.get(op, ()))] = Buffer("waits", op.buffer.shape, dtypes.INT32)
        self._around: list[Op] = []

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        self._around.append(op)
        rewritten = self.rewrite_block(block)
        self._around.pop()
        return rewritten

    def rewrite(self, op: Op) -> Replacement:
        is_poll = op.result is not None if isinstance(op, ops.Await) else isinstance(op, ops.Access)
        if is_poll and blocks_until(op) and self._is_in_a_members_loop():
            self._pause()
        match op:
            case ops.Allocate() if op.buffer in self._counts:
                for counts in self._counts[op.buffer].values():
                    self.emit(ops.Allocate(counts))
                return None
            case ops.Arrive() if op.buffer not in self._counts:
                pass
            case ops.Arrive():
                self.emit(ops.Signal(op.buffer, op.window, self.constant(1 if op.is_half else 2, dtypes.INT32)))
            case ops.Await():
                return self._await(op)
            case ops.Renew():
                for buffer in op.buffer, *self._counts.get(op.buffer, {}).values():
                    self.store(buffer, op.window, self.constant(0, dtypes.INT32))
            case _:
                return None
        return ()

    def _is_in_a_members_loop(self) -> bool:
        first = next((n for n, op in enumerate(self._around) if isinstance(op, Crew)), len(self._around))
        return any(isinstance(op, ops.For | ops.While) for op in self._around[first:])

    def _pause(self) -> None:
        zero = self.constant(0, dtypes.INT32)
        self.emit(ops.Wait(self.allocate("pause", (), dtypes.INT32), Window((), ()), zero, zero, ""))

    def _await(self, op: ops.Await) -> Replacement:
        thread, warp = _waiter(self._seats.get(op, ()))
        own = {x: buffer for (t, x), buffer in self._counts[op.buffer].items() if t == thread}
        counts = list(own.values()) if warp is None else [own[warp]]
        waits = [self.apply("add", self.load(buffer, op.window), 1) for buffer in counts]
        phase = functools.reduce(functools.partial(self.apply, "max"), waits)
        needed = self.apply("mul", phase, 2 * op.barrier.arrivals)

        def note() -> None:
            for buffer, count in zip(counts, waits, strict=True):
                self.store(buffer, op.window, count)

        if op.result is None:
            note()
            zero = self.constant(0, dtypes.INT32)
            self.emit(ops.Wait(op.buffer, op.window, needed, zero, op.barrier.name, barrier=op.barrier))
            return ()
        is_ready = self.apply("le", 0, self.apply("sub", self.load(op.buffer, op.window), needed))
        self.branch(is_ready, note)
        return is_ready
