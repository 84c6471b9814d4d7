"""A rough count of cycles, to tell the work that repays a thread from the work that does not."""

import math

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import LoopNest, Multiply, Transpose
from tilax.ir import Block, Op, ops

_UNKNOWN_TRIPS = 64
_LANES = 16


def cycles(root: Block | Op) -> int:
    match root:
        case Block():
            return sum(map(cycles, root.ops))
        case LoopNest():
            one_by_one = root.scalar or any(isinstance(op, ops.Atomic) for op in root.ops)
            return 1 + math.prod(root.shape) * len(root.ops) // (1 if one_by_one else _LANES)
        case Multiply():
            return root.rows.size * root.columns.size * root.words // (2 * _LANES)
        case Transpose():
            return root.rows.size * root.columns // 4
        case ops.For() if root.trips.is_constant:
            return max(0, root.trips.constant) * cycles(root.body)
        case ops.For() | ops.While():
            return _UNKNOWN_TRIPS * cycles(root.body)
    return max(map(cycles, statements.blocks(root)), default=1)
