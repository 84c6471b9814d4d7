"""The rewriter of `ir/rewrite.py`, for passes that need to know what is true at each op."""

from collections.abc import Callable
from contextlib import ExitStack

from tilax.analysis.facts import Facts
from tilax.ir import Block, Op, rewrite


class RewriterWithFacts(rewrite.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.around: list[tuple[Op, Block]] = []  # The ops and blocks that enclose the one at hand, as they were.
        self._facts = Facts()
        self._unlearnt: list[Op | Callable[[], object]] = []  # Learning is slow, so it waits until a pass asks.

    @property
    def facts(self) -> Facts:
        """What is true just before the op at hand, until the next is emitted. It knows the values in its blocks too."""
        for step in self._unlearnt:
            if isinstance(step, Op):
                self._facts.learn(step)
            else:
                step()
        self._unlearnt.clear()
        return self._facts

    def emit(self, op: Op) -> None:
        super().emit(op)
        self._unlearnt.append(op)

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        scope = ExitStack()
        self.around.append((op, block))
        self._unlearnt.append(lambda: scope.enter_context(self._facts.inside(op, block)))
        rewritten = self.rewrite_block(block)
        self._unlearnt.append(scope.close)
        self.around.pop()
        return rewritten
