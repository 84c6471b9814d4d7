"""Choosing the loops that run in parallel, and nesting them so that a backend can launch each nest at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from tilax import errors
from tilax.analysis.dependence import dependence
from tilax.analysis.effects import effects
from tilax.analysis.facts import Facts
from tilax.analysis.points import Points
from tilax.ir import Block, Buffer, Kernel, Op, Order, Value, ops, traverse
from tilax.passes.rewriter import is_repeatable

_ENOUGH_PROGRAMS = 256  # With this many, a loop in the kernel's body stays there.


def find_parallel_loops(kernel: Kernel, *, trust_declarations: bool = False) -> Kernel:
    """Mark loops whose iterations are proven not to meet, and move them outside sequential ones where that is proven.

    With `trust_declarations`, a declared loop is parallel unless a conflict is proven or its steps may meet in
    scratch, and none stays declared.
    A parallel loop within another is the only op of its body, and has bounds that do not depend on it.
    """
    facts = Facts.throughout(kernel.body)
    outermost = _Place(cache(lambda: Points(facts.definitions)))
    scratch = traverse.scratch(kernel.body)
    return replace(kernel, body=_Finder(facts, scratch, trust_declarations).visit(kernel.body, outermost))


def _warn_of_conflict(loop: ops.For, access: ops.Access) -> None:
    steps, name = loop.upper - loop.lower, access.buffer.name
    if steps.is_constant and steps.constant > 1:  # Otherwise there may be no second step to conflict with.
        _warn(
            loop,
            access,
            f"conflict on {name}",
            f"one step writes a part of {name} that another reads or writes.",
            "give each step memory of its own",
        )


def _warn_of_shared_scratch(loop: ops.For, buffers: set[Buffer]) -> None:
    found = [op for op in traverse.walk(loop) if isinstance(op, ops.Access) and op.buffer in buffers]
    access = next((op for op in found if not isinstance(op, ops.Store)), found[0])
    name = access.buffer.name
    _warn(
        loop,
        access,
        f"may conflict on {name}",
        f"{name} lasts from step to step, and a step may use what an earlier one left in it.",
        "have each step write all that it reads, and await all that it starts",
    )


def _warn(loop: ops.For, access: Op, what: str, cause: str, fix: str) -> None:
    if effects([loop]).synchronises:  # The steps may be taking turns, under a lock.
        return
    axis = "a loop" if loop.grid_axis is None else f"grid axis {loop.grid_axis}"
    errors.warn(
        f"{axis} is declared parallel, but its steps {what}, so they run in order.",
        access.loc,
        cause=cause,
        fix=f'declare the axis "arbitrary", or {fix}.',
    )


@dataclass(frozen=True, slots=True)
class _Place:
    points: Callable[[], Points]
    programs: int = 1  # How many the parallel loops around make, at most.
    repeats: bool = False  # Whether a loop that is not parallel lies around.
    counters: frozenset[Value] = frozenset()  # Those of the parallel loops around.

    def within(self, op: Op, block: Block) -> _Place:
        return replace(self, points=cache(lambda: self.points().enter(op, block)))


class _Finder:
    def __init__(self, facts: Facts, scratch: set[Buffer], trust_declarations: bool) -> None:
        self._facts = facts
        self._scratch = scratch
        self._trust_declarations = trust_declarations

    def visit(self, block: Block, place: _Place) -> Block:
        return replace(block, ops=tuple(self._visit_op(op, place) for op in block.ops))

    def _visit_op(self, op: Op, place: _Place) -> Op:
        if isinstance(op, ops.For):
            op = replace(op, order=self._order(op, place))
            if op.order is Order.PARALLEL:
                return self._nest(op, place)
        inside = replace(place, repeats=place.repeats or not isinstance(op, ops.If))
        visited = traverse.map_blocks(op, lambda block: self.visit(block, inside.within(op, block)))
        if isinstance(visited, ops.For) and visited.order is Order.SEQUENTIAL and not visited.inits:
            inner = self._only_loop(visited)
            if inner is not None and inner.order is Order.PARALLEL:
                body = Block(inner.body.params, (replace(visited, body=replace(visited.body, ops=inner.body.ops)),))
                swapped = replace(inner, body=body, order=Order.SEQUENTIAL)
                if self._order(swapped, place) is Order.PARALLEL:
                    return self._nest(replace(swapped, order=Order.PARALLEL), place)
        return visited

    def _nest(self, loop: ops.For, place: _Place) -> ops.For:
        """Extend a parallel loop with those that nest perfectly in it. All others within it are sequential."""
        trips = self._facts.range(loop.upper - loop.lower)[1]
        counters = place.counters | {loop.counter}
        place = replace(place.within(loop, loop.body), programs=place.programs * trips, counters=counters)
        if (inner := self._only_loop(loop)) is not None:
            order = self._order(inner, place)
            if order is not Order.SEQUENTIAL or any(isinstance(op, ops.For) for op in inner.body.ops[-1:]):
                if order is Order.PARALLEL:
                    nested: Op = self._nest(replace(inner, order=order), place)
                else:
                    nested = self._visit_op(replace(inner, order=order), replace(place, repeats=True))
                if isinstance(nested, ops.For) and nested.order is not Order.SEQUENTIAL:
                    return replace(loop, body=replace(loop.body, ops=(nested,)))
        return replace(loop, body=self._in_order(loop.body))

    def _in_order(self, block: Block) -> Block:
        def demote(op: Op) -> Op:
            if isinstance(op, ops.For) and (op.order is Order.PARALLEL or self._trust_declarations):
                op = replace(op, order=Order.SEQUENTIAL)
            return traverse.map_blocks(op, self._in_order)

        return replace(block, ops=tuple(map(demote, block.ops)))

    def _only_loop(self, outer: ops.For) -> ops.For | None:
        """The loop that ends the body, with the ops before it moved in, if that is harmless and its bounds allow."""
        *before, inner = outer.body.ops or (None,)
        if not isinstance(inner, ops.For) or inner.inits:
            return None
        prefix = [op for op in before if op is not None]
        defined = {outer.counter, *(value for op in prefix for value in traverse.results(op))}
        if not defined.isdisjoint(inner.lower.values + inner.upper.values):
            return None
        if not all(is_repeatable(op) and not isinstance(op, ops.Dot) for op in prefix):
            return None
        early = effects(prefix)
        if early.reads and not early.commutes_with(effects([inner])):
            return None
        if early.asserts and not self._facts.proves(inner.upper - inner.lower - 1):
            return None
        return replace(inner, body=replace(inner.body, ops=(*prefix, *inner.body.ops)))

    def _order(self, loop: ops.For, place: _Place) -> Order:
        declared = loop.order is Order.DECLARED
        undecided = Order.DECLARED if declared and not self._trust_declarations else Order.SEQUENTIAL
        if not place.counters.isdisjoint(loop.lower.values + loop.upper.values):  # A nest is launched as one box.
            return undecided
        if loop.order is Order.PARALLEL or loop.inits:
            return undecided if loop.inits else Order.PARALLEL
        inner_ops = list(traverse.walk(loop))
        if any(isinstance(op, ops.TEAMWORK) for op in inner_ops):
            return Order.SEQUENTIAL
        if loop.grid_axis is None and not declared:
            shared = effects([loop]).writes - {op.buffer for op in inner_ops if isinstance(op, ops.Allocate)}
            if place.repeats or place.programs >= _ENOUGH_PROGRAMS or shared & self._scratch:
                return Order.SEQUENTIAL
        found = dependence(loop, self._facts, place.points)
        if declared and self._trust_declarations:
            # A declaration does not vouch for scratch that outlives the loop.
            if shared := found.doubts & self._scratch:
                _warn_of_shared_scratch(loop, shared)
            elif found.conflict is not None:
                _warn_of_conflict(loop, found.conflict)
            return Order.SEQUENTIAL if shared or found.conflict else Order.PARALLEL
        ordered = any(isinstance(op, ops.Print) or (isinstance(op, ops.Load) and op.volatile) for op in inner_ops)
        return undecided if found.doubts or ordered else Order.PARALLEL
