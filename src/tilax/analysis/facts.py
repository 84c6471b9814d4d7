"""What is known of a kernel's integers and conditions at one point of a walk through it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tilax.analysis.inequalities import Case, Inequalities, Range, in_worst_lane, tightened
from tilax.ir import Affine, Atom, Block, Indexable, Lane, Op, Shape, Value, Window, dtypes, ops, traverse
from tilax.ir.dtypes import INDEX_TYPES
from tilax.ir.functions import Scalar

_DEPTH = 6  # How far to look through `and`, `or` and `not`.
_TERMS = 8  # A longer sum becomes an atom.
_LARGEST_FACTOR = 1 << 40  # So does one with a larger coefficient or constant, which strides could take past 64 bits.

_Conjuncts: TypeAlias = tuple[list[Affine], list[tuple[Value, bool]]]


def through(expression: Affine, window: Window) -> Affine | None:
    """An expression over the lanes of a tile, as seen from the lanes of a window on that tile."""
    if any(value.shape for value in expression.values):
        return None
    return expression.substitute(lambda atom: window.index[atom.axis] if isinstance(atom, Lane) else atom)


class Facts(Inequalities):
    """Call `learn` on each op in program order, and walk each nested block under `inside`."""

    def __init__(self, *, trust_asserts: bool = True) -> None:
        super().__init__()
        self.definitions: dict[Value, Op] = {}
        self._trust_asserts = trust_asserts
        self._forms: dict[Value, Affine] = {}
        self._truths: dict[Value, bool] = {}

    @staticmethod
    def throughout(block: Block) -> Facts:
        """What holds of each value of `block` wherever it is visible. An Assert says nothing of the ops before it."""
        facts = Facts()
        with facts.scope():
            facts.learn_all(block)
        return facts

    # Integers.

    def form(self, value: Value) -> Affine:
        """An expression that equals an integer exactly. Where arithmetic may wrap, that is the value itself."""
        return self._forms.get(value) or Affine(((value, 1),))

    def expand(self, expression: Affine, shape: Shape = ()) -> Affine:
        """Write `expression` in terms of atoms that have no form of their own."""
        for atom, _ in expression.terms:
            if shape[atom.axis] == 1 if isinstance(atom, Lane) else atom in self._forms:
                return expression.substitute(lambda x: self._expanded(x, shape))
        return expression

    def _expanded(self, atom: Atom, shape: Shape) -> Indexable:
        if isinstance(atom, Value):
            return self.form(atom)
        return atom if shape[atom.axis] > 1 else 0

    def range_of(self, value: Value) -> Range:
        return self.range(self.form(value), value.shape)

    def constant(self, value: Value) -> Scalar | None:
        op = self.definitions.get(value)
        return op.value if isinstance(op, ops.Constant) else None

    def fits(self, expression: Affine, shape: Shape, dtype: dtypes.DType) -> bool:
        lowest, highest = dtypes.limits(dtype)
        low, high = self.range(expression, shape)
        return (low >= lowest or self.proves(expression - lowest, shape)) and (
            high <= highest or self.proves(highest - expression, shape)
        )

    def exact(self, op: ops.Index | ops.Elementwise) -> Affine | None:
        """The result of an integer op as an expression, if it is linear and cannot wrap."""
        result = op.result
        found = self.expand(op.expression, result.shape) if isinstance(op, ops.Index) else self._linear(op)
        if found is None or len(found.terms) > _TERMS or (found.terms and found.largest_number > _LARGEST_FACTOR):
            return None
        return found if self.fits(found, result.shape, result.dtype) else None

    def _linear(self, op: ops.Elementwise) -> Affine | None:
        if op.operands[0].dtype not in INDEX_TYPES:  # Only a select has operands of two types, and it is not linear.
            return None
        a, b, shape = self.form(op.operands[0]), self.form(op.operands[-1]), op.result.shape
        match op.function:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "neg":
                return -a
            case "convert" | "bitcast":
                return a
            case "abs" if self.proves(a, shape):
                return a
            case "mul" if a.is_constant or b.is_constant:
                return b * a.constant if a.is_constant else a * b.constant
            case "shl" if b.is_constant and 0 <= b.constant < 32:
                return a * (1 << b.constant)
            case "div" | "shr" | "sar" | "rem" if divisor := self.divisor(op):
                whole = Affine(tuple((atom, n // divisor) for atom, n in a.terms if n % divisor == 0))
                low, high = self.range(a - whole * divisor, shape)
                if low // divisor == high // divisor:
                    quotient = whole + low // divisor
                    return a - quotient * divisor if op.function == "rem" else quotient
        return None

    def divisor(self, op: ops.Elementwise) -> int | None:
        """The positive constant by which `op` divides a number that is not negative."""
        a, b = map(self.form, op.operands)
        if not b.is_constant or not self.proves(a, op.result.shape):
            return None
        if op.function in ("div", "rem"):
            return b.constant if b.constant > 0 else None
        signed = op.function == "shr" or dtypes.is_signed(op.result.dtype)
        return 1 << b.constant if signed and 0 <= b.constant < 32 else None

    # Walking.

    def learn(self, op: Op) -> None:
        if isinstance(op, ops.Assert) and self._trust_asserts and op.where is None:
            self._assume_everywhere(op.condition)
        for result in traverse.results(op):
            self.definitions[result] = op
            if result.dtype in INDEX_TYPES:
                self._forms.pop(result, None)
                self._learn_integer(op, result)

    @contextmanager
    def inside(self, op: Op, block: Block) -> Iterator[None]:
        with self.scope():
            if isinstance(op, ops.If):
                self.suppose(op.condition, block is op.then)
            for param in block.params:
                if param.dtype in INDEX_TYPES:
                    self.declare(param)
            if isinstance(op, ops.Team):
                self.declare(block.params[0], (0, op.size - 1))
            if isinstance(op, ops.For):
                lower, last, counter = self.expand(op.lower), self.expand(op.upper) - 1, Affine.of(op.counter)
                low, high = self.range(lower)[0], self.range(last)[1]
                self.declare(op.counter, (low, max(low, high)), (counter - lower, last - counter))
                self.assume(last - lower)
            yield

    def learn_all(self, block: Block) -> None:
        for op in block.ops:
            for inner in traverse.blocks(op):
                with self.inside(op, inner):
                    self.learn_all(inner)
            self.learn(op)

    def _learn_integer(self, op: Op, result: Value) -> None:
        match op:
            case ops.Constant():
                self._forms[result] = Affine((), int(op.value))
            case ops.Index() | ops.Elementwise() if (form := self.exact(op)) is not None:
                self._forms[result] = form
            case ops.Elementwise():
                self._learn_nonlinear(op)
            case ops.Reindex() if op.window.is_total:
                self.declare(result, self.range_of(op.source))
            case ops.Reshape() | ops.Reduce(combiner="max" | "min"):
                self.declare(result, self.range_of(op.source))
            case ops.If():
                position = op.results.index(result)
                self.declare(result, _hull(*(self.range_of(b.yields[position]) for b in traverse.blocks(op))))
            case _:
                self.declare(result)

    def _learn_nonlinear(self, op: ops.Elementwise) -> None:
        result, first = op.result, op.operands[0]
        if first.dtype == dtypes.BOOL:
            options = [self.form(x) for x in op.operands[1:]] or [Affine.of(1), Affine.of(0)]
            cases: list[Case] = [(self._implied(first, n == 0), option) for n, option in enumerate(options)]
            return self.declare(result, _hull(*(self.range(x, result.shape) for x in options)), cases=cases)
        if first.dtype not in INDEX_TYPES:
            widens = op.function == "convert" and dtypes.is_integer(first.dtype)
            return self.declare(result, dtypes.limits(first.dtype) if widens else None)
        it, a, b, shape = Affine.of(result), self.form(first), self.form(op.operands[-1]), result.shape
        (a_low, a_high), (b_low, b_high) = self.range(a, shape), self.range(b, shape)
        match op.function:
            case "min":
                within = min(a_low, b_low), min(a_high, b_high)
                self.declare(result, within, (a - it, b - it), [((b - a,), a), ((a - b - 1,), b)])
            case "max":
                within = max(a_low, b_low), max(a_high, b_high)
                self.declare(result, within, (it - a, it - b), [((a - b,), a), ((b - a - 1,), b)])
            case "mul":
                corners = [x * y for x in (a_low, a_high) for y in (b_low, b_high)]
                self.declare(result, (min(corners), max(corners)))
            case "div" | "shr" | "sar" if divisor := self.divisor(op):
                left = a - it * divisor
                self.declare(result, (max(a_low, 0) // divisor, a_high // divisor), (left, divisor - 1 - left))
            case "div" if b_low > 0:
                self.declare(result, (-(max(-a_low, 0) // b_low), max(a_high, 0) // b_low))
            case "rem" if b_low > 0 and self.proves(a, shape):
                self.declare(result, (0, min(a_high, b_high - 1)), (a - it, b - 1 - it))
            case "rem" if b_low > 0:
                self.declare(result, (1 - b_high, b_high - 1))
            case "and" if a_low >= 0 or b_low >= 0:
                self.declare(result, (0, min(high for low, high in ((a_low, a_high), (b_low, b_high)) if low >= 0)))
            case "or" | "xor" if a_low >= 0 and b_low >= 0:
                self.declare(result, (0, (1 << max(a_high, b_high).bit_length()) - 1))
            case _:
                self.declare(result)
        return None

    # Conditions.

    def difference(self, op: Op | None) -> Affine | None:
        """For a comparison of integers, an expression that it compares with 0: by `>=`, `==` or `!=`."""
        if not isinstance(op, ops.Elementwise) or op.function not in ("lt", "le", "eq", "ne"):
            return None
        a, b = op.operands
        return self.form(b) - self.form(a) - int(op.function == "lt") if a.dtype in INDEX_TYPES else None

    def conjuncts(self, condition: Value, truth: bool = True) -> _Conjuncts:
        """Guards, and other conditions with their values, that together say that `condition` equals `truth`.

        The guards are evaluable, so they may go into the IR. A comparison of wider numbers stays a condition.
        """
        return self._conjuncts(condition, truth, evaluable=True)

    def implied(self, condition: Value, truth: bool = True) -> tuple[Affine, ...]:
        """Evaluable guards that hold wherever `condition` equals `truth`."""
        return tuple(map(tightened, self.conjuncts(condition, truth)[0]))

    def _implied(self, condition: Value, truth: bool) -> tuple[Affine, ...]:
        return tuple(map(tightened, self._conjuncts(condition, truth)[0]))

    def _conjuncts(
        self, condition: Value, truth: bool = True, depth: int = _DEPTH, evaluable: bool = False
    ) -> _Conjuncts:
        op = self.definitions.get(condition)
        match op:
            case ops.Constant():
                return [] if op.value == truth else [Affine.of(-1)], []
            case ops.Elementwise(function="not") if depth:
                return self._conjuncts(op.operands[0], not truth, depth - 1, evaluable)
            case ops.Elementwise(function="and" | "or") if depth and truth == (op.function == "and"):
                first, second = (self._conjuncts(x, truth, depth - 1, evaluable) for x in op.operands)
                return first[0] + second[0], first[1] + second[1]
            case ops.Elementwise() if (gap := self.difference(op)) is not None:
                if evaluable and not self.is_evaluable(gap, condition.shape):
                    return [], [(condition, truth)]
                if op.function in ("lt", "le"):
                    return [gap if truth else -gap - 1], []
                if truth == (op.function == "eq"):
                    return [gap, -gap], []
                for side in (gap, -gap):
                    if self.proves(side) if side.is_scalar else self.range(side, condition.shape)[0] >= 0:
                        return [side - 1], []
            case ops.Reindex() if depth and op.window.is_total:
                guards, others = self._conjuncts(op.source, truth, depth - 1, evaluable)
                seen = [moved for guard in guards if (moved := through(guard, op.window)) is not None]
                if len(seen) == len(guards) and not any(value.shape for value, _ in others):
                    return seen, others
                return seen, [(condition, truth)]
        return [], [(condition, truth)]

    def suppose(self, condition: Value, truth: bool = True) -> None:
        """Take `condition` to equal `truth` in the lane at hand, until the scope ends."""
        guards, others = self._conjuncts(condition, truth)
        for guard in guards:
            self.assume(guard)
        for value, known in (*others, (condition, truth)):
            self.set_in_scope(self._truths, value, known)

    def _assume_everywhere(self, condition: Value) -> None:
        guards, others = self._conjuncts(condition)
        for guard in guards:
            shapes = {value.shape for value in guard.values if value.shape}
            if not shapes:
                self.assume(in_worst_lane(guard, condition.shape))
            elif len(shapes) == 1 and not guard.lanes:
                self.assume(guard)
        for value, known in (*others, (condition, True)):
            self.set_in_scope(self._truths, value, known)

    def decide(self, condition: Value, shape: Shape | None = None, depth: int = _DEPTH) -> bool | None:
        """The value that `condition` has in every lane of `shape`, if that is known."""
        if condition in self._truths:
            return self._truths[condition]
        op = self.definitions.get(condition)
        return None if op is None else self.decide_op(op, condition.shape if shape is None else shape, depth)

    def decide_op(self, op: Op, shape: Shape, depth: int = _DEPTH) -> bool | None:
        match op:
            case ops.Constant():
                return bool(op.value)
            case ops.Elementwise(function="not") if depth:
                known = self.decide(op.operands[0], shape, depth - 1)
                return None if known is None else not known
            case ops.Elementwise(function="and" | "or") if depth:
                neutral = op.function == "and"
                first, second = (self.decide(x, shape, depth - 1) for x in op.operands)
                if first is None and second is None and depth == _DEPTH:
                    with self.scope():
                        self.suppose(op.operands[1], neutral)
                        first = self.decide(op.operands[0], shape, 1)
                    if first is None and neutral and self._exclude_each_other(op.operands[0], op.operands[1], shape):
                        return False
                return not neutral if (not neutral) in (first, second) else first if first == second else None
            case ops.Elementwise() if (gap := self.difference(op)) is not None:
                if op.function in ("lt", "le"):
                    return True if self.proves(gap, shape) else False if self.refutes(gap, shape) else None
                if self.refutes(gap, shape) or self.refutes(-gap, shape):
                    return op.function == "ne"
                if self.proves(gap, shape) and self.proves(-gap, shape):
                    return op.function == "eq"
            case ops.Reindex() if depth:
                guards, others = self._conjuncts(op.result)
                if not others and all(self.proves(guard, shape) for guard in guards):
                    return True
        return None

    def _exclude_each_other(self, first: Value, second: Value, shape: Shape) -> bool:
        """Whether their guards add up to something negative, as those of `x < 1` and `x % n != 0` do for `x >= 0`."""
        op = self.definitions.get(second)
        if not isinstance(op, ops.Elementwise) or op.function != "ne":
            return False
        return any(self.refutes(a + b, shape) for a in self._implied(first, True) for b in self._implied(second, True))


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
