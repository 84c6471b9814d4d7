"""Comparing each access with the last ones to the same elements."""

import numpy as np

from tilax.backends.checker import places, reports
from tilax.backends.checker.order import Event, ParallelLoop, Timeline
from tilax.backends.checker.shadow import Shadow, Stamps
from tilax.backends.interpreter import windows
from tilax.ir import Buffer, ops
from tilax.ir.numerics import Array

_NONE = np.zeros((), np.int32)
_RIVALS = {  # The kinds of access that each kind races with.
    "write": ("write", "update", "read", "volatile read"),
    "update": ("write", "read"),
    "read": ("write", "update"),
    "volatile read": ("write",),
}


class Accesses:
    def __init__(self, shadow: Shadow, timeline: Timeline, values: windows.Values) -> None:
        self.shadow, self.timeline, self.values = shadow, timeline, values
        self.stamps: dict[Buffer, Stamps] = dict(shadow.stamps)
        self._staged: dict[str, list[Array]] = {}

    def record(self, op: ops.Access, event: Event) -> Array | None:
        """Report a race with `op`. Returns the lanes in which it reads scratch that another program wrote."""
        stamps = self.stamps.get(op.buffer)
        if stamps is None:
            return None
        number = np.array(self.shadow.history.now, np.int32)
        self.shadow.history.events.append(event)
        kind, leftover = _kind(op), None
        for rival in _RIVALS[kind]:
            for earlier in stamps.by_kind.get(rival, ()):
                lanes = self._compare(op, event, self._read(earlier, op))
                if lanes is not None and rival in ("write", "update"):
                    leftover = lanes if leftover is None else leftover | lanes
        if kind == "write":
            for overwritten in stamps.by_kind.get("update", ()):
                windows.write(overwritten, op.window, _NONE, self.values)
        else:
            self._keep_unordered(op, *stamps.of(kind))
        windows.write(stamps.of(kind)[0], op.window, number, self.values)
        return leftover

    def _keep_unordered(self, op: ops.Access, last: Array, beside: Array) -> None:
        """`op` is about to replace the last access of its kind, which still matters if nothing orders the two."""
        replaced = self._read(last, op)
        if unordered := [n for n in distinct(replaced) if self.timeline.conflict(n)]:
            kept = np.where(np.isin(replaced, unordered), replaced, self._read(beside, op))
            windows.write(beside, op.window, kept, self.values)

    def _read(self, stamps: Array, op: ops.Access) -> Array:
        return windows.read(stamps, op.window, None, self.values)

    def _compare(self, op: ops.Access, event: Event, stamps: Array) -> Array | None:
        shadow, leftover = self.shadow, []
        for number in distinct(stamps):
            earlier = shadow.history.events[number]
            if not (reason := self.timeline.conflict(number)):
                continue
            if isinstance(reason, ParallelLoop) and op.buffer in shadow.roles.private:
                leftover.append(number)
            elif (response := shadow.checks.copies if reason == "copy" else shadow.checks.races) != "ignore":
                active, offsets = windows.locate(op.buffer.shape, op.window, self.values)
                elements = places.elements(op.buffer, offsets[stamps[active] == number])
                shadow.respond(response, reports.race(event, earlier, elements, reason))
        return np.isin(stamps, leftover) if leftover and shadow.checks.races != "ignore" else None

    def move_block(self, op: ops.Access) -> None:
        """A block that moves to or from its stand-in takes its history along."""
        stamps = self.stamps.get(op.buffer)
        if isinstance(op, ops.Load):
            history = stamps.by_kind if stamps else {}
            self._staged = {kind: [self._read(each, op) for each in arrays] for kind, arrays in history.items()}
        elif stamps:
            for kind in {*stamps.by_kind, *self._staged}:
                for each, moved in zip(stamps.of(kind), self._staged.get(kind, [_NONE] * 2), strict=False):
                    windows.write(each, op.window, moved, self.values)


def _kind(op: ops.Access) -> str:
    if isinstance(op, ops.Load):
        return "volatile read" if op.volatile else "read"
    return "write" if isinstance(op, ops.Store) else "update"


def distinct(stamps: Array) -> list[int]:
    if (last := int(stamps.max())) == stamps.min():
        return [last] if last else []
    flat = stamps.reshape(-1)
    return [n for n in np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist() if n]
