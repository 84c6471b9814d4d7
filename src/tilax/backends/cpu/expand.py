"""Builds the body of a nest: one element of each tile, at an index of the nest's lanes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.analysis.inequalities import in_worst_lane
from tilax.backends.cpu.statements import LoopNest
from tilax.errors import Location
from tilax.ir import Affine, Buffer, Builder, Op, Shape, Value, Window, broadcast_shapes, dtypes, ops
from tilax.ir.affine import Atom, Lane, lane, linearize
from tilax.ir.builder import extent

Position: TypeAlias = tuple[Affine, ...]


@dataclass(frozen=True, slots=True)
class Flat:
    """A tile stored in row-major order with no gaps, in a buffer of any shape."""

    buffer: Buffer


# Where a tile comes from: the op that computes it, or the buffer that holds it.
Source: TypeAlias = Op | Buffer | Flat


def anywhere(shape: Sequence[int]) -> Position:
    """A position of which nothing is known. At a fixed one, such as the first, guards fold that elsewhere do not."""
    return tuple(Affine.of(Value((), dtypes.INDEX)) if n > 1 else Affine() for n in shape)


def ends_short(shape: Shape) -> bool:
    sizes = [n for n in shape if n > 1]
    return len(sizes) > 1 and sizes[-1] <= 4 < sizes[-2]


class Expander(Builder):
    def __init__(self, sources: Mapping[Value, Source], shape: Shape, loc: Location | None, any_order: bool) -> None:
        """If the points may run in `any_order`, vectors pass over a last axis that would leave them nearly empty."""
        super().__init__(loc)
        order = [axis for axis, n in enumerate(shape) if n > 1]
        if any_order and ends_short(shape):
            order[-2:] = order[:-3:-1]
        self.shape = tuple(shape[axis] for axis in order)
        self.here: Position = tuple(lane(order.index(axis)) if n > 1 else Affine() for axis, n in enumerate(shape))
        self._sources = sources
        self._known: dict[tuple[Value, Position], Value] = {}

    def finish(self, *, scalar: bool = False) -> LoopNest:
        return LoopNest(self.shape, (), tuple(self.ops), scalar, loc=self.loc)

    def element(self, value: Value, position: Sequence[Affine] | None = None) -> Value:
        """`value` at `position`, by default the nest's own. Axes of size 1 stretch."""
        if not value.shape:
            return value
        pairs = zip(self.here if position is None else position, value.shape, strict=True)
        key = value, tuple(index if n > 1 else Affine() for index, n in pairs)
        if key not in self._known:
            self._known[key] = self._expand(*key)
        return self._known[key]

    def sole_load(self, element: Value) -> ops.Load | None:
        """The load that gives `element`, if the nest has no other op."""
        match self.ops:
            case [ops.Load() as load] if load.result is element:
                return load
        return None

    def optional(self, value: Value | None, position: Position | None = None) -> Value | None:
        return None if value is None else self.element(value, position)

    def window(self, window: Window, position: Position | None = None, *fills: Value | None) -> Window:
        """`window` in the nest's lanes, with the least shape that also covers `fills`."""
        position = self.here if position is None else position
        moved = window.map_expressions(lambda expression: self._expression(expression, position))
        guards = [guard for guard in moved.guards if guard.values or in_worst_lane(guard, self.shape).constant < 0]
        return self.pointing(moved.index, guards, self.optional(window.mask, position), fills)

    def pointing(
        self,
        index: Sequence[Affine],
        guards: Sequence[Affine] = (),
        mask: Value | None = None,
        fills: Iterable[Value | None] = (),
    ) -> Window:
        """A window from parts that are in the nest's lanes already."""
        shapes = [extent(expression, self.shape) for expression in (*index, *guards)]
        shapes += [value.shape for value in (mask, *fills) if value is not None]
        return Window(broadcast_shapes(*shapes), tuple(index), tuple(guards), mask)

    def target(self, index: Sequence[Affine]) -> Window:
        """A window for an effect, which happens at every point of the nest."""
        return Window(self.shape, tuple(index))

    def view(self, op: ops.Reindex, position: Position) -> Value:
        if op.window.is_total:
            return self.element(op.source, self.window(op.window, position).index)
        other = self.optional(op.other, position)
        window = self.window(op.window, position, other)
        if not op.source.shape:
            fill = other or self.constant(0, op.source.dtype)
            return op.source if window.is_total else self.select(self.active(window), op.source, fill)
        return self._read(op.source, window, other)

    def _expression(self, expression: Affine, position: Position) -> Affine:
        def moved(atom: Atom) -> Affine | Value:
            return position[atom.axis] if isinstance(atom, Lane) else self.element(atom, position)

        return expression.substitute(moved)

    def _read(self, value: Value, window: Window, other: Value | None = None) -> Value:
        source = self._sources[value]
        if isinstance(source, Flat):
            index = (*[Affine()] * (len(source.buffer.shape) - 1), linearize(window.index, value.shape))
            return self.load(source.buffer, replace(window, index=index), other)
        assert isinstance(source, Buffer), "only a stored tile can be read under a guard"
        return self.load(source, window, other)

    def _expand(self, value: Value, position: Position) -> Value:
        match source := self._sources[value]:
            case ops.Index():
                expression = self._expression(source.expression, position)
                return self.index(expression, extent(expression, self.shape), value.dtype)
            case ops.Elementwise():
                operands = tuple(self.element(operand, position) for operand in source.operands)
                result = Value(broadcast_shapes(*(operand.shape for operand in operands)), value.dtype)
                return self.fold(replace(source, result=result, operands=operands))
            case ops.Load():
                other = self.optional(source.other, position)
                with self.at(source.loc):
                    return self.load(source.buffer, self.window(source.window, position, other), other, source.volatile)
            case ops.Reindex():
                return self.view(source, position)
        return self._read(value, self.pointing(position))
