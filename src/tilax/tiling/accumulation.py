"""Loops whose carried values are only running totals."""

from collections import Counter
from typing import cast, get_args

from tilax.ir import Value, dtypes, ops, traverse
from tilax.ir.functions import Combiner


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
