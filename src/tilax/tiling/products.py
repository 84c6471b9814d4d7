"""Which values are made from the results of dots."""

from collections.abc import Iterable

from tilax.ir import Op, Value, ops, traverse


def made_from_dots(in_order: Iterable[Op]) -> dict[Value, set[ops.Dot]]:
    """For each value that pure ops make from the results of dots, the nearest of those dots."""
    found: dict[Value, set[ops.Dot]] = {}
    for op in in_order:
        if isinstance(op, ops.Dot):
            found[op.result] = {op}
        elif isinstance(op, ops.PURE) and (dots := {x for y in traverse.operands(op) for x in found.get(y, ())}):
            found[op.result] = dots
    return found
