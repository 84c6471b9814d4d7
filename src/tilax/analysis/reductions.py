"""Reductions as totals that grow a chunk at a time, and sums that can keep pace with a running maximum."""

from __future__ import annotations

from dataclasses import dataclass

from tilax.analysis.axes import Part, along, operand_parts
from tilax.analysis.recompute import Dataflow
from tilax.ir import Op, Value, dtypes, ops
from tilax.ir.functions import Combiner

_EXPONENTIALS = ("exp", "exp2")


@dataclass(frozen=True, slots=True, eq=False)
class Total:
    """`place` computes `start` combined with the reduction of `op` along `axis`."""

    op: ops.Reduce | ops.Dot
    axis: int
    place: ops.Reduce | ops.Dot | ops.Elementwise
    start: Value | None

    @property
    def combiner(self) -> Combiner:
        return self.op.combiner if isinstance(self.op, ops.Reduce) else "add"

    @property
    def result(self) -> Value:
        return self.place.result

    @property
    def terms(self) -> list[Part]:
        return (operand_parts(self.op, self.axis) or [])[:2]


@dataclass(frozen=True, slots=True)
class Rescaling:
    """A sum of terms that are each proportional to `exponential(x - peak)`, where `peak` is the maximum of `x`.

    Its partial sums can use the maximum so far, if they are multiplied by `exponential(old - new)` as that rises.
    """

    peak: Total
    exponential: str
    factors: tuple[Part, ...]  # All else that the terms are made of.
    start: (
        Value | None
    )  # If the total starts from this times `exponential(peak.start - peak)`, as in an online softmax.


def find_total(flow: Dataflow, op: ops.Reduce | ops.Dot, axis: int) -> Total:
    """Take in the op that combines a reduction with an earlier total, if nothing else uses the reduction."""
    alone = Total(op, axis, op, op.acc if isinstance(op, ops.Dot) else None)
    match flow.users[op.result]:
        case [ops.Elementwise(result, function, operands) as user] if (
            alone.start is None
            and function == alone.combiner
            and result.shape == op.result.shape
            and flow.block[user] is flow.block[op]
        ):
            return Total(op, axis, user, operands[operands[0] is op.result])
    return alone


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
        others = _cofactors(flow, term, (exponential, peak.op.source, peak.result))
        if others is not None:
            factors += [along(value, peak.axis) for value in others]
            return Rescaling(peak, exponential, tuple(factors), _unscaled(flow, total.start, exponential, peak))
    return None


def _operands(flow: Dataflow, value: Value | None, function: str) -> tuple[Value, ...]:
    op: Op | None = flow.definitions.get(value) if value else None
    return op.operands if isinstance(op, ops.Elementwise) and op.function == function else ()


def _is_weight(flow: Dataflow, value: Value, weight: tuple[str, Value | None, Value]) -> bool:
    """Whether `value` is `exponential(x - peak)`."""
    exponential, *difference = weight
    return any(list(_operands(flow, x, "sub")) == difference for x in _operands(flow, value, exponential))


def _cofactors(flow: Dataflow, term: Value, weight: tuple[str, Value, Value], depth: int = 4) -> list[Value] | None:
    """The other values in `term`, if it is proportional to `weight` up to rounding."""
    if _is_weight(flow, term, weight):
        return []
    ways: list[tuple[Value, list[Value]]] = []
    if dtypes.is_float(term.dtype) and dtypes.bits(term.dtype) >= 16:
        ways += [(x, []) for x in _operands(flow, term, "convert")]
    if product := _operands(flow, term, "mul"):
        ways += [(product[0], [product[1]]), (product[1], [product[0]])]
    if choice := _operands(flow, term, "select"):
        fill = flow.definitions.get(choice[2])
        ways += [(choice[1], [choice[0], choice[2]])] if isinstance(fill, ops.Constant) and fill.value == 0 else []
    for inner, others in ways if depth else ():
        if (found := _cofactors(flow, inner, weight, depth - 1)) is not None:
            return found + others
    return None


def _unscaled(flow: Dataflow, start: Value | None, exponential: str, peak: Total) -> Value | None:
    product = _operands(flow, start, "mul")
    for factor, other in zip(product, reversed(product), strict=True):
        if _is_weight(flow, factor, (exponential, peak.start, peak.result)):
            return other
    return None
