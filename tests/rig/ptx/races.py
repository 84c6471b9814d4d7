"""Finds accesses by different warps of a program that conflict, with no barrier between them.

Warps run in lockstep here, so a missing barrier would change no result. Instead, accesses are logged with the barrier
interval that they fall in. Few are ever compared, since most instructions touch a range that no store overlaps.

Programs use their shared memory alike, so that is watched in only a few programs of a large batch.
"""

from dataclasses import dataclass

import numpy as np

from rig.ptx.errors import Fault
from rig.ptx.formats import UINT
from rig.ptx.syntax import Instruction

# The copy engine's REFILL conflicts only with what came before. An mbarrier orders what comes after.
READ, WRITE, REFILL = range(3)

_WATCHED_PROGRAMS = 4
_ADDRESS_BITS = 48
_MOST_INTERVALS = 2**14  # So that an interval and an address fit in one key.
_MOST_LOGGED = 2**22  # The log is checked and emptied at this size, so a race that spans that moment is missed.


@dataclass(slots=True)
class _Access:
    kind: int
    addresses: np.ndarray
    threads: np.ndarray  # Broadcasts against the addresses.
    size: int
    span: tuple[int, int]
    data: np.ndarray | None
    instruction: Instruction
    intervals: np.ndarray  # By program.


class RaceDetector:
    def __init__(self, machine):
        self.machine = machine
        sample = np.linspace(0, len(machine.numbers) - 1, _WATCHED_PROGRAMS).round()
        self.watched = np.isin(machine.program, sample)  # By thread.
        self._reset()

    def _reset(self):
        self.logs, self.logged = {"shared": [], "global": []}, 0
        self.intervals = np.arange(len(self.machine.numbers))
        self.next_interval = len(self.intervals)

    def record(self, kind, space, addresses, threads, size, span, data=None, instruction=None):
        """Along the first axis of the arrays, each entry belongs to one program."""
        if self.machine.width == 32:
            return
        if space == "shared" and len(self.intervals) > _WATCHED_PROGRAMS:
            kept = np.flatnonzero(self.watched[threads.reshape(len(threads), -1)[:, 0]])
            if not kept.size:
                return
            addresses, threads, data = addresses[kept], threads[kept], None if data is None else data[kept]
        instruction = instruction or self.machine.instruction
        self.logs[space].append(_Access(kind, addresses, threads, size, span, data, instruction, self.intervals))
        self.logged += addresses.size
        if self.logged > _MOST_LOGGED:
            self.check()

    def barrier(self, lanes, everyone):
        if everyone or self.next_interval > _MOST_INTERVALS:
            self.check()
        else:
            passed = lanes.mask.reshape(len(self.intervals), -1).any(axis=1)
            self.intervals = np.where(passed, self.next_interval + np.cumsum(passed), self.intervals)
            self.next_interval += 1 + np.count_nonzero(passed)

    def check(self):
        for space, log in self.logs.items():
            for accesses in _overlapping(log):
                kinds = {access.kind for access in accesses}
                if WRITE in kinds or len(kinds) > 1:
                    self._compare(space, accesses)
        self._reset()

    def _compare(self, space, accesses):
        unit = min(8, *(access.size for access in accesses))
        keys = [self._keys(access, unit) for access in accesses]
        key = np.concatenate([x.ravel() for x in keys])
        if np.diff(np.sort(key)).all():
            return
        # From here on, the accesses to each unit of memory form a run, in the order in which they happened.
        order = np.argsort(key, kind="stable")
        key, source = key[order], np.repeat(np.arange(len(keys)), [x.size for x in keys])[order]
        threads = [np.broadcast_to(a.threads[..., None], x.shape).ravel() for a, x in zip(accesses, keys, strict=True)]
        thread = np.concatenate(threads)[order]
        kind = np.array([access.kind for access in accesses])[source]
        starts = np.flatnonzero(np.diff(key, prepend=-1))
        lengths = np.diff(starts, append=key.size)
        warp, time = 1 << self.machine.thread[thread] // 32, np.arange(key.size)

        def warps(chosen):
            return np.bitwise_or.reduceat(warp * chosen, starts)

        def before_last(chosen):
            return time < np.maximum.reduceat(time * chosen, starts).repeat(lengths)

        def differ(values, chosen):
            first = np.minimum.reduceat(np.where(chosen, time, key.size - 1), starts).repeat(lengths)
            return np.logical_or.reduceat(chosen & (values != values[first]), starts)

        reads, writes, refills = kind == READ, kind == WRITE, kind == REFILL
        writers = warps(writes)
        racy = (writers != 0) & (warps(reads) & ~writers != 0)
        racy |= warps(~refills & before_last(refills)) & ~warps(refills) != 0
        # Several warps may write one value, and then read it back.
        if (several := np.bitwise_count(writers) > 1).any():
            data = np.concatenate([_units(a, x.size, unit) for a, x in zip(accesses, keys, strict=True)])[order]
            known = writes & np.array([access.data is not None for access in accesses])[source]
            # The elements of one scatter may collide by design. It is many instructions, from one line of source.
            origins = np.array([hash(a.instruction.origin if space == "global" else a.instruction) for a in accesses])
            clash = differ(data, known) & differ(origins[source], known)
            racy |= several & (clash | (warps(reads & before_last(writes)) != 0))
        if racy.any():
            run = slice(start := starts[racy.argmax()], start + lengths[racy.argmax()])
            self._report(space, key[start], [accesses[n] for n in source[run]], thread[run])

    def _keys(self, access, unit):
        interval = access.intervals[self.machine.program[access.threads]]
        return ((interval << _ADDRESS_BITS) + access.addresses)[..., None] + np.arange(0, access.size, unit)

    def _report(self, space, key, accesses, threads):
        verbs = {READ: "reads", WRITE: "writes", REFILL: "has the copy engine write"}
        events = {
            f"warp {self.machine.thread[thread] // 32} {verbs[access.kind]} it in {access.instruction}": None
            for access, thread in zip(accesses, threads, strict=True)
        }
        program, address = self.machine.numbers[self.machine.program[threads[0]]], key % 2**_ADDRESS_BITS
        headline = f"race on {space} address {address:#x} in program {program}, with no barrier between these:"
        raise Fault("\n  ".join([headline, *events]))


def _overlapping(log):
    """Groups of accesses whose spans are connected, each in the order of the log."""
    if all(access.kind == READ for access in log):
        return []
    groups, end = [], -1
    for n in sorted(range(len(log)), key=lambda n: log[n].span):
        if log[n].span[0] >= end:
            groups.append([])
        groups[-1].append(n)
        end = max(end, log[n].span[1])
    return [[log[n] for n in sorted(group)] for group in groups]


def _units(access, count, unit):
    return np.zeros(count, UINT[unit]) if access.data is None else access.data.view(UINT[unit]).ravel()
