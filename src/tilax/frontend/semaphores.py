"""The scopes of semaphores, and the check that each ends at 0.

A count is read before it is written, so a semaphore that is allocated outside a loop would keep that loop in order.
It moves inside each grid loop whose steps surely leave every count as they found it. `precompute_state` frees a
declared loop from the others.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilax.errors import Location
from tilax.frontend.converter import Converter
from tilax.frontend.views import Memory, View
from tilax.ir import Block, Buffer, Op, Value, Window, dtypes, ops, traverse


def scope_semaphores(body: Block, scratch: Sequence[View]) -> Block:
    """Move the scratch semaphores of a grid's loops inward, and check that each ends at 0."""
    for ref in scratch:
        if isinstance(ref, Memory) and ref.buffer.space == "semaphore":
            body = _Scope(body, ref).place(body)
    return body


def check_drained(cx: Converter, semaphore: Memory, scope: Sequence[Op]) -> None:
    """Assert that every count is 0 after the ops in `scope`. The report points at their last signal."""
    for outer in reversed(scope):
        if isinstance(outer, ops.Allocate) and outer.buffer is semaphore.buffer:
            return
        signals = [op for op in _uses(outer, semaphore.buffer) if isinstance(op, ops.Signal | ops.Store)]
        if signals:
            assert_drained(cx, semaphore.name, semaphore.read(cx, semaphore.whole()), signals[-1].loc)
            return


def assert_drained(cx: Converter, name: str, counts: Value, last_signal: Location | None) -> None:
    cx.require(
        cx.apply("eq", counts, 0),
        f"The count of {name} is not 0 when its scope ends.",
        ("It is ", counts, ", so a copy or a signal such as this one is never awaited in full."),
        "Wait for everything that the kernel starts.",
        kind="check",
        loc=last_signal,
    )


def _uses(root: Block | Op, buffer: Buffer) -> list[Op]:
    return [op for op in traverse.walk(root) if getattr(op, "buffer", None) is buffer]


class _Scope:
    """Finds the block in which one scratch semaphore lives."""

    def __init__(self, body: Block, semaphore: Memory) -> None:
        self.semaphore, self.buffer = semaphore, semaphore.buffer
        self.definitions = traverse.definitions(body)
        self.numbers: dict[Hashable, int] = {}
        # In program order, so that no chain of definitions is followed deeply.
        needed = {value for op in _uses(body, self.buffer) for value in traverse.operands(op)}
        for op in reversed(list(traverse.walk(body))):
            if traverse.blocks(op) or not needed.isdisjoint(traverse.results(op)):
                needed.update(traverse.operands(op))
        for value in filter(needed.__contains__, self.definitions):
            self._key(value)

    def place(self, block: Block) -> Block:
        kept = tuple(op for op in block.ops if not (isinstance(op, ops.Allocate) and op.buffer is self.buffer))
        users = [op for op in kept if _uses(op, self.buffer)]
        if not users:
            return replace(block, ops=kept)
        if len(users) == 1 and self._enters(users[0]):
            return replace(block, ops=tuple(traverse.map_blocks(op, self.place) if op in users else op for op in kept))
        cx = Converter()
        cx.definitions = self.definitions
        if not self._is_balanced(block):
            check_drained(cx, self.semaphore, kept)
        return replace(block, ops=(ops.Allocate(self.buffer), *kept, *cx.ops))

    def _enters(self, op: Op) -> bool:
        if not isinstance(op, ops.For):
            return isinstance(op, ops.If) and not all(_uses(block, self.buffer) for block in traverse.blocks(op))
        return self._is_balanced(op.body)

    def _is_balanced(self, block: Block) -> bool:
        """Whether `block` surely leaves each count as it found it."""
        return not any(self._changes(block).values())

    def _changes(self, block: Block) -> Counter[Hashable]:
        """What `block` adds to the counts, as multiples of terms. Equal terms add the same to the same count."""
        totals: Counter[Hashable] = Counter()
        for op in block.ops:
            if isinstance(op, ops.Store) and op.buffer is self.buffer:
                totals[op] = 1
            elif isinstance(op, ops.Signal | ops.Wait) and op.buffer is self.buffer:
                sign, amount = (1, op.amount) if isinstance(op, ops.Signal) else (-1, op.taken)
                if (number := self._number(amount)) is not None:
                    totals[self._key(op.window), None] += sign * number
                else:
                    totals[self._key(op.window), self._key(amount)] += sign
            for inner in traverse.blocks(op):
                context, times = self._repeats(op, inner)
                for term, n in self._changes(inner).items():
                    totals[term if context is None else (context, term)] += n * times
        return totals

    def _repeats(self, op: Op, block: Block) -> tuple[Hashable, int]:
        """How often `block` runs: what that depends on, if anything, and a factor.

        A term that varies within a loop names one of the loop's own values, so nothing outside the loop cancels it.
        """
        if isinstance(op, ops.If):
            return (self._key(op.condition), block is op.then), 1
        if isinstance(op, ops.For):
            return (None, max(op.trips.constant, 0)) if op.trips.is_constant else (self._key(op.trips), 1)
        return op, 1

    def _number(self, amount: Value) -> int | None:
        """The constant that an int32 amount is, or has wrapped from."""
        match self.definitions.get(amount):
            case ops.Constant(value=number):
                return int(number)
            case ops.Index(expression=expression) if expression.is_constant:
                return expression.constant
            case ops.Elementwise(function="convert", operands=(source,)) if source.dtype == dtypes.INDEX:
                return self._number(source)
        return None

    def _key(self, item: object) -> Hashable:
        """Equal for two items that are surely equal."""
        if isinstance(item, Window):
            return self._key(item.index)
        if isinstance(item, tuple):
            return tuple(map(self._key, item))
        op = self.definitions.get(item) if isinstance(item, Value) else None
        if isinstance(op, ops.Undefined):
            return self._key(op.source)
        if isinstance(op, ops.Constant | ops.Index | ops.Elementwise):
            if item not in self.numbers:
                arguments = tuple(traverse.fields(op).values())[1:]
                key = op.result.dtype, op.result.shape, self._key(arguments)
                self.numbers[item] = self.numbers.setdefault(key, len(self.numbers))
            return "value", self.numbers[item]
        return item
