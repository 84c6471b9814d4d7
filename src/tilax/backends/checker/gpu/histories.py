"""For each element, every access that a later one may race with: the last write, and what has come since."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilax.backends.checker.accesses import distinct
from tilax.backends.checker.gpu.clocks import ORDERED, Access, Clock, Queue, sees
from tilax.ir import Buffer
from tilax.ir.numerics import Array

Chain: TypeAlias = "tuple[Access, Chain] | None"  # Latest first. Elements share the tails.
# Why two accesses conflict: nothing orders them, the first was only issued before the second, no `commit_smem` lies
# between them, or the barrier that orders them does not order the tensor core.
Reason: TypeAlias = Literal["unordered", "running", "uncommitted", "plain barrier"]

_TIDIED = 8  # How far down a chain to look for accesses that a new one stands for. The rest only cost time.
_NEEDING_COMMIT = ("fetch", "send", "wgmma", "tcgen05", "product")  # The others use SMEM as plain accesses do.


class Past(NamedTuple):
    write: Access | None = None
    reads: Chain = None
    updates: Chain = None

    def rivals(self, verb: str) -> Iterator[Access]:
        for chain in (None if verb == "read" else self.reads, None if verb == "update" else self.updates):
            while chain:
                access, chain = chain
                yield access
        if self.write:
            yield self.write


class History:
    """Elements with the same past hold the same number."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.numbers = np.zeros(buffer.shape, np.int32)
        self.pasts = [Past()]

    def rivals(self, numbers: Array, verb: str) -> dict[Access, list[int]]:
        """The accesses that one of this kind must follow, each with the numbers of its elements."""
        found: dict[Access, list[int]] = {}
        for number in distinct(numbers):
            for access in self.pasts[number].rivals(verb):
                found.setdefault(access, []).append(number)
        return found

    def after(self, numbers: Array, access: Access, clock: Clock) -> Array:
        """What `numbers` become, in a shape that stretches to theirs."""
        first = len(self.pasts)
        if access.verb == "write":
            self.pasts.append(Past(access))
            return np.array(first, np.int32)
        present = [0] * (not numbers.all()) + distinct(numbers)
        for write, reads, updates in [self.pasts[number] for number in present]:
            if access.verb == "read":
                self.pasts.append(Past(write, self._extended(reads, access, clock), updates))
            else:
                self.pasts.append(Past(write, reads, self._extended(updates, access, clock)))
        return np.asarray(first + (np.searchsorted(present, numbers) if len(present) > 1 else 0), np.int32)

    def _extended(self, chain: Chain, access: Access, clock: Clock) -> Chain:
        kept = []
        for _ in range(_TIDIED):
            if chain is None:
                break
            earlier, chain = chain
            ends_first = earlier.end and access.end and earlier.end[0] == access.end[0]
            if not ends_first and conflict(earlier, access, clock, self.buffer):
                kept.append(earlier)
        for each in (*reversed(kept), access):
            chain = each, chain
        return chain


def conflict(earlier: Access, access: Access, clock: Clock, buffer: Buffer) -> Reason | None:
    """What keeps `earlier` from being over when `access` begins, whose issuer has this clock."""
    work = access.work
    if work and earlier.work and _is_pipelined(earlier, access):
        return None
    if not earlier.is_over(clock):
        return "running" if earlier.work and sees(clock, earlier.issue) else "unordered"
    if buffer.space == "smem" and work and work.kind in _NEEDING_COMMIT and not earlier.work:
        entry, time = earlier.issue
        if earlier.verb != "read" and not sees(clock, (entry + Queue.COMMITTED, time)):
            return "uncommitted"
    if buffer.space == "tmem" and earlier.thread is not access.thread and earlier.work and earlier.end:
        entry, count = earlier.end
        if not sees(clock, (entry + ORDERED, count)):
            return "plain barrier"
    return None


def _is_pipelined(earlier: Access, access: Access) -> bool:
    """Whether the hardware orders two pieces of work by itself."""
    first, second = earlier.work, access.work
    assert first is not None
    assert second is not None
    if first is second:
        return True
    if not (first.end and second.end) or first.end[0] != second.end[0]:
        return False
    return second.kind == "product" or (first.kind == second.kind and first.kind in ("wgmma", "tcgen05", "tmem store"))
