"""Reproducible sums: fixes the order of each sum of floats before programs are cut for threads.

    %t = reduce 'add', %x, (1)      =>      %t = reduce 'add', %x, (1), summation='lanes'

The fastest order depends on a tile's shape and layout, which a cut changes. Every order can be lowered for every
chunk, so a choice that is made here, on the whole tile, gives the same bits for any number of threads.
Always sound: the IR leaves the order of a sum open.
"""

import functools
from dataclasses import replace

from tilax.backends.cpu.expand import Source
from tilax.backends.cpu.lower_dot import Layouts, dot_summation
from tilax.backends.cpu.lower_scans import cumulative_summation, reduce_summation
from tilax.backends.cpu.lower_transpose import moved_axes
from tilax.backends.cpu.placement import Placement, is_expression
from tilax.backends.cpu.reshapes import view_reshapes
from tilax.ir import Block, Buffer, Kernel, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import expand


def fix_sum_orders(kernel: Kernel) -> Kernel:
    layouts = functools.cache(lambda: _expected_layouts(view_reshapes(kernel.body)))

    def ordered(op: Op) -> list[Op] | None:
        if not isinstance(op, ops.Dot | ops.Reduce | ops.Cumulative):
            return None
        if op.summation or not dtypes.is_float(op.result.dtype):
            return None
        if isinstance(op, ops.Dot):
            return [replace(op, summation=dot_summation(op, layouts))]
        if isinstance(op, ops.Reduce):
            return [replace(op, summation=reduce_summation(op.source.shape, op.axes))]
        return [replace(op, summation=cumulative_summation(op))]

    return expand(kernel, ordered)


def _expected_layouts(body: Block) -> Layouts:
    """Where lowering will most likely find each tile. A wrong guess costs only time."""
    placement = Placement(body)
    sources: dict[Value, Source] = {}

    def store(value: Value) -> None:
        sources[value] = Buffer("tile", value.shape, value.dtype)

    for op in traverse.walk(body):
        for block in traverse.blocks(op):
            for param in block.params:
                store(param)
        if isinstance(op, ops.Reindex) and not op.window.is_total:
            store(op.source)
        is_transposed = isinstance(op, ops.Reindex) and op.result in placement.read_by_lanes and moved_axes(op)
        for result in traverse.results(op):
            if is_expression(op) and result not in placement.stored and not is_transposed:
                sources[result] = op
            else:
                store(result)
    return Layouts(sources, placement.changing)
