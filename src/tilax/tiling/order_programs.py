"""Scheduling programs: the longest first, and a matmul's in bands of rows (grouped ordering, or swizzling).

    parallel for %i in 0 .. 32             parallel for %band in 0 .. 4
      parallel for %j in 0 .. 32     =>      parallel for %j in 0 .. 32
                                               parallel for %row in 0 .. 8:  %i = 8*%band + %row

Programs that run together then share their operands, and none runs on alone. Sound because parallel loops may run in
any order. Programs that may wait for each other keep theirs, since waiting for one that has yet to start would hang.
"""

import itertools
import math
from dataclasses import replace

from tilax.analysis.effects import effects
from tilax.ir import Affine, Block, Kernel, Op, Value, ops, traverse
from tilax.ir.builder import like
from tilax.ir.rewrite import update
from tilax.tiling.dimensions import trip_count
from tilax.tiling.nests import map_nests, nested, parallel_nest


def order_programs(kernel: Kernel, at_once: int) -> Kernel:
    """For a machine that starts programs in order, and runs `at_once` of them at a time."""
    if effects(kernel.body.ops).synchronises:
        return kernel
    nests = map(_longest_first, kernel.body.ops)
    return update(kernel, body=update(kernel.body, ops=tuple(_banded(op, at_once) or op for op in nests)))


def start_longest_first(kernel: Kernel) -> Kernel:
    """For a machine that reports in the order of its programs, so nests that print or check keep theirs."""

    def reorder(nest: list[ops.For]) -> list[Op] | None:
        seen = effects(nest[:1])
        if seen.asserts or seen.prints or seen.synchronises:
            return None
        return None if (reordered := _longest_first(nest[0])) is nest[0] else [reordered]

    return map_nests(kernel, reorder)


def _longest_first(op: Op) -> Op:
    """Count down where programs grow longer with a counter, as along a triangle."""
    nest = parallel_nest(op)
    if not nest:
        return op
    spans = [inner.trips for inner in traverse.walk(nest[-1].body) if isinstance(inner, ops.For)]
    # A reversed counter is defined in the innermost body, where the nest's own bounds cannot see it.
    in_bounds = {value for loop in nest for value in traverse.deciding(loop)}
    positions = []
    for n, loop in enumerate(nest):
        if loop.counter not in in_bounds and sum(span.coefficient(loop.counter) for span in spans) > 0:
            (counter,) = like([loop.counter])
            positions.append(ops.Index(loop.counter, loop.lower + loop.upper - 1 - counter, loc=loop.loc))
            nest[n] = replace(loop, body=replace(loop.body, params=(counter,)))
    return nested(nest, (*positions, *nest[-1].body.ops)) if positions else op


def _banded(op: Op, at_once: int) -> Op | None:
    """Walk the rows and columns of a dot in bands of rows, so that the programs in flight cover about a square."""
    nest = parallel_nest(op)
    if not nest or not all(loop.lower.is_constant and loop.upper.is_constant for loop in nest):
        return None
    sides = _dot_sides(nest)
    for n, (rows, columns) in enumerate(itertools.pairwise(nest)):
        if not any(rows.counter in one - other and columns.counter in other - one for one, other in sides):
            continue
        side = math.isqrt(at_once // max(1, math.prod(map(trip_count, nest[n + 2 :]))))
        height = max((h for h in range(1, side + 1) if trip_count(rows) % h == 0), default=1)
        if height == 1 or trip_count(columns) <= side:
            return None
        band, row = like([rows.counter] * 2)
        position = ops.Index(rows.counter, rows.lower + Affine.of(band) * height + row, loc=rows.loc)
        bands, within = _counting(rows, band, trip_count(rows) // height), _counting(rows, row, height)
        return nested([*nest[:n], bands, columns, within, *nest[n + 2 :]], (position, *nest[-1].body.ops))
    return None


def _counting(loop: ops.For, counter: Value, count: int) -> ops.For:
    return replace(loop, lower=Affine(), upper=Affine.of(count), body=Block((counter,)), grid_axis=None)


def _dot_sides(nest: list[ops.For]) -> list[tuple[set[Value], set[Value]]]:
    """For the two operands of each dot, in both orders, the counters of the nest on which they depend."""
    counters: dict[Value, set[Value]] = {loop.counter: {loop.counter} for loop in nest}
    sides = []
    for op in traverse.walk(nest[-1].body):
        used = {counter for value in traverse.operands(op) for counter in counters.get(value, ())}
        counters |= dict.fromkeys(traverse.results(op), used)
        if isinstance(op, ops.Dot):
            lhs, rhs = counters.get(op.lhs, set()), counters.get(op.rhs, set())
            sides += [(lhs, rhs), (rhs, lhs)]
    return sides
