"""Turning a loop that walks the contracted axis of a dot into one long dot, which a backend cuts to suit its cache."""

from __future__ import annotations

from dataclasses import replace

from tilax.ir import Affine, Block, Kernel, Lane, Op, Shape, Value, ops, traverse
from tilax.passes.rewriter import Rewriter


def join_dot_steps(kernel: Kernel) -> Kernel:
    """Sound when a trip only adds a dot to the carried tile, and its operands are the next stretch of one long axis:
    the counter and the contracted lane appear only as `lane + counter * depth`. Sums may be reordered.
    """
    return _Joiner().run(kernel)


class _NotOneAxis(Exception):
    pass


class _Joiner(Rewriter):
    def rewrite(self, op: Op) -> None:
        match op:
            case ops.For(body=Block(ops=(*steps, ops.Dot() as dot)) as body) if body.yields == (dot.result,):
                trips = op.upper - op.lower
                if dot.acc is op.carried[0] and trips.is_constant and trips.constant > 0 and dot.lhs.shape[-1] > 1:
                    try:
                        self._join(op, steps, dot, trips.constant)
                        return
                    except _NotOneAxis:
                        pass
        self.emit(op)

    def _join(self, loop: ops.For, steps: list[Op], dot: ops.Dot, trips: int) -> None:
        if not all(isinstance(step, (*ops.PURE, ops.Load)) and not getattr(step, "volatile", False) for step in steps):
            raise _NotOneAxis
        rank = len(dot.result.shape)
        long = _Lengthener(loop, dot.lhs.shape[-1], trips)
        lhs, rhs = long.value(dot.lhs, rank - 1), long.value(dot.rhs, rank - 2)
        for op in (*long.ops, replace(dot, result=loop.results[0], lhs=lhs, rhs=rhs, acc=loop.inits[0])):
            self.emit(op)
        self.changed = True


class _Lengthener:
    """Rebuilds values of a loop's body with all trips side by side along one axis."""

    _LONGEST_CHAIN = 100

    def __init__(self, loop: ops.For, depth: int, trips: int) -> None:
        self.ops: list[Op] = []
        self._loop, self._depth, self._trips = loop, depth, trips
        self._definitions = traverse.definitions(loop.body)
        self._done: dict[tuple[Value, int | None], Value] = {}
        if len(self._definitions) > self._LONGEST_CHAIN:
            raise _NotOneAxis

    def value(self, value: Value, axis: int | None) -> Value:
        """With no `axis`, or one that stretches, the value must be the same on every trip."""
        if axis is not None and (not value.shape or value.shape[axis] == 1):
            axis = None
        if value not in self._definitions:
            if axis is not None or value in self._loop.body.params:
                raise _NotOneAxis
            return value
        if (value, axis) not in self._done:
            result = self._done[value, axis] = Value(self._shape(value.shape, axis), value.dtype)
            self.ops.append(traverse.with_results(self._op(self._definitions[value], axis), (result,)))
        return self._done[value, axis]

    def _shape(self, shape: Shape, axis: int | None) -> Shape:
        return tuple(size * self._trips if n == axis else size for n, size in enumerate(shape))

    def _op(self, op: Op, axis: int | None) -> Op:
        match op:
            case ops.Constant() | ops.Elementwise():
                return traverse.map_operands(op, lambda operand: self.value(operand, axis))
            case ops.Index():
                return replace(op, expression=self._expression(op.expression, axis))
            case ops.Load():
                window = op.window.map_expressions(lambda expression: self._expression(expression, axis))
                mask, other = (x and self.value(x, axis) for x in (window.mask, op.other))
                return replace(
                    op, window=replace(window, shape=self._shape(window.shape, axis), mask=mask), other=other
                )
            case ops.Reindex(window=window) if window.is_total and not any(e.values for e in window.index):
                moved = [n for n, e in enumerate(window.index) if axis in e.lanes]
                whole_axis = (Affine.of(Lane(axis or 0)), self._depth)
                if [(window.index[n], op.source.shape[n]) for n in moved] in ([], [whole_axis]):
                    source = self.value(op.source, moved[0] if moved else None)
                    return replace(op, source=source, window=replace(window, shape=self._shape(window.shape, axis)))
        raise _NotOneAxis

    def _expression(self, expression: Affine, axis: int | None) -> Affine:
        counter = self._loop.counter
        step = 0 if axis is None else expression.coefficient(Lane(axis)) * self._depth
        if expression.coefficient(counter) != step:
            raise _NotOneAxis
        return expression.substitute(
            lambda atom: (
                atom if isinstance(atom, Lane) else self._loop.lower if atom is counter else self.value(atom, axis)
            )
        )
