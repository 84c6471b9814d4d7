"""Barriers between a program's own accesses to global memory.

A program is many threads, and Triton chooses which of them holds which lane. So two accesses that may touch one
element need a barrier between them unless both only read. A barrier also keeps Triton from loading ahead in a loop.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from tilax.backends.cuda.dialect import Barrier
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Affine, Block, Buffer, Lane, Op, Order, Value, ops, traverse

_MOST_PENDING = 256  # Past this many accesses, a barrier is cheaper than comparing them all.


def synchronises(block: Block) -> bool:
    """Whether programs may be telling each other that data is ready, so that atomics must order other accesses."""
    return any(map(ops.synchronises, traverse.walk(block)))


def insert_barriers(block: Block, ranges: Ranges, *, fence_atomics: bool) -> Block:
    return _Inserter(ranges, fence_atomics).block(block, frozenset())[0]


def needs_order(block: Block, buffer: Buffer, ranges: Ranges) -> bool:
    """Whether any two accesses to `buffer` would need a barrier between them."""
    ordered = _Inserter(ranges, fence_atomics=False, only=buffer).block(block, frozenset())[0]
    return any(isinstance(op, Barrier) for op in traverse.walk(ordered))


@dataclass(frozen=True, slots=True)
class _Extent:
    """The indices from `start + low` to `start + high`, where `start` is made of scalars."""

    start: Affine
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class _Touch:
    buffer: Buffer
    kind: str  # "load", "store", or the kind of an atomic.
    extents: tuple[_Extent, ...]  # Empty if it may touch any element.
    fences: bool = False


_Pending = frozenset[_Touch]  # The accesses since the last barrier.


class _Inserter:
    def __init__(self, ranges: Ranges, fence_atomics: bool, only: Buffer | None = None) -> None:
        self.ranges = ranges
        self.fence_atomics = fence_atomics
        self.only = only

    def touches(self, root: Op) -> list[_Touch]:
        accesses = (op for op in traverse.walk(root) if isinstance(op, ops.Access))
        return [self.touch(op) for op in accesses if self.only in (None, op.buffer)]

    def touch(self, op: ops.Access) -> _Touch:
        if isinstance(op, ops.Atomic):
            shows_order = op.kind in ("xchg", "cas") or op.result is not None
            return _Touch(op.buffer, op.kind, (), self.fence_atomics or shows_order)
        extents = []
        for index in op.window.index:
            start = Affine(tuple((x, n) for x, n in index.terms if not isinstance(x, Lane) and not x.shape))
            extents.append(_Extent(start, *self.ranges.span(index - start, op.window.shape)))
        is_load = isinstance(op, ops.Load)
        return _Touch(
            op.buffer, "load" if is_load else "store", tuple(extents), isinstance(op, ops.Load) and op.volatile
        )

    def clashes(self, earlier: Iterable[_Touch], later: Collection[_Touch]) -> tuple[Buffer, ...]:
        found = {x.buffer for x in earlier for y in later if self.clash(x, y)}
        return tuple(sorted(found, key=lambda buffer: buffer.name))

    def clash(self, x: _Touch, y: _Touch) -> bool:
        if x.fences or y.fences:
            return True
        if x.buffer is not y.buffer or (x.kind == y.kind != "store"):
            return False
        for p, q in zip(x.extents, y.extents, strict=False):
            low, high = self.ranges.span(p.start - q.start)
            if low + p.low > q.high or high + p.high < q.low:
                return False
        return True

    def forget(self, touches: Iterable[_Touch], values: Collection[Value], counter: Value | None = None) -> _Pending:
        """The same accesses, seen from where `values` have changed and `counter` has risen."""

        def loosen(extent: _Extent) -> _Extent:
            lost = Affine(tuple(term for term in extent.start.terms if term[0] in values))
            low, high = self.ranges.span(lost)
            step = extent.start.coefficient(counter) if counter else 0
            back = (-math.inf, -step) if step > 0 else (-step, math.inf) if step else (0, 0)
            return _Extent(extent.start - lost, extent.low + low + back[0], extent.high + high + back[1])

        return frozenset(replace(touch, extents=tuple(map(loosen, touch.extents))) for touch in touches)

    def block(self, block: Block, pending: _Pending) -> tuple[Block, _Pending]:
        new: list[Op] = []
        for op in block.ops:
            # A loop waits once for what came before it, rather than in every iteration.
            buffers = () if isinstance(op, ops.If) else self.clashes(pending, self.touches(op))
            if buffers or len(pending) > _MOST_PENDING:
                new.append(Barrier(buffers))
                pending = frozenset()
            if isinstance(op, Barrier):
                pending = frozenset()
            elif isinstance(op, ops.Access):
                pending = pending.union(self.touches(op))
            elif isinstance(op, ops.If):
                (then, first), (otherwise, second) = self.block(op.then, pending), self.block(op.otherwise, pending)
                op, pending = replace(op, then=then, otherwise=otherwise), first | second
            elif isinstance(op, ops.For | ops.While):
                body, left = self.loop(op)
                op, pending = replace(op, body=body), pending | left
            new.append(op)
        return replace(block, ops=tuple(new)), pending

    def loop(self, op: ops.For | ops.While) -> tuple[Block, _Pending]:
        body, left = self.block(op.body, frozenset())
        counter = op.counter if isinstance(op, ops.For) else None
        inside = {*body.params, *traverse.definitions(body)}
        inside.update(
            param for inner in traverse.walk(body) for block in traverse.blocks(inner) for param in block.params
        )
        earlier = self.forget(left, inside - {counter}, counter)
        if isinstance(op, ops.For) and op.order is Order.PARALLEL:
            # Its iterations share nothing but the memory that their scratch takes in turn.
            scratch = traverse.scratch(body)
            earlier = frozenset(touch for touch in earlier if touch.buffer in scratch)
        if earlier:
            body = self.block(body, earlier)[0]
        return body, self.forget(left, inside)
