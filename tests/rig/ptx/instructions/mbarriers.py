"""Barriers in shared memory, which count arrivals and the bytes of copies."""

from dataclasses import dataclass, field

import numpy as np

from rig.ptx.decoding import decodes
from rig.ptx.errors import Fault
from rig.ptx.instructions.accesses import SHARED
from rig.ptx.memory import Location


@dataclass(slots=True)
class MBarrier:
    expected: int
    pending: int
    bytes_due: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)  # Functions that land a copy in flight, and return its size.

    def update(self, arrivals=0, bytes_due=0):
        self.pending -= arrivals
        self.bytes_due += bytes_due
        if self.pending < 0:
            raise Fault("more arrivals than the mbarrier expects")
        if self.pending == 0 and self.bytes_due == 0:
            self.phase, self.pending = self.phase + 1, self.expected


def keys_of(machine, lanes, address):
    """For each thread, what `machine.mbarriers` knows its barrier by."""
    return Location(machine, "shared", lanes.pick(address), lanes.threads, 8).parts[0].index


def find(machine, key):
    if key not in machine.mbarriers:
        raise Fault("the mbarrier is not initialised")
    return machine.mbarriers[key]


@decodes("mbarrier")
def mbarrier(d):
    action = d.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    d.need(*SHARED)
    d.need("b64")
    d.take("acquire", "release", "relaxed")
    d.take("cta", "cluster")
    {"init": _initialise, "inval": _invalidate, "arrive": _arrive, "expect_tx": _expect}.get(action, _wait)(d)


def _each_thread(d, act, place, value=None, targets=()):
    def compute(machine, lanes, address, value):
        machine.changes += 1
        pairs = zip(keys_of(machine, lanes, address).tolist(), lanes.pick(value).tolist(), strict=True)
        results = [act(machine, key, value) for key, value in pairs]
        return lanes.spread(np.array(results, np.uint64)) if targets else None

    d.effect(compute, [d.address(place), d.source(value or "1", "u32")], targets)


def _initialise(d):
    def act(machine, key, count):
        machine.mbarriers[key] = MBarrier(count, count)

    _each_thread(d, act, *d.operands(2))


def _invalidate(d):
    def act(machine, key, _):
        if find(machine, key).copies:
            raise Fault("a copy that was never waited for still needs the mbarrier")
        del machine.mbarriers[key]

    _each_thread(d, act, *d.operands(1))


def _expect(d):
    _each_thread(d, lambda machine, key, size: find(machine, key).update(bytes_due=size), *d.operands(2))


def _arrive(d):
    expects, (state, place, value) = d.take("expect_tx"), d.operands(2, 3)

    def act(machine, key, value):
        barrier = find(machine, key)
        phase = barrier.phase
        barrier.update(*((1, value) if expects else (value, 0)))
        return phase

    _each_thread(d, act, place, value, [] if state == "_" else [d.target(state)])


def _wait(d):
    type = "u32" if d.take("parity") else "b64"
    target, place, phase, _ = d.operands(3, 4)  # The last is how long it may wait.

    def compute(machine, lanes, address, phase):
        questions = keys_of(machine, lanes, address) * 2 + (lanes.pick(phase) & 1).astype(np.int64)
        asked, inverse = np.unique(questions, return_inverse=True)
        done = []
        for key, parity in (divmod(n, 2) for n in asked.tolist()):
            barrier = find(machine, key)
            while barrier.copies and barrier.phase % 2 == parity:
                barrier.update(bytes_due=-barrier.copies.pop(0)())
                machine.changes += 1
            done.append(barrier.phase % 2 != parity)
        machine.polled |= not all(done)
        return lanes.spread(np.array(done)[inverse])

    d.effect(compute, [d.address(place), d.source(phase, type)], [d.target(target)])
