"""Computing a chain of dots transposed, where only its transpose is used, as in the key gradient of attention.

    %s = dot %q, %kt                  %st = dot %k, %qt
    %p = exp %s                 =>    %pt = exp %st
    %dv = dot (%p^T), %do             %dv = dot %pt, %do

Tensor cores read an operand in memory either way round, but transposing a result takes a trip through shared memory.
Always sound: `(a b)^T = b^T a^T`, and elementwise ops commute with a transpose.
"""

from dataclasses import replace
from typing import TypeVar

from tilax.analysis.dataflow import Dataflow
from tilax.ir import Block, Builder, Kernel, Op, Value, Window, lanes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import replace_ops
from tilax.passes.remove_dead_code import remove_dead_code

_LONGEST_CHAIN = 32
_Item = TypeVar("_Item")


def transpose_dots(kernel: Kernel) -> Kernel:
    """A block stays as it is if a product would then be computed both ways round."""
    flow, chains = Dataflow(kernel.body), dict[Block, _Chains]()
    for op in flow.position:
        if not (isinstance(op, ops.Reindex) and _is_transpose(op)):
            continue
        if any(isinstance(user, ops.Dot) and user.lhs is op.result for user in flow.users[op.result]):
            chains.setdefault(flow.block[op], _Chains(flow, flow.block[op])).replace(op)

    def applied(replacements: dict[Op, list[Op]]) -> Kernel:
        return remove_dead_code(replace_ops(kernel, replacements))

    accepted: dict[Op, list[Op]] = {}
    for block in chains.values():
        if block.has_dot and len(dots_in(applied(block.replacements))) <= len(dots_in(kernel)):
            accepted |= block.replacements
    if not accepted:
        return kernel
    remark("done", "A chain of dots is computed transposed, as it is used.", next(iter(accepted)).loc)
    return applied(accepted)


def dots_in(kernel: Kernel) -> list[ops.Dot]:
    return [op for op in traverse.walk(kernel.body) if isinstance(op, ops.Dot)]


def _swapped(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return (*items[:-2], *items[-2:][::-1])


def _is_transpose(op: ops.Reindex) -> bool:
    shape = op.result.shape
    return op.window.is_total and (op.source.shape, op.window.index) == (_swapped(shape), _swapped(lanes(shape)))


class _Chains(Builder):
    """Builds transposed values from the ops of one block."""

    def __init__(self, flow: Dataflow, home: Block) -> None:
        super().__init__()
        self.flow = flow
        self.home = home
        self.made: dict[Value, Value] = {}
        self.replacements: dict[Op, list[Op]] = {}
        self.has_dot = False

    def replace(self, transpose: ops.Reindex) -> None:
        self.ops = self.replacements[transpose] = []
        with self.at(transpose.loc):
            source = self.transposed(transpose.source, _LONGEST_CHAIN)
            self.emit(ops.Reindex(transpose.result, source, Window.whole(source.shape)))

    def transposed(self, value: Value, depth: int) -> Value:
        if not value.shape or value in self.made:
            return self.made.get(value, value)
        op, result = self.flow.definitions.get(value), Value(_swapped(value.shape), value.dtype)
        match op if op and depth and self.flow.block[op] is self.home else None:
            case ops.Elementwise() as step:
                operands = tuple(self.transposed(x, depth - 1) for x in step.operands)
                self.emit(replace(step, result=result, operands=operands))
            case ops.Dot() as dot:
                lhs, rhs = self.transposed(dot.rhs, 0), self.transposed(dot.lhs, 0)
                acc = dot.acc and self.transposed(dot.acc, depth - 1)
                self.emit(replace(dot, result=result, lhs=lhs, rhs=rhs, acc=acc))
                self.has_dot = True
            case _:
                result = self.transpose(value, _swapped(tuple(range(len(value.shape)))))
        self.made[value] = result
        return result
