"""Demanded-elements analysis: the lanes of each tile that can reach an effect. The others need not be computed.

    %s = dot %q, %k
    store @out[l0, l1] if %n - 1 - l0 >= 0, %s      =>      the rows of %s and %q from %n on are dead

A lane is dead only if it is dead for every use, on every trip of the loops around it. A dot may leave anything in such
a lane, so tiles that serve as indices, masks or checks are needed whole. A limit counts only if its scalars are known
before the tile is computed.
"""

from collections.abc import Iterable
from typing import TypeAlias

from tilax.analysis.effects import facts_of
from tilax.ir import Affine, Block, Lane, Op, Value, ops, traverse

# A pair (axis, limit) says that the lanes from `limit` on are dead. A limit may depend on the lanes of earlier axes.
Limits: TypeAlias = frozenset[tuple[int, Affine]]


def upper_limits(guards: Iterable[Affine]) -> Limits:
    """The guards that cut off the end of an axis."""
    cuts = [(max(guard.lanes), guard) for guard in guards if guard.lanes and guard.without_lanes().is_scalar]
    return frozenset((axis, guard + Lane(axis) + 1) for axis, guard in cuts if guard.lanes[axis] == -1)


def _straight(limits: Limits) -> Limits:
    return frozenset(cut for cut in limits if not cut[1].lanes)


class Demand:
    def __init__(self, body: Block) -> None:
        self._body = body
        self._limits: dict[Value, Limits] = {}  # A tile that is absent is not needed at all, as far as is known.
        self._order: dict[Value | Op, int] = {}  # When each op starts, and when each value is known.
        self._changed = True

    def limit(self, value: Value, axis: int, rising_with: int | None = None) -> Affine | None:
        """A limit on an axis of `value`, if there is one that is known by the time `value` is computed.

        It is a scalar, or else grows with the lane `rising_with`, as the edge of a triangle does.
        """
        if not self._order:  # Only dots ask, so a kernel with none costs nothing.
            self._number(self._body)
        while self._changed:
            self._changed = False
            self._block(self._body)
        limits = [limit for cut, limit in self._before(self._limits.get(value, frozenset()), value) if cut == axis]
        slopes = [] if rising_with is None else [(rising_with, True)]
        limits = [limit for limit in limits if [(other, n > 0) for other, n in limit.lanes.items()] == slopes]
        return min(limits, key=lambda limit: (limit.constant, [x.serial for x in limit.values]), default=None)

    def _number(self, block: Block) -> None:
        """The results of a branch or a loop are known only after all that is in its blocks."""
        for param in block.params:
            self._order[param] = len(self._order)
        for op in block.ops:
            self._order[op] = len(self._order)
            for inner in traverse.blocks(op):
                self._number(inner)
            for result in traverse.results(op):
                self._order[result] = len(self._order)

    def _before(self, limits: Limits, point: Value | Op) -> Limits:
        return frozenset(cut for cut in limits if all(self._order[x] < self._order[point] for x in cut[1].values))

    def _need(self, value: Value | None, limits: Limits | None) -> None:
        if value is None or not value.shape or limits is None:
            return
        full = (cut for cut in limits if all(value.shape[axis] > 1 for axis in (cut[0], *cut[1].lanes)))
        limits = frozenset(full) & self._limits.get(value, limits)
        if limits != self._limits.get(value):
            self._limits[value], self._changed = limits, True

    def _block(self, block: Block) -> None:
        for op in reversed(block.ops):
            if isinstance(op, ops.For | ops.While):
                for result, param, init, following in op.carries:
                    for limits in (self._limits.get(result), self._limits.get(param)):
                        # A limit that changes within the loop says nothing about the trip before.
                        invariant = None if limits is None else self._before(limits, op)
                        self._need(following, invariant)
                        self._need(init, invariant)
            elif isinstance(op, ops.If):
                for branch in traverse.blocks(op):
                    for result, value in zip(op.results, branch.yields, strict=True):
                        self._need(value, self._limits.get(result))
            elif any(value.shape for value in traverse.operands(op)):
                self._op(op)
            for inner in traverse.blocks(op):
                self._block(inner)

    def _op(self, op: Op) -> None:
        results = traverse.results(op)
        limits = self._limits.get(results[0]) if results and results[0].shape else frozenset()
        if limits is None and isinstance(op, ops.PURE):
            return
        limits, narrowed = limits or frozenset(), []
        match op:
            case ops.Store():
                narrowed = [(op.value, upper_limits(op.window.guards))]
            case ops.Elementwise(function="select", operands=(condition, if_true, if_false)) if condition.shape:
                narrowed = [(condition, limits)]
                for value, truth in ((if_true, True), (if_false, False)):
                    narrowed.append((value, limits | upper_limits(facts_of(self._body).implied(condition, truth))))
            case ops.Elementwise():
                narrowed = [(operand, limits) for operand in op.operands]
            case ops.Reduce():
                narrowed = [(op.source, limits)]
            case ops.Dot():
                last = len(op.result.shape) - 1
                narrowed = [(op.acc, limits)] if op.acc else []
                narrowed += [
                    (x, frozenset(c for c in _straight(limits) if c[0] != k))
                    for x, k in ((op.lhs, last), (op.rhs, last - 1))
                ]
            case ops.Reindex():
                axes = {Affine.of(Lane(axis)): limit for axis, limit in _straight(limits)}
                narrowed = [(op.source, frozenset((n, axes[e]) for n, e in enumerate(op.window.index) if e in axes))]
        whole = traverse.operands(op)
        for value, cuts in narrowed:
            whole.remove(value)
            self._need(value, cuts)
        for value in whole:
            self._need(value, frozenset())
