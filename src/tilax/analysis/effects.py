"""What a piece of a kernel does to memory, and how two windows relate."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tilax.analysis.inequalities import Inequalities, in_worst_lane
from tilax.ir import Affine, Buffer, Op, Shape, Value, Window, ops, traverse


@dataclass(slots=True)
class Effects:
    reads: set[Buffer] = field(default_factory=set)
    writes: set[Buffer] = field(default_factory=set)
    prints: bool = False
    asserts: bool = False
    synchronises: bool = False  # It may talk to another program, so no access moves across it.

    def commutes_with(self, other: Effects) -> bool:
        """Whether the two may change places. Asserts are left to the caller."""
        if self.synchronises or other.synchronises or (self.prints and other.prints):
            return False
        return not (self.writes & (other.reads | other.writes) or self.reads & other.writes)


def effects(roots: Iterable[Op]) -> Effects:
    found = Effects()
    for root in roots:
        for op in traverse.walk(root):
            if isinstance(op, ops.Access):
                if not isinstance(op, ops.Store):
                    found.reads.add(op.buffer)
                if not isinstance(op, ops.Load):
                    found.writes.add(op.buffer)
                found.synchronises |= ops.synchronises(op)
            elif isinstance(op, ops.TEAMWORK):
                found.writes.add(op.buffer)
                found.synchronises = found.asserts = True
            elif isinstance(op, ops.Assert):
                found.asserts = True
            elif isinstance(op, ops.Print):
                found.prints = True
    return found


def accesses(roots: Iterable[Op]) -> dict[Buffer, list[ops.Access]]:
    found: dict[Buffer, list[ops.Access]] = {}
    for root in roots:
        for op in traverse.walk(root):
            if isinstance(op, ops.Access):
                found.setdefault(op.buffer, []).append(op)
    return found


def defined_in(root: Op) -> set[Value]:
    """The values that the blocks of `root` define, at any depth."""
    found: set[Value] = set()
    for block in traverse.blocks(root):
        found.update(block.params)
        for op in block.ops:
            found.update(traverse.results(op), defined_in(op))
    return found


def window_values(window: Window) -> list[Value]:
    found = [value for expression in window.index + window.guards for value in expression.values]
    return found if window.mask is None else [*found, window.mask]


def is_gather(window: Window) -> bool:
    return any(value.shape for expression in window.index for value in expression.values)


def is_injective(window: Window) -> bool:
    """Whether no two lanes meet at one element."""
    moved = {axis for x in window.index if len(x.lanes) == 1 for axis in x.lanes}
    return not is_gather(window) and all(axis in moved for axis, n in enumerate(window.shape) if n > 1)


def is_box(window: Window) -> bool:
    """Whether the window touches every element between its first and last corners."""
    steps = [step for x in window.index for step in x.lanes.items()]
    distinct = len({axis for axis, _ in steps}) == len(steps)
    return window.is_total and not is_gather(window) and distinct and all(abs(n) == 1 for _, n in steps)


def span(expression: Affine, shape: Shape, facts: Inequalities) -> tuple[Affine, Affine]:
    """Scalar expressions for the least and the greatest that `expression` may be in a lane of `shape`."""
    tiles = Affine(tuple(term for term in expression.terms if isinstance(term[0], Value) and term[0].shape))
    low, high = facts.range(tiles, shape)
    rest = expression - tiles if tiles.terms else expression
    return in_worst_lane(rest, shape) + low, high - in_worst_lane(-rest, shape)


def fills(window: Window, buffer: Buffer) -> bool:
    """Whether the window touches every element of the buffer."""
    extents = (1 + sum(window.shape[axis] - 1 for axis in x.lanes) for x in window.index)
    return tuple(extents) == buffer.shape and is_box(window)


def are_disjoint(a: Window, b: Window, facts: Inequalities) -> bool:
    """Whether two windows on one buffer share no element, when their atoms have the same values."""
    for x, y in zip(a.index, b.index, strict=True):
        if x.terms == y.terms and not is_gather(a):
            reach = sum(abs(n) * (max(a.shape[axis], b.shape[axis]) - 1) for axis, n in x.lanes.items())
            if abs(x.constant - y.constant) > reach:
                return True
            if a.shape == b.shape:
                continue
        if x != y:
            (x_low, x_high), (y_low, y_high) = span(x, a.shape, facts), span(y, b.shape, facts)
            if facts.proves(y_low - x_high - 1) or facts.proves(x_low - y_high - 1):
                return True
    return False


def unproven_range_guards(window: Window, shape: Shape, facts: Inequalities) -> list[Affine]:
    """The guards that a window lacks to be provably inside a source of `shape`."""
    with facts.scope():
        for guard in [guard for guard in window.guards if facts.is_evaluable(guard, window.shape)]:
            facts.assume(guard)
        needed = (guard for x, size in zip(window.index, shape, strict=True) for guard in (x, size - 1 - x))
        return [guard for guard in needed if not facts.proves(guard, window.shape)]
