"""The scalar code that follows a vector's values from the first lane of a run, and finds where the run must end."""

import functools
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilax.backends.cpu.statements import LoopNest
from tilax.backends.cpu.strides import COMPARISONS, Strides, is_vector
from tilax.ir import Affine, Atom, Builder, Indexable, Lane, Value, Window, dtypes, lane, ops, traverse

Reach: TypeAlias = frozenset[Value]  # The least of these uint64s, or any distance if there are none.


@dataclass(frozen=True)
class Line:
    """Up to `reach` lanes after the first, a value is `start + stride * distance`, wrapped to its type."""

    start: Value
    stride: int = 0
    reach: Reach = frozenset()


class Lines(Builder):
    def __init__(self, nest: LoopNest, strides: Strides) -> None:
        super().__init__(nest.loc)
        self.strides = strides
        self.first = Value((), dtypes.INDEX)
        self.is_guess = False  # Whether runs may be single lanes for a long stretch.
        self._axis = len(nest.shape) - 1
        self.distance = lane(self._axis) - self.first
        self._none, self._all = (self.constant(n, dtypes.UINT64) for n in (0, nest.shape[-1]))
        self._taken: Reach = frozenset()
        self._lines: dict[Value, Line] = {}
        self._unwrapped: dict[Value, Line] = {}
        self._definitions = {value: op for op in nest.ops for value in traverse.results(op)}

    def take(self, line: Line) -> Line:
        """Rely on `line` throughout the run."""
        self._taken |= line.reach
        return line

    def end(self) -> Value:
        return self.index(Affine.of(self._least(self._taken | {self._all})) + self.first + 1)

    def linear(self, expression: Affine) -> Affine:
        """`expression` within the run, without the vectors that have lines."""

        def in_run(atom: Atom) -> Indexable:
            if isinstance(atom, Lane) or not is_vector(atom) or self.strides.of(atom) is None:
                return atom
            line = self.take(self._exact(atom))
            return self.distance * line.stride + line.start

        return expression.substitute(in_run)

    def of(self, value: Value) -> Line:
        if not is_vector(value):
            return Line(value)
        if value not in self._lines:
            op, stride = self._definitions[value], self.strides.of(value)
            assert stride is not None
            if isinstance(op, ops.Elementwise):
                self._lines[value] = self._function(op, stride)
            elif isinstance(op, ops.Index):
                start, reach = self._sum(op.expression)
                self._lines[value] = Line(self.index(start, (), value.dtype), stride, reach)
            else:
                assert isinstance(op, ops.Load)
                self._lines[value] = self._load(op)
        return self._lines[value]

    def of_check(self, check: ops.Assert) -> Line:
        """While its condition holds, it does not matter in which lanes it applies."""
        holds, applies = self.of(check.condition), self._least(self.of(check.where).reach) if check.where else None
        return replace(holds, reach=holds.reach | {self.select(holds.start, self._all, applies)}) if applies else holds

    def _stride(self, expression: Affine) -> int | None:
        return self.strides.of_sum(expression, self._axis + 1)

    def _exact(self, value: Value) -> Line:
        """The line of `value`, as far as it does not wrap."""
        line, op = self.of(value), self._definitions.get(value)
        if not line.stride or (isinstance(op, ops.Index) and _cannot_wrap(op)):
            return line
        if value not in self._unwrapped:
            lowest, highest = (self.constant(x, value.dtype) for x in dtypes.limits(value.dtype))
            self._unwrapped[value] = replace(line, reach=line.reach | {self._within(line, lowest, highest)})
        return self._unwrapped[value]

    def _sum(self, expression: Affine) -> tuple[Affine, Reach]:
        """An expression in the first lane, and the reach of its atoms."""
        lines = {value: self._exact(value) for value in expression.values}
        starts: dict[Atom, Value] = {Lane(self._axis): self.first, **{x: line.start for x, line in lines.items()}}
        return expression.substitute(lambda atom: starts.get(atom, atom)), _together(*lines.values())

    def _load(self, op: ops.Load) -> Line:
        index, guards = ([self._sum(x) for x in part] for part in (op.window.index, op.window.guards))
        mask, other = (None if x is None else self.of(x) for x in (op.window.mask, op.other))
        reach = _together(*filter(None, (mask, other))).union(*(reach for _, reach in index + guards))
        zero = Line(self.constant(0, dtypes.INDEX))
        for guard, (start, _) in zip(op.window.guards, guards, strict=True):
            reach |= self._less(Line(self.index(start), self._stride(guard) or 0), zero).reach
        window = Window((), tuple(x for x, _ in index), tuple(x for x, _ in guards), mask.start if mask else None)
        return Line(self.load(op.buffer, window, other.start if other else None), 0, reach)

    def _function(self, op: ops.Elementwise, stride: int) -> Line:
        name, lines = op.function, list(map(self.of, op.operands))
        start = self._define(ops.Elementwise, (), op.result.dtype, name, tuple(line.start for line in lines))
        if name == "select":
            return Line(start, stride, self._chosen(lines[0], lines[1], lines[2], stride))
        if name == "and" and self._is_equality(op.operands[1]):
            # A floored division tests `rem != 0`, which changes twice in each period, only for unequal signs.
            second = self.select(lines[0].start, self._least(lines[1].reach), self._all)
            return Line(start, 0, lines[0].reach | {second})
        if not any(line.stride for line in lines) or name in ("add", "sub", "neg", "mul", "shl", "bitcast"):
            return Line(start, stride, _together(*lines))
        a, b = self._exact(op.operands[0]), self._exact(op.operands[-1])
        if name in COMPARISONS:
            orders = {"lt": [(a, b)], "le": [(b, a)]}.get(name, [(a, b), (b, a)])
            return Line(start, 0, _together(*(self._less(x, y) for x, y in orders)))
        if name in ("min", "max"):
            return Line(start, stride, self._chosen(self._less(*((a, b) if name == "min" else (b, a))), a, b, stride))
        if name == "convert":
            return Line(start, stride, a.reach)
        return Line(start, stride, _together(a, b) | {self._same_quotient(op, a, b.start)})

    def _is_equality(self, value: Value) -> bool:
        op = self._definitions.get(value)
        return isinstance(op, ops.Elementwise) and op.function in ("eq", "ne")

    def _less(self, a: Line, b: Line) -> Line:
        """`a < b`, of lines that do not wrap."""
        is_less, gain, reach = self.apply("lt", a.start, b.start), a.stride - b.stride, _together(a, b)
        if gain > 0:
            reach |= {self.select(is_less, self._steps(a.start, Affine.of(b.start) - 1, gain), self._all)}
        elif gain < 0:
            reach |= {self.select(is_less, self._all, self._steps(b.start, a.start, -gain))}
        return Line(is_less, 0, reach)

    def _chosen(self, condition: Line, if_true: Line, if_false: Line, stride: int) -> Reach:
        """An arm that has another stride lasts for one lane."""
        reach = _together(condition, if_true, if_false)
        if if_true.stride == if_false.stride == stride:
            return reach
        self.is_guess = True
        arms = (self._all if arm.stride == stride else self._none for arm in (if_true, if_false))
        return reach | {self.select(condition.start, *arms)}

    def _same_quotient(self, op: ops.Elementwise, a: Line, operand: Value) -> Value:
        dtype, period = a.start.dtype, self.strides.period(op)
        zero = self.constant(0, dtype)
        most = self.apply("sub", operand, 1) if period is None else self.constant(period - 1, dtype)
        if op.function not in ("div", "rem"):
            return self._within(Line(self.apply("and", a.start, most), a.stride), zero, most)
        is_negative = self.apply("lt", a.start, zero)  # The remainder has the dividend's sign.
        lowest, highest = self.select(is_negative, self.apply("neg", most), zero), self.select(is_negative, zero, most)
        steps = self._within(Line(self.apply("rem", a.start, operand), a.stride), lowest, highest)
        if period is not None:
            return steps
        self.is_guess = True
        return self.select(self.apply("lt", zero, operand), steps, self._none)

    def _within(self, line: Line, lowest: Value, highest: Value) -> Value:
        low, high = (line.start, highest) if line.stride > 0 else (lowest, line.start)
        return self._steps(low, high, abs(line.stride))

    def _steps(self, low: Indexable, high: Indexable, stride: int) -> Value:
        """How many strides fit between two integers that are in order. Their distance always fits a uint64."""
        room = self.index(Affine.of(high) - low, (), dtypes.UINT64)
        return room if stride == 1 else self.apply("div", room, stride)

    def _least(self, reach: Reach) -> Value:
        ordered = sorted(reach or {self._all}, key=lambda value: value.serial)
        return functools.reduce(functools.partial(self.apply, "min"), ordered)


def _together(*lines: Line) -> Reach:
    return frozenset[Value]().union(*(line.reach for line in lines))


def _cannot_wrap(op: ops.Index) -> bool:
    is_small = op.expression.largest_number < 2**24 and all(dtypes.bits(x.dtype) == 32 for x in op.expression.values)
    return op.result.dtype == dtypes.INT64 and is_small and len(op.expression.terms) < 64
