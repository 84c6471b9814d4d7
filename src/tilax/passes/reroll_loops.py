"""Loop rerolling: a run of copies or of scalar code that Python unrolled becomes a loop again.

    %a = load @sizes[0]; copy(0, %a)           for %i in 0 .. 3
    %b = load @sizes[2]; copy(8, %b)      =>     %n = load @sizes[2*%i]; copy(8*%i, %n); store @table[%i], %n
    %c = load @sizes[4]; copy(16, %c)          for %i in 0 .. 3
    wait(%a); wait(%b); wait(%c)                 wait(load @table[%i])

Sound when the iterations are the same ops from the same lines, and each operand is invariant, steps by a constant, or
comes from the same place in this iteration or the one before. Any other scalar that enters or leaves goes through a
table. It comes before `simplify`, which would fold each iteration differently.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, dtypes, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.ir.rewrite import update

_LONG_KERNEL = 1500  # Ops. A shorter kernel compiles quickly as it is, and its scalars stay in registers.
_LEAST_SAVED = 64  # Ops.
_LEAST_TRIPS = 4
_PERIODS_TRIED = 48  # From one op.
_LARGEST_NUMBER = 1 << 40  # A larger constant is part of an op's form, so no index expression can overflow.

_Leaf: TypeAlias = Value | Buffer | int
_Column: TypeAlias = tuple[Any, ...]  # What stands at one leaf in each iteration.


def reroll_loops(kernel: Kernel) -> Kernel:
    if traverse.count_ops(kernel.body) < _LONG_KERNEL:
        return kernel
    return update(kernel, body=_Roller().block(kernel.body))


class _Form:
    """An op, apart from its leaves: its values, buffers and integer constants."""

    def __init__(self, op: Op) -> None:
        self.number = 0  # Equal for ops that differ only in their leaves.
        self.leaves: list[_Leaf] = []
        self.defined: list[Value | Buffer] = list(traverse.results(op))
        self.size = 1


class _Roller:
    def __init__(self) -> None:
        self._forms: dict[Op, _Form] = {}
        self._numbers: dict[Hashable, int] = {}
        self._lines: dict[int, int] = {}  # By the identity of a location, which is slow to hash.
        self.homes: dict[Value, tuple[Buffer, int]] = {}  # The entry of a table that holds each value.

    def block(self, block: Block) -> Block:
        """Outer runs come first, so that only one iteration of each is searched for inner ones."""
        forms = list(map(self._form, block.ops))
        if sum(form.size for form in forms) < _LEAST_SAVED:
            return block
        search, b, done = _Search(forms, block.yields), Builder(), 0
        while done < len(forms):
            if run := search.run_at(done):
                b.loc = block.ops[done].loc
                remark("done", f"{run.trips} unrolled steps became a loop.", b.loc)
                _Loop(self, run, b).emit(block.ops[done : done + run.period])
                done += run.period * run.trips
            else:
                b.ops.append(traverse.map_blocks(block.ops[done], self.block))
                done += 1
        return update(block, ops=tuple(b.ops))

    def _form(self, op: Op) -> _Form:
        if op in self._forms:
            return self._forms[op]
        form = self._forms[op] = _Form(op)
        if isinstance(op, (ops.Allocate, ops.Attach)):
            form.defined.append(op.buffer)
        if id(op.loc) not in self._lines:
            self._lines[id(op.loc)] = self._numbers.setdefault(op.loc, len(self._numbers))
        if _is_number(op):
            key: Any = self._key(op.result, form)
            form.leaves.append(int(op.value))
        else:
            key = self._key(tuple(traverse.fields(op).values()), form)
        key = (type(op), self._lines[id(op.loc)], key) if _may_roll(op) else op
        form.number = self._numbers.setdefault(key, len(self._numbers))
        return form

    def _key(self, item: Any, form: _Form) -> Hashable:
        """Appends the leaves in the order in which `_Loop` replaces them."""
        kind = type(item)
        if kind is Value:
            form.leaves.append(item)
            return item.shape, item.dtype
        if kind is Affine:
            terms = tuple([(self._key(atom, form) if type(atom) is Value else atom, n) for atom, n in item.terms])
            form.leaves.append(item.constant)
            return terms
        if kind is Buffer:
            form.leaves.append(item)
            return item.name, item.shape, item.dtype
        if kind is tuple:
            return tuple([self._key(part, form) for part in item])
        if kind is Window:
            return item.shape, self._key((item.index, item.guards, item.mask), form)
        if kind is Block:
            inner = list(map(self._form, item.ops))
            form.defined += item.params
            for each in inner:
                form.leaves += each.leaves
                form.defined += each.defined
                form.size += each.size
            return tuple([each.number for each in inner]), self._key((item.params, item.yields), form)
        return struct.pack("d", item) if kind is float else item  # The signs of zeros and NaNs count.


def _is_number(op: Any) -> TypeGuard[ops.Constant]:
    return type(op) is ops.Constant and op.result.dtype in dtypes.INDEX_TYPES


def _may_roll(op: Op) -> bool:
    """Arithmetic on tiles of data stays unrolled, where it is fused and kept in registers."""
    if isinstance(op, ops.Elementwise):
        return not (op.result.shape and dtypes.is_float(op.result.dtype)) or op.function in ("convert", "bitcast")
    if isinstance(op, ops.For):
        return op.order is Order.SEQUENTIAL and op.grid_axis is None
    return not isinstance(op, (ops.Dot, ops.Reduce, ops.Cumulative, ops.Assembly))


class _Run(NamedTuple):
    period: int  # In ops of the block.
    trips: int
    columns: list[_Column]
    defined: dict[Any, _Column]  # By what the first iteration defines.
    escaping: list[_Column]  # Of those, the ones that are used after the run.

    def source(self, column: _Column) -> str | None:
        """How a loop gets this operand, if it can."""
        first, second = column[:2]
        if type(first) is int:
            if column.count(first) == self.trips:
                return "same"
            is_small = max(abs(first), abs(column[-1])) < _LARGEST_NUMBER
            steps = all(x == first + (second - first) * n for n, x in enumerate(column))
            return "steps" if is_small and steps else None
        if first in self.defined:
            return "same" if self.defined[first] == column else None
        if column.count(first) == self.trips:
            return "same"
        if second in self.defined:
            return "carried" if type(first) is Value and self.defined[second][:-1] == column[1:] else None
        is_from_outside = not any(set(column).intersection(inner) for inner in self.defined.values())
        return "table" if is_from_outside and _fits_table(first) else None


def _fits_table(item: Value | Buffer) -> bool:
    return isinstance(item, Value) and not item.shape and dtypes.bits(item.dtype) >= 8


class _Search:
    """Finds tandem repeats among the ops of one block."""

    def __init__(self, forms: Sequence[_Form], yields: Sequence[Value]) -> None:
        self._forms, self._numbers, self._yields = forms, [form.number for form in forms], yields
        self._failed_until: defaultdict[int, int] = defaultdict(int)  # By period, so that no run is tried twice.
        self._next: list[int] = []  # The position of the next op of the same form.
        latest: dict[int, int] = {}
        for n in reversed(range(len(forms))):
            self._next.append(latest.get(self._numbers[n], len(forms)))
            latest[self._numbers[n]] = n
        self._next.reverse()

    @cached_property
    def _last_use(self) -> dict[_Leaf, int]:
        uses = {leaf: n for n, form in enumerate(self._forms) for leaf in form.leaves}
        return uses | dict.fromkeys(self._yields, len(self._forms))

    def run_at(self, start: int) -> _Run | None:
        """The one with the shortest period. An unrolled nest has constants that step evenly only in its outer loop."""
        numbers, following = self._numbers, start
        for _ in range(_PERIODS_TRIED):
            following = self._next[following]
            period = following - start
            if start + period * _LEAST_TRIPS > len(numbers):
                break
            if self._failed_until[period] > start or numbers[start + period * (_LEAST_TRIPS - 1)] != numbers[start]:
                continue
            first, end = numbers[start:following], following
            while numbers[end : end + period] == first:
                end += period
            if end >= start + period * _LEAST_TRIPS:
                if run := self._checked(start, end, period):
                    return run
                self._failed_until[period] = end - period
        return None

    def _checked(self, start: int, end: int, period: int) -> _Run | None:
        forms, trips = self._forms[start:end], (end - start) // period
        if sum(form.size for form in forms[period:]) < _LEAST_SAVED:
            return None
        defined = _columns([x for form in forms for x in form.defined], trips)
        escaping = [column for column in defined if max(map(self._last_use.__getitem__, column)) >= end]
        columns = _columns([x for form in forms for x in form.leaves], trips)
        run = _Run(period, trips, columns, {column[0]: column for column in defined}, escaping)
        return run if all(_fits_table(column[0]) for column in escaping) and all(map(run.source, columns)) else None


def _columns(items: Sequence[Any], rows: int) -> list[_Column]:
    width = len(items) // rows
    return [tuple(items[n::width]) for n in range(width)]


class _Loop:
    """Emits a run's first iteration with each leaf made general."""

    def __init__(self, roller: _Roller, run: _Run, b: Builder) -> None:
        self._roller, self._run, self._before = roller, run, b
        self._counter = Value((), dtypes.INDEX)
        self._body = Builder(b.loc)
        self._received: dict[_Column, Value] = {}
        self._carried: list[_Column] = []

    def emit(self, first: Sequence[Op]) -> None:
        b, body, run = self._before, self._body, self._run
        leaves = iter(list(map(self._leaf, run.columns)))
        body.ops += [_rebuilt(op, leaves) for op in first]
        tables = [b.allocate("table", (run.trips,), column[0].dtype, zeroed=False) for column in run.escaping]
        for table, column in zip(tables, run.escaping, strict=True):
            body.store(table, _entry(Affine.of(self._counter)), column[0])
        params = [self._received[column] for column in self._carried]
        block = Block((self._counter, *params), tuple(body.ops), tuple(column[1] for column in self._carried))
        block = self._roller.block(traverse.clone(block))
        inits = tuple(column[0] for column in self._carried)
        b.emit(ops.For(like(inits), Affine(), Affine.of(run.trips), inits, block))
        for table, column in zip(tables, run.escaping, strict=True):
            for n, value in enumerate(column):
                b.emit(ops.Load(value, table, _entry(Affine.of(n))))
                self._roller.homes[value] = table, n

    def _leaf(self, column: _Column) -> Any:
        source = self._run.source(column)
        if source == "same":
            return column[0]
        if source == "steps":
            return Affine.of(self._counter) * (column[1] - column[0]) + column[0]
        if column not in self._received and source == "table":
            self._received[column] = self._look_up(column)
        elif column not in self._received:
            self._received[column] = Value(column[0].shape, column[0].dtype)
            self._carried.append(column)
        return self._received[column]

    def _look_up(self, column: _Column) -> Value:
        """An earlier run may have left these values in a table already."""
        homes = list(map(self._roller.homes.get, column))
        table, start = homes[0] or (None, 0)
        if table is None or homes != [(table, start + n) for n in range(len(column))]:
            table, start = self._before.allocate("table", (len(column),), column[0].dtype, zeroed=False), 0
            for n, value in enumerate(column):
                self._before.store(table, _entry(Affine.of(n)), value)
        return self._body.load(table, _entry(Affine.of(self._counter) + start))


def _entry(position: Affine) -> Window:
    return Window((), (position,))


def _rebuilt(item: Any, leaves: Iterator[Any]) -> Any:
    if _is_number(item):
        result, number = next(leaves), next(leaves)
        return item if isinstance(number, int) else ops.Index(result, number, loc=item.loc)
    match item:
        case Value() | Buffer():
            return next(leaves)
        case Affine():
            terms = [(next(leaves) if isinstance(atom, Value) else atom, n) for atom, n in item.terms]
            return Affine.sum(terms) + next(leaves)
        case tuple():
            return tuple([_rebuilt(part, leaves) for part in item])
        case Window():
            return Window(item.shape, *_rebuilt((item.index, item.guards, item.mask), leaves))
        case Block():
            inner, params, yields = _rebuilt((item.ops, item.params, item.yields), leaves)
            return Block(params, inner, yields)
        case Op():
            return replace(item, **{name: _rebuilt(x, leaves) for name, x in traverse.fields(item).items()})
    return item
