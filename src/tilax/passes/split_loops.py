"""Turning conditions on a loop's counter into loop bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilax.analysis.effects import defined_in
from tilax.analysis.inequalities import in_worst_lane, tightened
from tilax.ir import Affine, Block, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.builder import like
from tilax.passes.rewriter import Rewriter, holds_parallel_loop

_CUTS = 3  # In one loop.
_GROWTH = 800  # Ops that one run of the pass may add.
_DEPTH = 5


def split_loops(kernel: Kernel) -> Kernel:
    """Cut sequential loops where a branch, a mask or an edge guard changes, so that `simplify` can decide it.

    Any cut is sound, since the pieces run the same iterations in the same order. A loop around one that was cut is left
    for a later run, as it may yet prove parallel.
    """
    return _Splitter().run(kernel)


class _Splitter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._room = _GROWTH
        self._waiting: set[Value] = set()  # The counters of the loops around those that were cut.

    def rewrite(self, op: Op) -> None:
        if not isinstance(op, ops.For) or op.order is not Order.SEQUENTIAL or op.counter in self._waiting:
            return self.emit(op)
        size = sum(1 for _ in traverse.walk(op))
        guards = self._changing_guards(op)[: min(_CUTS, self._room // size)]
        if not guards or holds_parallel_loop(op):
            return self.emit(op)
        self.changed = True
        self._room -= size * len(guards)
        self._waiting.update(outer.counter for outer, _ in self.around if isinstance(outer, ops.For))
        return self._split(op, [self._first_to_hold(guard, op.counter) for guard in guards])

    def _changing_guards(self, loop: ops.For) -> list[Affine]:
        """Guards that fail early in the loop and hold from then on. Those of branches come first."""
        counter, varying = loop.counter, defined_in(loop) - {loop.counter}
        found: dict[Affine, None] = {}
        flat = list(_outside_inner_loops(loop.body))
        for op in sorted(flat, key=lambda op: not isinstance(op, ops.If)):
            for guard in self._guards_in(op):
                if guard.coefficient(counter) and guard.is_scalar and varying.isdisjoint(guard.values):
                    guard = tightened(guard if guard.coefficient(counter) > 0 else -guard - 1)
                    if guard not in found and not self.facts.proves(guard) and not self.facts.refutes(guard):
                        found[guard] = None
            if len(found) >= _CUTS:
                break
        return list(found)

    def _guards_in(self, op: Op) -> Iterator[Affine]:
        if isinstance(op, ops.If):
            yield from self._comparisons(op.condition, _DEPTH)
        elif isinstance(op, ops.Elementwise) and op.function == "select" and op.result.shape:
            yield from self._comparisons(op.operands[0], _DEPTH)
        elif isinstance(op, ops.Access):
            yield from (in_worst_lane(guard, op.window.shape) for guard in op.window.guards)

    def _comparisons(self, condition: Value, depth: int) -> Iterator[Affine]:
        op = self.facts.definitions.get(condition)
        if condition.shape:
            yield from (in_worst_lane(guard, condition.shape) for guard in self.facts.implied(condition))
        elif isinstance(op, ops.Elementwise) and (gap := self.facts.difference(op)) is not None:
            yield from (gap,) if op.function in ("lt", "le") else (gap, -gap)
        elif isinstance(op, ops.Elementwise) and depth:
            for operand in op.operands:
                if operand.dtype == dtypes.BOOL:
                    yield from self._comparisons(operand, depth - 1)

    def _first_to_hold(self, guard: Affine, counter: Value) -> Affine | None:
        step = guard.coefficient(counter)
        needed = Affine.of(counter) * step - guard + step - 1
        # The bias makes the dividend positive, so that the division rounds down.
        bias = 0 if step == 1 else max(0, -(self.facts.range(needed)[0] // step))
        if not self.facts.fits(needed + bias * step, (), dtypes.INDEX):
            return None
        return needed if step == 1 else Affine.of(self.apply("div", self.index(needed + bias * step), step)) - bias

    def _split(self, loop: ops.For, found: Sequence[Affine | None]) -> None:
        cuts = [cut for cut in found if cut is not None]
        cuts = sorted(cuts, key=lambda cut: sum(self.facts.proves(cut - other - 1) for other in found if other))
        lower, values = loop.lower, loop.inits
        for cut in cuts:
            upper = Affine.of(self.apply("min", self.index(cut), self.index(loop.upper)))
            results = like(values)
            self.emit(
                replace(loop, results=results, lower=lower, upper=upper, inits=values, body=traverse.clone(loop.body))
            )
            lower, values = Affine.of(self.apply("max", self.index(cut), self.index(lower))), results
        self.emit(replace(loop, lower=lower, inits=values))


def _outside_inner_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        if isinstance(op, ops.If):
            yield from _outside_inner_loops(op.then)
            yield from _outside_inner_loops(op.otherwise)
