"""Taint analysis: which inputs of a kernel can influence each of its outputs."""

from collections.abc import Collection

from tilax.ir import Block, Buffer, Kernel, Op, Value, ops, traverse


def influenced(kernel: Kernel, sources: Collection[Buffer]) -> set[Buffer]:
    """The buffers whose contents may depend on those of `sources`, through data, an address or a branch.

    It ignores the order of accesses and takes each buffer as a whole, so it may name too many, but never too few.
    """
    tainted: set[Buffer | Value] = set(sources)

    def visit(block: Block, is_controlled: bool) -> None:
        for op in block.ops:
            if traverse.blocks(op):
                visit_region(op, is_controlled)
                continue
            reads = isinstance(op, ops.Load | ops.Atomic) and op.buffer in tainted
            is_tainted = reads or not tainted.isdisjoint(traverse.operands(op))
            if is_tainted:
                tainted.update(traverse.results(op))
            if isinstance(op, ops.Store | ops.Atomic | ops.Signal | ops.Wait) and (is_tainted or is_controlled):
                tainted.add(op.buffer)

    def visit_region(op: Op, is_controlled: bool) -> None:
        results = traverse.results(op)
        control = _control(op)
        is_steered = not tainted.isdisjoint(control)
        for block in traverse.blocks(op):
            # Carried values come last among a block's parameters and among its yields.
            sources = [block.yields[::-1], getattr(op, "inits", ())[::-1]]
            for targets in (results[::-1], block.params[::-1]):
                for values in sources:
                    tainted.update(x for x, y in zip(targets[: len(results)], values, strict=False) if y in tainted)
            if is_steered:
                tainted.update(results, block.params)
            visit(block, is_controlled or is_steered)

    known = -1
    while len(tainted) > known:
        known = len(tainted)
        visit(kernel.body, False)
    return {x for x in tainted if isinstance(x, Buffer)}


def _control(op: Op) -> tuple[Value, ...]:
    """The values that decide whether, and how often, the blocks of `op` run."""
    if isinstance(op, ops.For):
        return (*op.lower.values, *op.upper.values)
    if isinstance(op, ops.While):
        return (op.condition, op.body.yields[0])
    assert isinstance(op, ops.If)
    return (op.condition,)
