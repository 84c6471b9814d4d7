"""A program as a policy sees it: its dimensions, and what it costs to cut each into more programs.

What lacks a dimension is repeated by every chunk. So one that something reduces is sound to cut, but
`ProgramBody.work` shows that it gains nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilax.analysis.axes import space
from tilax.analysis.cache import cached
from tilax.ir import Block, Op, Shape, Value, ops, traverse
from tilax.tiling.axis_graph import AxisGraph, Cuts, Dimension

Smaller: TypeAlias = Callable[[Dimension, int], int]  # The next size to try after a size, or the same one for none.

_UNKNOWN_TRIPS = 8
_MOST_ADDED_WORK = 1.35  # A halving that costs more than this repeats too much of the program.
# The time that a lane takes, where it differs from an elementwise op's. A Reindex is folded into its user.
_COSTS: dict[type[Op], float] = {ops.Dot: 1 / 32, ops.Load: 2, ops.Store: 2, ops.Atomic: 8, ops.Reindex: 0}


@dataclass(frozen=True)
class ProgramBody:
    """The body of a `nest` of parallel loops, which may be empty. It is analysed only as far as a policy asks."""

    body: Block
    nest: Sequence[ops.For] = ()

    @staticmethod
    def of(nest: Sequence[ops.For]) -> "ProgramBody":
        return ProgramBody(Block(ops=nest[-1].body.ops), nest)

    @cached_property
    def count(self) -> int:
        """How often it runs."""
        return math.prod(map(trip_count, self.nest))

    @cached_property
    def graph(self) -> AxisGraph:
        return AxisGraph(self.body)

    @cached_property
    def costs(self) -> dict[Op, float]:
        return op_costs(self.body)

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        """Those that can be cut into programs."""
        return self.graph.program_dimensions(self.costs)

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
