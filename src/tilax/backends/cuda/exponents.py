"""Strength reduction for softmax: its scale goes into the exponent, so a weight takes a subtraction and an FMA.

    %x = mul %s, %c                       %top = reduce 'max', %s
    %peak = reduce 'max', %x              %peak = mul %top, %c
    %m = max %old, %peak           =>     %m = max %old, %peak
    %w = exp (%x - %m)                    %w = exp2 ((%s - %top) * (%c log2 e) + (%peak - %m) * log2 e)

The usual `s * k - m * k` saves one more instruction, but its rounding error grows with `m`, and overflows once scores
pass 2**30. Here both terms are at most 0, so nothing cancels, and the highest score gets exactly 1 at any magnitude.

Sound where `exp` may be quick, `m` is at least `peak`, and `c` is a constant from 2**-64 to 1: no product then
overflows, and a difference that does has a weight of 0.

The power of two by which an online softmax scales its weights down goes into the exponent too, if all else that uses
them is a sum. Those sums then underflow as soon as the scaled weights do.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilax.analysis.dataflow import Dataflow
from tilax.backends.cuda.quick_math import quick_exponentials
from tilax.ir import Builder, Kernel, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import replace_ops
from tilax.tiling.online_softmax import constant_of, is_squeeze

_LEAST_SCALE = 2.0**-64
_MOST_VISITS = 16
_LOWEST = float(np.finfo(np.float32).min)


def fold_exponents(kernel: Kernel) -> Kernel:
    folder = _Folder(Dataflow(kernel.body))
    for op in quick_exponentials(kernel.body):
        folder.fold(op)
    return replace_ops(kernel, folder.replacements)


@dataclass(frozen=True, slots=True)
class _Scaled:
    """A tile that is `factor * source`, but for lanes of -inf."""

    source: Value
    factor: float = 1.0
    masks: tuple[ops.Elementwise, ...] = ()  # The selects that put in the -inf.
    steps: tuple[ops.Elementwise, ...] = ()  # The arithmetic, in order.


@dataclass(frozen=True, slots=True)
class _Headroom:
    """`product` scales the weights by `2**early` if `is_early`, and otherwise by 1. `sums` are their other users."""

    product: ops.Elementwise
    is_early: Value
    early: int
    sums: list[ops.Reduce]


class _Folder:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.constant = partial(constant_of, flow)
        self.replacements: dict[Op, list[Op]] = {}
        self.unscaled: dict[Op, tuple[Value, Value]] = {}  # For each maximum: the scores and their own maximum.

    def fold(self, exponential: ops.Elementwise) -> None:
        difference = self.operands(exponential.operands[0], "sub")
        if not difference or not (maximum := self.maximum_within(difference[1], difference[0])):
            return
        scaled, headroom = self.as_scaled(difference[0]), self.headroom(exponential)
        base = math.log2(math.e) if exponential.function == "exp" else 1.0
        b = Builder(exponential.loc)
        if scaled.steps and scaled.factor >= _LEAST_SCALE:
            scores, top = self.unscale(maximum, scaled)
            # Rows whose maximum is infinite or NaN subtract a finite number, so that no other lane becomes NaN.
            is_usual, zero = b.apply("lt", top, math.inf), b.constant(0, top.dtype)
            below_top = b.apply("sub", scores, b.apply("max", b.select(is_usual, top, zero), _LOWEST))
            exponent = b.apply("mul", below_top, scaled.factor * base)
            offset = b.apply("mul", b.apply("sub", b.select(is_usual, maximum.result, zero), difference[1]), base)
        elif headroom:
            exponent = b.apply("mul", exponential.operands[0], base)
            offset = b.constant(0, exponent.dtype)
        else:
            return
        if headroom:
            offset = b.apply("add", offset, _either(b, headroom.is_early, headroom.early, 0))
            self.expect_scaled(exponential.result, headroom)
        b.apply("exp2", b.apply("add", exponent, offset))
        self.replace(exponential, b)

    def replace(self, op: Op, b: Builder) -> None:
        """Put what `b` has built in the place of `op`. The last of it defines the result."""
        self.replacements[op] = [*b.ops[:-1], traverse.with_results(b.ops[-1], traverse.results(op))]

    def unscale(self, maximum: ops.Reduce, scaled: _Scaled) -> tuple[Value, Value]:
        """Take the maximum before scaling. Rounding keeps the order, so the result is the same."""
        if maximum not in self.unscaled:
            b, scores = Builder(maximum.loc), scaled.source
            for mask in scaled.masks:
                scores = b.select(mask.operands[0], scores, mask.operands[2])
            peak = top = b.reduce("max", scores, maximum.axes)
            for step in scaled.steps:
                peak = b.apply(step.function, peak, step.operands[1])
            self.replace(maximum, b)
            self.unscaled[maximum] = scores, top
        return self.unscaled[maximum]

    def expect_scaled(self, weights: Value, headroom: _Headroom) -> None:
        """Rewrite the users of `weights` for when those come scaled down already."""
        b = Builder(headroom.product.loc)
        b.apply("mul", weights, 1)
        self.replace(headroom.product, b)
        for total in headroom.sums:
            b = Builder(total.loc)
            b.apply("mul", b.reduce("add", weights, total.axes), _either(b, headroom.is_early, 2.0**-headroom.early, 1))
            self.replace(total, b)

    # Matching.

    def operands(self, value: Value, function: str) -> tuple[Value, ...]:
        op = self.flow.definitions.get(value)
        return op.operands if isinstance(op, ops.Elementwise) and op.function == function else ()

    def as_scaled(self, x: Value) -> _Scaled:
        match self.flow.definitions.get(x):
            case ops.Elementwise(function="mul", operands=(source, c)) as op if 0 < self.constant(c) <= 1:
                inner = self.as_scaled(source)
                return replace(inner, factor=inner.factor * self.constant(c), steps=(*inner.steps, op))
            case ops.Elementwise(function="add", operands=(source, c)) as op if self.constant(c) == 0:
                inner = self.as_scaled(source)
                return replace(inner, steps=(*inner.steps, op))
            case ops.Elementwise(function="select", operands=(_, source, c)) as op if self.constant(c) == -math.inf:
                inner = self.as_scaled(source)
                return replace(inner, masks=(*inner.masks, op))
        return _Scaled(x)

    def maximum_within(self, bound: Value, x: Value) -> ops.Reduce | None:
        """The maximum of each row of `x`, if `bound` is at least that."""
        pending = [bound]
        for value in itertools.islice(pending, _MOST_VISITS):
            op = self.flow.definitions.get(value)
            if isinstance(op, ops.Reduce) and (op.combiner, op.source, op.result.shape) == ("max", x, bound.shape):
                return op
            pending += [less for less in self.lower_bounds(op) if less.size == bound.size]
        return None

    def lower_bounds(self, op: Op | None) -> tuple[Value, ...]:
        """The operands that the result is at least, lane for lane in row-major order."""
        match op:
            case ops.Elementwise(function="max"):
                return op.operands
            case ops.Elementwise(function="select", operands=(condition, fill, x)) if self.constant(fill) == 0:
                tests = (self.operands(test, "eq") for test in self.operands(condition, "and") or [condition])
                return (x,) if any(test[:1] == (x,) and self.constant(test[1]) == -math.inf for test in tests) else ()
        return (op.source,) if is_squeeze(op) else ()

    def headroom(self, exponential: ops.Elementwise) -> _Headroom | None:
        users = self.flow.users[exponential.result]
        sums = [user for user in users if isinstance(user, ops.Reduce) and user.combiner == "add"]
        match [user for user in users if user not in sums]:
            case [ops.Elementwise(function="mul", operands=(_, factor)) as product] if not factor.shape:
                if not (choice := self.operands(factor, "select")) or self.constant(choice[2]) != 1:
                    return None
                (fraction, bits), test = math.frexp(self.constant(choice[1])), self.flow.definitions.get(choice[0])
                is_known = test is not None and self.flow.position[test] < self.flow.position[exponential]
                if is_known and fraction == 0.5 and -32 < bits <= 0:
                    return _Headroom(product, choice[0], bits - 1, sums)
        return None


def _either(b: Builder, condition: Value, if_true: float, if_false: float) -> Value:
    return b.select(condition, b.constant(if_true, dtypes.FLOAT32), b.constant(if_false, dtypes.FLOAT32))
