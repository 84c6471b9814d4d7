"""Online softmax: a sum of exponentials shares one loop with the maximum that they subtract.

    %m = reduce 'max', %x                   for each chunk %x:
    %t = reduce 'add', exp (%x - %m)   =>     %new = max %m, (reduce 'max', %x)
                                              %t = %t * exp (%m - %new) + reduce 'add', exp (%x - %new);  %m = %new

It rests on `exp(c * (x - new)) = exp(c * (x - old)) * exp(c * (old - new))`. So a sum qualifies if each term is a
weight times factors that do not depend on the maximum. The weight's exponent, however it is spelt, must be
`c * (x - reference)`, for a constant `c > 0` and a reference that rises with the maximum. A term may also be
divided by the sum of the weights, or multiplied by the reciprocal of that.

A weight that will end near 0 may be as large as 1 on the way. So no step of a term may overflow with such a weight, and
a sum that could is held scaled down. Its terms, and the weights of a dot, then underflow that many bits sooner.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import ml_dtypes
import numpy as np

from tilax.analysis.axes import Part, along
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.rematerialise import backward_slice
from tilax.ir import Block, DType, Op, Value, dtypes, lane, numerics, ops, traverse
from tilax.tiling.chunks import Cutter
from tilax.tiling.roots import Total

_MOST_HEADROOM = 32  # Bits. With more, small terms would underflow.
_WIDEST_SCALE = 2.0**64
_DEPTH = 8  # How many ops are looked through.
_TESTS = ("abs", "neg", "not", "and", "or", "eq", "ne", "lt", "le")
_FINITE, _BEYOND = [-1.0, 0.0, 1.0], [math.inf, math.nan]


@dataclass(frozen=True, slots=True)
class _Weight:
    """`op` is an exponential of `scale * (x - reference)`. That is the maximum, if finite, or a higher floor."""

    op: ops.Elementwise
    scale: float
    reference: Value
    floors: tuple[Value, ...] = ()
    resets: bool = False  # Whether a constant takes the place of a maximum of +inf or NaN.


@dataclass(frozen=True, slots=True)
class _Product:
    """A value that is a weight times `factors`."""

    weight: _Weight
    factors: tuple[Value, ...] = ()
    bound: int = 1  # Of its magnitude, where the factors are finite.
    is_masked: bool = False  # Whether a `select` replaces some lanes by zero.
    is_rounded: bool = False  # Whether it has been converted, so that it may be more than its share of the sum.
    divisor: Value | None = None  # The sum of the weights, if it is divided by that,
    reciprocal: Value | None = None  # and the factor that does so, if it is no `div`.


@dataclass(frozen=True, slots=True)
class Rescaling:
    peak: Total
    term: _Product
    factors: tuple[Part, ...]  # All that the terms are made of, but for `x` and its maximum.
    start: Value | None  # If the total starts from this times the weight of `peak.start`.
    headroom: int  # Until the true maximum is known, the sum is held at `2**-headroom` of its size.
    normaliser: Total | None  # The sum of the weights, if they are divided by it.


def find_rescaling(total: Total, peak: Total, others: Sequence[Total]) -> Rescaling | None:
    """How `total` can join a loop that finds `peak` and the `others`."""
    if not (isinstance(peak.op, ops.Reduce) and peak.combiner == "max" and total.combiner == "add"):
        return None
    flow = total.flow
    (term, axis), *factors = total.terms
    axes = total.op.axes if isinstance(total.op, ops.Reduce) else (axis,)
    is_alike = (axis, axes, term.shape) == (peak.axis, peak.op.axes, peak.op.source.shape)
    if not is_alike or total.result.dtype != peak.result.dtype:
        return None
    if (product := _as_product(flow, term, peak.op.source, peak.result)) is None:
        return None
    weight, normaliser, start, count = product.weight, None, None, term.size // peak.result.size
    if product.divisor:
        sums = (x for x in others if (x.combiner, x.start, x.terms) == ("add", None, [(weight.op.result, axis)]))
        normaliser = next((x for x in sums if x.result is _before_moves(flow, product.divisor)), None)
        if normaliser is None or weight.resets or (product.reciprocal or product.divisor).shape != peak.result.shape:
            return None
        count = 1
    else:
        start = _unscaled(flow, total.start, weight, peak)
    # In a row whose maximum is -inf every weight is NaN, and the mask alone says whether the sum is. A running maximum
    # cannot tell, unless the start has made the sum NaN already. A mask may also hide the lane that causes a reset.
    if product.is_masked and (start is None or weight.resets):
        return None
    bound = count * product.bound * math.prod(_bound(flow, value) for value, _ in factors)
    if (headroom := _headroom(bound, total.result.dtype)) > _MOST_HEADROOM:
        return None
    factors += [along(value, peak.axis) for value in product.factors] + [(floor, None) for floor in weight.floors]
    return Rescaling(peak, product, tuple(factors), start, headroom, normaliser)


def _as_product(flow: Dataflow, term: Value, x: Value, peak: Value, depth: int = _DEPTH // 2) -> _Product | None:
    """`term` as a multiple of a weight, up to rounding. None if it is not one, or if a weight of 1 may overflow."""
    if weight := _as_weight(flow, term, x, peak):
        return _Product(weight)
    op = flow.definitions.get(term)
    if not (depth and isinstance(op, ops.Elementwise) and dtypes.is_float(term.dtype) and term.dtype.itemsize > 1):
        return None

    def inner(value: Value) -> _Product | None:
        return _as_product(flow, value, x, peak, depth - 1)

    found = None
    match op.function, op.operands:
        case "convert", (source,) if part := inner(source):
            found = replace(part, is_rounded=True)
        case "mul", (left, right):
            for one, other in (left, right), (right, left):
                if part := inner(one):
                    found = _times(flow, part, other)
        case "div", (dividend, divisor) if (part := inner(dividend)) and _normalises(flow, divisor, part):
            found = replace(part, divisor=divisor)
        case "select", (condition, kept, fill) if constant_of(flow, fill) == 0 and (part := inner(kept)):
            found = replace(part, factors=(*part.factors, condition, fill), is_masked=True)
    return found if found and found.bound <= _largest(term.dtype) else None


def _times(flow: Dataflow, product: _Product, factor: Value) -> _Product:
    divisor = None
    match flow.definitions.get(_before_moves(flow, factor)):
        case ops.Elementwise(function="div", operands=(one, x)) if constant_of(flow, one) == 1:
            divisor = x
        case ops.Elementwise(function="pow", operands=(x, exponent)) if constant_of(flow, exponent) == -1:
            divisor = x
    if divisor and _normalises(flow, divisor, product):
        return replace(product, divisor=divisor, reciprocal=factor)
    return replace(product, factors=(*product.factors, factor), bound=product.bound * _bound(flow, factor))


def _normalises(flow: Dataflow, divisor: Value, product: _Product) -> bool:
    """Whether `divisor` is the sum of the weights, so that dividing by it keeps the product within its bound."""
    total = flow.definitions.get(_before_moves(flow, divisor))
    is_sum = isinstance(total, ops.Reduce) and total.combiner == "add" and total.source is product.weight.op.result
    return is_sum and not product.divisor and not product.is_rounded


def _as_weight(flow: Dataflow, value: Value, x: Value, peak: Value) -> _Weight | None:
    op = flow.definitions.get(value)
    if not (isinstance(op, ops.Elementwise) and op.function in ("exp", "exp2")):
        return None
    exponent, scale = _scaled(flow, op.operands[0], x)
    match flow.definitions.get(exponent):
        case ops.Elementwise(function="add" | "sub" as function, operands=(left, right)):
            (one, c), (other, d) = _scaled(flow, left, x), _scaled(flow, right, x)
            if function == "sub":
                d = -d
            reference, scale = (other, scale * c) if one is x else (one, scale * d)
            is_difference = x in (one, other) and c == -d and reference.shape == peak.shape
            if is_difference and 1 / _WIDEST_SCALE <= scale <= _WIDEST_SCALE:
                return _guarded(flow, _Weight(op, scale, reference), reference, peak)
    return None


def _scaled(flow: Dataflow, value: Value, x: Value) -> tuple[Value, float]:
    """`value` as another times a constant, looking back no further than `x`."""
    scale = 1.0
    while value is not x and isinstance(op := flow.definitions.get(value), ops.Elementwise):
        match op.function, op.operands:
            case "neg", (value,):
                scale = -scale
            case "mul", (left, right):
                source, factor = (right, left) if math.isfinite(constant_of(flow, left)) else (left, right)
                if not math.isfinite(constant_of(flow, factor)):
                    break
                value, scale = source, scale * constant_of(flow, factor)
            case "div", (source, divisor) if 0 < abs(constant_of(flow, divisor)) < math.inf:
                value, scale = source, scale / constant_of(flow, divisor)
            case _:
                break
    return value, scale


def _guarded(flow: Dataflow, weight: _Weight, value: Value, peak: Value, depth: int = _DEPTH // 2) -> _Weight | None:
    """Add to `weight` the guards that lie between `peak` and `value`, if nothing else does."""
    value = _before_moves(flow, value)
    op = flow.definitions.get(value)
    if value is peak or not (depth and isinstance(op, ops.Elementwise) and value.size == peak.size):
        return weight if value is peak else None
    match op.function, op.operands:
        case "max", (left, right):
            for kept, floor in (left, right), (right, left):
                if found := _guarded(flow, weight, kept, peak, depth - 1):
                    return replace(found, floors=(*found.floors, floor))
        case "select", (condition, if_true, if_false):
            for kept, fill, truth in (if_true, if_false, True), (if_false, if_true, False):
                outcomes = _outcomes(flow, condition, kept, _DEPTH)
                if outcomes is None or not math.isfinite(constant_of(flow, fill)):
                    continue
                keeps = np.broadcast_to(outcomes == truth, len(_FINITE + _BEYOND))
                if keeps[: len(_FINITE)].all() and (found := _guarded(flow, weight, kept, peak, depth - 1)):
                    return replace(found, resets=found.resets or not keeps.all())
    return None


def _outcomes(flow: Dataflow, test: Value, subject: Value, depth: int) -> numerics.Array | None:
    """What `test` is for a `subject` of each class, if it can tell no more: it has no constant but the infinities."""
    if test is subject:
        return np.array(_FINITE + _BEYOND, subject.dtype)
    match flow.definitions.get(test):
        case ops.Constant(value=number) if math.isinf(number):
            return numerics.from_scalar(number, test.dtype)
        case ops.Elementwise(function=function, operands=operands) if depth and function in _TESTS:
            known = [x for operand in operands if (x := _outcomes(flow, operand, subject, depth - 1)) is not None]
            return numerics.evaluate(function, known, test.dtype) if len(known) == len(operands) else None
    return None


def is_squeeze(op: Op | None) -> TypeGuard[ops.Reindex]:
    """Whether `op` only adds or drops axes of size 1."""
    if not (isinstance(op, ops.Reindex) and op.window.is_total):
        return False
    walked = [(position, n) for position, n in zip(op.window.index, op.source.shape, strict=True) if n > 1]
    return walked == [(lane(axis), n) for axis, n in enumerate(op.result.shape) if n > 1]


def _before_moves(flow: Dataflow, value: Value) -> Value:
    while is_squeeze(op := flow.definitions.get(value)):
        value = op.source
    return value


def constant_of(flow: Dataflow, value: Value) -> float:
    """The number that `value` is. If it is no constant, NaN, which fails every comparison."""
    op = flow.definitions.get(value)
    return float(op.value) if isinstance(op, ops.Constant) else math.nan


def _unscaled(flow: Dataflow, start: Value | None, weight: _Weight, peak: Total) -> Value | None:
    """What `start` is a multiple of, if the factor is the weight that the start of the maximum would get."""
    op = start and flow.definitions.get(start)
    if peak.start and isinstance(op, ops.Elementwise) and op.function == "mul":
        for factor, other in op.operands, op.operands[::-1]:
            found = _as_weight(flow, factor, peak.start, peak.result)
            if found and found.op.function == weight.op.function and replace(found, op=weight.op) == weight:
                return other
    return None


def _headroom(bound: int, dtype: DType) -> int:
    """By how many bits to scale down terms that add up to `bound`, and any finite start, so that they stay finite."""
    largest = _largest(dtype)
    if bound < largest >> (ml_dtypes.finfo(dtype).nmant + 3):
        return 0  # Even beside the largest start, they are rounded away.
    return (2 * (bound + largest) // largest).bit_length()


def _largest(dtype: DType) -> int:
    if dtypes.is_float(dtype):
        return math.ceil(float(ml_dtypes.finfo(dtype).max))
    return max(map(abs, dtypes.limits(dtype)))


def _bound(flow: Dataflow, value: Value) -> int:
    """A bound on the magnitude of the finite lanes of `value`."""
    match flow.definitions.get(value):
        case ops.Constant(value=number) if math.isfinite(number):
            return math.ceil(abs(number))
        case ops.Elementwise(function="convert", operands=(source,)) if dtypes.is_float(value.dtype):
            return min(_bound(flow, source), _largest(value.dtype))
    return _largest(value.dtype)


class Rescaler:
    """Emits what rescaled sums need in one trip of a loop. The caller puts each new total in `after`."""

    def __init__(self, cutter: Cutter, before: dict[Total, Value], later: Sequence[Op]) -> None:
        """The `later` ops follow the loop, and the guards of each maximum are among them."""
        self.b = cutter.builder
        self.cutter = cutter
        self.counter = cutter.chunk.number
        self.later = later
        self.before = before
        self.after: dict[Total, Value] = {}
        self.references: dict[Value, Value] = {}

    def is_early(self) -> Value:
        """Whether more chunks follow, so that the maximum may still rise."""
        return self.b.holds(self.cutter.chunk.count - 2 - self.counter)

    def unless_empty(self, value: Value, empty: float, stand_in: float) -> Value:
        """Leading chunks may be all -inf, which gives NaN only if the rest are too."""
        is_empty = self.b.apply("and", self.b.apply("eq", value, empty), self.is_early())
        return self.b.select(is_empty, self.b.constant(stand_in, value.dtype), value)

    def guarded(self, rescaling: Rescaling, peak: Value) -> Value:
        reference = rescaling.term.weight.reference
        guards = Block((), tuple(backward_slice(self.later, [reference])), (reference,))
        copy = traverse.clone(guards, {rescaling.peak.result: peak})
        self.b.ops += copy.ops
        return copy.yields[0]

    def prepare(self, rescaling: Rescaling) -> None:
        b, term, reference = self.b, rescaling.term, rescaling.term.weight.reference
        if reference not in self.references:
            so_far = self.guarded(rescaling, self.after[rescaling.peak])
            self.references[reference] = self.unless_empty(so_far, -math.inf, 0)
        if term.reciprocal and rescaling.normaliser:
            total = self.after[rescaling.normaliser]
            divisor = b.select(self.is_early(), self.invertible(total), total)
            self.cutter.parts[term.reciprocal, None] = b.apply("div", 1, divisor)
        elif term.divisor and rescaling.normaliser:
            self.cutter.parts[term.divisor, None] = self.unless_empty(self.after[rescaling.normaliser], 0, 1)

    def invertible(self, total: Value) -> Value:
        """Under a floor, the weights of the leading chunks may add up to so little that the reciprocal overflows."""
        return self.b.apply("max", total, float(ml_dtypes.finfo(total.dtype).smallest_normal))

    def exponential(self, weight: _Weight, difference: Value) -> Value:
        exponent = difference if weight.scale == 1 else self.b.apply("mul", difference, weight.scale)
        return self.b.apply(weight.op.function, exponent)

    def cut_weight(self, rescaling: Rescaling) -> None:
        """It subtracts before it scales: for the maximum of a masked chunk, `x * c - m * c` may overflow."""
        weight, (x,) = rescaling.term.weight, rescaling.peak.terms
        if (key := (weight.op.result, x[1])) not in self.cutter.parts:
            with self.b.at(weight.op.loc):
                difference = self.b.apply("sub", self.cutter.part(*x), self.references[weight.reference])
                self.cutter.parts[key] = self.exponential(weight, difference)

    def decay(self, rescaling: Rescaling) -> Value:
        """What brings the sum so far to the scale of this chunk's terms."""
        b, weight, old = self.b, rescaling.term.weight, self.before[rescaling.peak]
        has_begun = b.holds(self.counter - 1)
        if weight.reference is not rescaling.peak.result:
            # A sum of nothing, and a start, are relative to the maximum itself.
            is_guarded = b.apply("ne", old, -math.inf)
            is_guarded = b.apply("and", is_guarded, has_begun) if rescaling.start else is_guarded
            old = b.select(is_guarded, self.guarded(rescaling, old), old)
        rise = b.apply("sub", old, self.references[weight.reference])
        if rescaling.term.is_masked or weight.floors or (rescaling.peak.start and not rescaling.start):
            # The reference may stay at +inf with no weight of NaN. The plain sum never subtracts it from itself.
            is_stuck = b.apply("eq", old, math.inf)
            is_stuck = b.apply("and", is_stuck, has_begun) if rescaling.start else is_stuck
            rise = b.select(is_stuck, b.constant(0, old.dtype), rise)
        decay = self.exponential(weight, rise)
        if rescaling.term.reciprocal and rescaling.normaliser:
            earlier = b.apply("mul", decay, self.invertible(self.before[rescaling.normaliser]))
            decay = b.apply("mul", earlier, self.cutter.part(rescaling.term.reciprocal, None))
        elif rescaling.term.divisor and rescaling.normaliser:
            earlier = b.apply("mul", decay, self.before[rescaling.normaliser])
            decay = b.apply("div", earlier, self.cutter.part(rescaling.term.divisor, None))
        if not rescaling.headroom:
            return decay
        # The first step scales the start down and the last scales the sum up, so that no work is left around the loop.
        undo = b.select(has_begun, b.constant(2.0**rescaling.headroom, old.dtype), b.constant(1, old.dtype))
        return b.apply("mul", decay, b.apply("mul", undo, self.scale(rescaling.headroom, old.dtype)))

    def scale(self, headroom: int, dtype: DType) -> Value:
        return self.b.select(self.is_early(), self.b.constant(2.0**-headroom, dtype), self.b.constant(1, dtype))

    def scaled_down(self, total: Total, headroom: int) -> Value:
        """A chunk of the first operand of `total`, at the scale of the sum. A power of two changes no digit."""
        b, (value, axis) = self.b, total.terms[0]
        op = total.flow.definitions[value]
        is_rounded = isinstance(op, ops.Elementwise) and op.function == "convert" and value.dtype not in dtypes.COMPUTE
        wide = self.cutter.part(traverse.operands(op)[0] if is_rounded else value, axis)
        wide = b.convert(wide, dtypes.widened(wide.dtype))  # A float16 has no exponents to spare.
        return b.convert(b.apply("mul", wide, self.scale(headroom, wide.dtype)), value.dtype)
