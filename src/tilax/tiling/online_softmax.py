"""Reductions as totals that grow a chunk at a time, and the sums that an online softmax can rescale."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import ml_dtypes

from tilax.analysis.axes import Part, along
from tilax.analysis.recompute import Dataflow
from tilax.ir import DType, Op, Value, dtypes, ops
from tilax.tiling.totals import Total

_EXPONENTIALS = ("exp", "exp2")
_MOST_HEADROOM = 32  # Bits. With more, small terms would underflow.


@dataclass(frozen=True, slots=True)
class Rescaling:
    """A sum of terms that are each proportional to `exponential(x - peak)`, where `peak` is the maximum of `x`.

    Its partial sums can use the maximum so far, if they are multiplied by `exponential(old - new)` as that rises.
    A weight that will end near 0 may then be as large as 1. So a sum has a rescaling only if, with any weights up
    to 1 and any finite factors, no step of a term overflows, and `headroom` keeps the partial sums finite.
    Its price is that terms, and the weights of a dot, underflow `headroom` bits sooner. A dot of float16 needs none.
    """

    peak: Total
    exponential: str
    factors: tuple[Part, ...]  # All else that the terms are made of.
    start: Value | None  # If the total starts from this times `exponential(peak.start - peak)`.
    headroom: int  # Until the true maximum is known, the sum is held at `2**-headroom` of its size.
    is_masked: bool  # Whether a `select` replaces some terms by zero.


@dataclass(frozen=True, slots=True)
class _Product:
    """A value that is a weight times `factors`."""

    factors: tuple[Value, ...] = ()
    bound: int = 1  # Of its magnitude, where the factors are finite.
    is_masked: bool = False


def find_rescaling(flow: Dataflow, total: Total, peak: Total) -> Rescaling | None:
    if not (isinstance(peak.op, ops.Reduce) and peak.combiner == "max" and total.combiner == "add"):
        return None
    (term, axis), *factors = total.terms
    axes = total.op.axes if isinstance(total.op, ops.Reduce) else (axis,)
    if (axis, axes, term.shape) != (peak.axis, peak.op.axes, peak.op.source.shape):
        return None
    if total.result.dtype != peak.result.dtype:
        return None
    for exponential in _EXPONENTIALS:
        product = _as_product(flow, term, (exponential, peak.op.source, peak.result))
        if product is None:
            continue
        start = _unscaled(flow, total.start, exponential, peak)
        # In a row whose maximum is -inf every weight is NaN, and the mask alone says whether the sum is.
        # A running maximum cannot tell, unless the start has made the sum NaN already.
        if product.is_masked and start is None:
            return None
        count = term.size // peak.op.result.size
        bound = count * product.bound * math.prod(_bound(flow, value) for value, _ in factors)
        headroom = _headroom(bound, total.result.dtype)
        if headroom > _MOST_HEADROOM:
            return None
        factors += [along(value, peak.axis) for value in product.factors]
        return Rescaling(peak, exponential, tuple(factors), start, headroom, product.is_masked)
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


def _operands(flow: Dataflow, value: Value | None, function: str) -> tuple[Value, ...]:
    op: Op | None = flow.definitions.get(value) if value else None
    return op.operands if isinstance(op, ops.Elementwise) and op.function == function else ()


def _is_weight(flow: Dataflow, value: Value, weight: tuple[str, Value | None, Value]) -> bool:
    """Whether `value` is `exponential(x - peak)`."""
    exponential, *difference = weight
    return any(list(_operands(flow, x, "sub")) == difference for x in _operands(flow, value, exponential))


def _as_product(flow: Dataflow, term: Value, weight: tuple[str, Value, Value], depth: int = 4) -> _Product | None:
    """`term` as a multiple of `weight`, up to rounding. None if it is not one, or if a weight of 1 may overflow."""
    if _is_weight(flow, term, weight):
        return _Product()
    op = flow.definitions.get(term)
    if not (
        depth and isinstance(op, ops.Elementwise) and dtypes.is_float(term.dtype) and dtypes.bits(term.dtype) >= 16
    ):
        return None

    def inner(value: Value) -> _Product | None:
        return _as_product(flow, value, weight, depth - 1)

    found = None
    match op.function, op.operands:
        case "convert", (source,):
            found = inner(source)
        case "mul", (left, right):
            for one, other in (left, right), (right, left):
                if part := inner(one):
                    found = replace(part, factors=(*part.factors, other), bound=part.bound * _bound(flow, other))
        case "select", (condition, kept, fill):
            zero = flow.definitions.get(fill)
            if isinstance(zero, ops.Constant) and zero.value == 0 and (part := inner(kept)):
                found = replace(part, factors=(*part.factors, condition, fill), is_masked=True)
    return found if found and found.bound <= _largest(term.dtype) else None


def _unscaled(flow: Dataflow, start: Value | None, exponential: str, peak: Total) -> Value | None:
    product = _operands(flow, start, "mul")
    for factor, other in zip(product, reversed(product), strict=True):
        if _is_weight(flow, factor, (exponential, peak.start, peak.result)):
            return other
    return None
