"""Multiply-accumulate fusion: a dot adds into the tile that its product was to be added to.

    %p = dot %a, %b             =>      %y = dot %a, %b, acc=%x
    %y = add %x, %p

Sound when nothing else uses the product. The sum may be reordered.
"""

from dataclasses import replace

from tilax.analysis.dataflow import Dataflow
from tilax.ir import Kernel, Op, ops
from tilax.ir.rewrite import replace_ops


def accumulate_dots(kernel: Kernel) -> Kernel:
    flow, replacements = Dataflow(kernel.body), dict[Op, list[Op]]()
    for op in flow.position:
        if not isinstance(op, ops.Elementwise) or op.function != "add":
            continue
        for acc, product in (op.operands, op.operands[::-1]):
            dot, start = flow.definitions.get(product), flow.definitions.get(acc)
            is_private = isinstance(dot, ops.Dot) and flow.users[product] == [op] and flow.block[dot] is flow.block[op]
            if is_private and isinstance(dot, ops.Dot) and dot.acc is None and product.shape == op.result.shape:
                is_zero = isinstance(start, ops.Constant) and start.value == 0
                replacements |= {dot: [], op: [replace(dot, result=op.result, acc=None if is_zero else acc)]}
                break
    return replace_ops(kernel, replacements)
