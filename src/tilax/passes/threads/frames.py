"""Coroutine frames: the values and the scratch of a member that outlast one of its turns."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from tilax.ir import Affine, Block, Buffer, Builder, DType, Op, Shape, Value, ops, traverse
from tilax.ir.rewrite import Replacement, rewrite

_DEEPEST = 12  # The longest chain of cheap ops that is repeated in place of a save.


class Frames:
    """A value is saved where it is defined, if a later turn turns out to need it and cannot cheaply compute it again.

    The members of a `Team` share their code, so each buffer of theirs has a leading axis for each team around it.
    """

    def __init__(self, root: Op, definitions: Mapping[Value, Op], read_only: Container[Buffer]) -> None:
        self.allocations: list[ops.Allocate] = []
        self._definitions, self._read_only = definitions, read_only
        self._teams: dict[Value | Buffer, tuple[ops.Team, ...]] = {}  # Around each value and buffer of the root.
        self._slots: dict[Value, Buffer] = {}
        self._ranges: dict[Value, tuple[int, int]] = {}
        self._moved: dict[Buffer, Buffer] = {}
        self._survey(root, ())

    def _survey(self, op: Op, teams: tuple[ops.Team, ...]) -> None:
        self._teams.update(dict.fromkeys(traverse.results(op), teams))
        for block in traverse.blocks(op):
            if not isinstance(op, ops.Team):
                self._teams.update(dict.fromkeys(block.params, teams))
            for inner in block.ops:
                self._survey(inner, (*teams, op) if isinstance(op, ops.Team) else teams)

    def variable(self, name: str, shape: Shape, dtype: DType, teams: Sequence[ops.Team]) -> Buffer:
        """Scratch that each member of `teams` has to itself. It starts as zeros."""
        buffer = Buffer(name, shape, dtype)
        self.keep(ops.Allocate(buffer), teams)
        return buffer

    def keep(self, allocation: ops.Allocate, teams: Sequence[ops.Team]) -> None:
        """Allocate a buffer before the first turn."""
        buffer = allocation.buffer
        self._teams[buffer] = tuple(teams)
        self._moved[buffer] = replace(buffer, shape=(*(team.size for team in teams), *buffer.shape))
        self.allocations.append(replace(allocation, buffer=self._moved[buffer]))

    def slot(self, value: Value) -> Buffer:
        if value not in self._slots:
            self._slots[value] = Buffer("saved", value.shape, value.dtype)
            self.keep(ops.Allocate(self._slots[value], zeroed=False), self._teams[value])
        return self._slots[value]

    def share_slot(self, value: Value, other: Value) -> None:
        self._slots[value] = self.slot(other)

    def bound(self, value: Value, lowest: int, highest: int) -> None:
        """Let the passes know this range of a saved integer."""
        self._ranges[value] = lowest, highest

    def restore(self, b: Builder, value: Value, at_hand: dict[Value, Value], depth: int = _DEEPEST) -> Value:
        """`at_hand` has the values that this turn has defined or restored."""
        if value in at_hand or value not in self._teams:
            return at_hand.get(value, value)
        op = self._definitions.get(value)
        if op is not None and depth and self._is_cheap(op):
            op = traverse.map_operands(op, lambda x: self.restore(b, x, at_hand, depth - 1))
            restored = b.fold(traverse.with_results(op, (Value(value.shape, value.dtype),)))
        else:
            restored = b.load(self.slot(value))
            if value in self._ranges:
                restored = b.apply("min", b.apply("max", restored, self._ranges[value][0]), self._ranges[value][1])
        at_hand[value] = restored
        return restored

    def _is_cheap(self, op: Op) -> bool:
        if isinstance(op, ops.Load):
            return op.buffer in self._read_only and not op.volatile
        if isinstance(op, ops.Elementwise):
            return not op.result.shape
        return isinstance(op, ops.Constant | ops.Index | ops.Reindex)

    def finish(self, code: Block, unsaved: Iterable[Value]) -> Block:
        """Add the saves, but of values whose slots `code` fills itself, and give each member its own part."""
        saved = self._slots.keys() - set(unsaved)

        def save(b: Builder, op: Op) -> Replacement:
            if saved.isdisjoint(traverse.results(op)):
                return None
            b.emit(op)
            for value in filter(saved.__contains__, traverse.results(op)):
                b.store(self._slots[value], None, value)
            return ()

        def move(b: Builder, op: Op) -> Replacement:
            if not isinstance(op, ops.WINDOWED) or op.buffer not in self._moved:
                return None
            index = (*(Affine.of(team.body.params[0]) for team in self._teams[op.buffer]), *op.window.index)
            return replace(op, buffer=self._moved[op.buffer], window=replace(op.window, index=index))

        return rewrite(rewrite(code, save), move)
