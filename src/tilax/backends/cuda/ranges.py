"""Bounds on the integers of a launch, which decide where 32 bits are enough."""

from collections.abc import Mapping
from typing import TypeAlias

from tilax.ir import Affine, Block, DType, Lane, Op, Shape, Value, dtypes, ops, traverse

Span: TypeAlias = tuple[int, int]  # The least and the greatest value.


def fits(span: Span, dtype: DType) -> bool:
    lowest, highest = dtypes.limits(dtype)
    return lowest <= span[0] and span[1] <= highest


class Ranges:
    """The bounds hold in every lane but those of the padding."""

    def __init__(self, block: Block, known: Mapping[Value, Span]) -> None:
        self._spans = dict(known)
        for op in traverse.walk(block):
            self.learn(op)

    def of(self, value: Value) -> Span:
        return self._spans.get(value) or dtypes.limits(value.dtype)

    def span(self, expression: Affine, shape: Shape = ()) -> Span:
        low = high = expression.constant
        for atom, n in expression.terms:
            ends = [n * end for end in ((0, shape[atom.axis] - 1) if isinstance(atom, Lane) else self.of(atom))]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def learn(self, op: Op) -> None:
        span = None
        if isinstance(op, ops.For):
            low = self.span(op.lower)[0]
            value, span = op.counter, (low, max(low, self.span(op.upper)[1] - 1))
        elif isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Reindex):
            value = op.result
            span = self._compute(op) if dtypes.is_integer(value.dtype) else None
        if span and fits(span, value.dtype):
            self._spans[value] = span

    def _compute(self, op: Op) -> Span | None:
        match op:
            case ops.Constant():
                return int(op.value), int(op.value)
            case ops.Index():
                return self.span(op.expression, op.result.shape)
            case ops.Reindex() if op.window.is_total:
                return self.of(op.source)
            case ops.Elementwise() if not dtypes.is_float(op.operands[-1].dtype):
                return _apply(op.function, *map(self.of, op.operands[-2:]))
        return None


def _apply(function: str, x: Span, y: Span = (0, 0)) -> Span | None:
    match function:
        case "convert":
            return x
        case "add":
            return x[0] + y[0], x[1] + y[1]
        case "sub":
            return x[0] - y[1], x[1] - y[0]
        case "mul":
            products = [i * j for i in x for j in y]
            return min(products), max(products)
        case "min":
            return min(x[0], y[0]), min(x[1], y[1])
        case "max":
            return max(x[0], y[0]), max(x[1], y[1])
        case "select":
            return min(x[0], y[0]), max(x[1], y[1])
        case "div" if y[0] > 0:
            return -(max(0, -x[0]) // y[0]), max(0, x[1]) // y[0]
        case "rem" if y[0] > 0:
            return max(min(0, x[0]), 1 - y[1]), min(max(0, x[1]), y[1] - 1)
        case "and" if x[0] >= 0 or y[0] >= 0:
            return 0, min(high for low, high in (x, y) if low >= 0)
    return None
