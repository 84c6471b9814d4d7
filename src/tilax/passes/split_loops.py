"""Index-set splitting: a loop is cut where a condition on its counter changes, so that `simplify` can decide it.

    for %k in 0 .. %n                       for %k in 0 .. min(%i, %n)
      if %k < %i: ...               =>        if %k < %i: ...
                                            for %k in max(%i, 0) .. %n
                                              if %k < %i: ...

Conditions come from branches, masks and edge guards. Any cut is sound: the same iterations run in the same order.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tilax.analysis.axes import space
from tilax.analysis.effects import defined_in, impure_ops
from tilax.analysis.inequalities import in_worst_lane, tightened
from tilax.ir import Affine, Block, Kernel, Op, Order, Value, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.passes.rewriter import RewriterWithFacts

_CUTS = 3  # In one loop.
_GROWTH = 800  # Ops that one run of the pass may add.
_LONG_LOOP = 100  # Ops. A longer one is not copied for the sake of a branch that holds only scalar work.
_DEPTH = 5
_LARGEST = 1 << 60  # Below this, working out a cut cannot overflow.


def split_loops(kernel: Kernel) -> Kernel:
    """A loop around one that was cut is left for a later run, as it may yet prove parallel."""
    return Splitter().run(kernel)


class Splitter(RewriterWithFacts):
    def __init__(self) -> None:
        super().__init__()
        self._room = _GROWTH
        self._waiting: set[Value] = set()  # The counters of the loops around those that were cut.

    def rewrite(self, op: Op) -> Op | None:
        if not isinstance(op, ops.For) or op.order is not Order.SEQUENTIAL or op.counter in self._waiting:
            return None
        if any(isinstance(x, ops.For) and x.order is not Order.SEQUENTIAL for x in impure_ops([op])):
            return None
        if not (guards := self.changing_guards(op)):
            return None
        size = traverse.count_ops(op)
        if not (guards := guards[: self._room // size]):
            remark("budget", "A loop keeps a test of its counter, since it is too long to be split in two.", op.loc)
            return None
        self._room -= size * len(guards)
        self._waiting.update(outer.counter for outer, _ in self.around if isinstance(outer, ops.For))
        return self._split(op, [self._first_to_hold(guard, op.counter) for guard in guards])

    def changing_guards(self, loop: ops.For) -> list[Affine]:
        """Guards that fail early in the loop and hold from then on: those of branches, or else those of lanes."""
        varying = defined_in(loop) - {loop.counter}
        flat = list(_outside_inner_loops(loop.body))
        branches = [op for op in flat if isinstance(op, ops.If)]
        if traverse.count_ops(loop) > _LONG_LOOP:
            branches = [op for op in branches if any(map(space, traverse.walk(op)))]
        found = self.changing(loop, (x for op in branches for x in self._branch_guards(op, varying)))
        # Masks cost too little for a second copy of a short loop, or of one whose time goes into inner loops.
        if found or any(isinstance(op, ops.For | ops.While) for op in flat) or self.facts.proves(2 - loop.trips):
            return found
        has_dot = any(isinstance(op, ops.Dot) for op in flat)
        return self.changing(loop, (x for op in flat for x in self._lane_guards(op, has_dot)))

    def changing(self, loop: ops.For, guards: Iterable[Affine]) -> list[Affine]:
        """Those of `guards` that change once in the loop, each negated if it holds first."""
        varying, counter = defined_in(loop) - {loop.counter}, Affine.of(loop.counter)

        def is_small(expression: Affine) -> bool:
            return max(expression.largest_number, *map(abs, self.facts.range(expression))) < _LARGEST

        steady = (x for x in guards if x.coefficient(loop.counter) and x.is_scalar and varying.isdisjoint(x.values))
        rising = dict.fromkeys(tightened(x if x.coefficient(loop.counter) > 0 else -x - 1) for x in steady)
        small = (x for x in rising if is_small(x) and is_small(x - counter * x.coefficient(loop.counter)))
        undecided = (x for x in small if not self.facts.proves(x) and not self.facts.refutes(x))
        return list(itertools.islice(undecided, _CUTS))

    def _branch_guards(self, branch: ops.If, varying: set[Value]) -> Iterator[Affine]:
        tests = list(self._tests(branch.condition, _DEPTH))
        gaps = [self.facts.difference(self.facts.definitions.get(test)) for test in tests]
        # Singling out one iteration gains nothing if the branch stays in the others.
        is_decidable = all(
            varying.isdisjoint([test] if gap is None else gap.values) for test, gap in zip(tests, gaps, strict=True)
        )
        for test, gap in zip(tests, gaps, strict=True):
            op = self.facts.definitions.get(test)
            if gap is not None and isinstance(op, ops.Elementwise):
                yield from (gap,) if op.function in ("lt", "le") else (gap, -gap) if is_decidable else ()

    def _tests(self, condition: Value, depth: int) -> Iterator[Value]:
        op = self.facts.definitions.get(condition)
        if depth and isinstance(op, ops.Elementwise) and op.function in ("and", "or", "not"):
            for operand in op.operands:
                yield from self._tests(operand, depth - 1)
        else:
            yield condition

    def _lane_guards(self, op: Op, has_dot: bool) -> Iterator[Affine]:
        if isinstance(op, ops.Elementwise) and op.function == "select" and op.result.shape:
            guards = self.facts.implied(op.operands[0])
            # An equation, as in `iota == counter`, holds in all lanes on no trip.
            yield from (in_worst_lane(x, op.result.shape) for x in guards if not (x.lanes and -x in guards))
        elif isinstance(op, ops.Access):
            for guard in op.window.guards:
                if not (isinstance(op, ops.Load) and self._is_cheap(guard, op, has_dot)):
                    yield in_worst_lane(guard, op.window.shape)

    def _is_cheap(self, guard: Affine, load: ops.Load, has_dot: bool) -> bool:
        """Whether it guards a scalar, or a buffer's edge from an offset that is data.

        Where reads out of bounds give zero, nearly every load has such guards, and cuts would multiply each loop.
        A dot repays them, as it reads only an unguarded operand in place.
        """
        if not load.result.shape:
            return True
        offsets = {value for position in load.window.index for value in position.values}
        is_data = any(value in self.facts.definitions for value in guard.values)  # A counter has no definition.
        return not has_dot and is_data and offsets.issuperset(guard.values)

    def _first_to_hold(self, guard: Affine, counter: Value) -> Affine:
        step = guard.coefficient(counter)
        needed = Affine.of(counter) * step - guard + step - 1
        # The bias makes the dividend positive, so that the division rounds down.
        bias = 0 if step == 1 else max(0, -(self.facts.range(needed)[0] // step))
        return needed if step == 1 else Affine.of(self.apply("div", self.index(needed + bias * step), step)) - bias

    def _split(self, loop: ops.For, found: Sequence[Affine]) -> Op:
        cuts = sorted(found, key=lambda cut: sum(self.facts.proves(cut - other - 1) for other in found))
        lower, values = loop.lower, loop.inits
        for cut in cuts:
            upper = Affine.of(self.apply("min", self.index(cut), self.index(loop.upper)))
            results, body = like(values), traverse.clone(loop.body)
            self.emit(replace(loop, results=results, lower=lower, upper=upper, inits=values, body=body))
            lower, values = Affine.of(self.apply("max", self.index(cut), self.index(lower))), results
        return replace(loop, lower=lower, inits=values)


def _outside_inner_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        if isinstance(op, ops.If):
            yield from _outside_inner_loops(op.then)
            yield from _outside_inner_loops(op.otherwise)
