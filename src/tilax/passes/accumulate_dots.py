"""Making dots add into their accumulators."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilax.ir import Block, Kernel, Op, Value, ops, traverse


def accumulate_dots(kernel: Kernel) -> Kernel:
    """Turn `x + dot(a, b)` into `dot(a, b, acc=x)` when nothing else uses the product. Sums may be reordered."""
    uses: Counter[Value] = Counter()
    for op in traverse.walk(kernel.body):
        uses.update(traverse.operands(op))
        uses.update(value for block in traverse.blocks(op) for value in block.yields)
    zeros = {op.result for op in traverse.walk(kernel.body) if isinstance(op, ops.Constant) and op.value == 0}
    fused: set[Op] = set()

    def visit(block: Block) -> Block:
        products: dict[Value, ops.Dot] = {}
        rewritten: list[Op] = []
        for op in block.ops:
            if isinstance(op, ops.Dot) and op.acc is None and uses[op.result] == 1:
                products[op.result] = op
            elif isinstance(op, ops.Elementwise) and op.function == "add":
                for acc, product in (op.operands, op.operands[::-1]):
                    if product in products and product.shape == op.result.shape:
                        fused.add(products[product])
                        op = replace(products[product], result=op.result, acc=None if acc in zeros else acc)
                        break
            rewritten.append(traverse.map_blocks(op, visit))
        return replace(block, ops=tuple(op for op in rewritten if op not in fused))

    body = visit(kernel.body)
    return replace(kernel, body=body) if fused else kernel
