"""Staging with a transpose: the columns that a block takes one by one from short rows are read or written together.

    %a: [64] = load @p[l0, 0]                store @fields, transpose (load @p[l0, l1]: [64, 6])
    ...                              =>      %a: [64] = load @fields[0, l0]
    %f: [64] = load @p[l0, 5]                ...

The accesses are a block's own, and differ only in the constants of the axes after the one that their lanes walk. So
whole rows are in range if one column is. Sound if nothing between them synchronises or writes their buffer. Stores must
also fill the rows, with no atomic and no load of their buffer in between.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tilax.analysis.effects import effects, impure_ops
from tilax.analysis.windows import is_gather
from tilax.backends.cpu.vector_costs import FEW_FIELDS
from tilax.ir import Affine, Block, Buffer, Builder, Op, Window, lane, ops
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Rewriter, Root, update

_Field: TypeAlias = ops.Load | ops.Store

_FEWEST_ROWS = 16
_FEWEST_FIELDS = FEW_FIELDS + 1  # Fewer are served by shuffles as they are.
_MOST_FIELDS = 64
_SPARSEST = 3  # Loads must use at least one field in this many.


def stage_fields(root: Root) -> Root:
    return _Stager().run(root)


class _Stager(Rewriter):
    def rewrite_block(self, block: Block) -> Block:
        block = super().rewrite_block(block)
        groups: dict[tuple[object, ...], list[_Field]] = defaultdict(list)
        for op in block.ops:
            if isinstance(op, _Field) and (axis := _row_axis(op)) is not None:
                whole = replace(op.window, index=op.window.index[: axis + 1])
                groups[type(op), op.buffer, whole, op.other if isinstance(op, ops.Load) else None].append(op)
        staged: dict[Op, Sequence[Op]] = {}
        for group in groups.values():
            if _can_stage(block, group):
                remark("done", f"{len(group)} columns of {group[0].buffer.name} are transposed together.", group[0].loc)
                staged |= _staged(group)
        return update(block, ops=tuple(new for op in block.ops for new in staged.get(op, [op]))) if staged else block


def _row_axis(op: _Field) -> int | None:
    """The axis of the buffer that the lanes walk, if the access takes one field of the short rows along it."""
    window = op.window
    if len(window.shape) != 1 or window.shape[0] < _FEWEST_ROWS or op.buffer.dtype.itemsize != 4 or is_gather(window):
        return None
    match [axis for axis, x in enumerate(window.index) if x.lanes]:
        case [axis] if window.index[axis].lanes == {0: 1} and all(x.is_constant for x in window.index[axis + 1 :]):
            record = op.buffer.shape[axis + 1 :]
            is_inside = all(0 <= x.constant < n for x, n in zip(window.index[axis + 1 :], record, strict=True))
            return axis if is_inside and _FEWEST_FIELDS <= math.prod(record) <= _MOST_FIELDS else None
    return None


def _record(op: _Field) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of a row, and the access's place in it."""
    axis = _row_axis(op)
    assert axis is not None
    return op.buffer.shape[axis + 1 :], tuple(x.constant for x in op.window.index[axis + 1 :])


def _can_stage(block: Block, group: list[_Field]) -> bool:
    first, (record, _) = group[0], _record(group[0])
    places = {_record(op)[1] for op in group}
    if len(group) < 2 or first.window.mask is not None or any(x.shape for g in first.window.guards for x in g.values):
        return False
    stretch = block.ops[block.ops.index(first) : block.ops.index(group[-1]) + 1]
    between = effects([op for op in stretch if op not in group])
    if between.synchronises or any(map(ops.synchronises, group)) or first.buffer in between.writes:
        return False
    if isinstance(first, ops.Load):
        return len(places) * _SPARSEST >= math.prod(record) and not (first.other and first.other.shape)
    if any(isinstance(op, ops.Atomic) for op in impure_ops(stretch)):
        return False  # It may tell another program that a column is there.
    return first.buffer not in between.reads and places == set(itertools.product(*map(range, record)))


def _staged(group: list[_Field]) -> dict[Op, Sequence[Op]]:
    first, (record, _) = group[0], _record(group[0])
    rank, (rows,) = len(record), first.window.shape
    index = (*first.window.index[:-rank], *(lane(1 + axis) if n > 1 else Affine() for axis, n in enumerate(record)))
    box = Window((rows, *record), index, first.window.guards)
    scratch = Buffer("fields", (*record, rows), first.buffer.dtype)
    before, after = Builder(first.loc), Builder(group[-1].loc)
    before.emit(ops.Allocate(scratch, zeroed=False))
    if isinstance(first, ops.Load):
        before.store(
            scratch, None, before.transpose(before.load(first.buffer, box, first.other), [*range(1, rank + 1), 0])
        )
    else:
        after.store(first.buffer, box, after.transpose(after.load(scratch), [rank, *range(rank)]))
    staged: dict[Op, Sequence[Op]] = {}
    for op in group:
        row = replace(op, buffer=scratch, window=Window((rows,), (*map(Affine.of, _record(op)[1]), lane(0))))
        staged[op] = [*(before.ops if op is first else ()), row, *(after.ops if op is group[-1] else ())]
    return staged
