"""Loop-invariant tiles that are still computed within their loops, as in each program of a parallel axis."""

from collections.abc import Iterator
from typing import NamedTuple

from tilax.analysis.effects import effects
from tilax.ir import Block, Kernel, Op, Value, ops, traverse

Loop = ops.For | ops.While


class Repeat(NamedTuple):
    op: Op
    loops: tuple[Loop, ...]  # Those around it on whose steps it does not depend. The outermost is first.


def repeats(kernel: Kernel) -> list[Repeat]:
    """An entry for each op on tiles. Memory that the kernel writes may differ at every step."""
    varying: dict[Value, frozenset[Loop]] = {}
    constant = kernel.read_only

    def visit(block: Block, around: tuple[Loop, ...]) -> Iterator[Repeat]:
        for op in block.ops:
            inner = traverse.blocks(op)
            used = traverse.free_values(op) if inner else traverse.operands(op)
            own = frozenset[Loop]().union(*(varying.get(value, ()) for value in used))
            if not isinstance(op, ops.PURE) and not (effects([op]).reads | effects([op]).writes) <= constant:
                own = frozenset(around)
            varying.update(dict.fromkeys(traverse.results(op), own))
            if not inner and any(value.shape for value in (*used, *traverse.results(op))):
                yield Repeat(op, tuple(loop for loop in around if loop not in own))
            if isinstance(op, Loop):
                varying.update(dict.fromkeys(op.body.params, own | {op}))
                if isinstance(op, ops.For):
                    bounds = (varying.get(value, ()) for value in traverse.deciding(op))
                    varying[op.counter] = frozenset[Loop]([op]).union(*bounds)
            for part in inner:
                yield from visit(part, (*around, op) if isinstance(op, Loop) else around)

    return list(visit(kernel.body, ()))
