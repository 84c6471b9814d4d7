"""Computing a chain of dots transposed, where only its transpose is used, as in the key gradient of attention.

    %s = dot %q, %kt                  %st = dot %k, %qt
    %p = exp %s                 =>    %pt = exp %st
    %dv = dot (%p^T), %do             %dv = dot %pt, %do

Tensor cores read an operand in memory either way round, but transposing a result takes a trip through shared memory.
Always sound: `(a b)^T = b^T a^T`, and elementwise ops commute with a transpose.
"""

from dataclasses import replace
from typing import TypeVar

from tilax.analysis.recompute import Dataflow
from tilax.ir import Builder, Kernel, Op, Value, lanes, ops, traverse
from tilax.passes.rewriter import replace_ops
from tilax.passes.simplify import simplify
from tilax.passes.target import Target

_LONGEST_CHAIN = 32
_Item = TypeVar("_Item")


def transpose_dots(kernel: Kernel, target: Target) -> Kernel:
    """Nothing changes if a product would then be computed both ways round."""
    flow, replacements = Dataflow(kernel.body), dict[Op, list[Op]]()
    dots = [op for op in flow.position if isinstance(op, ops.Dot)]
    for dot in dots:
        op = flow.definitions.get(dot.lhs)
        if isinstance(op, ops.Reindex) and _is_transpose(op):
            chain = _Chain(flow, op)
            chain.transposed(op.source, _LONGEST_CHAIN)
            if any(isinstance(new, ops.Dot) for new in chain.ops):
                replacements[op] = [*chain.ops[:-1], traverse.with_results(chain.ops[-1], (op.result,))]
    if not replacements:
        return kernel
    changed = simplify(replace(kernel, body=replace_ops(kernel.body, replacements)), target)
    return changed if sum(isinstance(op, ops.Dot) for op in traverse.walk(changed.body)) <= len(dots) else kernel


def _swapped(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return (*items[:-2], *items[-2:][::-1])


def _is_transpose(op: ops.Reindex) -> bool:
    shape = op.result.shape
    return op.window.is_total and (op.source.shape, op.window.index) == (_swapped(shape), _swapped(lanes(shape)))


class _Chain(Builder):
    """Builds transposed values at the place of one op, from the ops of its block."""

    def __init__(self, flow: Dataflow, place: Op) -> None:
        super().__init__(place.loc)
        self.flow = flow
        self.place = place
        self.made: dict[Value, Value] = {}

    def transposed(self, value: Value, depth: int) -> Value:
        if not value.shape or value in self.made:
            return self.made.get(value, value)
        op, result = self.flow.definitions.get(value), Value(_swapped(value.shape), value.dtype)
        match op if op and depth and self.flow.block[op] is self.flow.block[self.place] else None:
            case ops.Elementwise() as step:
                operands = tuple(self.transposed(x, depth - 1) for x in step.operands)
                self.emit(replace(step, result=result, operands=operands))
            case ops.Dot() as dot:
                lhs, rhs = self.transposed(dot.rhs, 0), self.transposed(dot.lhs, 0)
                acc = dot.acc and self.transposed(dot.acc, depth - 1)
                self.emit(replace(dot, result=result, lhs=lhs, rhs=rhs, acc=acc))
            case _:
                result = self.transpose(value, _swapped(tuple(range(len(value.shape)))))
        self.made[value] = result
        return result
