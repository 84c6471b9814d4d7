"""The walk that most passes share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilax.analysis.facts import Facts
from tilax.ir import Block, Builder, Kernel, Op, Value, ops, traverse


class Rewriter(Builder):
    """Rebuilds a kernel from the inside out. A pass overrides `rewrite`, and emits what takes an op's place.

    `facts` then holds what is true just before that op, and knows the values that its blocks define.
    """

    def __init__(self) -> None:
        super().__init__()
        self.facts = Facts()
        self.around: list[tuple[Op, Block]] = []  # The ops and blocks that enclose the one at hand, as they were.
        self.changed = False

    def run(self, kernel: Kernel) -> Kernel:
        """The kernel itself comes back if the pass did not set `changed`."""
        body = self.rewrite_block(kernel.body)
        return replace(kernel, body=body) if self.changed else kernel

    def rewrite(self, op: Op) -> None:
        self.emit(op)

    def emit(self, op: Op) -> None:
        super().emit(op)
        self.facts.learn(op)

    def rewrite_block(self, block: Block) -> Block:
        outer, self.ops = self.ops, []
        for op in block.ops:
            self.loc = op.loc
            self.rewrite(self._rewrite_blocks(op) if traverse.blocks(op) else op)
        rewritten, self.ops = tuple(self.ops), outer
        return Block(block.params, rewritten, block.yields)

    def _rewrite_blocks(self, op: Op) -> Op:
        def visit(block: Block) -> Block:
            self.around.append((op, block))
            with self.facts.inside(op, block):
                block = self.rewrite_block(block)
            self.around.pop()
            return block

        rebuilt = traverse.map_blocks(op, visit)
        self.loc = op.loc
        return rebuilt

    def inline(self, block: Block, values: Mapping[Value, Value]) -> tuple[Value, ...]:
        """Emit a copy of `block`, with `values` in place of its parameters and free values."""
        copy = traverse.clone(block, values)
        self.ops += copy.ops
        return copy.yields


def needed_by(earlier: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """The ops of `earlier` that `values` depend on, in order."""
    wanted, found = set(values), []
    for op in reversed(earlier):
        if not wanted.isdisjoint(traverse.results(op)):
            wanted.update(traverse.free_values(op))
            found.append(op)
    return found[::-1]


def is_repeatable(op: Op) -> bool:
    """Whether running `op` twice is harmless, as long as memory stays the same."""
    return isinstance(op, (*ops.PURE, ops.Assert)) or (isinstance(op, ops.Load) and not op.volatile)


def holds_parallel_loop(root: Op) -> bool:
    return any(isinstance(op, ops.For) and op.order is ops.Order.PARALLEL for op in traverse.walk(root))
