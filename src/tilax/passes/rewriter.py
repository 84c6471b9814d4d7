"""The rewriter of `ir/rewrite.py`, for passes that need to know what is true at each op."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from tilax.analysis.facts import Facts
from tilax.ir import Block, Op, Value, rewrite, traverse


class RewriterWithFacts(rewrite.Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.around: list[tuple[Op, Block]] = []  # The ops and blocks that enclose the one at hand, as they were.
        self._facts = Facts()
        self._deferred: list[Callable[[], object]] | None = []  # Learning is slow, so it waits until a pass asks.

    @property
    def facts(self) -> Facts:
        """What is true just before the op at hand. It also knows the values that the op's blocks define."""
        deferred, self._deferred = self._deferred, None
        for step in deferred or ():
            step()
        return self._facts

    def _learn(self, step: Callable[[], object]) -> None:
        if self._deferred is None:
            step()
        else:
            self._deferred.append(step)

    def emit(self, op: Op) -> None:
        super().emit(op)
        self._learn(partial(self._facts.learn, op))

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        scope = ExitStack()
        self.around.append((op, block))
        self._learn(lambda: scope.enter_context(self._facts.inside(op, block)))
        rewritten = self.rewrite_block(block)
        self._learn(scope.close)
        self.around.pop()
        return rewritten

    def inline(self, block: Block, values: Mapping[Value, Value]) -> tuple[Value, ...]:
        """Emit a copy of `block`, with `values` in place of its parameters and free values."""
        copy = traverse.clone(block, values)
        self.ops += copy.ops
        return copy.yields
