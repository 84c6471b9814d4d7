"""Array privatisation: giving scratch to the iterations that use it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.coverage import leaves_zeros, may_read_unwritten
from tilax.analysis.effects import accesses
from tilax.analysis.facts import Facts
from tilax.analysis.simulation import writes_before_reading
from tilax.ir import Block, Buffer, Kernel, Op, Order, ops, traverse


def privatise(kernel: Kernel) -> Kernel:
    """Move each `Allocate` inward, and clear `zeroed` where the zeros are never read.

    Scratch enters a loop if every iteration writes what it reads, or leaves the zeros that it found. That takes a proof
    in a declared loop too, since a TPU with one core keeps scratch from step to step.
    """
    if not any(isinstance(op, ops.Allocate) for op in traverse.walk(kernel.body)):
        return kernel
    facts = Facts.throughout(kernel.body)
    return replace(kernel, body=_Privatiser(facts).visit(kernel.body, ()))


class _Privatiser:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts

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
        entering = [x for x in candidates if self._starts_afresh(op, x)]
        moved.update(entering)
        return replace(op, body=self.visit(op.body, entering))

    def _starts_afresh(self, loop: ops.For | ops.While, allocation: ops.Allocate) -> bool:
        body, buffer, facts = loop.body, allocation.buffer, self._facts
        if not may_read_unwritten(body, buffer, facts) or (allocation.zeroed and leaves_zeros(body, buffer, facts)):
            return True
        # This proof is dearer, and is worth it where the user has said that it should succeed.
        is_declared = isinstance(loop, ops.For) and loop.order is Order.DECLARED
        return is_declared and writes_before_reading(body, buffer, facts)
