"""Rematerialisation: computing a value again where it is needed, in place of keeping it.

    %0: [8, 128] = load @x[l0, l1]                                  %2: [1, 128] = load @x[%t, l1]
    %1: [8, 128] = exp %0                 row %t of %1 is           %3: [1, 128] = exp %2

Pure ops can always be repeated. A load can if nothing between the two points may change its buffer: neither a write of
this program nor, once this program has synchronised with it, a write of another. `backward_slice` finds the ops for
whole values, `chunk_slice` those for a chunk along one axis, and `Rematerialiser` emits those for any window.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from tilax.analysis.axes import Part, keeps_apart, operand_parts
from tilax.analysis.dataflow import Dataflow
from tilax.ir import Affine, Buffer, Builder, Lane, Op, Value, Window, broadcast_shapes, ops, traverse

_DEEPEST = 100  # The longest chain of ops that a `Rematerialiser` follows.


def is_repeatable(op: Op, unchanged: Container[Buffer] | None = None) -> bool:
    """Whether running `op` twice is harmless, if these buffers stay the same meanwhile, or by default all."""
    if isinstance(op, ops.Load):
        return not op.volatile and (unchanged is None or op.buffer in unchanged)
    return isinstance(op, (*ops.PURE, ops.Assert))


def is_cheap(op: Op, unchanged: Container[Buffer] | None = None) -> bool:
    """Whether `op` is repeatable, and costs too little for a second copy to matter."""
    return is_repeatable(op, unchanged) and not isinstance(op, ops.Dot)


def backward_slice(earlier: Sequence[Op], values: Iterable[Value]) -> list[Op]:
    """The ops of `earlier` that `values` depend on, in order."""
    wanted, found = set(values), []
    for op in reversed(earlier):
        if not wanted.isdisjoint(traverse.results(op)):
            wanted.update(traverse.free_values(op))
            found.append(op)
    return found[::-1]


@dataclass(slots=True)
class ChunkSlice:
    steps: list[tuple[Op, int]] = field(default_factory=list)  # Ops with their cut axes, in program order.
    whole: set[Value] = field(default_factory=set)  # What the steps use uncut.
    blocked: set[Value] = field(default_factory=set)  # Tiles whose chunks cannot, or should not, be computed again.

    @property
    def reads(self) -> set[Buffer]:
        return {op.buffer for op, _ in self.steps if isinstance(op, ops.Load)}


def chunk_slice(flow: Dataflow, parts: Iterable[Part], place: Op, lanes: int) -> ChunkSlice:
    """How to get `parts` in a loop that replaces `place` and cuts its axis `lanes`."""

    def can_repeat(op: Op, axis: int) -> bool:
        if not isinstance(op, ops.Load):
            is_multiplied = isinstance(op, ops.Dot | ops.Reduce) and flow.loops_entered(op, place)
            return isinstance(op, ops.PURE) and not is_multiplied
        # A store may update in place what each chunk has just read.
        in_place = (
            isinstance(place, ops.Store)
            and (place.window.shape, place.window.index, lanes) == (op.window.shape, op.window.index, axis)
            and keeps_apart(place.window, axis)
        )
        return flow.is_unchanged(op, place, before=in_place)

    found, pending, seen = ChunkSlice(), list(parts), set()
    while pending:
        value, axis = part = pending.pop()
        if axis is None:
            found.whole.add(value)
        elif part not in seen:
            seen.add(part)
            op = flow.definitions.get(value)
            if op is not None and can_repeat(op, axis) and (needed := operand_parts(op, axis)) is not None:
                found.steps.append((op, axis))
                pending += needed
            else:
                found.blocked.add(value)
    found.steps.sort(key=lambda step: (flow.position[step[0]], step[1]))
    return found


class CannotRematerialise(Exception):
    """A window of a tile is neither at hand nor computable lane by lane."""


def is_lanewise(op: Op) -> TypeGuard[ops.Constant | ops.Index | ops.Elementwise | ops.Load | ops.Reindex]:
    """Whether a `Rematerialiser` can compute any window of its result."""
    if isinstance(op, ops.Reindex):
        return op.window.is_total
    return isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Load)


@dataclass(slots=True)
class Rematerialiser:
    """Emits windows of tiles. Every lane of such a window must be in range."""

    builder: Builder
    definitions: Mapping[Value, Op]
    unchanged: Container[Buffer] | None  # The buffers from which a load may be repeated here. None means all.
    is_at_hand: Callable[[Value, Window], bool]  # Whether to take a window from the value itself.
    known: dict[tuple[Value, Window], Value] = field(default_factory=dict)

    def value(self, value: Value, window: Window, depth: int = _DEEPEST) -> Value:
        """What `value`, stretched, holds in `window`. The result may need stretching too."""
        index = tuple(x if n > 1 else Affine() for x, n in zip(window.index, value.shape, strict=False))
        shape = tuple(n if any(x.varies_along(axis) for x in index) else 1 for axis, n in enumerate(window.shape))
        window = Window(shape if index else (), index)
        if (value, window) not in self.known:
            self.known[value, window] = self._compute(value, window, depth - 1)
        return self.known[value, window]

    def window(self, outer: Window, window: Window, depth: int = _DEEPEST) -> Window:
        """The lanes of `outer` that lie in `window`."""
        moved = outer.map_expressions(lambda x: self.expression(x, window, depth))
        return replace(moved, shape=window.shape, mask=outer.mask and self.value(outer.mask, window, depth))

    def expression(self, expression: Affine, window: Window, depth: int = _DEEPEST) -> Affine:
        """What `expression` is in the lanes of `window`."""
        return expression.substitute(
            lambda atom: window.index[atom.axis] if isinstance(atom, Lane) else self.value(atom, window, depth)
        )

    def _compute(self, value: Value, window: Window, depth: int) -> Value:
        b = self.builder
        if self.is_at_hand(value, window):
            return value if window == Window.whole(value.shape) else b.reindex(value, window)
        match op := self.definitions.get(value) if depth else None:
            case ops.Constant():
                return b.constant(op.value, value.dtype)
            case ops.Index():
                return b.index(self.expression(op.expression, window, depth), window.shape, value.dtype)
            case ops.Elementwise():
                # The oldest first, so that the ops keep about the order that they had.
                parts = {x: self.value(x, window, depth) for x in sorted(op.operands, key=lambda x: x.serial)}
                operands = tuple(parts[x] for x in op.operands)
                result = Value(broadcast_shapes(*(x.shape for x in operands)), value.dtype)
                return b.fold(replace(op, result=result, operands=operands))
            case ops.Reindex() if op.window.is_total:
                return self.value(op.source, self.window(op.window, window, depth), depth)
            case ops.Load() if is_repeatable(op, self.unchanged):
                other = op.other and self.value(op.other, window, depth)
                with b.at(op.loc):
                    return b.load(op.buffer, self.window(op.window, window, depth), other)
        raise CannotRematerialise
