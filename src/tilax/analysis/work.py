"""Counting a kernel's arithmetic, and the bytes that it cannot avoid moving."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilax.analysis.points import Points
from tilax.ir import Block, Buffer, Kernel, dtypes, functions, ops, traverse

_BASIC = {"add", "sub", "mul", "div", "rem", "max", "min", "neg", "abs", "floor", "ceil", "round_even"}


@dataclass(frozen=True, slots=True)
class Work:
    operations: dict[str, int]  # By the type of a dot's factors. A multiply-add is two, and any other function one.
    transcendentals: int  # Those of the operations that are roots, exponentials, sines and the like.
    bytes: int  # Of each operand, what is read and what is written, but no more than all of it once each way.
    exact: bool  # If not, both sides of an unknown branch are counted, and one step of an unknown loop.

    @property
    def flops(self) -> int:
        return sum(self.operations.values())


def count_work(kernel: Kernel, runs: Mapping[Block, int] | None = None) -> Work:
    """`runs` says how often blocks ran in one call, if they were counted."""
    operations: dict[str, float] = defaultdict(float)
    touched: dict[tuple[Buffer, bool], float] = defaultdict(float)
    operands, transcendentals, exact = set(kernel.operands), 0.0, True

    def visit(block: Block, points: Points, times: float) -> None:
        nonlocal transcendentals, exact
        for op in block.ops:
            if count := _operations(op):
                operations[str(op.lhs.dtype) if isinstance(op, ops.Dot) else "float32"] += times * count
                if isinstance(op, ops.Elementwise) and op.function not in _BASIC:
                    transcendentals += times * count
            if isinstance(op, ops.Access) and op.buffer in operands:
                for writes in (False, True) if isinstance(op, ops.Atomic) else (isinstance(op, ops.Store),):
                    touched[op.buffer, writes] += times * math.prod(op.window.shape)
            for inner in traverse.blocks(op):
                if runs and inner in runs:
                    visit(inner, points.somewhere(), runs[inner])
                    continue
                repeats = _repeats(op, inner, points)
                exact &= repeats is not None and (points.complete or is_fixed(op))
                if repeats != 0 and (inside := points.enter(op, inner)).count:
                    visit(inner, inside, times * (repeats or 1))

    visit(kernel.body, Points(traverse.definitions(kernel.body)), kernel.team.cores if kernel.team else 1)
    widths = {x: 8 if x.dtype == dtypes.BOOL else dtypes.bits(x.dtype) for x in operands}
    bits = sum(min(round(n), x.size) * widths[x] for (x, _), n in touched.items())
    return Work({dtype: round(n) for dtype, n in operations.items()}, round(transcendentals), bits // 8, exact)


def is_fixed(op: ops.Op) -> bool:
    return isinstance(op, ops.For) and op.trips.is_constant


def _repeats(op: ops.Op, block: Block, points: Points) -> float | None:
    """How often `block` runs each time that `op` does, on average."""
    if isinstance(op, ops.For) and (trips := points.expression(op.trips)) is not None:
        return float(np.maximum(trips, 0).mean())
    if isinstance(op, ops.If) and (condition := points.value(op.condition)) is not None:
        return float(np.mean(condition == (block is op.then)))
    return None


def _operations(op: ops.Op) -> int:
    match op:
        case ops.Dot():
            return 2 * op.result.size * op.lhs.shape[-1]
        case ops.Elementwise() if op.function not in functions.MOVES and dtypes.is_float(op.result.dtype):
            return op.result.size
        case ops.Reduce() | ops.Cumulative() if dtypes.is_float(op.source.dtype):
            return op.source.size
        case ops.Atomic() if dtypes.is_float(op.buffer.dtype):
            return math.prod(op.window.shape)
    return 0
