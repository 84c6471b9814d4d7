"""Builds the body of a nest: one element of each tile, at an index of the nest's lanes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.analysis.inequalities import in_worst_lane
from tilax.backends.cpu.statements import Choice, LoopNest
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
    def __init__(
        self,
        sources: Mapping[Value, Source],
        shape: Shape,
        loc: Location | None,
        any_order: bool,
        guards_of: Callable[[Value], Sequence[Affine]] = lambda condition: (),
    ) -> None:
        """If the points may run in `any_order`, vectors pass over a last axis that would leave them nearly empty."""
        super().__init__(loc)
        order = [axis for axis, n in enumerate(shape) if n > 1]
        if any_order and ends_short(shape):
            order[-2:] = order[:-3:-1]
        self.shape = tuple(shape[axis] for axis in order)
        self.here: Position = tuple(lane(order.index(axis)) if n > 1 else Affine() for axis, n in enumerate(shape))
        self._sources, self._guards_of = sources, guards_of
        self._known: dict[tuple[Value, Position, tuple[Affine, ...]], Value] = {}
        self._guards: tuple[Affine, ...] = ()  # Where the element at hand is wanted. Elsewhere it may be out of range.

    def finish(self, *, scalar: bool = False) -> LoopNest:
        return LoopNest(self.shape, (), tuple(self.ops), scalar, loc=self.loc)

    def element(self, value: Value, position: Sequence[Affine] | None = None) -> Value:
        """`value` at `position`, by default the nest's own. Axes of size 1 stretch."""
        if not value.shape:
            return value
        key = self._key(value, self.here if position is None else position)
        if key not in self._known:
            # A profile gives the time of each op to its line. A stored tile is read at the line of its reader.
            outer, source = self.loc, self._sources[value]
            self.loc = (source.loc if isinstance(source, Op) else None) or outer
            self._known[key] = self._expand(value, key[1])
            self.loc = outer
        return self._known[key]

    def _key(self, value: Value, position: Sequence[Affine]) -> tuple[Value, Position, tuple[Affine, ...]]:
        return value, tuple(x if n > 1 else Affine() for x, n in zip(position, value.shape, strict=True)), self._guards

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
        guards = [guard for guard in moved.guards if not self._always_holds(guard)]
        return self.pointing(moved.index, guards, self.optional(window.mask, position), fills)

    def _always_holds(self, guard: Affine) -> bool:
        return not guard.values and in_worst_lane(guard, self.shape).constant >= 0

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
        if isinstance(self._sources[op.source], Op):
            fill = other or self.constant(0, op.source.dtype)
            return self._choose(window.guards, lambda: self.element(op.source, window.index), lambda: fill)
        return self._read(op.source, window, other)

    def _choose(self, guards: Sequence[Affine], inside: Callable[[], Value], outside: Callable[[], Value]) -> Value:
        """`inside()` where all `guards` hold, and else `outside()`. Each is read only where it is chosen."""
        if any(self._always_holds(-guard - 1) for guard in guards):
            return outside()
        guards = [guard for guard in guards if not self._always_holds(guard)]
        chosen = self._under(guards, inside)
        other = self._under([-guards[0] - 1] if len(guards) == 1 else [], outside) if guards else chosen
        for guard in guards:
            operands = self.holds(guard, self.shape), chosen, other
            result = Value(broadcast_shapes(*(operand.shape for operand in operands)), chosen.dtype)
            chosen = self.fold(Choice(result, "select", operands, (guard,)))
        return chosen

    def _condition_guards(self, condition: Value, position: Position) -> tuple[Affine, ...]:
        """A tile that the condition was made from may be gone, unless this nest has just read it."""
        guards = self._guards_of(condition) if condition.shape else ()
        tiles = (value for guard in guards for value in guard.values if value.shape)
        if any(self._key(value, position) not in self._known for value in tiles):
            return ()
        position = self._key(condition, position)[1] if guards else position
        return tuple(self._expression(guard, position) for guard in guards)

    def _under(self, guards: Sequence[Affine], read: Callable[[], Value]) -> Value:
        outer, self._guards = self._guards, (*self._guards, *guards)
        value = read()
        self._guards = outer
        return value

    def _piece(self, pieces: Sequence[Value], axis: int, position: Position) -> Value:
        length = pieces[0].shape[axis]
        if len(pieces) == 1:
            return self.element(pieces[0], position)
        later = (*position[:axis], position[axis] - length, *position[axis + 1 :])
        first, rest = (lambda: self.element(pieces[0], position)), (lambda: self._piece(pieces[1:], axis, later))
        return self._choose([length - 1 - position[axis]], first, rest)

    def _written_out(self, op: ops.Reduce, position: Position) -> Value:
        places = [map(Affine.of, range(n)) if k in op.axes else [position[k]] for k, n in enumerate(op.source.shape)]
        terms = [self.element(op.source, place) for place in itertools.product(*places)]
        if op.combiner == "add" and dtypes.is_float(op.result.dtype):
            terms.insert(0, self.constant(0, op.result.dtype))  # So that no sum is -0.0.
        return functools.reduce(functools.partial(self.apply, op.combiner), terms)

    def _load(self, buffer: Buffer, window: Window, other: Value | None) -> Value:
        places = zip(window.index, buffer.shape, strict=True)
        is_safe = not buffer.is_symbolic and all(x.is_constant and 0 <= x.constant < n for x, n in places)
        if self._guards and not is_safe:
            window = self.pointing(window.index, (*self._guards, *window.guards), window.mask, [other])
        return self.load(buffer, window, other)

    def _expression(self, expression: Affine, position: Position) -> Affine:
        def moved(atom: Atom) -> Affine | Value:
            return position[atom.axis] if isinstance(atom, Lane) else self.element(atom, position)

        return expression.substitute(moved)

    def _read(self, value: Value, window: Window, other: Value | None = None) -> Value:
        source = self._sources[value]
        if isinstance(source, Flat):
            index = (*[Affine()] * (len(source.buffer.shape) - 1), linearize(window.index, value.shape))
            return self._load(source.buffer, replace(window, index=index), other)
        assert isinstance(source, Buffer), "only a stored tile can be read under a guard"
        return self._load(source, window, other)

    def _expand(self, value: Value, position: Position) -> Value:
        match source := self._sources[value]:
            case ops.Index():
                expression = self._expression(source.expression, position)
                return self.index(expression, extent(expression, self.shape), value.dtype)
            case ops.Elementwise():
                operands = tuple(self.element(operand, position) for operand in source.operands)
                result = Value(broadcast_shapes(*(operand.shape for operand in operands)), value.dtype)
                if source.function == "select" and (guards := self._condition_guards(source.operands[0], position)):
                    return self.fold(Choice(result, "select", operands, guards, loc=source.loc))
                return self.fold(replace(source, result=result, operands=operands))
            case ops.Load():
                other = self.optional(source.other, position)
                return self._load(source.buffer, self.window(source.window, position, other), other)
            case ops.Reduce():
                return self._written_out(source, position)
            case ops.Concatenate():
                return self._piece(source.operands, source.axis, position)
            case ops.Reindex():
                return self.view(source, position)
        return self._read(value, self.pointing(position))
