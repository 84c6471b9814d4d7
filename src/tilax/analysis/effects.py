"""Mod/ref analysis: what some ops do to memory, and what they define."""

from __future__ import annotations

from collections.abc import Iterable

from tilax.analysis.cache import cached
from tilax.analysis.facts import Facts
from tilax.ir import Block, Buffer, Op, Order, Value, ops, traverse


class Effects:
    def __init__(self) -> None:
        self.reads: set[Buffer] = set()
        self.writes: set[Buffer] = set()
        self.prints = self.asserts = False
        self.synchronises = False  # It may talk to another program, so no access moves across it.

    def commutes_with(self, other: Effects) -> bool:
        """Whether the two may change places. Asserts are left to the caller."""
        if self.synchronises or other.synchronises or (self.prints and other.prints):
            return False
        return not (self.writes & (other.reads | other.writes) or self.reads & other.writes)


def effects(roots: Iterable[Op]) -> Effects:
    found = Effects()
    for op in impure_ops(roots):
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
    for op in impure_ops(roots):
        if isinstance(op, ops.Access):
            found.setdefault(op.buffer, []).append(op)
    return found


def impure_ops(roots: Iterable[Op]) -> list[Op]:
    """The ops that are not pure, at any depth and in program order. Loops and branches are among them."""
    found: list[Op] = []
    for op in roots:
        if not isinstance(op, ops.PURE):
            found.append(op)
            if traverse.blocks(op):
                found += _impure_within(op)
    return found


@cached
def _impure_within(op: Op) -> list[Op]:
    return impure_ops([inner for block in traverse.blocks(op) for inner in block.ops])


@cached
def buffer_users(block: Block) -> dict[Buffer, list[Op]]:
    """For each buffer, the block's own ops that access it, at any depth."""
    found: dict[Buffer, list[Op]] = {}
    for op in block.ops:
        if isinstance(op, ops.Access):
            found.setdefault(op.buffer, []).append(op)
        elif inner := traverse.blocks(op):
            for buffer in dict.fromkeys(buffer for each in inner for buffer in buffer_users(each)):
                found.setdefault(buffer, []).append(op)
    return found


facts_of = cached(Facts.throughout)


@cached
def defined_in(root: Op) -> set[Value]:
    """The values that the blocks of `root` define, at any depth."""
    found: set[Value] = set()
    for block in traverse.blocks(root):
        found.update(block.params)
        for op in block.ops:
            found.update(traverse.results(op))
            if traverse.blocks(op):
                found |= defined_in(op)
    return found


def is_parallel(op: Op) -> bool:
    return isinstance(op, ops.For) and op.order is Order.PARALLEL


def holds_parallel_loop(root: Op) -> bool:
    return any(map(is_parallel, impure_ops([root])))
