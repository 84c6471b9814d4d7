"""Outlining: loops and branches of a long kernel become Triton functions, so that it compiles in tolerable time.

Triton's front end reads a loop's body twice, and so twice more for each loop around it, but reads a function once.
Its layout passes search all that is connected to each access, which takes cubic time, but they stop at a call.
"""

from tilax.backends.cuda.dialect import BoxLoad, BoxStore, Stop
from tilax.ir import Block, Op, ops, traverse

MANY_ACCESSES = 64


def count_accesses(root: Block | Op) -> int:
    """Those to tiles. Scalars have no layout to choose."""
    return sum(isinstance(op, ops.Access) and bool(op.window.shape) for op in traverse.walk(root))


def outlined(body: Block) -> dict[Op, bool]:
    """The ops to print as functions, each with whether it stays a call in the machine code."""
    if count_accesses(body) <= MANY_ACCESSES:
        return {}
    compound = (op for op in traverse.walk(body) if traverse.blocks(op))
    return {op: stays for op in compound if (stays := _can_stay_a_call(op)) or not isinstance(op, ops.If)}


def _can_stay_a_call(op: Op) -> bool:
    """A call passes only scalars. One around a dot would stall the tensor cores."""
    return (
        count_accesses(op) > 0
        and not any(value.shape for value in (*traverse.free_values(op), *traverse.results(op)))
        and not any(isinstance(inner, ops.Dot | BoxLoad | BoxStore | Stop) for inner in traverse.walk(op))
    )
