"""Outer-loop vectorisation: programs that are too small to fill vectors are joined, so that vectors span the grid.

    parallel for %i in 0 .. 4096               parallel for %j in 0 .. 16
      store @o[%i], exp (load @x[%i])    =>      store @o[l0 + 256*%j], exp (load @x[l0 + 256*%j])

`batch_iterations` says when that is sound. Each loop of a nest is tried, and priced as it would run after
`stage_columns` and `assign_layouts`. Sums may be reordered, so the choice rests on shapes alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilax.analysis.axes import space
from tilax.analysis.effects import facts_of
from tilax.backends.cpu.layouts import Layouts
from tilax.backends.cpu.stage_columns import stage_columns
from tilax.ir import Affine, Block, Builder, Kernel, Op, Value, dtypes, ops, traverse
from tilax.ir.remarks import collected_remarks, remark
from tilax.tiling.batch_iterations import Variation, batch_iterations
from tilax.tiling.dimensions import run_counts, trip_count
from tilax.tiling.nests import map_nests, nested, rectangular

_FEWEST = 16  # The fewest programs that are joined.
_MOST = 512
_MOST_DIVERGING = 32  # All wait for the one whose loop is longest.
_JOINED_LANES = 2048  # In a joined tile, which should stay in the first cache.
_LARGEST_TILE = 256  # Of a program that counts as small.
_LONGEST_PROGRAM = 1000  # In ops.
_ENOUGH_PROGRAMS = 32  # That are left for threads to share.
_LEAST_GAIN = 1.4
# In the units of `vector_costs`.
_PROGRAM = 20  # Starting one.
_MISPREDICTION = 20  # The mean price of a branch on data.
_LATENCY = 10  # A step that waits for the one before takes at least this.
# How many more trips the longest of several loops makes than their mean. Searches and iterations to a tolerance take
# similar times, and rows of ragged data do not.
_WAITING: dict[type[Op], float] = {ops.While: 1.5, ops.For: 3}


class _Joined(NamedTuple):
    cost: float  # For each of the old programs.
    width: int
    nest: list[Op]


def join_programs(kernel: Kernel) -> Kernel:
    facts = cache(lambda: facts_of(kernel.body))

    def options(nest: list[ops.For], body: Block) -> Iterator[_Joined]:
        for loop in reversed(nest):
            if loop.trips.is_constant and loop.trips.constant < _FEWEST:
                continue
            variation = Variation(body, loop.counter)
            is_countable = loop.trips.is_constant or facts().is_evaluable(loop.trips)
            if is_countable and variation.can_batch(facts) and (width := _width(nest, loop, variation)):
                yield _join(nest, loop, variation, width)

    def join(nest: list[ops.For]) -> Sequence[Op] | None:
        body = Block(ops=nest[-1].body.ops)
        if rectangular(nest) != nest or traverse.count_ops(body) > _LONGEST_PROGRAM:
            return None
        best = min(options(nest, body), key=lambda joined: joined.cost, default=None)
        if best is None or best.cost * _LEAST_GAIN > _cost_alone(stage_columns(body)):
            return None
        remark("done", f"The programs are small, so {best.width} of them run at a time, in vectors.", nest[0].loc)
        return best.nest

    return map_nests(kernel, join)


def _width(nest: list[ops.For], loop: ops.For, variation: Variation) -> int | None:
    """How many iterations of `loop` to join, unless they are large enough as they are."""
    everything = list(traverse.walk(variation.body))
    sizes = [value.size for value in variation.values] + [buffer.size for buffer in variation.scratch]
    sizes += [math.prod(space(op)) for op in everything if isinstance(op, ops.Store | ops.Atomic)]
    if max(sizes) > _LARGEST_TILE:
        return None
    diverges = any(isinstance(op, ops.For | ops.While) and variation.diverges(op) for op in everything)
    limits = [_MOST_DIVERGING if diverges else _MOST, _JOINED_LANES // max(sizes)]
    if any(isinstance(op, ops.For | ops.While) for op in everything):
        limits.append(_MOST // 8)  # Columns are staged for many steps.
    if all(each.trips.is_constant for each in nest):
        limits.append(math.prod(map(trip_count, nest)) // _ENOUGH_PROGRAMS)
    most = max(1, min(limits) // _FEWEST) * _FEWEST
    if not loop.trips.is_constant:
        return min(most, 4 * _FEWEST)
    trips = loop.trips.constant
    if trips <= most:
        return trips
    even = -(-trips // (-(-trips // most) * _FEWEST)) * _FEWEST
    return next((n for n in range(most, most // 4, -_FEWEST) if trips % n == 0), even)


def _join(nest: list[ops.For], loop: ops.For, variation: Variation, width: int) -> _Joined:
    b, counter = Builder(loop.loc), Value((), dtypes.INDEX)
    if loop.trips.is_constant:
        count = Affine.of(-(-loop.trips.constant // width))
        used = loop.trips.constant / count.constant
    else:
        count, used = Affine.of(b.apply("div", b.index(loop.trips + width - 1), width)), width
    last = None if loop.trips.is_constant and loop.trips.constant % width == 0 else loop.upper - 1
    with collected_remarks():  # This is only a trial.
        body = batch_iterations(variation, loop.lower + Affine.of(counter) * width, width, last)
        cost = _cost_joined(stage_columns(body), variation)
    joined = replace(loop, lower=Affine(), upper=count, body=Block((counter,)))
    return _Joined(cost / used, width, [*b.ops, nested([joined if x is loop else x for x in nest], body.ops)])


def _cost_alone(body: Block) -> float:
    runs: dict[Op, float] = dict(run_counts(body))
    stalls = 0.0
    for op in traverse.walk(body):
        if isinstance(op, ops.If):
            runs |= {inner: runs[inner] / 2 for block in traverse.blocks(op) for inner in traverse.walk(block)}
        if isinstance(op, ops.If | ops.While) or (isinstance(op, ops.For) and not op.trips.is_constant):
            stalls += runs[op] * _MISPREDICTION
        if isinstance(op, ops.For | ops.While) and op.inits:
            stalls += runs[op] * trip_count(op) * _LATENCY
    return _PROGRAM + stalls + Layouts(body, runs).cost()


def _cost_joined(body: Block, variation: Variation) -> float:
    loops = (op for op in traverse.walk(variation.body) if isinstance(op, ops.For | ops.While))
    waiting = max((_WAITING[type(loop)] for loop in loops if variation.diverges(loop)), default=1)
    return _PROGRAM + waiting * Layouts(body).cost()
