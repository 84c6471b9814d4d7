"""Barrier insertion between a program's own accesses to global memory.

    store @tmp[l0], %x                      store @tmp[l0], %x
    %y = load @tmp[7 - l0]          =>      barrier
                                            %y = load @tmp[7 - l0]

A program is many threads, and Triton chooses which of them holds which lane. So two accesses that may touch one
element need a barrier between them unless both only read. A barrier also keeps Triton from loading ahead in a loop.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from tilax.analysis.effects import defined_in, impure_ops, is_parallel
from tilax.analysis.windows import Box, Span, bounding_box, span, spans_disjoint
from tilax.backends.cuda.dialect import Barrier
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Block, Buffer, Op, Value, ops, traverse
from tilax.ir.rewrite import update

_UNBOUNDED = 1 << 256  # Further than any index reaches.
_MOST_PENDING = 256  # Past this many accesses, a barrier is cheaper than comparing them all.


def insert_barriers(block: Block, ranges: Ranges, *, fence_atomics: bool) -> Block:
    return _Inserter(ranges, fence_atomics).block(block, frozenset())[0]


def needs_order(block: Block, buffer: Buffer, ranges: Ranges) -> bool:
    """Whether any two accesses to `buffer` would need a barrier between them."""
    ordered = _Inserter(ranges, fence_atomics=False, only=buffer).block(block, frozenset())[0]
    return any(isinstance(op, Barrier) for op in traverse.walk(ordered))


@dataclass(frozen=True, slots=True)
class _Touch:
    buffer: Buffer
    kind: str  # "load", "store", or the kind of an atomic.
    box: Box  # Empty if it may touch any element.
    fences: bool = False


_Pending = frozenset[_Touch]  # The accesses since the last barrier.


class _Inserter:
    def __init__(self, ranges: Ranges, fence_atomics: bool, only: Buffer | None = None) -> None:
        self.ranges = ranges
        self.fence_atomics = fence_atomics
        self.only = only

    def touches(self, root: Op) -> list[_Touch]:
        accesses = (op for op in impure_ops([root]) if isinstance(op, ops.Access))
        return [self.touch(op) for op in accesses if self.only in (None, op.buffer)]

    def touch(self, op: ops.Access) -> _Touch:
        if isinstance(op, ops.Atomic):
            shows_order = op.kind in ("xchg", "cas") or op.result is not None
            return _Touch(op.buffer, op.kind, (), self.fence_atomics or shows_order)
        box = bounding_box(op.window, self.ranges)
        return _Touch(op.buffer, "load" if isinstance(op, ops.Load) else "store", box, ops.synchronises(op))

    def clashes(self, earlier: Iterable[_Touch], later: Collection[_Touch]) -> tuple[Buffer, ...]:
        found: set[Buffer] = set()
        for x in earlier:
            if x.buffer not in found and any(self.clash(x, y) for y in later):
                found.add(x.buffer)
        return tuple(sorted(found, key=lambda buffer: buffer.name))

    def clash(self, x: _Touch, y: _Touch) -> bool:
        if x.fences or y.fences:
            return True
        if x.buffer is not y.buffer or (x.kind == y.kind and x.kind != "store"):
            return False
        return not any(spans_disjoint(p, q, self.ranges) for p, q in zip(x.box, y.box, strict=False))

    def forget(self, touches: Iterable[_Touch], values: Collection[Value], counter: Value | None = None) -> _Pending:
        """The same accesses, seen from where `values` have changed and `counter` has risen."""

        def loosen(ends: Span) -> Span:
            first, last = span(ends[0], (), self.ranges, values)[0], span(ends[1], (), self.ranges, values)[1]
            step = first.coefficient(counter) if counter else 0
            return first - (_UNBOUNDED if step > 0 else step), last + (_UNBOUNDED if step < 0 else -step)

        return frozenset(replace(touch, box=tuple(map(loosen, touch.box))) for touch in touches)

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
                op, pending = update(op, then=then, otherwise=otherwise), first | second
            elif isinstance(op, ops.For | ops.While):
                body, left = self.loop(op)
                op, pending = update(op, body=body), pending | left
            new.append(op)
        return update(block, ops=tuple(new)), pending

    def loop(self, op: ops.For | ops.While) -> tuple[Block, _Pending]:
        body, left = self.block(op.body, frozenset())
        counter = op.counter if isinstance(op, ops.For) else None
        inside = defined_in(op)
        earlier = self.forget(left, inside - {counter}, counter)
        if is_parallel(op):
            # Its iterations share nothing but the memory that their scratch takes in turn.
            scratch = traverse.scratch(body)
            earlier = frozenset(touch for touch in earlier if touch.buffer in scratch)
        if earlier:
            body = self.block(body, earlier)[0]
        return body, self.forget(left, inside)
