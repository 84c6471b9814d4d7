"""Fuses statements that share rows, so that a row stays in registers or in L1 from one to the next.

This is loop fusion. Statements run strip by strip if, wherever one writes what another touches, both index some axis of
that buffer by the same expression of the row alone. Two nests merge if each such pair of accesses is one region that
no two points share. A statement moves past only those that it has no such pair with, and never past a fence.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Fold, Multiply, Nest, Region, Show, Strips, accesses, row_count
from tilax.ir import Affine, Block, Buffer, Op, Value, lane, ops, traverse

_STRIP_BYTES = 32 << 10
_MOST_PASSED = _MOST_JOINED = 64  # These keep the search linear.
_LONGEST_NEST = 400


def fuse_rows(body: Block) -> Block:
    return _Fuser(body).block(body)


def _row_keys(region: Region) -> set[tuple[int, Affine]]:
    """The axes of the buffer that tell one row from another. Two regions that share one meet only within a row."""
    return {(axis, e) for axis, e in enumerate(region.index) if set(e.lanes) == {0} and e.without_lanes().is_scalar}


def _is_fence(statement: Op) -> bool:
    """Whether nothing may move past this statement, whatever it touches. An Assert is none: a fault discards all."""
    return bool(traverse.blocks(statement)) or any(
        isinstance(op, ops.Atomic | Show) or ops.synchronises(op) for op in statements.walk(statement)
    )


class _Run:
    """Statements, and what they touch."""

    def __init__(self, *members: Op) -> None:
        self.members: list[Op] = []
        self.touched: dict[Buffer, set[tuple[Region, bool]]] = defaultdict(set)
        for member in members:
            self.add(member)

    def add(self, statement: Op) -> None:
        self.members.append(statement)
        for region, writes in accesses(statement):
            self.touched[region.buffer].add((region, writes))

    def conflicts(self, statement: Op) -> list[tuple[Region, Region]]:
        return [
            (region, other)
            for region, writes in accesses(statement)
            for other, other_writes in self.touched.get(region.buffer, ())
            if writes or other_writes
        ]


def _rows(statement: Op) -> int | None:
    if _is_fence(statement) or any(isinstance(op, ops.Assert) for op in statements.walk(statement)):
        return None
    return row_count(statement)


def _take_group(todo: list[Op], rows: int) -> list[Op]:
    """Remove the last statement and those that can run with it row by row, where a row depends on no other row."""
    group, passed = _Run(todo.pop()), _Run()
    while todo and len(passed.members) < _MOST_PASSED and len(group.members) < _MOST_JOINED and not _is_fence(todo[-1]):
        statement = todo.pop()
        joins = _rows(statement) == rows and not passed.conflicts(statement)
        aligned = joins and all(_row_keys(a) & _row_keys(b) for a, b in group.conflicts(statement))
        (group if aligned else passed).add(statement)
    todo += reversed(passed.members)
    return group.members[::-1]


class _Fuser:
    def __init__(self, body: Block) -> None:
        self.uses = Counter(region.buffer for region, _ in accesses(body))

    def block(self, block: Block) -> Block:
        scratch = dict.fromkeys(op.buffer for op in block.ops if isinstance(op, ops.Allocate))
        rest = [traverse.map_blocks(op, self.block) for op in block.ops if not isinstance(op, ops.Allocate)]
        fused: list[Op] = []
        while rest:
            rows = _rows(rest[-1])
            fused += reversed(self.strips(_take_group(rest, rows), rows, scratch)) if rows else [rest.pop()]
        return replace(block, ops=(*(ops.Allocate(buffer, zeroed=False) for buffer in scratch), *reversed(fused)))

    def strips(self, group: list[Op], rows: int, scratch: dict[Buffer, None]) -> list[Op]:
        members: list[Op] = []
        for statement in group:
            merged = _merge(members[-1], statement) if members else None
            members[-1 if merged else len(members) :] = [merged or statement]
        members = [self.forward(m, scratch) if isinstance(m, Nest) else m for m in members]
        step = _strip_rows(members)
        if len(members) == 1 or step >= rows:
            return members
        body = Block(ops=tuple(members))
        regions = [region for region, _ in accesses(body)]
        by_row = Counter(region.buffer for region in regions if region.index[:1] == (lane(0),))
        local = tuple(buffer for buffer, count in by_row.items() if buffer in scratch and count == self.uses[buffer])
        for buffer in local:
            del scratch[buffer]
        return [Strips(rows, step, local, body, loc=members[0].loc)]

    def forward(self, nest: Nest, scratch: dict[Buffer, None]) -> Nest:
        """Keep in a register what the nest stores and loads again, and drop the store if nothing else reads it."""
        held: dict[Buffer, ops.Store] = {}
        renamed: dict[Value, Value] = {}
        kept: list[Op] = []
        for op in nest.ops:
            op = traverse.map_operands(op, lambda value: renamed.get(value, value))
            if isinstance(op, ops.Load) and op.buffer in held and held[op.buffer].window == op.window:
                if op.window.is_total and held[op.buffer].value.shape == op.result.shape:
                    renamed[op.result] = held[op.buffer].value
                    self.uses[op.buffer] -= 1
                    continue
            elif isinstance(op, ops.Store):
                held[op.buffer] = op
            kept.append(op)
        dead = {store for buffer, store in held.items() if buffer in scratch and self.uses[buffer] == 1}
        return replace(nest, ops=tuple(op for op in kept if op not in dead))


def _merge(first: Op, second: Op) -> Nest | None:
    """One nest for both, if each point of `second` needs only the same point of `first`."""
    if not (isinstance(first, Nest) and isinstance(second, Nest)) or len(first.ops) + len(second.ops) > _LONGEST_NEST:
        return None
    if (first.shape, first.guards, first.scalar) != (second.shape, second.guards, second.scalar):
        return None
    conflicts = _Run(first).conflicts(second)
    if all(a == b and a.is_injective(len(first.shape)) for a, b in conflicts):
        return replace(first, ops=first.ops + second.ops)
    return None


def _strip_rows(members: Sequence[Op]) -> int:
    row_bytes: dict[Buffer, int] = {}
    multiple = 1
    for statement in members:
        if isinstance(statement, Multiply):
            multiple = math.lcm(multiple, statement.tile[0])
            row_bytes[statement.out.buffer] = statement.columns.size * statement.format.word.itemsize
            row_bytes[statement.lhs.buffer] = statement.words * statement.format.word.itemsize
        elif isinstance(statement, Nest):
            for op in statement.ops:
                if isinstance(op, ops.Access | Fold) and _row_keys(Region(op.buffer, op.window.index)):
                    row_bytes[op.buffer] = math.prod(op.window.shape[1:]) * op.buffer.dtype.itemsize
    step = max(1, _STRIP_BYTES // max(1, sum(row_bytes.values())))
    if multiple > 1:
        return max(12, step // multiple * multiple)
    return step if step < 16 else step // 16 * 16
