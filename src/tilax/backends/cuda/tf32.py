"""TF32 rounding to nearest. The tensor cores only drop an operand's last 13 bits, which biases every sum.

    %1 = load @q[...]                       %1 = load @q[...]
    for ...                                 %4 = round_tf32 %1
      %2 = exp ...                  =>      for ...
      %3 = dot %1, %2                         %2 = exp ...
                                              %5 = round_tf32 %2
                                              %3 = dot %4, %5

A value is rounded where it is made, so once for all the loops and dots that use it. Sound because only such dots see
the rounded value. As in any rounding to nearest, a number within 2**-12 of the largest becomes infinite.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import ml_dtypes

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.dialect import machine_function
from tilax.backends.cuda.dots import is_tf32
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Block, Buffer, Builder, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite

_DIGITS = 11  # The significant bits of TF32.


def round_operands(block: Block, rounded: Collection[Buffer], known: Mapping[Value, Range]) -> Block:
    """Only TF32 dots read the buffers in `rounded`, so those are rounded when they are written."""
    everything = list(traverse.walk(block))
    operands = {x for op in everything if is_tf32(op) for x in (op.lhs, op.rhs)}
    operands |= {op.value for op in everything if isinstance(op, ops.Store) and op.buffer in rounded}
    if not operands:
        return block
    operands -= _exact_values(everything, rounded, Ranges(block, known))
    nearest: dict[Value, Value] = {}

    def rounding(b: Builder, x: Value) -> Value:
        """What a loop carries has no op that makes it, and is rounded where it is used."""
        if x in nearest or x not in operands:
            return nearest.get(x, x)
        return machine_function(b, "round_tf32", x)

    def rule(b: Builder, op: Op) -> tuple[Value, ...]:
        if is_tf32(op):
            op = replace(op, lhs=rounding(b, op.lhs), rhs=rounding(b, op.rhs))
        elif isinstance(op, ops.Store) and op.buffer in rounded:
            op = replace(op, value=rounding(b, op.value))
        b.emit(op)
        for result in traverse.results(op):
            if result in operands:
                nearest[result] = machine_function(b, "round_tf32", result)
        return ()

    return rewrite(block, rule)


def _exact_values(everything: list[Op], rounded: Collection[Buffer], ranges: Ranges) -> set[Value]:
    """The float32 values that rounding would not change, unless they have underflowed."""
    exact: set[Value] = set()
    powers_of_two: set[Value] = set()

    def is_short(x: Value) -> bool:
        if dtypes.is_float(x.dtype):
            return bool(ml_dtypes.finfo(x.dtype).nmant < _DIGITS)
        return x.dtype == dtypes.BOOL or max(map(abs, ranges.of(x))) <= 2**_DIGITS

    def is_exact(op: Op) -> bool:
        match op:
            case ops.Constant():
                return not math.isfinite(op.value) or math.ldexp(math.frexp(op.value)[0], _DIGITS).is_integer()
            case ops.Load():
                return op.buffer in rounded and (op.other is None or op.other in exact)
            case ops.Reindex() | ops.Reshape():  # By now, neither has inactive lanes.
                return op.source in exact
            case ops.Elementwise(function="convert"):
                return is_short(op.operands[0])
            case ops.Elementwise(function="select"):
                return exact.issuperset(op.operands[1:])
            case ops.Elementwise(function="abs" | "max" | "min"):
                return exact.issuperset(op.operands)
            case ops.Elementwise(function="mul"):
                return exact.issuperset(op.operands) and not powers_of_two.isdisjoint(op.operands)
        return False

    for op in everything:
        results = traverse.results(op)
        if results and results[0].dtype == dtypes.FLOAT32 and is_exact(op):
            exact.update(results)
            if isinstance(op, ops.Constant) and abs(math.frexp(op.value)[0]) == 0.5:
                powers_of_two.update(results)
    return exact
