"""Fast math: the machine's quick exponential and division, where the digits that they lose are then rounded away.

    %0 = exp %x                             %0 = ex2.approx (mul %x, log2 e)
    %1: bfloat16 = convert %0       =>      %1: bfloat16 = convert %0

Both are within 2 ulps of float32. `exp` also rounds its argument once, which costs about as many ulps as the argument
is large. A subtraction could bring those digits to the front, so what feeds one keeps the slow `exp`.
"""

import math

from tilax.backends.cuda.dialect import machine_function
from tilax.ir import Block, Builder, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite

_SMOOTH = frozenset({"add", "sub", "mul", "div", "neg", "select", "exp", "exp2"})


def use_quick_math(block: Block) -> Block:
    exact, exponentials = _needed_exactly(block), {op.result for op in quick_exponentials(block)}

    def rule(b: Builder, op: Op) -> Value | None:
        if not isinstance(op, ops.Elementwise) or op.result.dtype != dtypes.FLOAT32 or op.result in exact:
            return None
        if op.function == "exp" and op.result in exponentials:
            return machine_function(b, "quick_exp2", b.apply("mul", op.operands[0], math.log2(math.e)))
        return machine_function(b, f"quick_{op.function}", *op.operands) if op.function in ("exp2", "div") else None

    return rewrite(block, rule)


def quick_exponentials(block: Block) -> list[ops.Elementwise]:
    """The `exp` and `exp2` ops whose argument may be rounded once more."""
    slow = _needed_exactly(block) | _may_cancel(block)
    found = (op for op in traverse.walk(block) if isinstance(op, ops.Elementwise) and op.function in ("exp", "exp2"))
    return [op for op in found if op.result.dtype == dtypes.FLOAT32 and op.result not in slow]


def _needed_exactly(block: Block) -> set[Value]:
    """The values whose last bits may show: all but those that reach only narrow floats, tensor cores and sums.

    A sum alone is no excuse, so a value must also be rounded somewhere.
    """
    exact, rounded = set(block.yields), set[Value]()
    everything = list(traverse.walk(block))
    exact.update(value for op in everything for inner in traverse.blocks(op) for value in inner.yields)
    for op in reversed(everything):
        operands = traverse.operands(op)
        exact.update(value for value in traverse.results(op) if value not in rounded)
        match op:
            case ops.Elementwise(function="convert", result=x) if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4:
                rounded.update(operands)
            case ops.Dot(precision="default" | "high"):
                rounded.update((op.lhs, op.rhs))
                exact.update(operands[2:])
            case ops.Reduce(combiner="add"):
                pass
            case ops.Elementwise() | ops.Reindex() if op.result not in exact and _is_smooth(op):
                rounded.update(operands)
            case _:
                exact.update(operands)
    return exact


def _may_cancel(block: Block) -> set[Value]:
    """The values that reach an addition or a subtraction before they are rounded."""
    definitions, found = traverse.definitions(block), set[Value]()

    def is_harmless(x: Value, y: Value) -> bool:
        """`exp(x) - 1` cancels only where `x` is small, and `exp(x) + 1` never does."""
        match definitions.get(x), definitions.get(y):
            case ops.Elementwise(function="exp"), ops.Constant(value=1 | -1):
                return True
        return False

    for op in reversed(list(traverse.walk(block))):
        if isinstance(op, ops.Elementwise) and op.function in ("add", "sub"):
            if op.result in found or not (is_harmless(*op.operands) or is_harmless(*op.operands[::-1])):
                found.update(op.operands)
        elif isinstance(op, ops.Elementwise | ops.Reindex) and _is_smooth(op) and op.result in found:
            found.update(traverse.operands(op))
    return found


def _is_smooth(op: ops.Elementwise | ops.Reindex) -> bool:
    return isinstance(op, ops.Reindex) or op.function in _SMOOTH
