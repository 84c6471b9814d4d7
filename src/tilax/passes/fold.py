"""Algebraic simplification of pure ops. Floats change only where every bit is kept, or a sum is reordered."""

import math
from collections.abc import Hashable
from dataclasses import replace
from functools import reduce
from typing import Any

from tilax.analysis.facts import Facts, through
from tilax.analysis.inequalities import tightened
from tilax.analysis.windows import is_gather
from tilax.ir import Affine, Builder, Op, Shape, Value, Window, dtypes, lanes, numerics, ops, traverse
from tilax.ir.builder import extent
from tilax.ir.dtypes import INDEX_TYPES, DType
from tilax.ir.functions import Scalar
from tilax.ir.rewrite import update
from tilax.ir.values import broadcast_shapes, stretches_to

_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne"})


class Folder(Builder):
    """A builder that folds and shares pure ops as they are made.

    A tile that is constant along an axis is always a stretch of a smaller one, and ops look through such stretches.
    """

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts = facts
        self._shared: dict[Hashable, Value] = {}

    def emit(self, op: Op) -> None:
        self.ops.append(op)
        self.facts.learn(op)

    def fold(self, op: Op) -> Value:
        """A value equal to the result of a pure op."""
        assert isinstance(op, ops.PURE)
        simpler: Value | None = None
        match op:
            case ops.Index():
                if (expression := self.facts.expand(op.expression, op.result.shape)) is not op.expression:
                    op = replace(op, expression=expression)
                simpler = self._fold_index(op)
            case ops.Elementwise():
                simpler = self._fold_elementwise(op)
            case ops.Reindex():
                window = self.simplify_window(op.window)
                op = update(op, window=window, other=None if window.is_total else self.fill(op.other))
                simpler = self._fold_reindex(op)
            case ops.Reshape():
                simpler = self._fold_reshape(op)
            case ops.Reduce(combiner="max" | "min" | "and" | "or"):
                if (small := self.compact(op.source)) is not op.source:
                    simpler = self.reduce(op.combiner, small, op.axes if small.shape else ())
            case ops.Dot():
                op = update(op, acc=self.fill(op.acc))
        return self._share(op) if simpler is None else self.broadcast(simpler, op.result.shape)

    def _share(self, op: Op) -> Value:
        result, *fields = traverse.fields(op).values()
        if isinstance(op, ops.Constant):
            fields = [repr(op.value), math.copysign(1, op.value)]
        key: Any = (type(op), result.shape, result.dtype, *fields)
        if (shared := self._shared.get(key)) is None:
            self.facts.set_in_scope(self._shared, key, shared := result)
            self.emit(op)
        return shared

    def compact(self, value: Value) -> Value:
        """The tile of which `value` is a stretch."""
        op = self.facts.definitions.get(value)
        return op.source if isinstance(op, ops.Reindex) and _is_stretch(op) else value

    def fill(self, value: Value | None) -> Value | None:
        """An optional operand that stretches, and is zero when absent."""
        small = None if value is None else self.compact(value)
        return None if small is None or _is_zero(self.facts.constant(small)) else small

    # Windows.

    def simplify_window(self, window: Window) -> Window:
        """Turn as much of the mask as possible into guards, and drop those that always hold."""
        facts, shape, mask = self.facts, window.shape, None
        index = tuple(self._expand(x, shape) for x in window.index)
        guards = [self._expand(x, shape) for x in window.guards]
        if window.mask is not None:
            found, others = facts.conjuncts(self.compact(window.mask))
            guards += found
            parts = [x if truth else self.apply("not", x) for x, truth in others if facts.decide(x) is not truth]
            mask = self.compact(reduce(lambda a, b: self.apply("and", a, b), parts)) if parts else None
        if guards:
            index, guards = self._without_choices(index, guards, shape)
        guards = [x for x in dict.fromkeys(map(tightened, guards)) if not facts.proves(x, shape)]
        if any(facts.refutes(x, shape) for x in guards) or (mask is not None and facts.decide(mask) is False):
            return Window(shape, index, (Affine.of(-1),))
        evaluable = {x for x in guards if facts.is_evaluable(x, shape)} if len(guards) > 1 else set()
        for guard in guards[::-1] if evaluable else ():
            with facts.scope():
                for other in guards:
                    if other is not guard and other in evaluable:
                        facts.assume(other)
                if facts.proves(guard, shape):
                    guards.remove(guard)
        return Window(shape, index, tuple(guards), mask)

    def _expand(self, expression: Affine, shape: Shape) -> Affine:
        if any(value.shape and self.compact(value) is not value for value in expression.values):
            expression = expression.substitute(lambda atom: self.compact(atom) if isinstance(atom, Value) else atom)
        return self.facts.expand(expression, shape)

    def _without_choices(
        self, index: tuple[Affine, ...], guards: list[Affine], shape: Shape
    ) -> tuple[tuple[Affine, ...], list[Affine]]:
        """Resolve a clamp or a wrap in an index that changes only lanes which the other guards switch off."""
        facts = self.facts
        for choice in [value for x in index for value in x.values if value.shape and facts.has_cases(value)]:
            with facts.scope():
                for guard in guards:
                    if choice not in guard.values and facts.is_evaluable(guard, shape):
                        facts.assume(guard)
                chosen = facts.only_case(choice, shape)
            if chosen is not None:
                new = [x + (chosen - choice) * x.coefficient(choice) for x in (*index, *guards)]
                changed = [x for x, old in zip(new[len(index) :], guards, strict=True) if x != old]
                if all(facts.is_evaluable(x, shape) for x in changed):
                    return self._without_choices(tuple(new[: len(index)]), new[len(index) :], shape)
        return index, guards

    def _fold_reindex(self, op: ops.Reindex) -> Value | None:
        window, source = op.window, op.source
        if is_empty(window):
            return op.other or self.constant(0, source.dtype)
        if window.is_total and window.shape == source.shape and window.index == lanes(source.shape):
            return source
        inner = self.facts.definitions.get(source)
        if _is_stretch(op) and self.compact(source) is source:
            return None
        if isinstance(inner, ops.Reindex) and inner.window.is_total:
            index = [x for outer in inner.window.index if (x := through(outer, window)) is not None]
            if len(index) == len(inner.window.index):
                return self.reindex(inner.source, replace(window, index=tuple(index)), op.other)
        if not window.is_total:
            return None
        if isinstance(inner, ops.Index) and (seen := through(inner.expression, window)) is not None:
            return self.index(seen, window.shape, source.dtype)
        shape = tuple(n if any(x.varies_along(a) for x in window.index) else 1 for a, n in enumerate(window.shape))
        if shape != window.shape:
            return self.reindex(source, replace(window, shape=shape))
        if isinstance(inner, ops.Load) and inner.window.mask is None and not is_gather(window):
            return self.narrow_load(inner, window)
        return None

    def narrow_load(self, load: ops.Load, window: Window) -> Value | None:
        """Load only a window of what `load` gave. That takes knowledge of memory, which a subclass has."""
        return None

    def _fold_reshape(self, op: ops.Reshape) -> Value | None:
        source, shape = op.source, op.result.shape
        if not (small := self.compact(source)).shape:
            return small
        if isinstance(inner := self.facts.definitions.get(source), ops.Reshape):
            return self.reshape(inner.source, shape)
        only_moves_ones = [n for n in source.shape if n > 1] == [n for n in shape if n > 1]
        return self.reshape(source, shape) if only_moves_ones else None

    # Arithmetic.

    def _fold_index(self, op: ops.Index) -> Value | None:
        expression, result = op.expression, op.result
        if expression.is_constant:
            return self._define(ops.Constant, (), result.dtype, _wrapped(expression.constant, result.dtype))
        if expression.largest_number >> 63:  # The result wraps anyway, and no backend has a literal this long.
            terms = ((atom, _wrapped(n, dtypes.INDEX)) for atom, n in expression.terms)
            short = Affine.sum(terms, _wrapped(expression.constant, dtypes.INDEX))
            if short != expression:
                return self.index(short, result.shape, result.dtype)
        if (shape := extent(expression, result.shape)) != result.shape:
            return self.index(expression, shape, result.dtype)
        atom = expression.terms[0][0]
        is_atom = expression == Affine.of(atom)
        return atom if is_atom and isinstance(atom, Value) and atom.dtype == result.dtype else None

    def _fold_elementwise(self, op: ops.Elementwise) -> Value | None:
        facts, function, result = self.facts, op.function, op.result
        operands = tuple(map(self.compact, op.operands))
        if function in _COMMUTATIVE and facts.constant(operands[0]) is not None and facts.constant(operands[1]) is None:
            operands = operands[::-1]
        if operands != op.operands:
            shape = broadcast_shapes(*(x.shape for x in operands))
            return self._define(ops.Elementwise, shape, result.dtype, function, operands)
        constants: list[Any] = list(map(facts.constant, operands))
        if None not in constants:
            arrays = list(map(numerics.from_scalar, constants, [x.dtype for x in operands]))
            folded = numerics.to_scalar(numerics.evaluate(function, arrays, result.dtype))
            if function != "bitcast" or not math.isnan(folded):  # A constant does not keep the payload of a NaN.
                return self._define(ops.Constant, (), result.dtype, folded)
        if function == "select":
            return self._fold_select(*operands)
        if result.dtype in INDEX_TYPES:
            form = facts.exact(op)
            if form is not None and self._makes_an_index(form, result.shape):
                return self.index(form, result.shape, result.dtype)
        if function in ("convert", "bitcast"):
            return self._fold_cast(op)
        if result.dtype == dtypes.BOOL:
            return self._fold_condition(op, constants[-1])
        if dtypes.is_float(result.dtype):
            keeps = {"mul": constants[-1] == 1, "div": constants[-1] == 1, "sub": _is_zero(constants[-1])}
            return operands[0] if keeps.get(function) else None
        return self._fold_integer(op, constants[-1])

    def _makes_an_index(self, form: Affine, shape: Shape) -> bool:
        """Arithmetic on tiles of data stays in its own type. So do wide numbers, as backends subtract indices."""
        if any(value.shape for value in form.values):
            return False
        return form.is_constant or self.facts.is_evaluable(form, shape)

    def _fold_select(self, condition: Value, if_true: Value, if_false: Value) -> Value | None:
        known = self.facts.decide(condition, depth=1)
        if known is not None or if_true is if_false:
            return if_true if known else if_false
        if (positive := self.negated(condition)) is not None:
            return self.select(positive, if_false, if_true)
        if if_true.dtype == dtypes.BOOL and self.facts.constant(if_false) is False:
            return self.apply("and", condition, if_true)
        return None

    def negated(self, condition: Value) -> Value | None:
        op = self.facts.definitions.get(condition)
        return op.operands[0] if isinstance(op, ops.Elementwise) and op.function == "not" else None

    def _fold_cast(self, op: ops.Elementwise) -> Value | None:
        (source,), dtype = op.operands, op.result.dtype
        if source.dtype == dtype:
            return source
        inner = self.facts.definitions.get(source)
        if isinstance(inner, ops.Elementwise) and inner.function == op.function:
            first = inner.operands[0]
            if op.function == "bitcast":
                return self.bitcast(first, dtype)
            if first.dtype == dtypes.BOOL or (dtype == first.dtype and source.dtype == dtypes.widened(dtype)):
                return self.convert(first, dtype) if source.dtype in dtypes.COMPUTE else None
        return self.apply("ne", source, 0) if dtype == dtypes.BOOL and source.dtype in INDEX_TYPES else None

    def _fold_condition(self, op: ops.Elementwise, constant: Scalar | None) -> Value | None:
        facts, function, (a, b) = self.facts, op.function, (op.operands[0], op.operands[-1])
        if (known := facts.decide_op(op, op.result.shape)) is not None:
            return self.constant(known, dtypes.BOOL)
        if function == "not":
            return self.negated(a)
        if function in ("and", "or"):
            neutral = function == "and"
            if a is b or facts.decide(b, depth=0) is neutral:
                return a
            return b if facts.decide(a, depth=0) is neutral else None
        if a.dtype == dtypes.BOOL and constant is not None:
            return a if constant == (function == "eq") else self.apply("not", a)
        if function in ("eq", "ne") and a.dtype in INDEX_TYPES and (simpler := self._compare_clamp(op, constant)):
            return simpler
        if (gap := facts.difference(op)) is None or len(gap.terms) == 0:
            return None
        atom, n = gap.terms[0]
        flag = facts.definitions.get(atom) if len(gap.terms) == 1 and isinstance(atom, Value) else None
        if isinstance(flag, ops.Elementwise) and flag.function == "convert" and flag.operands[0].dtype == dtypes.BOOL:
            tests = {"eq": int.__eq__, "ne": int.__ne__}
            when_set, when_clear = (tests.get(function, int.__ge__)(gap.constant + n * bit, 0) for bit in (1, 0))
            if when_set != when_clear:
                return flag.operands[0] if when_set else self.apply("not", flag.operands[0])
        return None if op.result.shape else self._compare_with_zero(op, gap)

    def _compare_clamp(self, op: ops.Elementwise, constant: Scalar | None) -> Value | None:
        """`sign(x) != 1`, which JAX's floored division tests, is `x < 1`."""
        clamp = self.facts.definitions.get(op.operands[0])
        if constant is None or not isinstance(clamp, ops.Elementwise) or clamp.function not in ("min", "max"):
            return None
        x, bound = clamp.operands[0], self.facts.constant(clamp.operands[1])
        if clamp.function == "max":
            return self.apply(op.function, x, constant) if bound is not None and bound < constant else None
        if bound != constant:
            return None
        return self.apply("le", constant, x) if op.function == "eq" else self.apply("lt", x, constant)

    def _compare_with_zero(self, op: ops.Elementwise, gap: Affine) -> Value | None:
        """In terms of exact expressions, a scalar comparison stays understood wherever it is moved."""
        facts, function, first = self.facts, op.function, op.operands[0]
        is_done = function == "le" and first.dtype == dtypes.INDEX and facts.constant(first) == 0
        if is_done and tightened(gap) == gap:
            return None
        if not facts.is_evaluable(gap) and not all(facts.fits(x, (), dtypes.INDEX) for x in (gap, -gap)):
            return None
        zero = self.constant(0, dtypes.INDEX)
        if function in ("lt", "le"):
            function, operands = "le", (zero, self.index(tightened(gap)))
        else:
            operands = self.index(gap if gap.terms[0][1] > 0 else -gap), zero
        return self._share(update(op, function=function, operands=operands))

    def _fold_integer(self, op: ops.Elementwise, constant: Scalar | None) -> Value | None:
        function, a, b = op.function, op.operands[0], op.operands[-1]
        if function in ("min", "max"):
            gap = self.facts.form(b) - self.facts.form(a)
            for lesser, greater, excess in ((a, b, gap), (b, a, -gap)):
                if self.facts.proves(excess, op.result.shape):
                    return lesser if function == "min" else greater
        if function in ("div", "rem", "shr", "sar") and a.shape and (simpler := self._divide_once(op)):
            return simpler
        if constant == 0 and function in ("add", "sub", "or", "xor", "shl", "shr", "sar"):
            return a
        return a if constant == 1 and function in ("mul", "div") else None

    def _divide_once(self, op: ops.Elementwise) -> Value | None:
        """Divide a scalar, where no lane carries: `(512*i + l0) % 1536` is `512*i % 1536 + l0` for 512 lanes."""
        form, shape, dtype = self.facts.form(op.operands[0]), op.result.shape, op.result.dtype
        scalars = form.without_lanes()
        if not form.lanes or not scalars.terms or not scalars.is_scalar or not (divisor := self.facts.divisor(op)):
            return None
        grain, spread = math.gcd(divisor, *(n for _, n in scalars.terms)), form - scalars + form.constant
        low, high = self.facts.range(spread, shape)
        if low // grain != high // grain:
            return None
        spread -= low // grain * grain
        once = self.apply(op.function, self.index(form - spread, (), dtype), op.operands[1])
        return self.index(spread + once, shape, dtype) if op.function == "rem" else once


class LoadSharingFolder(Folder):
    """Value numbering that also shares loads, all of which must be from read-only operands."""

    def fold(self, op: Op) -> Value:
        if isinstance(op, ops.Load):
            return self._share(replace(op, window=self.simplify_window(op.window)))
        return super().fold(op)


def is_empty(window: Window) -> bool:
    """Whether a simplified window is known to have no active lane."""
    return any(guard.is_constant for guard in window.guards)


def _wrapped(number: int, dtype: DType) -> int:
    lowest, highest = dtypes.limits(dtype)
    return (number - lowest) % (highest - lowest + 1) + lowest


def _is_stretch(op: ops.Reindex) -> bool:
    shape, window = op.source.shape, op.window
    return window.is_total and stretches_to(shape, window.shape) and window.index == lanes(shape)


def _is_zero(constant: Scalar | None) -> bool:
    return constant is not None and constant == 0 and math.copysign(1, constant) > 0
