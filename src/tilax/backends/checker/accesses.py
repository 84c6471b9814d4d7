"""Comparing each access with the last ones to the same elements."""

import numpy as np

from tilax.backends.checker import reports
from tilax.backends.checker.order import Event, ParallelLoop, Timeline
from tilax.backends.checker.shadow import Shadow, Stamps
from tilax.backends.interpreter import windows
from tilax.ir import Buffer, ops
from tilax.ir.numerics import Array


class Accesses:
    def __init__(self, shadow: Shadow, timeline: Timeline, values: windows.Values) -> None:
        self.shadow, self.timeline, self.values = shadow, timeline, values
        self.stamps: dict[Buffer, Stamps] = dict(shadow.stamps)
        self._staged: list[Array] = []

    def record(self, op: ops.Access, event: Event) -> Array | None:
        """Report a race with `op`. Returns the lanes in which it reads scratch that another program wrote."""
        stamps = self.stamps.get(op.buffer)
        if op.loc is None:
            self._stage(op, stamps)
        if op.loc is None or stamps is None:
            return None
        number = np.array(self.shadow.history.now, np.int32)
        self.shadow.history.events.append(event)
        leftover = self._compare(op, event, self._read(stamps.written, op))
        last_reads = self._read(stamps.read, op)
        if isinstance(op, ops.Load):
            unordered = [n for n in _distinct(last_reads) if self.timeline.conflict(n)]
            if unordered:
                kept = np.where(np.isin(last_reads, unordered), last_reads, self._read(stamps.also_read, op))
                windows.write(stamps.also_read, op.window, kept, self.values)
            windows.write(stamps.read, op.window, number, self.values)
        else:
            self._compare(op, event, last_reads)
            self._compare(op, event, self._read(stamps.also_read, op))
            windows.write(stamps.written, op.window, number, self.values)
        return leftover

    def _read(self, stamps: Array, op: ops.Access) -> Array:
        return windows.read(stamps, op.window, None, self.values)

    def _compare(self, op: ops.Access, event: Event, stamps: Array) -> Array | None:
        shadow, leftover = self.shadow, []
        for number in _distinct(stamps):
            earlier = shadow.history.events[number]
            if not (reason := self.timeline.conflict(number)) or event.verb == earlier.verb == "update":
                continue
            if isinstance(reason, ParallelLoop) and op.buffer in shadow.roles.private:
                leftover.append(number)
            elif (response := shadow.checks.copies if reason == "copy" else shadow.checks.races) != "ignore":
                active, offsets = windows.locate(op.buffer.shape, op.window, self.values)
                elements = shadow.elements(op.buffer, offsets[stamps[active] == number])
                shadow.respond(response, reports.race(event, earlier, elements, reason))
        return np.isin(stamps, leftover) if leftover and shadow.checks.races != "ignore" else None

    def _stage(self, op: ops.Access, stamps: Stamps | None) -> None:
        """A block that moves to or from its stand-in takes its history along."""
        every = (stamps.written, stamps.read, stamps.also_read) if stamps else ()
        if isinstance(op, ops.Load):
            self._staged = [self._read(each, op) for each in every]
            return
        for n, each in enumerate(every):
            windows.write(each, op.window, self._staged[n] if self._staged else np.zeros((), np.int32), self.values)


def _distinct(stamps: Array) -> list[int]:
    if (last := int(stamps.max())) == stamps.min():
        return [last] if last else []
    flat = stamps.reshape(-1)
    return [n for n in np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist() if n]
