"""Automatic parallelisation with loop interchange: independent loops become one perfect nest, which is one launch.

    for %k                                  parallel for %i
      for %i                        =>        for %k
        store @out[%i], ...                     store @out[%i], ...

Sound where dependence analysis proves that no iteration touches what another writes, and none prints or makes a
volatile load. With `trust_declarations`, a declared loop is also parallel unless a conflict is proven or its steps may
meet in scratch, and no loop stays declared. Each loop that stays in order leaves a remark that says why.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tilax import errors
from tilax.analysis.dependence import Dependence, dependence
from tilax.analysis.effects import accesses, effects, facts_of, impure_ops, is_parallel
from tilax.analysis.points import Points
from tilax.analysis.rematerialise import is_cheap
from tilax.ir import Block, Buffer, Kernel, Op, Order, Value, ops, traverse
from tilax.ir.remarks import remark, wants_remarks
from tilax.ir.rewrite import update

_ENOUGH_PROGRAMS = 256  # With this many, a loop in the kernel's body stays there.


def find_parallel_loops(kernel: Kernel, *, trust_declarations: bool = False) -> Kernel:
    """A parallel loop within another is the only op of its body, and has bounds that do not depend on it."""
    outermost = _Place(cache(lambda: Points(facts_of(kernel.body).definitions)))
    return update(kernel, body=_Finder(kernel.body, trust_declarations).visit(kernel.body, outermost))


class _Place(NamedTuple):
    points: Callable[[], Points]
    programs: int = 1  # How many the parallel loops around make, at most.
    repeats: bool = False  # Whether a loop that is not parallel lies around.
    counters: frozenset[Value] = frozenset()  # Those of the parallel loops around.

    def within(self, op: Op, block: Block) -> _Place:
        return self._replace(points=cache(lambda: self.points().enter(op, block)))


class _Finder:
    def __init__(self, body: Block, trust_declarations: bool) -> None:
        self._facts = cache(lambda: facts_of(body))
        self._scratch = traverse.scratch(body)
        self._trust_declarations = trust_declarations

    def visit(self, block: Block, place: _Place) -> Block:
        return update(block, ops=tuple(self._visit_op(op, place) if traverse.blocks(op) else op for op in block.ops))

    def _visit_op(self, op: Op, place: _Place) -> Op:
        if isinstance(op, ops.For):
            op = update(op, order=self._order(op, place))
            if is_parallel(op):
                return self._nest(op, place)
        inside = place._replace(repeats=place.repeats or not isinstance(op, ops.If))
        visited = traverse.map_blocks(op, lambda block: self.visit(block, inside.within(op, block)))
        if isinstance(visited, ops.For) and visited.order is Order.SEQUENTIAL and not visited.inits:
            inner = self._only_loop(visited)
            if inner is not None and is_parallel(inner):
                body = Block(inner.body.params, (replace(visited, body=replace(visited.body, ops=inner.body.ops)),))
                swapped = replace(inner, body=body, order=Order.SEQUENTIAL)
                if self._order(swapped, place) is Order.PARALLEL:
                    return self._nest(replace(swapped, order=Order.PARALLEL), place)
        return visited

    def _nest(self, loop: ops.For, place: _Place) -> ops.For:
        """Extend a parallel loop with those that nest perfectly in it. All others within it are sequential."""
        programs, counters = place.programs * self._facts().range(loop.trips)[1], place.counters | {loop.counter}
        place = place.within(loop, loop.body)._replace(programs=programs, counters=counters)
        if (inner := self._only_loop(loop)) is not None:
            nested: Op = (inner := update(inner, order=self._order(inner, place)))
            if is_parallel(inner):
                nested = self._nest(inner, place)
            elif inner.order is Order.DECLARED or any(isinstance(op, ops.For) for op in inner.body.ops[-1:]):
                nested = self._visit_op(inner, place._replace(repeats=True))
            if isinstance(nested, ops.For) and nested.order is not Order.SEQUENTIAL:
                return update(loop, body=update(loop.body, ops=(nested,)))
        return update(loop, body=self._in_order(loop.body, _Place(place.points)))

    def _in_order(self, block: Block, place: _Place) -> Block:
        def demote(op: Op) -> Op:
            if isinstance(op, ops.For):
                in_order = update(op, order=Order.SEQUENTIAL)
                if wants_remarks() and op.grid_axis is not None and self._order(in_order, place) is Order.PARALLEL:
                    _stays_in_order(op, "Its steps are independent, but share a program with other work around them.")
                op = in_order if is_parallel(op) or self._trust_declarations else op
            return traverse.map_blocks(op, lambda inner: self._in_order(inner, place.within(op, inner)))

        return update(block, ops=tuple(map(demote, block.ops)))

    def _only_loop(self, outer: ops.For) -> ops.For | None:
        """The loop that ends the body, with the ops before it moved in, if that is harmless and its bounds allow."""
        if not outer.body.ops:
            return None
        *prefix, inner = outer.body.ops
        if not isinstance(inner, ops.For) or inner.inits or not all(map(is_cheap, prefix)):
            return None
        defined = {outer.counter, *(value for op in prefix for value in traverse.results(op))}
        if not defined.isdisjoint(traverse.deciding(inner)):
            return None
        early = effects(prefix)
        if early.reads and not early.commutes_with(effects([inner])):
            return None
        if early.asserts and not self._facts().proves(inner.trips - 1):
            return None
        return update(inner, body=update(inner.body, ops=(*prefix, *inner.body.ops)))

    def _order(self, loop: ops.For, place: _Place) -> Order:
        declared = loop.order is Order.DECLARED
        undecided = Order.DECLARED if declared and not self._trust_declarations else Order.SEQUENTIAL
        if loop.inits or not place.counters.isdisjoint(traverse.deciding(loop)):  # A nest is one box.
            return undecided
        if is_parallel(loop):
            return Order.PARALLEL
        if teamwork := next((op for op in impure_ops([loop]) if isinstance(op, ops.TEAMWORK)), None):
            _stays_in_order(loop, "Its steps signal, wait for or copy to other cores.", teamwork)
            return Order.SEQUENTIAL
        if loop.grid_axis is None and not declared:
            if place.repeats or place.programs >= _ENOUGH_PROGRAMS:
                return Order.SEQUENTIAL
            if (effects([loop]).writes - traverse.scratch(loop)) & self._scratch:
                return Order.SEQUENTIAL
        is_trusted = declared and self._trust_declarations
        found = dependence(loop, self._facts(), place.points, in_full=is_trusted or wants_remarks())
        if is_trusted:
            shared = found.doubts & self._scratch  # A declaration does not vouch for scratch that outlives the loop.
            if not (shared or found.conflict):
                return Order.PARALLEL
            _warn(loop, shared, found.conflict)
        if (obstacle := self._obstacle(loop, found)) is None:
            return Order.PARALLEL
        _stays_in_order(loop, *obstacle)
        return undecided

    def _obstacle(self, loop: ops.For, found: Dependence) -> tuple[str, Op] | None:
        """What keeps the steps in order, and the op to blame."""
        if found.conflict and found.conflict.buffer not in self._scratch:
            name = found.conflict.buffer.name
            return f"One step writes a part of {name} that another reads or writes.", found.conflict
        for buffer, group in accesses([loop]).items():
            if buffer in found.doubts:
                write = next(op for op in reversed(group) if not isinstance(op, ops.Load))
                if buffer in self._scratch:
                    return f"{buffer.name} may carry values from one step to the next.", write
                fix = 'If they do, declare the axis "parallel" in dimension_semantics.'
                return f"Its steps could not be proven to use separate parts of {buffer.name}. {fix}", write
        for op in impure_ops([loop]):
            if isinstance(op, ops.Print):
                return "Its steps print, and the lines keep their order.", op
            if isinstance(op, ops.Load) and op.volatile:
                return f"Its steps make a volatile load of {op.buffer.name}.", op
        return None


def _stays_in_order(loop: ops.For, reason: str, culprit: Op | None = None) -> None:
    remark("missed", reason, culprit.loc if culprit else None, counter=loop.counter)


def _warn(loop: ops.For, shared: set[Buffer], conflict: ops.Access | None) -> None:
    """Say that a declared loop runs in order, for `shared` scratch or else for a `conflict`."""
    if effects([loop]).synchronises:  # The steps may be taking turns, under a lock.
        return
    if shared:
        found = [op for op in impure_ops([loop]) if isinstance(op, ops.Access) and op.buffer in shared]
        access = next((op for op in found if not isinstance(op, ops.Store)), found[0])
        what = f"may conflict on {access.buffer.name}"
        cause = f"{access.buffer.name} lasts from step to step, and a step may use what an earlier one left in it."
        fix = "have each step write all that it reads, and await all that it starts"
    elif conflict and loop.trips.is_constant and loop.trips.constant > 1:  # Otherwise there may be no second step.
        access, what = conflict, f"conflict on {conflict.buffer.name}"
        cause = f"one step writes a part of {access.buffer.name} that another reads or writes."
        fix = "give each step memory of its own"
    else:
        return
    axis = "a loop" if loop.grid_axis is None else f"grid axis {loop.grid_axis}"
    summary = f"{axis} is declared parallel, but its steps {what}, so they run in order."
    errors.warn(summary, access.loc, cause=cause, fix=f'declare the axis "arbitrary", or {fix}.')
