"""Giving scratch to the iterations that use it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.coverage import leaves_zeros, may_read_unwritten, read_from_earlier_iteration
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in
from tilax.analysis.facts import Facts
from tilax.ir import Block, Buffer, Kernel, Op, Order, ops, traverse
from tilax.passes.find_parallel_loops import warn_of_conflict


def privatise(kernel: Kernel, *, trust_declarations: bool = False) -> Kernel:
    """Move each `Allocate` inward, and clear `zeroed` where the zeros are never read.

    Scratch enters a loop if every iteration writes what it reads, or leaves the zeros that it found. With
    `trust_declarations` it also enters a declared loop, unless it is shown to carry state there: that loop then
    becomes sequential, with a warning.
    """
    if not any(isinstance(op, ops.Allocate) for op in traverse.walk(kernel.body)):
        return kernel
    facts = Facts()
    facts.learn_all(kernel.body)
    return replace(kernel, body=_Privatiser(facts, trust_declarations).visit(kernel.body, ()))


class _Privatiser:
    def __init__(self, facts: Facts, trust_declarations: bool) -> None:
        self._facts = facts
        self._trust_declarations = trust_declarations

    def visit(self, block: Block, arriving: Sequence[ops.Allocate]) -> Block:
        body = [*arriving, *block.ops]
        allocations = {op.buffer: op for op in body if isinstance(op, ops.Allocate)}
        users: dict[Buffer, list[Op]] = defaultdict(list)
        for op in body if allocations else ():
            for buffer in accesses([op]):
                users[buffer].append(op)
        sole: dict[Op, list[ops.Allocate]] = defaultdict(list)
        for buffer, allocation in allocations.items():
            if len(users[buffer]) == 1:
                sole[users[buffer][0]].append(allocation)
        moved: set[Op] = set()
        rewritten = [self._visit_op(op, sole.get(op, ()), moved) for op in body]
        kept = (self._settled(op, users) if isinstance(op, ops.Allocate) else op for op in rewritten if op not in moved)
        return replace(block, ops=tuple(kept))

    def _settled(self, op: ops.Allocate, users: dict[Buffer, list[Op]]) -> Op:
        zeroed = op.zeroed and may_read_unwritten(Block(ops=tuple(users[op.buffer])), op.buffer, self._facts)
        return replace(op, zeroed=zeroed)

    def _visit_op(self, op: Op, candidates: Sequence[ops.Allocate], moved: set[Op]) -> Op:
        if isinstance(op, ops.If):
            then, otherwise = (accesses(block.ops) if candidates else {} for block in traverse.blocks(op))
            first = [x for x in candidates if x.buffer not in otherwise]
            second = [x for x in candidates if x.buffer not in then]
            moved.update(first, second)
            return replace(op, then=self.visit(op.then, first), otherwise=self.visit(op.otherwise, second))
        if not isinstance(op, ops.For | ops.While):
            return op
        entering = [x for x in candidates if self._starts_afresh(op.body, x)]
        if isinstance(op, ops.For) and op.order is Order.DECLARED and self._trust_declarations and not op.inits:
            trusted = self._trusted(op, [x for x in candidates if x not in entering])
            op = replace(op, order=Order.SEQUENTIAL) if trusted is None else op
            entering += trusted or ()
        moved.update(entering)
        return replace(op, body=self.visit(op.body, entering))

    def _starts_afresh(self, body: Block, allocation: ops.Allocate) -> bool:
        if not may_read_unwritten(body, allocation.buffer, self._facts):
            return True
        return allocation.zeroed and leaves_zeros(body, allocation.buffer, self._facts)

    def _trusted(self, loop: ops.For, candidates: Sequence[ops.Allocate]) -> list[ops.Allocate] | None:
        """The scratch that a declared loop's iterations must not share, or None if they do share some."""
        groups, inner = accesses([loop]), defined_in(loop)
        shared = [x for x in candidates if not is_partitioned(loop, groups[x.buffer], inner, self._facts)]
        for allocation in shared:
            if (access := read_from_earlier_iteration(loop, allocation.buffer, self._facts)) is not None:
                warn_of_conflict(loop, allocation.buffer, access)
                return None
        return shared
