"""Rematerialisation: what it takes to compute a chunk of a tile again at a later point.

A load can be repeated if nothing between the two points may change its buffer: neither a write of this program nor,
once this program has synchronised with it, a write of another.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tilax.analysis.axes import Part, keeps_apart, operand_parts
from tilax.ir import Block, Buffer, Op, Value, ops, traverse


@dataclass(slots=True)
class Recipe:
    steps: list[tuple[Op, int]] = field(default_factory=list)  # Ops with their cut axes, in program order.
    whole: set[Value] = field(default_factory=set)  # What the steps use uncut.
    blocked: set[Value] = field(default_factory=set)  # Tiles whose chunks cannot, or should not, be computed again.

    @property
    def reads(self) -> set[Buffer]:
        return {op.buffer for op, _ in self.steps if isinstance(op, ops.Load)}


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

    def recipe(self, parts: Iterable[Part], place: Op, lanes: int) -> Recipe:
        """How to get `parts` in a loop that replaces `place` and cuts its axis `lanes`."""
        recipe, pending, seen = Recipe(), list(parts), set()
        while pending:
            value, axis = part = pending.pop()
            if axis is None:
                recipe.whole.add(value)
            elif part not in seen:
                seen.add(part)
                op = self.definitions.get(value)
                needed = operand_parts(op, axis) if op and self._can_repeat(op, axis, place, lanes) else None
                if op is None or needed is None:
                    recipe.blocked.add(value)
                else:
                    recipe.steps.append((op, axis))
                    pending += needed
        recipe.steps.sort(key=lambda step: (self.position[step[0]], step[1]))
        return recipe

    def _can_repeat(self, op: Op, axis: int, place: Op, lanes: int) -> bool:
        entered = self._loops[place][len(self._loops[op]) :]
        if not isinstance(op, ops.Load):
            return isinstance(op, ops.PURE) and not (entered and isinstance(op, ops.Dot | ops.Reduce))
        # A store may update in place what each chunk has just read.
        in_place = (
            isinstance(place, ops.Store)
            and (place.window.shape, place.window.index, lanes) == (op.window.shape, op.window.index, axis)
            and keeps_apart(place.window, axis)
        )
        last = self._end[entered[0]] if entered else self.position[place] - in_place
        writes = self._writes[op.buffer]
        return not op.volatile and bisect_right(writes, self.position[op]) == bisect_right(writes, last)
