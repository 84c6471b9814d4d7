"""The one walk that rewrites IR: a rule sees each op, and keeps it or emits others in its place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeAlias, TypeVar

from tilax.ir import traverse
from tilax.ir.builder import Builder
from tilax.ir.ops import Block, For, If, Kernel, Op, While
from tilax.ir.values import Value

Root = TypeVar("Root", Kernel, Block)
Compound = TypeVar("Compound", bound=For | While | If)
Frozen = TypeVar("Frozen", bound=Kernel | Block | Op)
# None keeps the op, and another op takes its place. Values drop it, and stand for its results. An empty sequence
# renames nothing, so it suits an op that has no result, and one whose results the new ops define again.
Replacement: TypeAlias = Op | Value | Sequence[Value] | None
Rule: TypeAlias = Callable[[Builder, Op], Replacement]


def update(node: Frozen, **changes: Any) -> Frozen:
    """`dataclasses.replace`, but the node itself comes back if nothing differs."""
    for name, new in changes.items():
        if getattr(node, name) != new:
            return replace(node, **changes)
    return node


class Rewriter(Builder):
    """Visits inner blocks first, and never what it emits. Whatever does not change stays the same object."""

    def __init__(self) -> None:
        super().__init__()
        self._renamed: dict[Value, Value] = {}

    def run(self, root: Root) -> Root:
        if isinstance(root, Block):
            return self.rewrite_block(root)
        return update(root, body=self.rewrite_block(root.body))

    def rewrite(self, op: Op) -> Replacement:
        """The rule. What it emits comes before a kept op."""
        return None

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        """Visit a block of `op`. Override this to keep a scope, or to stay out of the block."""
        return self.rewrite_block(block)

    def rewrite_block(self, block: Block) -> Block:
        outer, self.ops, loc = self.ops, [], self.loc
        for op in block.ops:
            if self._renamed:
                op = traverse.rename(op, self._renamed)
            if traverse.blocks(op):
                op = traverse.map_blocks(op, partial(self.rewrite_inner, op))
            self.loc = op.loc
            if (new := self.rewrite(op)) is None or isinstance(new, Op):
                self.emit(new or op)
            else:
                self._renamed.update(zip(traverse.results(op), [new] if isinstance(new, Value) else new, strict=False))
            self.loc = loc
        new_ops, self.ops = tuple(self.ops), outer
        return update(block, ops=new_ops, yields=tuple(map(self.current, block.yields)))

    def current(self, value: Value) -> Value:
        """What now stands for a value of the original."""
        return self._renamed.get(value, value)


def rewrite(root: Root, rule: Rule, *, enters: Callable[[Op], bool] | None = None) -> Root:
    """Apply `rule` to each op, but not within the blocks of an op that `enters` rejects."""

    class WithRule(Rewriter):
        def rewrite(self, op: Op) -> Replacement:
            return rule(self, op)

        def rewrite_inner(self, op: Op, block: Block) -> Block:
            is_entered = enters is None or enters(op)
            return self.rewrite_block(block) if is_entered else traverse.substitute(block, self._renamed)

    return WithRule().run(root)


def expand(root: Root, expansion: Callable[[Op], Sequence[Op] | None]) -> Root:
    """Put `expansion(op)` in the place of each op for which that is not None. The new ops define the same results."""

    def rule(b: Builder, op: Op) -> Replacement:
        if (new := expansion(op)) is None:
            return None
        b.ops += new
        return ()

    return rewrite(root, rule)


def replace_ops(root: Root, replacements: Mapping[Op, Sequence[Op]]) -> Root:
    """`expand` by a table. An op with blocks is found only if nothing within it is replaced."""
    return expand(root, replacements.get) if replacements else root


def keep_carries(op: Compound, keep: Sequence[bool]) -> Compound:
    """`op` with only some of its results, and for a loop only those carried values."""
    if all(keep):
        return op

    def kept(values: tuple[Value, ...]) -> tuple[Value, ...]:
        leading = max(0, len(values) - len(keep))  # A counter or a condition, which stays.
        return *values[:leading], *compress(values[leading:], keep)

    def trimmed(block: Block) -> Block:
        return Block(kept(block.params), block.ops, kept(block.yields))

    if isinstance(op, If):
        return update(op, results=kept(op.results), then=trimmed(op.then), otherwise=trimmed(op.otherwise))
    return update(op, results=kept(op.results), inits=kept(op.inits), body=trimmed(op.body))
