"""Finds the lanes of each tile that can reach an effect. In an edge block, the others need not be computed."""

from collections.abc import Iterable
from typing import TypeAlias

from tilax.ir import Affine, Block, Lane, Op, Value, ops, traverse

# A pair (axis, limit) says that the lanes from `limit` on are dead. A limit is an expression of scalars.
Limits: TypeAlias = frozenset[tuple[int, Affine]]


def upper_limits(guards: Iterable[Affine]) -> Limits:
    """The guards that cut off the end of one axis."""
    cuts = [(axis, guard) for guard in guards for axis, n in guard.lanes.items() if n == -1 and len(guard.lanes) == 1]
    return frozenset((axis, g.without_lanes() + 1) for axis, g in cuts if g.without_lanes().is_scalar)


class Demand:
    def __init__(self, body: Block) -> None:
        self._limits: dict[Value, Limits] = {}  # A tile that is absent is not needed at all, as far as is known.
        self._order: dict[Value, int] = {}
        for n, op in enumerate(traverse.walk(body)):
            defined = traverse.results(op) + tuple(param for block in traverse.blocks(op) for param in block.params)
            self._order.update(dict.fromkeys(defined, n))
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(body)

    def limit(self, value: Value, axis: int) -> Affine | None:
        """A limit on an axis of `value`, if there is one that is known by the time `value` is computed."""
        limits = [limit for cut, limit in self._before(self._limits.get(value, frozenset()), value) if cut == axis]
        return min(limits, key=lambda limit: (limit.constant, [x.serial for x in limit.values]), default=None)

    def _before(self, limits: Limits, value: Value) -> Limits:
        return frozenset(cut for cut in limits if all(self._order[x] < self._order[value] for x in cut[1].values))

    def _need(self, value: Value | None, limits: Limits | None) -> None:
        if value is None or not value.shape or limits is None:
            return
        limits = frozenset(cut for cut in limits if value.shape[cut[0]] > 1) & self._limits.get(value, limits)
        if limits != self._limits.get(value):
            self._limits[value], self._changed = limits, True

    def _block(self, block: Block) -> None:
        for op in reversed(block.ops):
            if isinstance(op, ops.For | ops.While):
                yields = op.body.yields[len(op.body.yields) - len(op.results) :]
                for result, param, init, value in zip(op.results, op.carried, op.inits, yields, strict=True):
                    for limits in (self._limits.get(result), self._limits.get(param)):
                        # A limit that changes within the loop says nothing about the trip before.
                        invariant = None if limits is None else self._before(limits, result)
                        self._need(value, invariant)
                        self._need(init, invariant)
            elif isinstance(op, ops.If):
                for branch in traverse.blocks(op):
                    for result, value in zip(op.results, branch.yields, strict=True):
                        self._need(value, self._limits.get(result))
            else:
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
            case ops.Elementwise():
                narrowed = [(operand, limits) for operand in op.operands]
            case ops.Reduce():
                narrowed = [(op.source, limits)]
            case ops.Dot():
                last = len(op.result.shape) - 1
                narrowed = [(op.acc, limits)] if op.acc else []
                narrowed += [
                    (x, frozenset(c for c in limits if c[0] != k)) for x, k in ((op.lhs, last), (op.rhs, last - 1))
                ]
            case ops.Reindex():
                axes = {Affine.of(Lane(axis)): limit for axis, limit in limits}
                narrowed = [(op.source, frozenset((n, axes[e]) for n, e in enumerate(op.window.index) if e in axes))]
        whole = traverse.operands(op)
        for value, cuts in narrowed:
            whole.remove(value)
            self._need(value, cuts)
        for value in whole:
            self._need(value, frozenset())
