"""The choice of a layout for each tile: which of its axes should be last, and so be spanned by vectors.

The search starts at an op that wastes its vectors, and follows another of its axes both ways through ops, carried
values and scratch. It stops at a tile with one long axis, which has only one layout, and at an op that is better left
as it is, such as a large dot. The group that it finds is turned if that saves more than the transposes at its edges
cost. Each op weighs as much as it often runs, so a transpose outside a loop is nearly free.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeAlias

from tilax.analysis.axes import along, operand_parts, space
from tilax.analysis.effects import facts_of
from tilax.analysis.windows import injective, window_values
from tilax.backends.cpu import vector_costs
from tilax.backends.cpu.strides import SHORTEST_RUN, Strides, integer_constants
from tilax.backends.cpu.vector_costs import LANES, long_axes, stride, vector_axis
from tilax.ir import Block, Buffer, Op, Shape, Value, Window, linearize, ops, traverse
from tilax.tiling.dimensions import trip_count

# An op without blocks, scratch, or the result of a loop or a branch, which stands for all that hands it on.
Item: TypeAlias = Op | Buffer | Value
Turns: TypeAlias = Mapping[Item, int]  # The axis that becomes the last, of each item that changes.

_LEAST_GAIN = 1.1
_LEAST_SAVING = 64
_SHORTEST = 8  # The fewest lanes for which an axis is made the last.
_LONG_ROW = 64  # A longer row repays the sum across its lanes.
_TINY_DOT = 8  # The longest side of matrices that are multiplied with a vector across the batch.
_SHORT_LOOP = 256  # A loop that is bounded by this many trips is taken to make them all.
_TURNED = (ops.Index, ops.Elementwise, ops.Concatenate, ops.Reduce, ops.Cumulative, ops.Assert, ops.Reshape)


def is_wide(shape: Shape) -> bool:
    """Whether it has more than one layout."""
    return len(shape) - shape.count(1) > 1


def lanes_of(op: Op) -> Shape:
    return op.result.shape if isinstance(op, ops.Dot) else space(op)


def source_of(op: Op) -> Value | Buffer | None:
    """What the op has a window on, and so takes in any layout."""
    return op.source if isinstance(op, ops.Reindex) else op.buffer if isinstance(op, ops.Access) else None


def expected_runs(body: Block) -> dict[Op, float]:
    """About how often each op runs."""
    runs: dict[Op, float] = {}
    least = {op.result for op in traverse.walk(body) if isinstance(op, ops.Elementwise) and op.function == "min"}

    def trips(op: Op) -> float:
        if isinstance(op, ops.For) and not least.isdisjoint(op.upper.values):
            most = facts_of(body).range(op.trips)[1]
            return max(most, 0) if most <= _SHORT_LOOP else trip_count(op)
        return 1 if isinstance(op, ops.If) else trip_count(op)

    def visit(block: Block, count: float) -> None:
        for op in block.ops:
            for inner in traverse.blocks(op):
                visit(inner, count * trips(op))
            runs[op] = count

    visit(body, 1)
    return runs


def _walked_axis(window: Window, axis: int) -> int | None:
    """The axis of the source along which lane `axis` takes single steps, if it moves along no other."""
    moving = [n for n, position in enumerate(window.index) if position.varies_along(axis)]
    return moving[0] if len(moving) == 1 and window.index[moving[0]].lanes.get(axis) == 1 else None


class Layouts:
    def __init__(self, body: Block, runs: Mapping[Op, float] | None = None) -> None:
        self.body = body
        self.runs = expected_runs(body) if runs is None else runs
        self.scratch = traverse.scratch(body)
        self.makers: dict[Value, Item] = {}
        self.users: dict[Value | Buffer, list[Item]] = defaultdict(list)
        self.handed: dict[Value, tuple[Value, ...]] = {}  # What a loop or a branch is given for each of its results.
        self.made: dict[Item, tuple[Value, ...]] = {}
        self.made_runs: dict[Value, float] = {}

    @cached_property
    def turns(self) -> Turns:
        """The best layouts found."""
        turns: dict[Item, int] = {}
        tried: set[tuple[Value | Buffer, int]] = set()
        seeds = [(op, axis) for op in self.runs for axis in self._better_axes(op)]
        if seeds:
            self._connect()
        gains = []
        for seed in seeds:
            if not tried.issuperset(self._start(*seed)):
                group, reached = self._group(*seed)
                tried.update(self._start(*seed), *itertools.starmap(self._ties, group.items()))
                gains.append((self._saving({}, group, reached), group, reached))
        for saving, group, reached in sorted(gains, key=lambda gain: -gain[0]):
            if saving and turns.keys().isdisjoint(group) and (not turns or self._saving(turns, group, reached)):
                turns |= group
        return turns

    def cost(self) -> float:
        """Of the whole body, in the best layouts."""
        return self._cost([*self.runs, *self.handed] if self.turns else self.runs, self.turns)

    def _saving(self, turns: Turns, group: Turns, reached: Iterable[Item]) -> float:
        before, after = self._cost(reached, turns), self._cost(reached, {**turns, **group})
        return before - after if before > max(after * _LEAST_GAIN, after + _LEAST_SAVING) else 0

    @cached_property
    def _packed(self) -> set[Value]:
        """The operands of dots that fill their vectors. Packing takes them in any layout."""
        found: set[Value] = set()
        for op in reversed(list(self.runs)):
            if isinstance(op, ops.Dot) and op.result.shape[-1] >= LANES:
                found.update((op.lhs, op.rhs))
            elif isinstance(op, ops.Elementwise) and op.function == "convert" and op.result in found:
                found.update(op.operands)
        return found

    @cached_property
    def _strides(self) -> Strides:
        everything = list(traverse.walk(self.body))
        strides = Strides(integer_constants(everything))
        for op in everything:
            strides.learn(op)
        return strides

    def _step(self, window: Window, axis: int, source: Shape, last: int | None = None) -> int | None:
        """`stride`, which along the window's own last axis also sees through indices that are linear in long runs."""
        step = stride(window, axis, source, last)
        if step is None and last is None and axis == len(window.shape) - 1 and window.shape[axis] >= SHORTEST_RUN:
            return self._strides.of_sum(linearize(window.index, source), len(window.shape))
        return step

    # The graph.

    def _connect(self) -> None:
        for op, runs in self.runs.items():
            if isinstance(op, ops.For | ops.While):
                inside = max((self.runs[inner] for inner in op.body.ops), default=runs)
                for result, param, init, following in op.carries:
                    self._add(result, (init, following), {result: runs, param: inside})
            elif isinstance(op, ops.If):
                for result, *yields in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self._add(result, tuple(yields), {result: runs})
            else:
                self._add(op, tuple(traverse.operands(op)), dict.fromkeys(traverse.results(op), runs))
                if isinstance(op, ops.Access):
                    self.users[op.buffer].append(op)

    def _add(self, item: Item, operands: tuple[Value, ...], results: Mapping[Value, float]) -> None:
        if isinstance(item, Value):
            self.handed[item] = operands
        for value in operands:
            self.users[value].append(item)
        self.made[item] = tuple(results)
        self.makers |= dict.fromkeys(results, item)
        self.made_runs |= results

    def _better_axes(self, op: Op) -> list[int]:
        """If the op wastes its vectors, the axes that might serve it better."""
        shape = lanes_of(op)
        if (axis := vector_axis(shape)) is None or (isinstance(op, ops.Reindex) and op.result in self._packed):
            return []
        if isinstance(op, ops.Reindex | ops.Load | ops.Store) and (source := source_of(op)):
            is_own = isinstance(source, Value) or source in self.scratch
            if stride(op.window, axis, source.shape) not in (0, 1, None):
                rows = [n for n in range(axis) if shape[n] >= _SHORTEST and stride(op.window, n, source.shape) == 1]
                if not is_own and rows and self._can_turn(op, rows[0]):
                    return rows[:1]
                if is_own and shape[axis] >= _SHORTEST:
                    return [axis]  # The op stays as it is, and its source turns.
        is_crossed = isinstance(op, ops.Reduce) and axis in op.axes and shape[axis] <= _LONG_ROW
        is_crossed |= isinstance(op, ops.Dot) or (isinstance(op, ops.Cumulative) and axis == op.axis)
        if is_crossed or (shape[axis] < 2 * LANES and shape[axis] != LANES):
            return [n for n in range(axis) if shape[n] >= _SHORTEST and self._can_turn(op, n)]
        return []

    def _can_turn(self, op: Op, axis: int) -> bool:
        if isinstance(op, ops.Dot):
            *batch, rows, columns, depth = space(op)
            if axis < len(batch):
                return max(rows, columns, depth) <= _TINY_DOT
            return axis == len(batch) and columns < _TINY_DOT and depth <= 2 * _TINY_DOT
        if isinstance(op, ops.Reshape):
            return operand_parts(op, axis) is not None
        if isinstance(op, ops.Load | ops.Store):
            if ops.synchronises(op) or (isinstance(op, ops.Store) and not injective(op.window)):
                return False  # Where lanes meet, their order decides what is stored.
            if op.buffer in self.scratch and _walked_axis(op.window, axis) is not None:
                return True
            was = vector_axis(op.window.shape)
            has_rows = was is not None and was != axis and self._step(op.window, was, op.buffer.shape) == 1
            is_strided = stride(op.window, axis, op.buffer.shape) not in (0, 1)
            return not (has_rows and is_strided)  # Then a transpose is faster.
        return isinstance(op, (*_TURNED, ops.Reindex))

    def wanted(self, item: Item, axis: int | None) -> list[tuple[Value, int | None]]:
        """The operands that must be laid out as the item is, each with its axis for `axis`."""
        if isinstance(item, Buffer):
            return []
        if isinstance(item, ops.Reindex):
            operands = [*window_values(item.window), *([item.other] if item.other else [])]
        else:
            operands = list(self.handed[item] if isinstance(item, Value) else traverse.operands(item))
        if axis is None:
            return [(value, None) for value in operands]
        if isinstance(item, ops.Dot | ops.Reshape):
            return operand_parts(item, axis) or []
        return [along(value, axis) for value in operands]

    def _ties(self, item: Item, axis: int) -> list[tuple[Value | Buffer, int]]:
        """The tiles and the scratch that share this axis of an item."""
        if isinstance(item, Buffer):
            return [(item, axis)]
        tied: list[tuple[Value | Buffer, int | None]] = [*self.wanted(item, axis)]
        tied += [along(value, axis) for value in self.made[item]]
        if isinstance(item, ops.Reindex | ops.Load | ops.Store) and (source := source_of(item)):
            tied += [(source, _walked_axis(item.window, axis))] * (isinstance(source, Value) or source in self.scratch)
        return [(x, n) for x, n in tied if n is not None and is_wide(x.shape)]

    def _start(self, seed: Op, axis: int) -> list[tuple[Value | Buffer, int]]:
        """The tiles that a seed would have turned."""
        return [(tile, n) for tile, n in self._ties(seed, axis) if n != vector_axis(tile.shape)]

    def _group(self, seed: Op, axis: int) -> tuple[dict[Item, int], list[Item]]:
        """The items that turn with `seed`, and all whose cost that may change."""
        group: dict[Item, int] = {}
        reached: dict[Item, None] = {seed: None}
        seen: set[Value | Buffer] = set()
        pending = self._start(seed, axis)
        if axis != vector_axis(lanes_of(seed)):
            group[seed] = axis
        while pending:
            tile, axis = pending.pop()
            if tile in seen or axis == vector_axis(tile.shape):
                continue
            seen.add(tile)
            maker = tile if isinstance(tile, Buffer) else self.makers.get(tile)
            for item in (*([maker] if maker else []), *self.users[tile]):
                reached[item] = None
                if item not in group and (found := self._axis_for(item, (tile, axis))) is not None:
                    group[item] = found
                    pending += self._ties(item, found)
        for item in group:  # A tile that lacks the axis, or has it last already, may still need to be converted.
            reached |= dict.fromkeys(
                user for value in self.made.get(item, ()) for user in self.users[value] if is_wide(value.shape)
            )
        return group, list(reached)

    def _axis_for(self, item: Item, part: tuple[Value | Buffer, int]) -> int | None:
        """The axis of an item that is to be last if this one of a tile is, unless the item stays as it is."""
        shape = lanes_of(item) if isinstance(item, Op) else item.shape
        for axis in long_axes(shape)[:-1]:
            if (not isinstance(item, Op) or self._can_turn(item, axis)) and part in self._ties(item, axis):
                return axis
        return None

    # Costs.

    def last_axis(self, tile: Value | Buffer, turns: Turns) -> int | None:
        """The axis that was moved to the end in the tile as it is made."""
        maker = tile if isinstance(tile, Buffer) else self.makers.get(tile)
        return None if maker is None else turns.get(maker)

    def _cost(self, items: Iterable[Item], turns: Turns) -> float:
        total = 0.0
        conversions: set[tuple[Value, int | None]] = set()
        for item in items:
            if isinstance(item, Op) and not traverse.blocks(item):
                total += self.runs[item] * self._own_cost(item, turns)
            elif isinstance(item, Op):
                continue
            if turns:
                conversions.update((x, vector_axis(x.shape, n)) for x, n in self.wanted(item, turns.get(item)))
        # A set's order is not reproducible, and the exact sum has none.
        return total + math.fsum(self._conversion_costs(conversions, turns))

    def _conversion_costs(self, conversions: Iterable[tuple[Value, int | None]], turns: Turns) -> Iterator[float]:
        for value, axis in conversions:
            if is_wide(value.shape):
                made = vector_axis(value.shape, self.last_axis(value, turns))
                yield self.made_runs.get(value, 1) * vector_costs.transpose_cost(value, made, axis)

    def _own_cost(self, op: Op, turns: Turns) -> float:
        if not isinstance(op, ops.Reindex | ops.Load | ops.Store):
            return vector_costs.arithmetic_cost(op, turns.get(op))
        shape, source = op.window.shape, op.source if isinstance(op, ops.Reindex) else op.buffer
        if (axis := vector_axis(shape, turns.get(op))) is None:
            return vector_costs.vectors(shape, axis)
        last = self.last_axis(source, turns)
        step = self._step(op.window, axis, source.shape, last)
        if isinstance(op, ops.Reindex) and op.window.is_total:
            if step in (0, 1) or (op.result in self._packed and op not in turns):
                return 0
            rows = [n for n in long_axes(shape) if stride(op.window, n, source.shape, last) == 1]
            if rows and source.size == op.result.size and not window_values(op.window):
                return vector_costs.transpose_cost(op.result, rows[0], axis)
        masks = vector_costs.vectors(shape, axis) * (op.window.mask is not None)
        # A column of a carried tile waits for every row of the step before, so nothing overlaps it.
        waits = step not in (0, 1) and isinstance(source, Value) and isinstance(self.makers.get(source), Value)
        return masks + (1 + waits) * vector_costs.access_cost(shape, axis, step, writes=isinstance(op, ops.Store))
