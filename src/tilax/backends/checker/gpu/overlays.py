"""Which elements of a `RefUnion` share memory."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tilax.ir import Buffer, Kernel, dtypes, ops, traverse
from tilax.ir.numerics import Array


class Span(NamedTuple):
    """A buffer, with its first and last byte of SMEM or column of TMEM."""

    buffer: Buffer
    first: int
    last: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one block's part."""
        return self.buffer.shape[len(self.buffer.owners) :]

    def cells(self, offsets: Array) -> tuple[Array, Array]:
        """Where each of these elements of a block's part begins and ends. Tiling is taken to keep the order of rows."""
        if self.buffer.space == "tmem":
            rows, columns = self.shape[-2:]
            offsets = offsets // (rows * columns) * columns + offsets % columns
            room, count = self.last + 1 - self.first, math.prod(self.shape) // rows
        else:
            room, count = dtypes.bits(self.buffer.dtype), 8
        return self.first + offsets * room // count, self.first - (-(offsets + 1) * room // count)


def overlaps(kernel: Kernel) -> dict[Buffer, list[tuple[Span, Span]]]:
    """For each buffer, itself beside each buffer of another group that it shares memory with."""
    found: dict[Buffer, list[tuple[Span, Span]]] = {}
    for op in traverse.walk(kernel.body):
        if isinstance(op, ops.Overlay):
            for group, other_group in itertools.permutations(op.groups, 2):
                for own, other in itertools.product(*(itertools.starmap(Span, x) for x in (group, other_group))):
                    if own.first <= other.last and other.first <= own.last and own.buffer.size and other.buffer.size:
                        found.setdefault(own.buffer, []).append((own, other))
    return found


def overwritten(own: Span, offsets: Array, other: Span) -> Array:
    """The offsets in `other` that a write to these offsets of `own`, all in one block, covers."""
    if not offsets.size:
        return offsets
    size, other_size = math.prod(own.shape), math.prod(other.shape)
    (starts, stops), (other_starts, other_stops) = own.cells(offsets % size), other.cells(np.arange(other_size))
    length = max(stops.max(), other_stops.max()) + 1
    depth = np.cumsum(np.bincount(starts, minlength=length) - np.bincount(stops, minlength=length))
    written_before = np.concatenate([[0], np.cumsum(depth > 0)])
    hit = np.flatnonzero(written_before[other_stops] > written_before[other_starts])
    return np.asarray(offsets[0] // size * other_size + hit)
