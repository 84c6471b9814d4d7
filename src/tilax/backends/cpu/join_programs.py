"""Outer-loop vectorisation: programs that are too small to fill vectors are joined, so that vectors span the grid.

    parallel for %i in 0 .. 4096               parallel for %j in 0 .. 16
      store @o[%i], exp (load @x[%i])    =>      store @o[l0 + 256*%j], exp (load @x[l0 + 256*%j])

So are the steps of a loop within a program, if it carries nothing and no step touches what another writes.
`batch_iterations` says what else must hold. Each loop of a nest is tried, and priced as it would run after
staging and `assign_layouts`. Sums may be reordered, so the choice rests on shapes alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilax.analysis.axes import space
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects, facts_of, holds_parallel_loop
from tilax.analysis.facts import Facts
from tilax.backends.cpu.layouts import Layouts, expected_runs
from tilax.backends.cpu.stage_columns import stage_columns
from tilax.backends.cpu.stage_fields import stage_fields
from tilax.backends.cpu.vector_costs import vector_axis, vectors
from tilax.ir import Affine, Block, Builder, Kernel, Op, Value, dtypes, ops, traverse
from tilax.ir.remarks import collected_remarks, remark
from tilax.ir.rewrite import expand
from tilax.tiling.batch_iterations import Variation, batch_iterations
from tilax.tiling.dimensions import run_counts, trip_count
from tilax.tiling.nests import map_nests, nested, rectangular

_FEWEST = 16  # The fewest iterations that are joined.
_MOST = 512
_MOST_LOOPING = 64  # This leaves room in the cache to stage columns for many steps.
_MOST_DIVERGING = 32  # All wait for the one whose loop is longest.
_JOINED_LANES = 2048  # In a joined tile, which should stay in the first cache.
_LARGEST_TILE = 256  # Of an iteration that counts as small.
_FULL_ROW = 32
_LONGEST_BODY = 1000  # In ops.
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
    cost: float  # For each of the old iterations.
    width: int
    ops: list[Op]


def join_programs(kernel: Kernel) -> Kernel:
    facts = cache(lambda: facts_of(kernel.body))

    def steps(op: Op) -> Sequence[Op] | None:
        if not isinstance(op, ops.For) or op.inits or holds_parallel_loop(op):
            return None
        return _best([op], facts, "steps of this loop", 0)

    def programs(nest: list[ops.For]) -> Sequence[Op] | None:
        return _best(nest, facts, "programs", _PROGRAM) if rectangular(nest) == nest else None

    return map_nests(expand(kernel, steps), programs)


def _best(nest: list[ops.For], facts: Callable[[], Facts], name: str, overhead: float) -> list[Op] | None:
    """The nest with one of its loops joined, if that pays. Each iteration costs `overhead` to start."""
    body = Block(ops=nest[-1].body.ops)

    def options() -> Iterator[_Joined]:
        for loop in reversed(nest):
            if loop.trips.is_constant and loop.trips.constant < _FEWEST:
                continue
            variation = Variation(body, loop.counter)
            if not (width := _width(nest, loop, variation)) or not variation.can_batch(facts):
                continue
            if facts().is_evaluable(loop.trips) and _is_independent(loop, facts()):
                yield _join(nest, loop, variation, width, overhead)

    if traverse.count_ops(body) > _LONGEST_BODY or _fills_vectors(body):
        return None
    with collected_remarks():  # These are only trials.
        best = min(options(), key=lambda joined: joined.cost, default=None)
        if best is None or best.cost * _LEAST_GAIN > overhead + _cost_alone(_staged(body)):
            return None
    remark("done", f"The {name} are small, so {best.width} of them run at a time, in vectors.", nest[0].loc)
    return best.ops


def _fills_vectors(body: Block) -> bool:
    """Whether so much of the work is on long rows that a trial would be a waste of time."""
    work = {True: 0.0, False: 0.0}
    for op, runs in run_counts(body):
        if isinstance(op, ops.Elementwise | ops.Load | ops.Store | ops.Reduce | ops.Dot):
            shape = space(op)
            axis = vector_axis(shape)
            is_full = axis is not None and shape[axis] >= _FULL_ROW and not isinstance(op, ops.Reduce | ops.Dot)
            work[is_full] += runs * vectors(shape, axis)
    return work[True] > 2 * work[False]


def _is_independent(loop: ops.For, facts: Facts) -> bool:
    if loop.order is ops.Order.PARALLEL:
        return True
    groups, shared = accesses([loop]), effects([loop]).writes - traverse.scratch(loop)
    return all(is_partitioned(loop, groups[buffer], defined_in(loop), facts) for buffer in shared)


def _width(nest: list[ops.For], loop: ops.For, variation: Variation) -> int | None:
    """How many iterations of `loop` to join, unless they are large enough as they are."""
    everything = list(traverse.walk(variation.body))
    shapes = [value.shape for value in variation.values] + [buffer.shape for buffer in variation.scratch]
    shapes += [space(op) for op in everything if isinstance(op, ops.Store | ops.Atomic)]
    loops = [op for op in everything if isinstance(op, ops.For | ops.While)]
    if (largest := max(map(math.prod, shapes))) > _LARGEST_TILE:
        return None
    limits = [_MOST, _JOINED_LANES // largest]
    limits += [_MOST_DIVERGING if variation.diverges(inner) else _MOST_LOOPING for inner in loops]
    if not loop.trips.is_constant:
        limits.append(_MOST_LOOPING)
    elif loop.order is ops.Order.PARALLEL:
        limits.append(math.prod(map(trip_count, nest)) // _ENOUGH_PROGRAMS)
    most = max(1, min(limits) // _FEWEST) * _FEWEST
    if not loop.trips.is_constant:
        return most
    if (trips := loop.trips.constant) <= most:
        return trips
    even = -(-trips // (-(-trips // most) * _FEWEST)) * _FEWEST
    return next((n for n in range(most, most // 4, -_FEWEST) if trips % n == 0), even)


def _join(nest: list[ops.For], loop: ops.For, variation: Variation, width: int, overhead: float) -> _Joined:
    b, counter = Builder(loop.loc), Value((), dtypes.INDEX)
    if loop.trips.is_constant:
        count = Affine.of(-(-loop.trips.constant // width))
        used = loop.trips.constant / count.constant
    else:
        count = Affine.of(b.apply("div", b.index(loop.trips + width - 1), width))
        used = width if loop.order is ops.Order.PARALLEL else _FEWEST  # A grid is long, and a loop may well be short.
    last = None if loop.trips.is_constant and loop.trips.constant % width == 0 else loop.upper - 1
    body = batch_iterations(variation, loop.lower + Affine.of(counter) * width, width, last)
    joined = replace(loop, lower=Affine(), upper=count, body=Block((counter,)))
    cost = (overhead + _cost_joined(_staged(body), variation)) / used
    return _Joined(cost, width, [*b.ops, nested([joined if x is loop else x for x in nest], body.ops)])


def _staged(body: Block) -> Block:
    return stage_fields(stage_columns(body))


def _cost_alone(body: Block) -> float:
    runs = expected_runs(body)
    stalls = 0.0
    for op in traverse.walk(body):
        if isinstance(op, ops.If):
            runs |= {inner: runs[inner] / 2 for block in traverse.blocks(op) for inner in traverse.walk(block)}
        if isinstance(op, ops.If | ops.While) or (isinstance(op, ops.For) and not op.trips.is_constant):
            stalls += runs[op] * _MISPREDICTION
        if isinstance(op, ops.For | ops.While) and op.inits:
            stalls += runs[op] * trip_count(op) * _LATENCY
    return stalls + Layouts(body, runs).cost()


def _cost_joined(body: Block, variation: Variation) -> float:
    loops = (op for op in traverse.walk(variation.body) if isinstance(op, ops.For | ops.While))
    waiting = max((_WAITING[type(loop)] for loop in loops if variation.diverges(loop)), default=1)
    return waiting * Layouts(body).cost()
