"""The tiler's policy for a CPU: enough tasks for every thread, and none that holds a huge product of a dot.

Cuts into partials and into loops reorder sums, so they depend on shapes alone. Only cuts into programs, which change
no bit, know the number of threads.
"""

import math
from collections.abc import Sequence
from functools import partial

from tilax.ir import Block, Kernel, Op, Value, ops, traverse
from tilax.ir.remarks import remark
from tilax.tiling.axis_graph import Cuts, Dimension
from tilax.tiling.cut import split_programs
from tilax.tiling.dimensions import ProgramBody, total_work
from tilax.tiling.fit_tiles import Limits, fit_tiles, made_from_dots
from tilax.tiling.nests import as_kernel, map_nests
from tilax.tiling.share_reductions import Sharing

_PROGRAMS = 64  # With fewer, reductions are shared. That reorders sums, so the number is the same on every machine.
_LEAST_PART = 2**18
_LARGEST_PRODUCT = 2**20  # Lanes. One with more is cut into squares of this side:
_PRODUCT_SIDE = 256
_MOST_FITTING_WORK = 1.35
_LEAST_TASK = 2**15  # Work below which a task costs more to hand out than to do.
_TASK_ROW = 64
_TASK_VECTOR = 16
_SHORT = 4  # Vectors pass over a last axis that is no longer.
_TASKS_PER_THREAD = 4
_STRAGGLING = 0.5  # The share of a task by which some thread starts late or runs slowly.


def sharing() -> Sharing:
    def available(program: ProgramBody) -> int:
        cuts = program.refine_until({}, partial(_halve, _TASK_ROW), lambda cuts: program.count_after(cuts) >= _PROGRAMS)
        return program.count_after(cuts)

    return Sharing(available, _PROGRAMS, 2 * _PROGRAMS, _LEAST_PART)


def fit_products(kernel: Kernel) -> Kernel:
    """Make a huge product that is only on its way to a sum, such as attention's scores, a tile at a time.

    Other tiles are left whole: lowering makes them a few rows at a time, or they are operands.
    """

    def choose(program: ProgramBody) -> Cuts:
        products = _huge_products(program.body)

        def largest(cuts: Cuts) -> int:
            return max(math.prod(program.shape(x, cuts)) for x in products)

        return program.shrink({}, partial(_halve, _PRODUCT_SIDE), largest, _PRODUCT_SIDE**2)

    def fit(nest: list[ops.For]) -> Sequence[Op] | None:
        if not _huge_products(nest[-1].body):
            return None
        split = split_programs(as_kernel(nest[:1]), choose)
        fitted = fit_tiles(split, Limits(_PRODUCT_SIDE**2, operand_bytes=_LARGEST_PRODUCT))
        spills = len(traverse.scratch(fitted.body)) > len(traverse.scratch(split.body))
        if spills or total_work(fitted.body.ops) > _MOST_FITTING_WORK * total_work(split.body.ops):
            remark("missed", "Loops over this product would repeat too much work, so its rows stay whole.", nest[0].loc)
            return split.body.ops
        return fitted.body.ops

    return map_nests(kernel, fit)


def _huge_products(body: Block) -> list[Value]:
    everything = list(traverse.walk(body))
    huge = [op for op in everything if isinstance(op, ops.Dot) and op.result.size > _LARGEST_PRODUCT]
    sources = made_from_dots(everything) if huge else {}
    terms = (x for op in everything if isinstance(op, ops.Reduce | ops.Dot) for x in traverse.operands(op)[:2])
    summed = {dot for term in terms for dot in sources.get(term, ())}
    return [dot.result for dot in huge if dot in summed]


def split_for_tasks(kernel: Kernel, threads: int) -> Kernel:
    """Cut programs for as long as `threads` threads would finish sooner. No result changes by a bit."""
    return split_programs(kernel, partial(_task_cuts, threads=threads))


def _task_cuts(program: ProgramBody, threads: int) -> Cuts:
    def time(cuts: Cuts) -> float:
        count = program.count_after(cuts)
        return program.work(cuts) / count * (-(-count // threads) + _STRAGGLING)

    def narrow_dots(dimension: Dimension, size: int) -> int:
        return _halve(16, dimension, size) if dimension.spans_dot else size

    cuts: Cuts = {}
    # Each task packs the operands of its dots anew, so they only become narrow to keep threads from standing idle.
    phases = (threads * _TASKS_PER_THREAD, partial(_halve, 128), None), (threads, narrow_dots, 1.8)
    for most, smaller, most_added in phases:
        while (count := program.count_after(cuts)) < most and count < program.count * program.work({}) // _LEAST_TASK:
            finer = program.refine(cuts, smaller, most_added)
            if finer is None or time(finer) >= time(cuts):
                break
            cuts = finer
    return cuts


def _halve(dot_side: int, dimension: Dimension, size: int) -> int:
    """A dot with a very short side, or a reduction whose last axes become short, would not fill its vectors."""
    unit = _TASK_ROW if dimension.is_contiguous else min(dot_side, _TASK_ROW) if dimension.spans_dot else 1
    unit = max(unit, min(_TASK_VECTOR, _TASK_ROW)) if dimension.spans_vectors else unit
    least = dot_side if dimension.spans_dot else 2 * _SHORT if dimension.shapes_a_sum(_SHORT) else 1
    return min(size, max(least, -(-size // (2 * unit)) * unit))
