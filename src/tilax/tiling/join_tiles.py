"""Unroll and jam, with vectorisation: a few programs whose dots share an operand become one with taller tiles.

    parallel for %t in 0 .. 2
      %a: [64, 256] = load @a[l0 + 64*%t, l1]           %a: [128, 256] = load @a[l0, l1]
      store @o[l0 + 64*%t, l1], dot %a, %b       =>     store @o[l0, l1], dot %a, %b

The shared operand is then read, and packed, once. Tiles are stacked along an axis if the counter only continues that
axis: it appears as `lane + counter * size` alone. Any other op is repeated for each program, on its slices. Sound since
the programs are independent, so their ops may interleave. It undoes a cut, so a backend's own cuts come after it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from tilax.analysis.axes import operand_parts, reduces, space
from tilax.ir import Affine, Block, Builder, Kernel, Lane, Op, Value, Window, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.tiling.batch_iterations import Variation
from tilax.tiling.chunks import Chunk, Cutter
from tilax.tiling.dimensions import trip_count
from tilax.tiling.nests import map_nests, nested, parallel_nest, rectangular

_MOST_JOINED = 4
_LONGEST_SIDE = 256  # Of a joined dot. The shared operand costs little beside a longer one.
_ENOUGH_PROGRAMS = 16  # That must be left.
_Form: TypeAlias = int | Literal["apart"]  # The axis along which a value is stacked, or one value for each program.
_Control = ops.For | ops.While | ops.If
_JOINED = (*ops.PURE, ops.Load, ops.Store, ops.Assert, ops.For, ops.While, ops.If)


def join_tiles(kernel: Kernel, *, in_groups: bool = False) -> Kernel:
    """With `in_groups`, a long loop's programs are joined a few at a time, if every tile of theirs is stacked."""
    definitions = traverse.definitions(kernel.body)

    def join(nest: list[ops.For]) -> list[Op] | None:
        inner = list(traverse.walk(nest[-1].body))
        is_plain = all(isinstance(op, _JOINED) and not ops.synchronises(op) for op in inner)
        if not is_plain or rectangular(nest) != nest or not any(isinstance(op, ops.Dot) for op in inner):
            return None
        for loop, count in _candidates(nest, in_groups):
            forms = _Forms(Block(ops=nest[-1].body.ops), loop.counter, definitions)
            groups = loop.trips.constant // count
            if forms.shares_an_operand(count) and (groups == 1 or forms.stacks_every_tile()):
                remark("done", f"{count} programs that share an operand of their dots are joined.", loop.loc)
                group = Value(loop.counter.shape, loop.counter.dtype)
                over_groups = replace(loop, upper=Affine.of(groups), body=Block((group,)))
                loops = [over_groups if x is loop else x for x in nest if x is not loop or groups > 1]
                start = Affine.of(group) * count if groups > 1 else Affine()
                joined = nested(loops, _Joiner(forms, count, start).program().ops)
                definitions.update(traverse.definitions(joined))
                return join(parallel_nest(joined)) or [joined]
        return None

    return map_nests(kernel, join)


def _candidates(nest: list[ops.For], in_groups: bool) -> list[tuple[ops.For, int]]:
    """Loops, each with a number of its programs to join. Whole loops come first, and inner ones."""
    loops = [x for x in reversed(nest) if x.trips.is_constant and x.lower == Affine()]
    counts = [(x, x.trips.constant) for x in loops if 1 < x.trips.constant <= _MOST_JOINED]
    if in_groups:
        counts += [(x, n) for x in loops for n in (4, 2) if x.trips.constant > n and x.trips.constant % n == 0]
    programs = math.prod(map(trip_count, nest))
    return [(loop, count) for loop, count in counts if programs // count >= _ENOUGH_PROGRAMS]


class _Forms:
    """An optimistic dataflow analysis: a carried value has the form of what flows into it, if all that agrees."""

    def __init__(self, body: Block, counter: Value, definitions: Mapping[Value, Op]) -> None:
        self.body, self.counter, self.definitions = body, counter, definitions
        self.variation = Variation(body, counter)
        self.of: dict[Value | Op, _Form] = {counter: "apart"}  # Ops without a result have theirs too.
        self._settle()
        self.of |= {value: "apart" for value in self.variation.values if value not in self.of}
        self._settle()

    def shares_an_operand(self, count: int) -> bool:
        """Whether each dot is stacked along its rows or its columns, to no great length, and loops start together."""
        dots = [op for op in traverse.walk(self.body) if isinstance(op, ops.Dot) and self.variation.varies(op)]
        forms = [(op.result.shape, self.of[op.result]) for op in dots]
        are_stacked = all(
            x != "apart" and x >= len(shape) - 2 and count * shape[x] <= _LONGEST_SIDE for shape, x in forms
        )
        counters = (op.counter for op in traverse.walk(self.body) if isinstance(op, ops.For))
        return bool(dots) and are_stacked and self.variation.values.isdisjoint(counters)

    def stacks_every_tile(self) -> bool:
        """Whether only scalars are repeated, so that the code does not grow."""
        apart = (x for x, form in self.of.items() if form == "apart")
        return not any(x.shape if isinstance(x, Value) else not isinstance(x, ops.Assert) for x in apart)

    def _settle(self) -> None:
        before = None
        while before != self.of:
            before = dict(self.of)
            for op in traverse.walk(self.body):
                self._visit(op)

    def _visit(self, op: Op) -> None:
        if not isinstance(op, _Control):
            if self.variation.varies(op):
                self._learn(traverse.results(op) or [op], self._form(op))
        elif self.variation.diverges(op):
            self._learn([op, *op.results, *traverse.definitions(op)], "apart")
        else:
            for targets, sources in _edges(op):
                if targets[0] in self.variation.values:
                    self._merge(targets, sources)

    def _merge(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        for source in sources:
            form = self.of.get(targets[0])
            if source in self.variation.values:
                self._learn(targets, self.of.get(source))
            elif isinstance(form, int) and not self.is_stretched(source, form):
                self._learn(targets, "apart")

    def _learn(self, items: Iterable[Value | Op], form: _Form | None) -> None:
        if form is not None:
            for item in items:
                self.of[item] = form if self.of.get(item, form) == form else "apart"

    def _form(self, op: Op) -> _Form | None:
        """None while nothing is known of the operands."""
        operands = [x for x in traverse.operands(op) if x in self.variation.values]
        if not any(x in self.of for x in operands):
            return None
        shape = space(op) if isinstance(op, (*ops.PURE, ops.Load, ops.Store)) else ()
        axes = (axis for axis, n in enumerate(shape) if n > 1 and not reduces(op, axis) and self._stacks(op, axis))
        return next(axes, "apart")

    def _stacks(self, op: Op, axis: int) -> bool:
        size, parts = space(op)[axis], operand_parts(op, axis)
        expressions = _expressions(op)
        if parts is None or any(x.coefficient(self.counter) != x.coefficient(Lane(axis)) * size for x in expressions):
            return False
        uses = traverse.operands(op).count(self.counter)
        if uses != sum(self.counter in x.values for x in expressions):
            return False

        def fits(value: Value, own: int | None) -> bool:
            if value not in self.variation.values:
                return own is None or self.is_stretched(value, own)
            return value is self.counter or (own is not None and self.of.get(value, own) == own)

        return all(fits(*part) for part in parts)

    def is_stretched(self, value: Value, axis: int) -> bool:
        """Whether it is a broadcast along `axis`, which can as well be longer."""
        op = self.definitions.get(value)
        if not isinstance(op, ops.Reindex) or not op.window.is_total:
            return False
        return not any(x.varies_along(axis) for x in op.window.index)


def _expressions(op: Op) -> Sequence[Affine]:
    """Those that must continue from one program to the next. A `Reindex` may walk a source that is itself stacked."""
    if isinstance(op, ops.Index):
        return [op.expression]
    if isinstance(op, ops.Reindex):
        return op.window.guards
    return op.window.index + op.window.guards if isinstance(op, ops.Load | ops.Store) else ()


def _edges(op: _Control) -> list[tuple[tuple[Value, ...], tuple[Value, ...]]]:
    """The values that a loop or a branch defines, each with those that flow into it."""
    if isinstance(op, ops.If):
        return [((x,), (a, b)) for x, a, b in zip(op.results, op.then.yields, op.otherwise.yields, strict=True)]
    return [((carry.result, carry.param), (carry.following, carry.init)) for carry in op.carries]


class _Joiner(Builder):
    """Joins the `count` programs whose counters begin at `start`."""

    def __init__(self, forms: _Forms, count: int, start: Affine) -> None:
        super().__init__()
        self._forms, self._count, self._start = forms, count, start
        self._new: dict[Value, Sequence[Value]] = {}  # One stacked value, or one for each program.

    def program(self) -> Block:
        def body() -> None:
            self._new[self._forms.counter] = [self.index(self._start + n) for n in range(self._count)]
            self._inline(self._forms.body)

        return self.block((), body)

    def _inline(self, block: Block) -> None:
        for op in block.ops:
            with self.at(op.loc):
                results = () if isinstance(op, _Control) else traverse.results(op)
                form = self._forms.of.get(results[0] if results else op)
                if form == "apart":
                    self._repeat(op)
                elif isinstance(op, _Control):
                    self._control(op)
                elif isinstance(form, int):
                    self._stack(op, form)
                else:
                    self.emit(op)

    def _stacked(self, value: Value, axis: int) -> Value:
        if value in self._new:
            return self._new[value][0]
        op = self._forms.definitions[value]
        assert isinstance(op, ops.Reindex)
        return self.reindex(op.source, replace(op.window, shape=self._longer(value, axis).shape))

    def _longer(self, value: Value, axis: int) -> Value:
        return Value(tuple(n * self._count if k == axis else n for k, n in enumerate(value.shape)), value.dtype)

    def _own(self, value: Value, n: int) -> Value:
        """What `value` is in program `n`."""
        form = self._forms.of.get(value)
        if not isinstance(form, int):
            return self._new[value][n] if form else value
        starts = [n * size if axis == form else 0 for axis, size in enumerate(value.shape)]
        return self.slice(self._new[value][0], starts, value.shape)

    def _repeat(self, op: Op) -> None:
        copies: list[Op] = []
        for n in range(self._count):
            copies += traverse.clone(Block(ops=(op,)), {x: self._own(x, n) for x in traverse.free_values(op)}).ops
            self.emit(copies[-1])
        self._new.update(zip(traverse.results(op), zip(*map(traverse.results, copies), strict=True), strict=True))

    def _stack(self, op: Any, axis: int) -> None:
        def first(expression: Affine) -> Affine:
            return expression.substitute(lambda atom: self._start if atom is self._forms.counter else atom)

        if isinstance(op, ops.Index):
            op = replace(op, expression=first(op.expression))
        elif isinstance(getattr(op, "window", None), Window):
            op = replace(op, window=op.window.map_expressions(first))
        length = space(op)[axis] * self._count
        cutter = Cutter(self, Chunk(length, length, Affine()))
        cutter.parts = {(x, own): self._stacked(x, own) for x, own in operand_parts(op, axis) or () if own is not None}
        cutter.cut(op, axis)
        self._new.update((x, [cutter.part(x, axis)]) for x in traverse.results(op))

    def _control(self, op: _Control) -> None:
        def define(values: Sequence[Value]) -> tuple[Value, ...]:
            for x in values:
                if (form := self._forms.of.get(x)) is not None:
                    self._new[x] = [self._longer(x, form)] if form != "apart" else like([x] * self._count)
            return tuple(new for x in values for new in self._new.get(x, [x]))

        def hand(values: Sequence[Value]) -> tuple[Value, ...]:
            handed = list(values[: len(values) - len(op.results)])  # Whether a `While` goes on.
            for x, form in zip(values[len(handed) :], map(self._forms.of.get, op.results), strict=True):
                if form == "apart":
                    handed += [self._own(x, n) for n in range(self._count)]
                else:
                    handed.append(x if form is None else self._stacked(x, form))
            return tuple(handed)

        def join(block: Block) -> Block:
            def body(*_: Value) -> tuple[Value, ...]:
                self._inline(block)
                return hand(block.yields)

            return self.block(define(block.params), body)

        joined = op if isinstance(op, ops.If) else replace(op, inits=hand(op.inits))
        self.emit(traverse.with_results(traverse.map_blocks(joined, join), define(op.results)))
