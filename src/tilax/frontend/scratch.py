"""The scopes of semaphores and of global Refs.

A count is read before it is written, so a semaphore that is allocated outside a loop would keep that loop in order.
It moves inside each grid loop whose steps surely leave every count as they found it. `precompute_state` frees a
declared loop from the others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tilax.errors import Location
from tilax.frontend.converter import Converter
from tilax.frontend.views import Memory, View
from tilax.ir import Affine, Block, Buffer, Op, Value, Window, dtypes, ops, traverse
from tilax.language.memory import holds_semaphores
from tilax.tracing.program import Program


@dataclass(frozen=True, slots=True, eq=False)
class AllocateGlobal(ops.Allocate):
    """An allocation that `with_globals` moves to the top of the kernel."""


def scope_semaphores(body: Block, program: Program, scratch: Sequence[View]) -> Block:
    """Move the scratch semaphores of a grid's loops inward, and check that each ends at 0."""
    for ref, aval in zip(scratch, program.scratch, strict=False):
        if isinstance(ref, Memory) and holds_semaphores(aval.memory_space):
            body = _Scope(body, ref).place(body)
    return body


def fresh_semaphores(program: Program, outputs: Sequence[Memory]) -> list[Buffer]:
    """The outputs that are new semaphores, and so must start as zeros."""
    fresh = sorted(set(range(len(program.outputs))) - {output for _, output in program.aliases})
    return [
        outputs[n].buffer for n in fresh if holds_semaphores(program.outputs[n].memory_space) and outputs[n].buffer.size
    ]


def with_globals(body: Block, program: Program, cleared: Sequence[Buffer]) -> Block:
    """A kernel's body that first makes its global Refs, and clears some outputs."""
    cx = Converter(program.loc)
    shared = [op for op in traverse.walk(body) if isinstance(op, AllocateGlobal)]
    for op in shared:
        cx.emit(ops.Allocate(op.buffer, loc=op.loc))
    for buffer in cleared:
        cx.store(buffer, None, cx.constant(0, buffer.dtype))
    body = _without_globals(body) if shared else body
    return replace(body, ops=(*cx.ops, *body.ops))


def check_drained(cx: Converter, semaphore: Memory, scope: Sequence[Op]) -> None:
    """Assert that every count is 0 after the ops in `scope`. The report points at their last signal."""
    for outer in reversed(scope):
        if isinstance(outer, ops.Allocate) and outer.buffer is semaphore.buffer:
            return
        definitions = traverse.definitions(outer) if traverse.blocks(outer) else cx.definitions
        signals = [op for op in _updates(outer, semaphore.buffer) if _change(op, definitions)[0] >= 0]
        if signals:
            assert_drained(cx, semaphore.name, semaphore.read(cx, semaphore.whole()), signals[-1].loc)
            return


def assert_drained(cx: Converter, name: str, counts: Value, last_signal: Location | None) -> None:
    cx.emit(
        ops.Assert(
            cx.apply("eq", counts, 0),
            None,
            f"The count of {name} is not 0 when its scope ends.",
            ("It is ", counts, ", so a copy or a signal such as this one is never awaited in full."),
            "Wait for everything that the kernel starts.",
            "check",
            loc=last_signal,
        )
    )


def _without_globals(block: Block) -> Block:
    kept = (op for op in block.ops if not isinstance(op, AllocateGlobal))
    return replace(block, ops=tuple(traverse.map_blocks(op, _without_globals) for op in kept))


def _updates(root: Block | Op, buffer: Buffer) -> list[ops.Store]:
    return [op for op in traverse.walk(root) if isinstance(op, ops.Store) and op.buffer is buffer]


def _change(update: ops.Store, definitions: dict[Value, Op]) -> tuple[int, Value]:
    """The sign and the amount of a signal or a wait. Any other write has sign 0."""
    op = definitions.get(update.value)
    if isinstance(op, ops.Elementwise) and op.function in ("add", "sub"):
        count = definitions.get(op.operands[0])
        if isinstance(count, ops.Load) and (count.buffer, count.window) == (update.buffer, update.window):
            return (1 if op.function == "add" else -1), op.operands[1]
    return 0, update.value


class _Scope:
    """Finds the block in which one scratch semaphore lives."""

    def __init__(self, body: Block, semaphore: Memory) -> None:
        self.semaphore, self.buffer = semaphore, semaphore.buffer
        self.definitions = traverse.definitions(body)
        self.numbers: dict[Hashable, int] = {}
        for value in self.definitions:
            self._key(value)  # In program order, so that no chain of definitions is followed deeply.

    def place(self, block: Block) -> Block:
        kept = tuple(op for op in block.ops if not (isinstance(op, ops.Allocate) and op.buffer is self.buffer))
        users = [op for op in kept if self._uses(op)]
        if not users:
            return replace(block, ops=kept)
        if len(users) == 1 and self._enters(users[0]):
            return replace(block, ops=tuple(traverse.map_blocks(op, self.place) if op in users else op for op in kept))
        cx = Converter()
        cx.definitions = self.definitions
        if not self._is_balanced(block):
            check_drained(cx, self.semaphore, kept)
        return replace(block, ops=(ops.Allocate(self.buffer), *kept, *cx.ops))

    def _uses(self, root: Op | Block) -> bool:
        return any(isinstance(op, ops.Access) and op.buffer is self.buffer for op in traverse.walk(root))

    def _enters(self, op: Op) -> bool:
        if not isinstance(op, ops.For):
            return isinstance(op, ops.If) and not (self._uses(op.then) and self._uses(op.otherwise))
        return self._is_balanced(op.body)

    def _is_balanced(self, block: Block) -> bool:
        """Whether `block` surely leaves each count as it found it."""
        return not any(self._changes(block).values())

    def _changes(self, block: Block) -> Counter[Hashable]:
        """What `block` adds to the counts, as multiples of terms. Equal terms add the same to the same count."""
        totals: Counter[Hashable] = Counter()
        for op in block.ops:
            if isinstance(op, ops.Store) and op.buffer is self.buffer:
                sign, amount = _change(op, self.definitions)
                if not sign:
                    totals[op] = 1
                elif (number := self._number(amount)) is not None:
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
            trips = op.upper - op.lower
            return (None, max(trips.constant, 0)) if trips.is_constant else (self._key(trips), 1)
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
        if isinstance(item, Affine):
            return self._key(item.terms), item.constant
        if isinstance(item, tuple):
            return tuple(map(self._key, item))
        if isinstance(item, Value) and isinstance(
            op := self.definitions.get(item), ops.Constant | ops.Index | ops.Elementwise
        ):
            if item not in self.numbers:
                key = item.dtype, item.shape, self._key(tuple(getattr(op, name) for name in op.__match_args__[1:]))
                self.numbers[item] = self.numbers.setdefault(key, len(self.numbers))
            return "value", self.numbers[item]
        return item
