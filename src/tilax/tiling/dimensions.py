"""The dimensions along which one program can be cut into several that are independent, and what each cut costs.

In `o[...] = x[...] @ y[...]`, the rows of `o` are a dimension. It passes through the dot's rows to those of `x`, and
each chunk needs all of `y`. The columns are another. The contracted axis is none, since no output has it.

A dimension starts from an axis of the written operands, each of whose elements is then touched by one chunk alone.
It takes in whatever those writes need, backwards through ops, carried values and scratch. A value that is needed in
two roles, as in `x @ x.T`, has a version for each. What lacks the dimension is repeated by every chunk, so a
dimension that something reduces is sound to cut, but `ProgramBody.work` shows that it gains nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilax.analysis.axes import operand_parts, space
from tilax.analysis.cache import cached
from tilax.analysis.effects import accesses, defined_in
from tilax.ir import Affine, Block, Buffer, Lane, Op, Shape, Value, Window, ops, traverse
from tilax.tiling.chunks import scratch_axis

Version: TypeAlias = tuple[Value | Buffer | Op, int | None]  # Cut along that axis, or with None whole.
Versions: TypeAlias = Mapping[Value | Buffer | Op, tuple[int | None, ...]]
Cuts: TypeAlias = Mapping["Dimension", int]  # The size of a chunk, for each dimension that is cut.
Smaller: TypeAlias = Callable[["Dimension", int], int]  # The next size to try after a size, or the same one for none.

_UNKNOWN_TRIPS = 8
_MOST_ADDED_WORK = 1.35  # A halving that costs more than this repeats too much of the program.
# The time that a lane takes, where it differs from an elementwise op's. A Reindex is folded into its user.
_COSTS: dict[type[Op], float] = {ops.Dot: 1 / 32, ops.Load: 2, ops.Store: 2, ops.Atomic: 8, ops.Reindex: 0}


@dataclass(frozen=True, slots=True, eq=False)
class Dimension:
    extent: int
    origins: tuple[tuple[Buffer, int], ...]  # The operands' axes that it walks. Other cuts leave these as they are.
    versions: Versions  # The forms in which a chunk needs each thing.

    @property
    def is_contiguous(self) -> bool:
        """Whether it walks the last axis of an operand."""
        return any(axis == len(buffer.shape) - 1 for buffer, axis in self.origins)

    @property
    def spans_dot(self) -> bool:
        """Whether it holds the rows or the columns of a dot."""
        dots = ((op, axes) for op, axes in self.versions.items() if isinstance(op, ops.Dot))
        return any(axis is not None and axis >= len(op.result.shape) - 2 for op, axes in dots for axis in axes)

    def shapes_a_sum(self, short: int) -> bool:
        """Whether cutting it could leave a sum with nothing but axes of up to `short` lanes to vectorise over."""
        for op, axes in self.versions.items():
            if isinstance(op, ops.Reduce | ops.Dot) and (cut := [axis for axis in axes if axis is not None]):
                last = [n for n in space(op) if n > 1][-2 if isinstance(op, ops.Dot) else -1 :]
                if min(last) <= short or (isinstance(op, ops.Reduce) and max(cut) > max(op.axes)):
                    return True
        return False


@dataclass(frozen=True)
class ProgramBody:
    """The body of a nest of parallel loops, which runs `count` times. It is analysed only as far as a policy asks."""

    body: Block
    count: int = 1

    @cached_property
    def costs(self) -> dict[Op, float]:
        return op_costs(self.body)

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        return tuple(_Finder(self.body, self.costs).dimensions())

    def count_after(self, cuts: Cuts) -> int:
        return self.count * math.prod(-(-dimension.extent // size) for dimension, size in cuts.items())

    def work(self, cuts: Cuts) -> float:
        """The time that the chunks of one program take together, in lanes of elementwise ops."""
        if not cuts:
            return total_work(self.body.ops)
        chunks = [(dimension.versions, -(-dimension.extent // size)) for dimension, size in cuts.items()]
        return sum(
            cost * math.prod(count for versions, count in chunks if None in versions.get(op, ()))
            for op, cost in self.costs.items()
        )

    def shape(self, item: Value | Op, cuts: Cuts) -> Shape:
        """The shape of a value or the space of an op, once cut. One with several versions counts as whole."""
        shape = list(item.shape if isinstance(item, Value) else space(item))
        for dimension, size in cuts.items():
            match dimension.versions.get(item):
                case (int(axis),):
                    shape[axis] = min(shape[axis], size)
        return tuple(shape)

    def refine(self, cuts: Cuts, smaller: Smaller, most_added: float | None = None) -> Cuts | None:
        """Make the chunks of one dimension smaller: the one that repeats the least work, leading axes first."""
        best, least = None, self.work(cuts) * (most_added or _MOST_ADDED_WORK)
        for dimension in sorted(self.dimensions, key=lambda dimension: dimension.is_contiguous):
            size = cuts.get(dimension, dimension.extent)
            overlaps = any(other is not dimension and set(other.origins) & set(dimension.origins) for other in cuts)
            if not overlaps and (finer := smaller(dimension, size)) < size:
                candidate = {**cuts, dimension: finer}
                if (work := self.work(candidate)) < least:
                    best, least = candidate, work / 1.01  # Scalar work should not decide between near equals.
        return best

    def refine_until(self, cuts: Cuts, smaller: Smaller, is_done: Callable[[Cuts], bool]) -> Cuts:
        while not is_done(cuts) and (finer := self.refine(cuts, smaller)):
            cuts = finer
        return cuts

    def shrink(self, cuts: Cuts, smaller: Smaller, footprint: Callable[[Cuts], int], goal: int) -> Cuts:
        """Refine until `footprint` is within `goal`, with only such cuts as lessen it."""

        def if_it_helps(dimension: Dimension, size: int) -> int:
            finer = smaller(dimension, size)
            return finer if footprint({**cuts, dimension: finer}) < held else size

        while (held := footprint(cuts)) > goal and (refined := self.refine(cuts, if_it_helps)):
            cuts = refined
        return cuts


def trip_count(loop: Op) -> int:
    """How often a loop's body runs, or a guess."""
    if isinstance(loop, ops.For) and loop.trips.is_constant:
        return max(loop.trips.constant, 0)
    return _UNKNOWN_TRIPS


def run_counts(block: Block, runs: int = 1) -> Iterator[tuple[Op, int]]:
    """Each op at any depth, and about how often it runs."""
    for op in block.ops:
        for inner in traverse.blocks(op):
            yield from run_counts(inner, runs if isinstance(op, ops.If) else runs * trip_count(op))
        yield op, runs


def op_costs(block: Block) -> dict[Op, float]:
    """The time that each op takes in all, in lanes of elementwise ops."""
    return {op: runs * math.prod(space(op)) * _COSTS.get(type(op), 1) for op, runs in run_counts(block)}


def total_work(body: Iterable[Op]) -> float:
    return sum(map(_work, body))


@cached
def _work(op: Op) -> float:
    runs = 1 if isinstance(op, ops.If) else trip_count(op)
    inner = sum(total_work(block.ops) for block in traverse.blocks(op))
    return runs * inner + math.prod(space(op)) * _COSTS.get(type(op), 1)


@dataclass(frozen=True, slots=True)
class _Ownership:
    """A way to share out the elements of an operand among chunks."""

    origin: tuple[Buffer, int]
    extent: int
    lanes: Mapping[ops.Access, int]  # For each access, the axis of its window that tells the owner.
    needs: frozenset[Version]


class _Finder:
    def __init__(self, body: Block, costs: Mapping[Op, float]) -> None:
        self.costs = costs
        self.everything = list(traverse.walk(body))
        self.definitions = traverse.definitions(body)
        self.scratch = traverse.scratch(body)
        self.accesses = defaultdict(list, accesses(body.ops))
        self.linked: dict[Value, tuple[Value, ...]] = {}  # Values that must be cut alike to pass in and out of blocks.
        self.always: set[Version] = set()  # What every chunk needs, which in scalar code is nearly all.
        self.varying: set[Value] = set()  # Values that are defined more than once in a run of the program.
        for op in self.everything:
            if isinstance(op, ops.If):
                for group in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self.linked[group[0]] = group
            elif isinstance(op, ops.For | ops.While):
                for carry in op.carries:
                    self.linked[carry.result] = self.linked[carry.param] = carry
                self.varying |= defined_in(op)

    def writes(self, buffer: Buffer) -> list[ops.Access]:
        return [op for op in self.accesses[buffer] if not isinstance(op, ops.Load)]

    def dimensions(self) -> Iterator[Dimension]:
        if any(map(ops.synchronises, self.everything)):
            return
        written = [buffer for buffer in self.accesses if buffer not in self.scratch and self.writes(buffer)]
        self.always = self.closure(self.control_needs()) or set()
        common = _by_item(self.always, {})
        options = {buffer: list(self.ownerships(buffer)) for buffer in written}
        whole = {buffer: self.closure((op, None) for op in self.writes(buffer)) or set() for buffer in written}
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
                yield Dimension(first.extent, origins, versions)

    def repeated(self, needs: Iterable[Version]) -> float:
        return sum(self.costs[item] for item, axis in needs if axis is None and isinstance(item, Op))

    def reads_own(self, buffer: Buffer, owner: _Ownership | None, versions: Versions) -> bool:
        """Whether each chunk reads, of a written operand, only the elements that it owns."""
        loads = (op for op in self.accesses[buffer] if isinstance(op, ops.Load) and op in versions)
        return all(owner is not None and versions[op] == (owner.lanes[op],) for op in loads)

    def control_needs(self) -> Iterator[Version]:
        """Every chunk follows the same path and makes every check, since a check may be all that guards an access."""
        for op in self.everything:
            match op:
                case ops.For():
                    yield from ((value, None) for value in op.lower.values + op.upper.values)
                case ops.While():
                    yield from ((op.condition, None), (op.body.yields[0], None))
                case ops.If():
                    yield op.condition, None
                case ops.Assert() | ops.Print():
                    yield op, None

    def ownerships(self, buffer: Buffer) -> Iterator[_Ownership]:
        group = self.accesses[buffer]
        for axis in range(len(buffer.shape)):
            patterns = [self.patterns(op.window, axis) for op in group]
            for pattern in patterns[0]:
                if all(pattern in found for found in patterns):
                    lanes = {op: found[pattern] for op, found in zip(group, patterns, strict=True)}
                    if needs := self.closure((op, lanes[op]) for op in self.writes(buffer)):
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
        needs: set[Version] = set()
        pending = list(roots)
        while pending:
            if (version := pending.pop()) not in needs and version not in self.always:
                needs.add(version)
                if (more := self.inputs(*version)) is None:
                    return None
                pending += more
        return needs

    def inputs(self, item: Value | Buffer | Op, axis: int | None) -> list[Version] | None:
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


def _lane_of(access: ops.Access, buffer_axis: int) -> int | None:
    axes = access.window.index[buffer_axis].lanes
    return next((axis for axis in axes if scratch_axis(access, axis) == buffer_axis), None)


def _by_item(needs: Iterable[Version], known: Versions) -> Versions:
    axes = dict(known)
    for item, axis in needs:
        others = axes.get(item)
        axes[item] = tuple(sorted((*others, axis), key=lambda n: -1 if n is None else n)) if others else (axis,)
    return axes
