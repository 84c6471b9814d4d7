"""Loop fusion and strip mining: statements that share rows run together, so a row stays in registers or in L1.

    nest (i, j): @t[i, j] = exp @x[i, j]              strips of 16 rows, with only those rows of @t and @s
    nest (i, j): @s[i] = sum @t[i, j]         =>        nest (i, j): @t[i, j] = exp @x[i, j]; @s[i] = sum of that
    nest (i, j): @y[i, j] = @t[i, j] / @s[i]            nest (i, j): @y[i, j] = @t[i, j] / @s[i]

Statements run strip by strip if, wherever one writes what another touches, both index some axis of that buffer by the
same expression of the row alone. Two nests merge if each such pair of accesses is one region that no two points share.
A statement moves past only those that it has no such pair with, and never past a fence.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.windows import clashing_axes
from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Fold, LoopNest, Multiply, Region, Scan, Show, Strips, accesses
from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, lane, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Rewriter, rewrite

_STRIP_BYTES = 32 << 10
_MOST_PASSED = _MOST_JOINED = 64  # These keep the search linear.
_LONGEST_NEST = 400


def fuse_rows(body: Block) -> Block:
    return _Fuser(body).run(body)


def _row_keys(region: Region) -> set[tuple[int, Affine]]:
    """The axes of the buffer that tell one row from another. Two regions that share one meet only within a row."""
    return {(axis, e) for axis, e in enumerate(region.index) if set(e.lanes) == {0} and e.without_lanes().is_scalar}


def _is_fence(statement: Op) -> bool:
    """Whether nothing may move past this statement, whatever it touches. An Assert is none: a fault discards all."""
    return bool(traverse.blocks(statement)) or any(
        isinstance(op, ops.Atomic | Show) or ops.synchronises(op) for op in statements.walk(statement)
    )


class _Group:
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
    """The extent of lane 0, if the statement can run a few values of it at a time."""
    if isinstance(statement, Multiply):
        return statement.rows.size
    if not isinstance(statement, LoopNest) or not statement.shape or _is_fence(statement):
        return None
    for op in statement.ops:
        combines_rows = op.axis == 0 if isinstance(op, Fold) else isinstance(op, Scan) and len(statement.shape) == 1
        if combines_rows or isinstance(op, ops.Assert):
            return None
    return statement.shape[0]


def _take_group(todo: list[Op], rows: int) -> list[Op]:
    """Remove the last statement and those that can run with it row by row, where a row depends on no other row."""
    group, passed = _Group(todo.pop()), _Group()
    while todo and len(passed.members) < _MOST_PASSED and len(group.members) < _MOST_JOINED and not _is_fence(todo[-1]):
        statement = todo.pop()
        joins = _rows(statement) == rows and not passed.conflicts(statement)
        aligned = joins and all(_row_keys(a) & _row_keys(b) for a, b in group.conflicts(statement))
        (group if aligned else passed).add(statement)
    todo += reversed(passed.members)
    return group.members[::-1]


class _Fuser(Rewriter):
    def __init__(self, body: Block) -> None:
        super().__init__()
        self.uses = Counter(region.buffer for region, _ in accesses(body))

    def rewrite_block(self, block: Block) -> Block:
        scratch = dict.fromkeys(op.buffer for op in block.ops if isinstance(op, ops.Allocate))
        rest = [op for op in super().rewrite_block(block).ops if not isinstance(op, ops.Allocate)]
        fused: list[Op] = []
        while rest:
            rows = _rows(rest[-1])
            fused += reversed(self.strips(_take_group(rest, rows), rows, scratch)) if rows else [rest.pop()]
        return replace(block, ops=(*(ops.Allocate(buffer, zeroed=False) for buffer in scratch), *reversed(fused)))

    def strips(self, group: list[Op], rows: int, scratch: dict[Buffer, None]) -> list[Op]:
        members: list[Op] = []
        for statement in group:
            if members and (merged := _merge(members[-1], statement)):
                members[-1] = merged
            else:
                members.append(statement)
        members = [self.forward(m, scratch) if isinstance(m, LoopNest) else m for m in members]
        step = _strip_rows(members)
        if len(members) == 1 or step >= rows:
            return members
        body = Block(ops=tuple(members))
        regions = [region for region, _ in accesses(body)]
        by_row = Counter(region.buffer for region in regions if region.index[:1] == (lane(0),))
        local = tuple(buffer for buffer, count in by_row.items() if buffer in scratch and count == self.uses[buffer])
        for buffer in local:
            del scratch[buffer]
        remark("done", f"{len(members)} loop nests run together, {step} of {rows} rows at a time.", members[0].loc)
        return [Strips(rows, step, local, body, loc=members[0].loc)]

    def forward(self, nest: LoopNest, scratch: dict[Buffer, None]) -> LoopNest:
        """Keep in a register what the nest stores and loads again, and drop the store if nothing else reads it."""
        held: dict[Buffer, ops.Store] = {}

        def stored_value(_: Builder, op: Op) -> Value | None:
            if isinstance(op, ops.Store):
                held[op.buffer] = op
            elif isinstance(op, ops.Load) and op.buffer in held:
                store = held[op.buffer]
                if op.window.is_total and store.window == op.window and store.value.shape == op.result.shape:
                    self.uses[op.buffer] -= 1
                    return store.value
            return None

        kept = rewrite(Block(ops=nest.ops), stored_value).ops
        dead = {buffer for buffer in held if buffer in scratch and self.uses[buffer] == 1}
        return replace(nest, ops=tuple(op for op in kept if not (isinstance(op, ops.Store) and op.buffer in dead)))


def _merge(first: Op, second: Op) -> LoopNest | None:
    """One nest for both, if each point of `second` needs only the same point of `first`."""
    if not (isinstance(first, LoopNest) and isinstance(second, LoopNest)):
        return None
    if (first.shape, first.guards, first.scalar) != (second.shape, second.guards, second.scalar):
        return None
    conflicts = _Group(first).conflicts(second)
    if any(a != b or clashing_axes(Window(first.shape, a.index)) for a, b in conflicts):
        return None
    if len(first.ops) + len(second.ops) > _LONGEST_NEST:
        remark("budget", f"Two loop nests stay apart, as one would have over {_LONGEST_NEST} ops.", second.loc)
        return None
    return replace(first, ops=first.ops + second.ops)


def _strip_rows(members: Sequence[Op]) -> int:
    row_bytes: dict[Buffer, int] = {}
    multiple = 1
    for statement in members:
        if isinstance(statement, Multiply):
            multiple = math.lcm(multiple, statement.tile[0])
            row_bytes[statement.out.buffer] = statement.columns.size * statement.format.word.itemsize
            row_bytes[statement.lhs.buffer] = statement.words * statement.format.word.itemsize
        elif isinstance(statement, LoopNest):
            for op in statement.ops:
                if isinstance(op, ops.Access | Fold) and _row_keys(Region(op.buffer, op.window.index)):
                    row_bytes[op.buffer] = math.prod(op.window.shape[1:]) * op.buffer.dtype.itemsize
    step = max(1, _STRIP_BYTES // max(1, sum(row_bytes.values())))
    if multiple > 1:
        return max(12, step // multiple * multiple)
    return step if step < 16 else step // 16 * 16
