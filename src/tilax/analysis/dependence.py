"""Loop-carried dependence analysis: whether the iterations of a loop meet in memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilax.analysis.effects import accesses, buffer_users, defined_in, effects
from tilax.analysis.facts import Facts
from tilax.analysis.inequalities import in_worst_lane
from tilax.analysis.points import Points
from tilax.analysis.windows import is_box, length, window_values
from tilax.ir import Affine, Block, Buffer, Value, Window, ops, traverse
from tilax.ir.numerics import Array
from tilax.ir.remarks import remark

_PAIRED = 12  # More accesses than this to one buffer are only compared all together.
_ENUMERATED = 64


class Dependence(NamedTuple):
    doubts: set[Buffer]  # Buffers on which iterations may meet.
    conflict: ops.Access | None  # An access at which they certainly do. Atomics never conflict.


def dependence(loop: ops.For, facts: Facts, around: Callable[[], Points], *, in_full: bool = True) -> Dependence:
    """Compare iterations by their index expressions, then by listing them. `around` gives the points outside.

    Unless `in_full`, it stops at the first doubt, and looks for no conflict.
    """
    doubts, conflict, private, inner = set[Buffer](), None, traverse.scratch(loop), defined_in(loop)
    for buffer, group in accesses([loop]).items():
        if buffer in private or _commute(group) or is_partitioned(loop, group, inner, facts):
            continue
        listing = _Listing(loop, buffer, around()) if len(group) <= _ENUMERATED else None
        if listing is None:
            remark("budget", f"{buffer.name} has too many accesses in a loop to compare them one by one.", group[0].loc)
        elif listing.is_partitioned():
            continue
        doubts.add(buffer)
        if not in_full:
            return Dependence(doubts, None)
        if listing and not conflict:
            conflict = listing.conflict()
    if doubts and not conflict:
        conflict = next((op for op in _repeated_stores(loop) if op.buffer in doubts), None)
    return Dependence(doubts, conflict)


def _commute(group: Sequence[ops.Access]) -> bool:
    kinds = {op.kind if isinstance(op, ops.Atomic) and op.result is None else type(op) for op in group}
    return len(kinds) == 1 and kinds <= {ops.Load, "add", "max", "min", "and", "or", "xor"}


def is_partitioned(loop: ops.For, group: Sequence[ops.Access], inner: set[Value], facts: Facts) -> bool:
    """Whether no iteration touches what another writes. `inner` holds the values that the loop defines."""

    def separates(axis: int, windows: Sequence[Window]) -> bool:
        """Whether each iteration stays within a stride of its own along an axis."""
        starts = {
            Affine(tuple((a, n) for a, n in w.index[axis].without_lanes().terms if a is loop.counter or a not in inner))
            for w in windows
        }
        start = starts.pop()
        stride = abs(start.coefficient(loop.counter))
        if starts or not stride or any(value.shape for value in start.values):
            return False
        least = min(facts.range(w.index[axis] - start, w.shape)[0] for w in windows)
        for window in windows:
            with facts.scope():
                for guard in window.guards:
                    facts.assume(guard)
                if not facts.proves(start + least + stride - 1 - window.index[axis], window.shape):
                    return False
        return True

    def never_meet(axis: int, a: Window, b: Window) -> bool:
        (a_low, a_high), (b_low, b_high) = (facts.range(w.index[axis], w.shape) for w in (a, b))
        return a_high < b_low or b_high < a_low

    axes = range(len(group[0].buffer.shape))
    windows = list(dict.fromkeys(op.window for op in group))
    if any(separates(axis, windows) for axis in axes):
        return True
    written = dict.fromkeys(op.window for op in group if not isinstance(op, ops.Load))
    return len(windows) <= _PAIRED and all(
        any(never_meet(axis, a, b) or separates(axis, (a, b)) for axis in axes)
        for a, b in itertools.product(written, windows)
    )


def _repeated_stores(loop: ops.For) -> Iterator[ops.Store]:
    """Stores that every iteration makes, each time over part of what the one before wrote."""
    varying, written = {loop.counter, *loop.carried}, effects([loop]).writes

    def overlaps_next(window: Window) -> bool:
        used = varying.intersection(window_values(window))
        short = all(abs(x.coefficient(loop.counter)) < length(x, window.shape) for x in window.index)
        return window.mask is None and (not used or (used == {loop.counter} and is_box(window) and short))

    def search(block: Block) -> Iterator[ops.Store]:
        for op in block.ops:
            if isinstance(op, ops.Store) and overlaps_next(op.window):
                yield op
            if isinstance(op, ops.For | ops.If):
                varying.update(op.carried if isinstance(op, ops.For) else ())
                for inner in traverse.blocks(op) if varying.isdisjoint(traverse.deciding(op)) else ():
                    yield from search(inner)
            reads_state = isinstance(op, ops.Load | ops.Atomic) and op.buffer in written
            if reads_state or traverse.blocks(op) or not varying.isdisjoint(traverse.operands(op)):
                varying.update(traverse.results(op))

    return search(loop.body)


class _Listing:
    """Every time that a loop accesses a buffer, for index maps that are not linear."""

    def __init__(self, loop: ops.For, buffer: Buffer, outside: Points) -> None:
        self._buffer, self._outside = buffer, outside
        self._iterations = outside.enter(loop, loop.body)
        self._sites: list[tuple[ops.Access, Points]] = []
        self._is_static = self._iterations.value(loop.counter) is not None
        self._iterations.certain = True
        if self._is_static:
            self._collect(loop.body, self._iterations)

    def _collect(self, block: Block, points: Points) -> None:
        for op in buffer_users(block)[self._buffer] if points.count or not points.complete else ():
            if isinstance(op, ops.Access):
                self._sites.append((op, points))
            for inner in traverse.blocks(op):
                if self._buffer in buffer_users(inner):
                    self._collect(inner, points.enter(op, inner))

    def is_partitioned(self) -> bool:
        """Whether the buffer can be cut into cells, so that each one that is written belongs to one iteration."""
        if not self._is_static or not all(points.complete for _, points in self._sites):
            return False
        cells: list[list[Array]] = [[] for _ in self._sites]
        for axis in range(len(self._buffer.shape)) if self._sites else ():
            starts, lengths = [], []
            for op, points in self._sites:
                x, shape = op.window.index[axis], op.window.shape
                if (start := points.at_each(in_worst_lane(x, shape))) is not None:
                    starts.append(start)
                    lengths.append(length(x, shape))
            if len(starts) == len(self._sites):
                size, base = max(lengths), min(start.min() for start in starts)
                if all(np.all((start - base) % size + n <= size) for start, n in zip(starts, lengths, strict=True)):
                    for cell, start in zip(cells, starts, strict=True):
                        cell.append((start - base) // size)
        everywhere = [np.ones(points.count, bool) for _, points in self._sites]
        return self._shared(self._sites, cells, everywhere) is None

    def conflict(self) -> ops.Access | None:
        """A store whose first lane is certainly the first lane of an access in another iteration."""
        sites, elements, active = [], [], []
        for op, points in self._sites:
            window = op.window
            firsts = [points.at_each(x.without_lanes()) for x in window.index + window.guards]
            found = [x for x in firsts if x is not None]
            is_known = window.mask is None and len(found) == len(firsts)
            if is_known and points.certain and not isinstance(op, ops.Atomic):
                sites.append((op, points))
                elements.append(found[: len(window.index)])
                active.append(np.all([np.ones(points.count, bool), *(x >= 0 for x in found[len(window.index) :])], 0))
        return self._shared(sites, elements, active)

    def _shared(
        self, sites: Sequence[tuple[ops.Access, Points]], places: Sequence[list[Array]], active: Sequence[Array]
    ) -> ops.Access | None:
        """A write to a place that two iterations touch, within one run of the loop."""
        tables = [
            np.stack([p.origins(self._outside), *place, p.origins(self._iterations), np.full(p.count, n)])[:, keep]
            for n, ((_, p), place, keep) in enumerate(zip(sites, places, active, strict=True))
        ]
        table = np.concatenate(tables, axis=1) if tables else np.empty((0, 0))
        if not table.size:
            return None
        table = table[:, np.lexsort(table[::-1])]
        is_new = np.concatenate([[True], np.any(np.diff(table[:-2]) != 0, axis=0)])
        place = np.cumsum(is_new)
        is_shared = np.isin(place, place[1:][~is_new[1:] & (np.diff(table[-2]) != 0)])
        return next((op for n in np.unique(table[-1, is_shared]) if not isinstance(op := sites[n][0], ops.Load)), None)
