"""Asynchronous work that threads commit in groups, and that is done only when they wait for it."""

import numpy as np

from rig.ptx.decoding import immediate

_DONE = np.iinfo(np.int64).max  # In place of a group's number.


class Queue:
    def __init__(self, machine):
        self.committed = np.zeros(machine.size, np.int64)  # How many groups each thread has closed.
        self.pending = []

    def add(self, threads, complete):
        """`complete` takes a mask or a slice, which says for which of `threads` the work is now done."""
        self.pending.append((threads, self.committed[threads], complete))

    def commit(self, lanes):
        self.committed += lanes.mask

    def wait(self, lanes, allowed):
        """Complete all but the latest `allowed` groups of these threads."""
        oldest_left, pending, self.pending = np.where(lanes.mask, self.committed - allowed, 0), self.pending, []
        for threads, groups, complete in pending:
            due = groups < oldest_left[threads]
            if due.any():
                complete(slice(None) if due.all() else due)
                groups[due] = _DONE
            if groups.min() != _DONE:
                self.pending.append((threads, groups, complete))

    def finish(self):
        for _, groups, complete in self.pending:
            complete(groups != _DONE)


def queue_of(machine, kind):
    if kind not in machine.queues:
        machine.queues[kind] = Queue(machine)
    return machine.queues[kind]


def decode_commit(d, *kinds):
    def commit(machine, lanes):
        for kind in kinds:
            queue_of(machine, kind).commit(lanes)

    d.operands(0)
    d.effect(commit)


def decode_wait(d, *kinds, allowed=None):
    def wait(machine, lanes):
        for kind in kinds:
            queue_of(machine, kind).wait(lanes, allowed)

    allowed = immediate(*d.operands(1)) if allowed is None else allowed
    d.effect(wait)
