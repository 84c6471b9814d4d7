"""Sparing a backward kernel the clearing and rereading of memory that it touches only once."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from tilax.analysis.coverage import may_read_unwritten
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, are_disjoint, defined_in, is_injective
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Buffer, Builder, DType, Kernel, Op, Order, Value, Window, lanes, ops, traverse
from tilax.ir.rewrite import replace_ops

_CLEARING_PROGRAMS = 64
_MOST_COMPARED = 16


def is_stored_once(body: Block, buffer: Buffer) -> bool:
    """Whether no element of `buffer` is stored twice or updated atomically."""
    facts = Facts.throughout(body)

    def writes(root: Op) -> list[ops.Access]:
        return [op for op in accesses([root]).get(buffer, ()) if not isinstance(op, ops.Load)]

    def check(block: Block) -> bool:
        groups = {op: group for op in block.ops if (group := writes(op))}
        pairs = [
            (a, b)
            for first, second in combinations(list(groups.values())[:_MOST_COMPARED], 2)
            for a in first
            for b in second
        ]
        if len(groups) > _MOST_COMPARED or not all(are_disjoint(a.window, b.window, facts) for a, b in pairs):
            return False
        return all(map(check_op, groups, groups.values()))

    def check_op(op: Op, group: Sequence[ops.Access]) -> bool:
        if isinstance(op, ops.For):
            return (op.order is Order.PARALLEL or is_partitioned(op, group, defined_in(op), facts)) and check(op.body)
        return (
            all(map(check, traverse.blocks(op)))
            if isinstance(op, ops.If)
            else isinstance(op, ops.Store) and is_injective(op.window)
        )

    return check(body)


def start_from_zero(kernel: Kernel, total: Buffer, dtype: DType) -> Kernel:
    """Make the output `total` start as zeros. If no sum passes through it, it takes the narrower type `dtype`."""
    group = accesses(kernel.body.ops).get(total, [])
    if is_stored_once(kernel.body, total) and _is_read_before_stored(kernel.body, total):
        narrow = replace(total, dtype=dtype)
        body = replace_ops(kernel.body, {op: _first_touch(op, narrow) for op in group})
        kernel = replace(kernel, outputs=tuple(narrow if x is total else x for x in kernel.outputs), body=body)
        total = narrow
        if _is_covered(body, total):
            return kernel
    return replace(kernel, body=Block(ops=(*_clearing(total), *kernel.body.ops))) if total.size else kernel


def _is_read_before_stored(block: Block, buffer: Buffer) -> bool:
    """Whether each load is followed, in its own block, by a store through the same window."""
    awaited: set[Window] = set()
    for op in block.ops:
        if isinstance(op, ops.Load | ops.Store) and op.buffer is buffer:
            awaited.add(op.window) if isinstance(op, ops.Load) else awaited.discard(op.window)
        elif not all(_is_read_before_stored(inner, buffer) for inner in traverse.blocks(op)):
            return False
    return not awaited


def _first_touch(op: ops.Access, buffer: Buffer) -> list[Op]:
    b = Builder(op.loc)
    if isinstance(op, ops.Load):
        b.emit(ops.Reindex(op.result, b.constant(0, op.buffer.dtype), Window(op.result.shape, ())))
    else:
        b.store(buffer, op.window, b.convert(op.value, buffer.dtype))
    return b.ops


def _is_covered(body: Block, buffer: Buffer) -> bool:
    def without_edges(op: ops.Access) -> list[Op]:
        edges = {edge for x, size in zip(op.window.index, buffer.shape, strict=True) for edge in (x, size - 1 - x)}
        return [replace(op, window=replace(op.window, guards=tuple(x for x in op.window.guards if x not in edges)))]

    body = replace_ops(body, {op: without_edges(op) for op in accesses(body.ops).get(buffer, ())})
    facts = Facts.throughout(body)
    whole = ops.Load(Value(buffer.shape, buffer.dtype), buffer, Window.whole(buffer.shape))
    return not may_read_unwritten(Block(ops=(*body.ops, whole)), buffer, facts)


def _clearing(buffer: Buffer) -> list[Op]:
    b, shape = Builder(), buffer.shape
    axis = next((n for n, size in enumerate(shape) if size >= _CLEARING_PROGRAMS), None)
    if axis is None:
        b.store(buffer, None, b.constant(0, buffer.dtype))
        return b.ops
    step = -(-shape[axis] // _CLEARING_PROGRAMS)
    piece = (*shape[:axis], step, *shape[axis + 1 :])

    def clear(number: Value) -> None:
        index = tuple(x + Affine.of(number) * step if n == axis else x for n, x in enumerate(lanes(piece)))
        b.store(buffer, Window(piece, index, (shape[axis] - 1 - index[axis],)), b.constant(0, buffer.dtype))

    b.loop(0, -(-shape[axis] // step), clear, grid_axis=0)
    return b.ops
