"""The analysis of dimensions: following an axis from op to op.

In `o[...] = x[...] @ y[...]`, the rows of `o` are a dimension. It passes through the dot's rows to those of `x`, and
each chunk needs all of `y`. The columns are another. The contracted axis is a third, which ends in a sum.

A node of the graph is a version: an op, a value or scratch, with the axis along which it is cut. A dimension is what
`_follow` reaches from a few of them, by the edges that suit what its chunks are to be:

- Programs start from an axis of the written operands, each of whose elements is then touched by one chunk alone. They
  take in whatever those writes need, backwards through ops, carried values and scratch. A value that is needed in two
  roles, as in `x @ x.T`, has a version for each. What lacks the dimension is repeated by every chunk.
- The trips of a loop start from any op, and spread both ways to the reductions and effects that its tiles reach. Each
  op has one version, and what lacks the dimension stays outside the loop.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeVar

from tilax.analysis.axes import Part, keeps_apart, operand_parts, reduces, space
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.effects import accesses, defined_in
from tilax.ir import Affine, Block, Buffer, Lane, Op, Shape, Value, Window, ops, traverse
from tilax.tiling.chunks import padded_size, scratch_axis
from tilax.tiling.roots import Root, find_root

Version: TypeAlias = tuple[Value | Buffer | Op, int | None]  # Cut along that axis, or with None whole.
Versions: TypeAlias = Mapping[Value | Buffer | Op, tuple[int | None, ...]]
Cuts: TypeAlias = Mapping["Dimension", int]  # The size of a chunk, for each dimension that is cut.
_OpAxis: TypeAlias = tuple[Op, int | None]  # With None, the op would need a whole tile.
_Node = TypeVar("_Node")
_COMPUTING = (ops.Elementwise, ops.Reduce, ops.Cumulative, ops.Dot)


@dataclass(frozen=True, eq=False)
class Dimension:
    extent: int
    versions: Versions  # The forms in which a chunk needs each thing.
    origins: tuple[tuple[Buffer, int], ...] = ()  # The operands' axes that programs share out. Other cuts keep these.
    roots: tuple[Root, ...] = ()  # What a loop takes in.
    misses: int = 0  # How many uses still need a whole tile after that.
    loop: ops.For | None = None  # Whose trips it is, if it is no axis of a tile.

    @cached_property
    def axes(self) -> list[tuple[Op, int]]:
        """The ops that it passes through, each with its axis."""
        return [(op, n) for op, axes in self.versions.items() if isinstance(op, Op) for n in axes if n is not None]

    @property
    def is_contiguous(self) -> bool:
        """Whether it walks the last axis of an operand."""
        return any(axis == len(buffer.shape) - 1 for buffer, axis in self.origins)

    @property
    def spans_vectors(self) -> bool:
        """Whether it is the last axis of the largest tile that it computes, whatever the operands' layout."""
        computed = [(space(op), axis) for op, axis in self.axes if isinstance(op, _COMPUTING)]
        shape, axis = max(computed, key=lambda pair: math.prod(pair[0]), default=((), 0))
        return bool(shape) and math.prod(shape[axis + 1 :]) == 1

    @property
    def spans_dot(self) -> bool:
        """Whether it holds the rows or the columns of a dot."""
        return any(isinstance(op, ops.Dot) and axis >= len(op.result.shape) - 2 for op, axis in self.axes)

    def shapes_a_sum(self, short: int) -> bool:
        """Whether cutting it could leave a sum with nothing but axes of up to `short` lanes to vectorise over."""
        for op, axis in self.axes:
            if isinstance(op, ops.Reduce | ops.Dot):
                last = [n for n in space(op) if n > 1][-2 if isinstance(op, ops.Dot) else -1 :]
                if min(last) <= short or (isinstance(op, ops.Reduce) and axis > max(op.axes)):
                    return True
        return False


class AxisGraph(Dataflow):
    def __init__(self, body: Block) -> None:
        super().__init__(body)
        self.scratch = traverse.scratch(body)
        self.accesses = defaultdict(list, accesses(body.ops))
        self.linked: dict[Value, tuple[Value, ...]] = {}  # Values that must be cut alike to pass in and out of blocks.
        for op in self.position:
            if isinstance(op, ops.If):
                for group in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self.linked[group[0]] = group
            elif isinstance(op, ops.For | ops.While):
                for carry in op.carries:
                    self.linked[carry.result] = self.linked[carry.param] = carry

    def writes(self, buffer: Buffer) -> list[ops.Access]:
        return [op for op in self.accesses[buffer] if not isinstance(op, ops.Load)]

    def inputs(self, item: Value | Buffer | Op, axis: int | None) -> list[Version] | None:
        """The versions that one is made from, or None if it cannot be made a chunk at a time."""
        if isinstance(item, Buffer):
            writes = [(op, None if axis is None else _lane_of(op, axis)) for op in self.writes(item)]
            return None if axis is not None and any(lane is None for _, lane in writes) else [*writes]
        if isinstance(item, Value):
            if item in self.linked:
                return [(value, axis) for value in self.linked[item]]
            if item in self.definitions:
                return [(self.definitions[item], axis)]
            return [] if axis is None else None
        parts = [(value, None) for value in traverse.operands(item)] if axis is None else operand_parts(item, axis)
        if parts is None:
            return None
        if isinstance(item, ops.Load) and item.buffer in self.scratch:
            return [*parts, (item.buffer, None if axis is None else scratch_axis(item, axis))]
        return [*parts]

    def program_dimensions(self, costs: Mapping[Op, float]) -> tuple[Dimension, ...]:
        """Those whose chunks are independent. Where there is a choice, they repeat the ops that cost least."""
        return tuple(_Owners(self, costs).dimensions())

    def dimension_through(
        self, start: Mapping[Op, int], least_tile: float = 0, most_total: float = math.inf
    ) -> Dimension:
        """The one that these axes, of equal extents, are part of. Its chunks can run one after another.

        An operand of under `least_tile` lanes does not draw its other users in. No total has over `most_total` lanes.
        """
        taken: set[Op] = set()

        def edges(node: _OpAxis) -> list[_OpAxis] | None:
            op, axis = node
            if axis is None or op in taken or (inputs := self.inputs(op, axis)) is None or not _keeps_order(op, axis):
                return None
            if reduces(op, axis) and padded_size(tile_shape(op)) > most_total:
                return None
            taken.add(op)
            tied: list[_OpAxis] = []
            for tile, n in inputs:
                if n is None or not isinstance(tile, Value) or padded_size(tile.shape) < least_tile:
                    continue
                if isinstance(source := self.definitions.get(tile), (*ops.PURE, ops.Load)):
                    tied.append((source, n))
            for result in () if _is_root(op, axis) else traverse.results(op):
                tied += ((user, _axis_that_takes(user, (result, axis))) for user in self.users[result])
            return tied

        reached, misses = _follow(list[_OpAxis](start.items()), edges)
        roots = tuple(find_root(self, op, axis) for op, axis in reached if axis is not None and _is_root(op, axis))
        (extent,) = {space(op)[axis] for op, axis in start.items()}
        return Dimension(extent, _by_item(reached, {}), roots=roots, misses=misses)


def _follow(start: Iterable[_Node], edges: Callable[[_Node], Iterable[_Node] | None]) -> tuple[list[_Node], int]:
    """The nodes that a depth-first search reaches, and how often it meets a dead end: one whose `edges` are None."""
    reached: dict[_Node, None] = {}
    pending, dead_ends = list(start), 0
    while pending:
        if (node := pending.pop()) in reached:
            continue
        if (more := edges(node)) is None:
            dead_ends += 1
        else:
            reached[node] = None
            pending += more
    return list(reached), dead_ends


def tile_shape(op: Op) -> Shape:
    """The shape of what an op makes, or of the lanes of its effect."""
    return op.result.shape if isinstance(op, ops.Reduce | ops.Dot) else space(op)


def _is_root(op: Op, axis: int) -> bool:
    return isinstance(op, ops.Store | ops.Atomic | ops.Assert) or reduces(op, axis)


def _axis_that_takes(user: Op, part: Part) -> int | None:
    """The axis of an op whose chunks need this part of an operand."""
    return next((axis for axis in range(len(space(user))) if part in (operand_parts(user, axis) or ())), None)


def _keeps_order(op: Op, axis: int) -> bool:
    """Whether chunks along `axis`, one after another, have the effect that the op's lanes have in row-major order."""
    leads = all(n == 1 for n in space(op)[:axis])
    if isinstance(op, ops.Store | ops.Atomic):
        return not ops.synchronises(op) and (leads or keeps_apart(op.window, axis))
    return leads if isinstance(op, ops.Assert) else not ops.synchronises(op)


@dataclass(frozen=True, slots=True)
class _Ownership:
    """A way to share out the elements of an operand among chunks."""

    origin: tuple[Buffer, int]
    extent: int
    lanes: Mapping[ops.Access, int]  # For each access, the axis of its window that tells the owner.
    needs: frozenset[Version]


class _Owners:
    """Finds the axes of the written operands along which each element belongs to one chunk."""

    def __init__(self, graph: AxisGraph, costs: Mapping[Op, float]) -> None:
        self.graph = graph
        self.costs = costs
        self.always: set[Version] = set()  # What every chunk needs, which in scalar code is nearly all.
        loops = (op for op in graph.position if isinstance(op, ops.For | ops.While))
        self.varying = set[Value]().union(*map(defined_in, loops))  # Defined more than once in a run of the program.

    def dimensions(self) -> Iterator[Dimension]:
        graph = self.graph
        if any(map(ops.synchronises, graph.position)):
            return
        written = [buffer for buffer in graph.accesses if buffer not in graph.scratch and graph.writes(buffer)]
        self.always = self.closure(self.control_needs()) or set()
        common = _by_item(self.always, {})
        options = {buffer: list(self.ownerships(buffer)) for buffer in written}
        whole = {buffer: self.closure((op, None) for op in graph.writes(buffer)) or set() for buffer in written}
        taken: set[tuple[Buffer, int]] = set()
        for first in (option for buffer in written for option in options[buffer]):
            if first.origin in taken:
                continue
            chosen, needs = {first.origin[0]: first}, set(first.needs)
            for buffer in written:
                fitting = [option for option in options[buffer] if option.extent == first.extent]
                if buffer not in chosen and fitting:
                    chosen[buffer] = min(fitting, key=lambda option: self.repeated(option.needs - needs))
                needs |= chosen[buffer].needs if buffer in chosen else whole[buffer]
            versions = _by_item(needs, common)
            if all(self.reads_own(buffer, chosen.get(buffer), versions) for buffer in written):
                origins = tuple(option.origin for option in chosen.values())
                taken.update(origins)
                yield Dimension(first.extent, versions, origins)

    def repeated(self, needs: Iterable[Version]) -> float:
        return sum(self.costs[item] for item, axis in needs if axis is None and isinstance(item, Op))

    def reads_own(self, buffer: Buffer, owner: _Ownership | None, versions: Versions) -> bool:
        """Whether each chunk reads, of a written operand, only the elements that it owns."""
        loads = (op for op in self.graph.accesses[buffer] if isinstance(op, ops.Load) and op in versions)
        return all(owner is not None and versions[op] == (owner.lanes[op],) for op in loads)

    def control_needs(self) -> Iterator[Version]:
        """Every chunk follows the same path and makes every check, since a check may be all that guards an access."""
        for op in self.graph.position:
            match op:
                case ops.For():
                    yield from ((value, None) for value in traverse.deciding(op))
                case ops.While():
                    yield from ((op.condition, None), (op.body.yields[0], None))
                case ops.If():
                    yield op.condition, None
                case ops.Assert() | ops.Print():
                    yield op, None

    def ownerships(self, buffer: Buffer) -> Iterator[_Ownership]:
        group = self.graph.accesses[buffer]
        for axis in range(len(buffer.shape)):
            patterns = [self.patterns(op.window, axis) for op in group]
            for pattern in patterns[0]:
                if all(pattern in found for found in patterns):
                    lanes = {op: found[pattern] for op, found in zip(group, patterns, strict=True)}
                    if needs := self.closure((op, lanes[op]) for op in self.graph.writes(buffer)):
                        yield _Ownership((buffer, axis), pattern[0], lanes, frozenset(needs))

    def patterns(self, window: Window, axis: int) -> dict[tuple[int, int, Affine], int]:
        """The lanes that can be told from an element's position on `axis`, by their extent, stride and start.

        Such a lane is `(position - start) mod (extent * stride)` in whole strides, whenever the access runs.
        """
        position, found = window.index[axis], {}
        for own, stride in position.lanes.items():
            period = abs(stride) * window.shape[own]
            rest = [(atom, n % period) for atom, n in position.terms if atom != Lane(own) and n % period]
            spread = sum(n * (window.shape[atom.axis] - 1) for atom, n in rest if isinstance(atom, Lane))
            start = Affine(tuple(rest), position.constant % period).without_lanes()
            fixed = start.is_scalar and self.varying.isdisjoint(start.values)
            if window.shape[own] > 1 and spread < abs(stride) and fixed:
                found[window.shape[own], stride, start] = own
        return found

    def closure(self, roots: Iterable[Version]) -> set[Version] | None:
        """All that `roots` need beyond `always`, or None if some of it cannot be computed a chunk at a time."""
        reached, dead_ends = _follow(roots, lambda node: [] if node in self.always else self.graph.inputs(*node))
        return None if dead_ends else set(reached) - self.always


def _lane_of(access: ops.Access, buffer_axis: int) -> int | None:
    axes = access.window.index[buffer_axis].lanes
    return next((axis for axis in axes if scratch_axis(access, axis) == buffer_axis), None)


def _by_item(needs: Iterable[Version], known: Versions) -> Versions:
    axes = dict(known)
    for item, axis in needs:
        others = axes.get(item)
        axes[item] = tuple(sorted((*others, axis), key=lambda n: -1 if n is None else n)) if others else (axis,)
    return axes
