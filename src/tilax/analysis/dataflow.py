"""Def-use chains, and which writes lie between two ops."""

from bisect import bisect_right
from collections import defaultdict

from tilax.ir import Block, Buffer, Op, Value, ops, traverse


class Dataflow:
    """Where each value of a kernel is defined and used."""

    def __init__(self, body: Block) -> None:
        self.definitions = traverse.definitions(body)
        self.users: dict[Value, list[Op]] = defaultdict(list)  # A block's owner counts as the user of its yields.
        self.position: dict[Op, int] = {}
        self.block: dict[Op, Block] = {}
        self._loops: dict[Op, tuple[Op, ...]] = {}  # Those around an op, outermost first.
        self._end: dict[Op, int] = {}  # The position of the last op in its blocks.
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        self._visit(body, ())
        if any(map(ops.synchronises, self.position)):
            self._add_writes_of_others(traverse.scratch(body))

    def _add_writes_of_others(self, private: set[Buffer]) -> None:
        """Even an atomic whose result is unused may release a lock, after which any shared buffer may change."""
        fences = [n for op, n in self.position.items() if ops.synchronises(op) or isinstance(op, ops.Atomic)]
        for buffer in self._writes.keys() - private:
            self._writes[buffer] = sorted({*self._writes[buffer], *fences})

    def _visit(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            self.position[op], self.block[op], self._loops[op] = len(self.position), block, loops
            if isinstance(op, ops.Store | ops.Atomic):
                self._writes[op.buffer].append(self.position[op])
            for value in traverse.operands(op):
                self.users[value].append(op)
            for inner in traverse.blocks(op):
                self._visit(inner, loops if isinstance(op, ops.If) else (*loops, op))
                for value in inner.yields:
                    self.users[value].append(op)
            self._end[op] = len(self.position) - 1

    def loops_entered(self, op: Op, place: Op) -> tuple[Op, ...]:
        """The loops around `place` that are not around `op`, whose result it can see."""
        return self._loops[place][len(self._loops[op]) :]

    def is_unchanged(self, load: ops.Load, place: Op, *, before: bool = False) -> bool:
        """Whether `load` would read the same just after `place`, or just before it."""
        entered = self.loops_entered(load, place)
        last = self._end[entered[0]] if entered else self.position[place] - before
        writes = self._writes[load.buffer]
        return not load.volatile and bisect_right(writes, self.position[load]) == bisect_right(writes, last)
