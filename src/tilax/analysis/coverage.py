"""Whether a block writes scratch before it reads it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeAlias

from tilax.analysis.effects import accesses, defined_in, fills, is_box, span
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Buffer, Op, Window, ops, traverse

_Box: TypeAlias = tuple[tuple[Affine, Affine], ...]  # The first and last position along each axis.
_BOXES_KEPT = 16


@dataclass(slots=True)
class _Written:
    """Elements that have certainly been written."""

    boxes: list[_Box] = field(default_factory=list)
    windows: set[Window] = field(default_factory=set)

    def add(self, box: _Box) -> None:
        for old in self.boxes:
            differing = [axis for axis, ends in enumerate(box) if ends != old[axis]]
            if len(differing) == 1:
                axis = differing[0]
                for first, second in ((old[axis], box[axis]), (box[axis], old[axis])):
                    if first[1] + 1 == second[0]:
                        self.boxes.remove(old)
                        return self.add((*box[:axis], (first[0], second[1]), *box[axis + 1 :]))
        self.boxes = [*self.boxes[1 - _BOXES_KEPT :], box]
        return None


def may_read_unwritten(block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `block` may read an element of `buffer` that it has not written. `facts` has learnt the block."""
    whole = tuple((Affine(), Affine.of(size - 1)) for size in buffer.shape)

    def box_of(window: Window) -> _Box:
        return tuple(span(x, window.shape, facts) for x in window.index)

    def contains(outer: _Box, inner: _Box) -> bool:
        return all(facts.proves(c - a) and facts.proves(b - d) for (a, b), (c, d) in zip(outer, inner, strict=True))

    def reads_early(block: Block, written: _Written) -> bool:
        for op in block.ops:
            if whole in written.boxes:
                return False
            if isinstance(op, ops.Store) and op.buffer is buffer:
                written.windows.add(op.window)
                if is_box(op.window):
                    written.add(box_of(op.window))
            elif isinstance(op, ops.Load | ops.Atomic) and op.buffer is buffer and op.window not in written.windows:
                box = box_of(op.window)
                if not any(contains(old, box) for old in written.boxes):
                    return True
            after = [_Written(list(written.boxes), set(written.windows)) for _ in traverse.blocks(op)]
            if any(map(reads_early, traverse.blocks(op), after)):
                return True
            if isinstance(op, ops.If):
                written.boxes = [box for box in after[0].boxes if box in after[1].boxes]
            elif isinstance(op, ops.For):
                for box in [box for box in after[0].boxes if box not in written.boxes]:
                    if (swept := _swept(box, op, facts)) is not None:
                        written.add(swept)
        return False

    return reads_early(block, _Written())


def _swept(box: _Box, loop: ops.For, facts: Facts) -> _Box | None:
    """The box that all iterations of a loop fill, if each fills `box`."""
    counter, inner = loop.counter, defined_in(loop) - {loop.counter}
    if not facts.proves(loop.upper - loop.lower - 1) or any(v in inner for ends in box for x in ends for v in x.values):
        return None
    moving = [axis for axis, ends in enumerate(box) if any(x.coefficient(counter) for x in ends)]
    if len(moving) != 1:
        return None if moving else box
    axis = moving[0]
    first, last = box[axis]
    step, length = first.coefficient(counter), last - first + 1
    if not length.is_constant or abs(step) > length.constant:
        return None
    early, late = (loop.lower, loop.upper - 1)[:: 1 if step > 0 else -1]
    ends = first + (early - counter) * step, last + (late - counter) * step
    return (*box[:axis], ends, *box[axis + 1 :])


def leaves_zeros(block: Block, buffer: Buffer, facts: Facts) -> bool:
    """Whether `buffer` holds only zero bits after `block`, if it did before."""
    users = [op for op in block.ops if buffer in accesses([op])]
    if users and isinstance(last := users[-1], ops.Store):
        value = facts.constant(last.value)
        return value is not None and value == 0 and math.copysign(1, value) > 0 and fills(last.window, buffer)
    return all(
        not isinstance(op, ops.Access) and all(leaves_zeros(inner, buffer, facts) for inner in traverse.blocks(op))
        for op in users
    )


def read_from_earlier_iteration(loop: ops.For, buffer: Buffer, facts: Facts) -> Op | None:
    """An access that shows `buffer` to carry state from one iteration of `loop` to the next, if there is one.

    That is a write which only the first iteration makes, or a read which its own iteration cannot have written.
    """
    stored: list[list[tuple[int, int]]] = []

    def is_unwritten(window: Window) -> bool:
        if not stored or not window.is_total or any(x.values for x in window.index):
            return not stored
        corners = zip(*(facts.range(x, window.shape) for x in window.index), strict=True)
        return any(
            not any(all(low <= at <= high for at, (low, high) in zip(corner, box, strict=True)) for box in stored)
            for corner in corners
        )

    def search(block: Block, conditional: bool) -> Op | None:
        for op in block.ops:
            if isinstance(op, ops.Access) and op.buffer is buffer:
                if not isinstance(op, ops.Store) and not conditional and is_unwritten(op.window):
                    return op
                if not isinstance(op, ops.Load):
                    stored.append([facts.range(x, op.window.shape) for x in op.window.index])
            known = facts.decide(op.condition) if isinstance(op, ops.If) else None
            for inner in traverse.blocks(op):
                if isinstance(op, ops.If) and known is (inner is not op.then):
                    writes = (x for x in accesses(inner.ops).get(buffer, ()) if not isinstance(x, ops.Load))
                    found: Op | None = next(writes, None)
                else:
                    found = search(inner, conditional or (isinstance(op, ops.If) and known is None))
                if found is not None:
                    return found
        return None

    with facts.scope():
        facts.assume(Affine.of(loop.counter) - loop.lower - 1)
        return search(loop.body, False)
