"""Outer-loop vectorisation: one run of a body does several iterations of a parallel loop, along a new first axis.

    %x = load @x[%i]                         %x: [64] = load @x[l0 + 64*%j]
    if %x > 0                        =>      store @o[l0 + 64*%j if %x > 0], log %x
      store @o[%i], log %x

A value that differs between the iterations gains the axis, and so does their scratch. The rest stays as it is. A branch
or a loop on which they disagree runs under a mask, which every access and check obeys. An op that lacks the axis has
no mask, so it is only reached if some iteration is active.

Sound for independent iterations that do not print or synchronise. If several would fail a check, the report is of one
that fails the earliest check, which need not be the first of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilax.analysis.axes import space
from tilax.analysis.facts import Facts
from tilax.analysis.windows import window_values
from tilax.ir import Affine, Block, Buffer, Builder, Lane, Op, Value, Window, dtypes, lane, ops, traverse
from tilax.ir.affine import Atom
from tilax.tiling.dimensions import total_work

_BATCHED = (*ops.PURE, ops.Load, ops.Store, ops.Atomic, ops.Allocate, ops.Assert, ops.For, ops.While, ops.If)
_WORTH_SKIPPING = 24  # A branch with more work is skipped when no iteration takes it.


class Variation:
    """Divergence analysis: what in `body` differs between the iterations that `counter` tells apart."""

    def __init__(self, body: Block, counter: Value) -> None:
        self.body, self.counter = body, counter
        self.scratch = traverse.scratch(body)
        self.values = {counter}
        known = 0
        while known < len(self.values):
            known = len(self.values)
            for op in traverse.walk(body):
                self._visit(op)

    def _visit(self, op: Op) -> None:
        if isinstance(op, ops.For) and not self.values.isdisjoint(op.lower.values):
            self.values.add(op.counter)
        if isinstance(op, ops.For | ops.While):
            for carry in op.carries:
                if self.diverges(op) or not self.values.isdisjoint(carry):
                    self.values.update((carry.param, carry.result))
        elif isinstance(op, ops.If):
            for result, *yields in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                if self.diverges(op) or not self.values.isdisjoint(yields):
                    self.values.add(result)
        elif self.varies(op):
            self.values.update(traverse.results(op))

    def varies(self, op: Op) -> bool:
        """Whether an op without blocks must be done for each iteration, and not once for all."""
        is_own = isinstance(op, ops.Atomic) or (isinstance(op, ops.Load | ops.Store) and op.buffer in self.scratch)
        return is_own or not self.values.isdisjoint(traverse.operands(op))

    def diverges(self, op: ops.For | ops.While | ops.If) -> bool:
        """Whether the iterations may disagree on how often a block of `op` runs."""
        if isinstance(op, ops.For):
            return not self.values.isdisjoint(op.trips.values)
        return op.condition in self.values or (isinstance(op, ops.While) and op.body.yields[0] in self.values)

    def can_batch(self, facts: Callable[[], Facts]) -> bool:
        """Indices that become tiles must keep within the range that tiles of them are compared in."""
        for op in traverse.walk(self.body):
            if not isinstance(op, _BATCHED) or isinstance(op, ops.Assembly) or ops.synchronises(op):
                return False
            if isinstance(op, ops.For) and self.diverges(op) and not facts().is_evaluable(op.trips):
                return False
            is_wide_index = isinstance(op, ops.Index) and dtypes.bits(op.result.dtype) == 64 and self.varies(op)
            if isinstance(op, ops.Index) and is_wide_index and not facts().is_evaluable(op.expression, op.result.shape):
                return False
        return True


def batch_iterations(variation: Variation, first: Affine, width: int, last: Affine | None) -> Block:
    """The body for `width` iterations from `first` on. Those after `last`, which is not before `first`, do nothing."""
    batcher = _Batcher(variation, width, () if last is None else (last - first - lane(0),))
    batcher.count(variation.counter, first + lane(0))
    batcher.inline(variation.body)
    return Block(ops=tuple(batcher.ops))


class _Batcher(Builder):
    def __init__(self, variation: Variation, width: int, guards: tuple[Affine, ...]) -> None:
        super().__init__()
        self.variation, self.width = variation, width
        self.running = Window((width,), (), guards)  # Its active lanes are the iterations that reach the op at hand.
        self.batched: dict[Value, Value] = {}
        self.counters: dict[Value, Affine] = {}  # Windows take these as expressions, which keeps them contiguous.
        self.scratch: dict[Buffer, Buffer] = {}

    # Values.

    def count(self, counter: Value, expression: Affine) -> None:
        self.counters[counter] = expression
        self.batched[counter] = self.index(expression, (self.width,))

    def define(self, value: Value) -> Value:
        if value in self.variation.values:
            self.batched[value] = Value((self.width, *value.shape), value.dtype)
        return self.batched.get(value, value)

    def column(self, tile: Value, rank: int) -> Value:
        """One element for each iteration, to stretch over tiles that had `rank` axes."""
        return self.broadcast(tile, (self.width, *[1] * rank)) if tile.shape else tile

    def operand(self, value: Value, rank: int) -> Value:
        if value in self.batched:
            return self.batched[value] if value.shape else self.column(self.batched[value], rank)
        return self.reshape(value, (1, *value.shape)) if value.shape else value

    def whole(self, value: Value) -> Value:
        """With all of the new axis, even if it is the same in each iteration."""
        return self.broadcast(self.operand(value, len(value.shape)), (self.width, *value.shape))

    def handed(self, values: Sequence[Value], targets: Sequence[Value]) -> tuple[Value, ...]:
        pairs = zip(values, targets, strict=True)
        return tuple(self.whole(value) if target in self.variation.values else value for value, target in pairs)

    def expression(self, expression: Affine, rank: int) -> Affine:
        def moved(atom: Atom) -> Affine | Value:
            if isinstance(atom, Lane):
                return lane(atom.axis + 1)
            if atom in self.counters:
                return self.counters[atom].substitute(lambda x: x if isinstance(x, Lane) else self.column(x, rank))
            return self.operand(atom, rank)

        return expression.substitute(moved)

    def window(self, window: Window, *, is_own: bool, is_masked: bool = True) -> Window:
        """If the source `is_own`, each iteration has one."""
        rank = len(window.shape)
        moved = window.map_expressions(lambda expression: self.expression(expression, rank))
        guards, mask = moved.guards, window.mask and self.operand(window.mask, rank)
        if is_masked:
            guards += self.running.guards
            mask = self.both(mask, self.running.mask and self.column(self.running.mask, rank))
        return Window((self.width, *window.shape), (lane(0),) * is_own + moved.index, guards, mask)

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        return self.apply("and", a, b) if a and b else a or b

    # Ops.

    def inline(self, block: Block) -> None:
        for op in block.ops:
            with self.at(op.loc):
                if isinstance(op, ops.Allocate):
                    self.scratch[op.buffer] = replace(op.buffer, shape=(self.width, *op.buffer.shape))
                    self.emit(replace(op, buffer=self.scratch[op.buffer]))
                elif isinstance(op, ops.If):
                    self.masked_branch(op) if self.variation.diverges(op) else self.shared_branch(op)
                elif isinstance(op, ops.For):
                    self.counted_loop(op)
                elif isinstance(op, ops.While):
                    self.masked_while(op) if self.variation.diverges(op) else self.shared_while(op)
                elif not self.variation.varies(op):
                    self.emit(op)
                elif isinstance(op, ops.Dot):
                    self.product(op)
                else:
                    self.emit(traverse.with_results(self.widened(op), tuple(map(self.define, traverse.results(op)))))

    def widened(self, op: Op) -> Op:
        rank = len(space(op))

        def stretched(value: Value | None) -> Value | None:
            return value and self.operand(value, rank)

        match op:
            case ops.Index():
                return replace(op, expression=self.expression(op.expression, rank))
            case ops.Reindex():
                is_masked = not self.variation.values.isdisjoint(window_values(op.window))
                window = self.window(op.window, is_own=op.source in self.batched, is_masked=is_masked)
                return replace(
                    op, source=self.batched.get(op.source, op.source), window=window, other=stretched(op.other)
                )
            case ops.Load() | ops.Store() | ops.Atomic():
                bare = traverse.map_operands(replace(op, window=Window((), ())), lambda x: self.operand(x, rank))
                window = self.window(op.window, is_own=op.buffer in self.scratch)
                return replace(bare, buffer=self.scratch.get(op.buffer, op.buffer), window=window)
            case ops.Reshape():
                return replace(op, source=self.whole(op.source))
            case ops.Concatenate():
                return replace(op, operands=tuple(map(self.whole, op.operands)), axis=op.axis + 1)
            case ops.Reduce():
                return replace(op, source=self.whole(op.source), axes=tuple(axis + 1 for axis in op.axes))
            case ops.Cumulative():
                return replace(op, source=self.whole(op.source), axis=op.axis + 1)
            case ops.Assert() if not self.running.is_total:
                check = traverse.map_operands(op, lambda x: self.operand(x, rank))
                return replace(check, where=self.both(check.where, self.column(self.active(self.running), rank)))
        return traverse.map_operands(op, lambda x: self.operand(x, rank))

    def product(self, op: ops.Dot) -> None:
        """Where the iterations share the right operand, their left ones are the rows of one matrix."""
        lhs, acc = self.whole(op.lhs), op.acc and self.whole(self.stretch(op.acc, op.result))
        if op.rhs in self.batched or len(op.rhs.shape) > 2:
            self.batched[op.result] = self.dot(lhs, self.whole(op.rhs), op.result.dtype, acc, op.precision)
            return
        rows = math.prod(lhs.shape[:-1])
        acc = acc and self.reshape(acc, (rows, acc.shape[-1]))
        product = self.dot(self.reshape(lhs, (rows, lhs.shape[-1])), op.rhs, op.result.dtype, acc, op.precision)
        self.batched[op.result] = self.reshape(product, (self.width, *op.result.shape))

    def stretch(self, value: Value, to: Value) -> Value:
        """A stand-in for `value` in the shape of `to`."""
        stand_in = Value(to.shape, value.dtype)
        self.batched[stand_in] = self.broadcast(self.operand(value, len(to.shape)), (self.width, *to.shape))
        return stand_in

    # Control.

    @contextmanager
    def under(self, mask: Value | None) -> Iterator[None]:
        outer, self.running = self.running, replace(self.running, mask=self.both(self.running.mask, mask))
        yield
        self.running = outer

    def any_running(self) -> Value:
        return self.reshape(self.reduce("or", self.broadcast(self.active(self.running), (self.width,)), [0]), ())

    def chosen(self, mask: Value, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
        return [self.select(self.column(mask, len(a.shape) - 1), a, b) for a, b in zip(if_true, if_false, strict=True)]

    def yielded(self, block: Block, targets: Sequence[Value]) -> tuple[Value, ...]:
        """Emit a block, and give the last of its yields in the shapes of `targets`."""
        self.inline(block)
        return self.handed(block.yields[len(block.yields) - len(targets) :], targets)

    def shared_branch(self, op: ops.If) -> None:
        then = self.block((), lambda: self.yielded(op.then, op.results))
        otherwise = self.block((), lambda: self.yielded(op.otherwise, op.results))
        self.emit(ops.If(tuple(map(self.define, op.results)), op.condition, then, otherwise))

    def masked_branch(self, op: ops.If) -> None:
        def arm(mask: Value, block: Block) -> Sequence[Value]:
            def zeros() -> list[Value]:
                return [self.full((self.width, *result.shape), 0, result.dtype) for result in op.results]

            with self.under(mask):
                if total_work(block.ops) <= _WORTH_SKIPPING and all(map(self.obeys_mask, block.ops)):
                    return self.yielded(block, op.results)
                return self.branch(self.any_running(), lambda: self.yielded(block, op.results), zeros)

        taken = self.whole(op.condition)
        arms = arm(taken, op.then), arm(self.apply("not", taken), op.otherwise)
        self.batched.update(zip(op.results, self.chosen(taken, *arms), strict=True))

    def obeys_mask(self, op: Op) -> bool:
        """Whether it is harmless when no iteration is active."""
        if isinstance(op, ops.Reindex):
            return not (used := window_values(op.window)) or not self.variation.values.isdisjoint(used)
        return isinstance(op, ops.PURE) or (not traverse.blocks(op) and self.variation.varies(op))

    def counted_loop(self, op: ops.For) -> None:
        lower, trips = self.expression(op.lower, 0), self.expression(op.trips, 0)
        most, diverges = trips, self.variation.diverges(op)
        if diverges:
            own = self.select(self.active(self.running), self.index(trips, (self.width,)), self.index(0))
            most = Affine.of(self.reshape(self.reduce("max", own, [0]), ()))
        is_shared = op.counter not in self.variation.values
        start, counter = (lower, op.counter) if is_shared else (Affine(), Value((), dtypes.INDEX))

        def body(_: Value, *carried: Value) -> Sequence[Value]:
            if not is_shared:
                self.count(op.counter, lower + counter)
            if not diverges:
                return self.yielded(op.body, op.results)
            goes_on = self.broadcast(self.holds(trips - 1 - (counter - start), (self.width,)), (self.width,))
            with self.under(goes_on):
                return self.chosen(goes_on, self.yielded(op.body, op.results), carried)

        inits = self.handed(op.inits, op.results)
        block = self.block((counter, *map(self.define, op.carried)), body)
        self.emit(ops.For(tuple(map(self.define, op.results)), start, start + most, inits, block))

    def shared_while(self, op: ops.While) -> None:
        inits = self.handed(op.inits, op.results)
        params = tuple(map(self.define, op.carried))
        block = self.block(params, lambda *_: (op.body.yields[0], *self.yielded(op.body, op.results)))
        self.emit(ops.While(tuple(map(self.define, op.results)), op.condition, inits, block))

    def masked_while(self, op: ops.While) -> None:
        def body(alive: Value, *carried: Value) -> Sequence[Value]:
            self.batched.update(zip(op.carried, carried, strict=True))
            with self.under(alive):
                following = self.chosen(alive, self.yielded(op.body, op.results), carried)
            stays = self.apply("and", alive, self.whole(op.body.yields[0]))
            with self.under(stays):
                return self.any_running(), stays, *following

        enters = self.whole(op.condition)
        with self.under(enters):
            any_enters = self.any_running()
        _, *results = self.loop_while(any_enters, body, (enters, *self.handed(op.inits, op.results)))
        self.batched.update(zip(op.results, results, strict=True))
