"""Recognising reductions: one that can grow a chunk at a time, and a loop whose carried values are only totals."""

from collections import Counter
from dataclasses import dataclass
from typing import cast, get_args

from tilax.analysis.axes import Part, operand_parts
from tilax.analysis.dataflow import Dataflow
from tilax.ir import Value, dtypes, ops, traverse
from tilax.ir.functions import Combiner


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


def find_total(flow: Dataflow, op: ops.Reduce | ops.Dot, axis: int) -> Total:
    """Take in the op that combines a reduction with an earlier total, if nothing else uses the reduction."""
    alone = Total(op, axis, op, op.acc if isinstance(op, ops.Dot) else None)
    if alone.combiner == "mul" and dtypes.is_float(op.result.dtype):
        return alone  # The earlier total times the first chunks may overflow, where the whole product does not.
    match flow.users[op.result]:
        case [ops.Elementwise(result, function, operands) as user] if (
            alone.start is None
            and function == alone.combiner
            and result.shape == op.result.shape
            and flow.block[user] is flow.block[op]
        ):
            return Total(op, axis, user, operands[operands[0] is op.result])
    return alone


def accumulations(loop: ops.For) -> list[Combiner] | None:
    """How each carried value grows, if each is only ever combined with terms that depend on none of them."""
    everything = list(traverse.walk(loop))
    uses = Counter(value for op in everything for value in traverse.operands(op))
    uses.update(value for op in everything for block in traverse.blocks(op) for value in block.yields)
    found = []
    for slot in range(len(loop.inits)):
        match list(_combiners(loop, slot, uses)):
            case ["mul"] if dtypes.is_float(loop.inits[slot].dtype):
                return None  # In another order, a product may overflow.
            case [combiner] if combiner in get_args(Combiner):
                found.append(cast(Combiner, combiner))
            case _:
                return None
    return found


def _combiners(loop: ops.For, slot: int, uses: Counter[Value]) -> set[str | None]:
    """The functions on the way from a carried value to its next. None stands for any other use."""
    total = loop.carried[slot]
    found: set[str | None] = set()
    for op in loop.body.ops:
        if uses[total] != 1:
            return {None}
        match op:
            case ops.Elementwise() if total in op.operands and op.result.shape == total.shape:
                found.add("add" if op.function == "sub" and op.operands[0] is total else op.function)
                total = op.result
            case ops.Dot() if op.acc is total and op.result.shape == total.shape:
                found.add("add")
                total = op.result
            case ops.For() if total in op.inits:
                found |= _combiners(op, op.inits.index(total), uses)
                total = op.results[op.inits.index(total)]
    return found if uses[total] == 1 and loop.body.yields[slot] is total else {None}
