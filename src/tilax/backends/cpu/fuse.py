"""Loop fusion and strip mining: statements that share rows run together, so a row stays in registers or in L1.

    nest (i, j): @t[i, j] = exp @x[i, j]              strips of 16 rows, with only those rows of @t and @s
    nest (i, j): @s[i] = sum @t[i, j]         =>        nest (i, j): @t[i, j] = exp @x[i, j]; @s[i] = sum of that
    nest (i, j): @y[i, j] = @t[i, j] / @s[i]            nest (i, j): @y[i, j] = @t[i, j] / @s[i]

Statements run strip by strip if, wherever one writes what another touches, both index some axis of that buffer by the
same expression of the row alone. Two nests merge if each such pair of accesses is one region that no two points share.
A statement moves past only those that it has no such pair with, and never past a fence. Accesses that cannot meet, as
those of even and of odd elements, are no pair. Nests that are left over merge too if they share a buffer, and a merged
nest does equal loads and arithmetic once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from tilax.analysis.cache import cached
from tilax.analysis.facts import Facts
from tilax.analysis.windows import clashing_axes, injective
from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Fold, LoopNest, Multiply, Region, Scan, Show, Strips, accesses
from tilax.backends.cpu.unroll_fields import unroll_fields
from tilax.ir import Affine, Block, Buffer, Builder, Op, Shape, Value, Window, lane, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Rewriter, rewrite

_STRIP_BYTES = 32 << 10
_MOST_PASSED = _MOST_JOINED = 64  # These keep the search linear.
_MOST_PASSED_BY_NESTS = 8
_LONGEST_NEST = 400
_LONGEST_RECORD = 16


def fuse_rows(body: Block) -> Block:
    return _Fuser(body).run(body)


def _row_keys(region: Region) -> set[tuple[int, Affine]]:
    """The axes of the buffer that tell one row from another. Two regions that share one meet only within a row."""
    return {(axis, e) for axis, e in enumerate(region.index) if set(e.lanes) == {0} and e.without_lanes().is_scalar}


@cached
def _is_fence(statement: Op) -> bool:
    """Whether nothing may move past this statement, whatever it touches. An Assert is none: a fault discards all."""
    return bool(traverse.blocks(statement)) or any(
        isinstance(op, ops.Atomic | Show) or ops.synchronises(op) for op in statements.walk(statement)
    )


def _never_meet(a: Region, b: Region) -> bool:
    """Whether two regions of nests are different fields of short records, whatever their lanes."""
    if not (a.index and b.index):
        return False
    step = math.gcd(*a.offset.lanes.values(), *b.offset.lanes.values())
    if not 1 < step <= _LONGEST_RECORD:
        return False
    gap = a.start - b.start
    return gap.is_constant and a.start.is_scalar and gap.constant % step != 0


def _are_side_by_side(a: Region, b: Region, shape: Shape) -> bool:
    """Whether `b` is `a` moved so far that they do not meet within `shape`, as the two halves of each row."""
    gap = b.offset - a.offset
    both = Window((*shape, 2), (a.offset + lane(len(shape)) * gap.constant,))
    return gap.is_constant and gap.constant != 0 and injective(both)


@cached
def _touches(statement: Op) -> list[tuple[Region, bool, bool]]:
    """Each region, whether it is written, and whether no more is touched than its index says."""
    return [(region, writes, isinstance(statement, LoopNest)) for region, writes in accesses(statement)]


class _Group:
    """Statements, and what they touch."""

    def __init__(self, *members: Op) -> None:
        self.members: list[Op] = []
        self.touched: dict[Buffer, set[tuple[Region, bool, bool]]] = defaultdict(set)
        for member in members:
            self.add(member)

    def add(self, statement: Op) -> None:
        self.members.append(statement)
        for touch in _touches(statement):
            self.touched[touch[0].buffer].add(touch)

    def conflicts(self, statement: Op) -> Iterator[tuple[Region, Region]]:
        for region, writes, is_exact in _touches(statement):
            for other, other_writes, other_is_exact in self.touched.get(region.buffer, ()):
                if (writes or other_writes) and not (is_exact and other_is_exact and _never_meet(region, other)):
                    yield region, other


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
        joins = _rows(statement) == rows and not any(passed.conflicts(statement))
        aligned = joins and all(_row_keys(a) & _row_keys(b) for a, b in group.conflicts(statement))
        (group if aligned else passed).add(statement)
    todo += reversed(passed.members)
    return group.members[::-1]


class _Fuser(Rewriter):
    def __init__(self, body: Block) -> None:
        super().__init__()
        self.uses = Counter(region.buffer for region, _ in accesses(body))
        self.facts = cache(lambda: Facts.throughout(body))

    def rewrite_block(self, block: Block) -> Block:
        scratch = dict.fromkeys(op.buffer for op in block.ops if isinstance(op, ops.Allocate))
        rest = [op for op in super().rewrite_block(block).ops if not isinstance(op, ops.Allocate)]
        rest = [self.unrolled(op, scratch) for op in rest]
        fused: list[Op] = []
        while rest:
            rows = _rows(rest[-1])
            fused += reversed(self.strips(_take_group(rest, rows), rows, scratch)) if rows else [rest.pop()]
        merged = self.merge_neighbours(fused[::-1], scratch)
        return replace(block, ops=(*(ops.Allocate(buffer, zeroed=False) for buffer in scratch), *merged))

    def unrolled(self, statement: Op, scratch: dict[Buffer, None]) -> Op:
        if (nest := unroll_fields(statement, self.facts)) is None:
            return statement
        self.uses.subtract(region.buffer for region, _ in accesses(statement))
        self.uses.update(region.buffer for region, _ in accesses(nest))
        return self.forward(nest, scratch)

    def merge_neighbours(self, todo: list[Op], scratch: dict[Buffer, None]) -> list[Op]:
        """Merge nests that share a buffer, whether or not they could run in strips."""
        done: list[Op] = []
        for statement in todo:
            if found := _find_partner(done, statement):
                position, merged, is_early = found
                del done[position]
                done.insert(position if is_early else len(done), self.forward(merged, scratch))
            else:
                done.append(statement)
        return done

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
        """Value numbering: keep in a register what the nest has stored, loaded or computed.

        A store to scratch is dropped if nothing else reads it.
        """
        known: dict[Hashable, Value] = {}
        held: dict[Buffer, dict[tuple[Window, Value | None, Shape], Value]] = defaultdict(dict)

        def earlier_value(_: Builder, op: Op) -> Value | None:
            match op:
                case ops.Store():
                    region, kept = Region(op.buffer, op.window.index), held[op.buffer].items()
                    held[op.buffer] = {k: x for k, x in kept if _never_meet(Region(op.buffer, k[0].index), region)}
                    if op.window.is_total and not clashing_axes(op.window):
                        held[op.buffer][op.window, None, op.value.shape] = op.value
                    return None
                case ops.Load() if not op.volatile:
                    first = held[op.buffer].setdefault((op.window, op.other, op.result.shape), op.result)
                    self.uses[op.buffer] -= first is not op.result
                case ops.Elementwise():
                    first = known.setdefault((op.function, op.operands, op.result.dtype), op.result)
                case ops.Constant():  # Zeros differ by their sign.
                    first = known.setdefault((abs(op.value), math.copysign(1, op.value), op.result.dtype), op.result)
                case ops.Index():
                    first = known.setdefault((op.expression, op.result.shape, op.result.dtype), op.result)
                case _:
                    return None
            return None if first is op.result else first

        kept = rewrite(Block(ops=nest.ops), earlier_value).ops
        dead = {buffer for buffer in held if buffer in scratch and self.uses[buffer] == 1}
        return replace(nest, ops=tuple(op for op in kept if not (isinstance(op, ops.Store) and op.buffer in dead)))


def _is_movable(statement: Op) -> bool:
    """An Assert must see all its lanes before the accesses that it covers."""
    if not isinstance(statement, LoopNest) or not statement.shape:
        return False
    return not _is_fence(statement) and not any(isinstance(op, ops.Assert) for op in statement.ops)


def _find_partner(earlier: Sequence[Op], nest: Op) -> tuple[int, LoopNest, bool] | None:
    """The position of a nest that shares a buffer with `nest`, the two merged, and whether they must run there."""
    if not _is_movable(nest):
        return None
    buffers, passed = {region.buffer for region, _, _ in _touches(nest)}, _Group()
    for n in reversed(range(max(0, len(earlier) - _MOST_PASSED_BY_NESTS), len(earlier))):
        candidate = earlier[n]
        if _is_fence(candidate):
            break
        shares = _is_movable(candidate) and any(region.buffer in buffers for region, _, _ in _touches(candidate))
        if shares and (merged := _merge(candidate, nest)):
            if not any(passed.conflicts(candidate)):
                return n, merged, False
            if _may_run_before(nest, passed):
                return n, merged, True
        passed.add(candidate)
    return None


def _may_run_before(nest: Op, group: _Group) -> bool:
    inner = [op for statement in group.members for op in statements.walk(statement)]
    defined = {value for op in inner for value in traverse.results(op)}
    is_covered = any(isinstance(op, ops.Assert) for op in inner)
    return not is_covered and defined.isdisjoint(statements.uses(nest)) and not any(group.conflicts(nest))


def _merge(first: Op, second: Op) -> LoopNest | None:
    """One nest for both, if each point of `second` needs only the same point of `first`."""
    if not (isinstance(first, LoopNest) and isinstance(second, LoopNest)):
        return None
    if (first.shape, first.guards, first.scalar) != (second.shape, second.guards, second.scalar):
        return None
    for a, b in _Group(first).conflicts(second):
        if a == b and not clashing_axes(Window(first.shape, a.index)):
            continue
        # Without a load to share, unrolled steps are better left as calls of one routine.
        if _loaded(first).isdisjoint(_loaded(second)) or not _are_side_by_side(a, b, first.shape):
            return None
    if len(first.ops) + len(second.ops) > _LONGEST_NEST:
        remark("budget", f"Two loop nests stay apart, as one would have over {_LONGEST_NEST} ops.", second.loc)
        return None
    return replace(first, ops=first.ops + second.ops)


@cached
def _loaded(nest: LoopNest) -> set[Region]:
    """The regions that it reads a new element of at each point."""
    loads = (op for op in nest.ops if isinstance(op, ops.Load) and op.window.shape == nest.shape)
    return {Region(op.buffer, op.window.index) for op in loads}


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
