"""The rules of `checker.undefined`, as IR on tiles of booleans. A value that is surely defined has no marks."""

import functools
from collections.abc import Iterable

from tilax.analysis.windows import window_values
from tilax.ir import Builder, Op, Value, Window, dtypes, ops, traverse


class Marks:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._known: dict[Value, Value] = {}  # Each stretches to its value's shape.

    def get(self, value: Value | None) -> Value | None:
        return self._known.get(value) if value else None

    def set(self, value: Value, marks: Value | None) -> None:
        if marks is not None:
            self._known[value] = marks

    def least(self, value: Value | None) -> Value:
        return self.get(value) or self.b.constant(False, dtypes.BOOL)

    def whole(self, value: Value) -> Value:
        return self.b.broadcast(self.least(value), value.shape)

    def either(self, marks: Iterable[Value | None]) -> Value | None:
        present = [each for each in marks if each is not None]
        return functools.reduce(functools.partial(self.b.apply, "or"), present) if present else None

    def of_window(self, window: Window) -> Value | None:
        return self.either(map(self.get, window_values(window)))

    def follow(self, op: Op) -> None:
        """Mark the result of a pure op."""
        if not self._known.keys().isdisjoint(traverse.operands(op)):
            self.set(traverse.results(op)[0], self._of_result(op))

    def _of_result(self, op: Op) -> Value | None:
        b = self.b
        match op:
            case ops.Elementwise(function="select", operands=(condition, x, y)):
                return self.either([self.get(condition), b.select(condition, self.least(x), self.least(y))])
            case ops.Elementwise(function="and" | "or", operands=(x, y)) if x.dtype == dtypes.BOOL:
                x_yields, y_yields = (z if op.function == "and" else b.apply("not", z) for z in (x, y))
                through_x = b.apply("and", self.least(x), b.apply("or", y_yields, self.least(y)))
                return b.apply("or", through_x, b.apply("and", self.least(y), x_yields))
            case ops.Reindex():
                moved = b.reindex(self.whole(op.source), op.window, self.get(op.other))
                return self.either([moved, self.of_window(op.window)])
            case ops.Reshape():
                return b.reshape(self.whole(op.source), op.result.shape)
            case ops.Concatenate():
                return b.concatenate(list(map(self.whole, op.operands)), op.axis)
            case ops.Reduce() | ops.Cumulative() if not self.least(op.source).shape:
                return self.get(op.source)
            case ops.Reduce():
                return b.reduce("or", self.least(op.source), op.axes)
            case ops.Cumulative():
                counted = b.convert(self.whole(op.source), dtypes.INT32)
                return b.convert(b.cumulative("max", counted, op.axis, op.reverse), dtypes.BOOL)
            case ops.Dot():
                last = len(op.lhs.shape) - 1
                sides = [(self.get(op.lhs), last), (self.get(op.rhs), last - 1)]
                lines = [b.reduce("or", x, [axis]) if x and x.shape else x for x, axis in sides]
                return self.either([*lines, self.get(op.acc)])
        return self.either(map(self.get, traverse.operands(op)))
