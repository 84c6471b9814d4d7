"""Whether an op is linear in the values and buffers that depend on some of a kernel's inputs."""

from collections.abc import Container

from tilax.analysis.influence import Node
from tilax.analysis.windows import window_values
from tilax.ir import Op, dtypes, ops, traverse


def is_linear(op: Op, dependent: Container[Node]) -> bool:
    """Whether `op` is linear in those of its operands that are `dependent`. A term that is not counts as zero."""
    varied = [value in dependent for value in traverse.operands(op)]
    if isinstance(op, ops.Atomic) and op.buffer in dependent and op.kind != "add":
        return False
    if not any(varied):
        return True
    if isinstance(op, ops.Access | ops.Reindex) and any(value in dependent for value in window_values(op.window)):
        return False
    match op:
        case ops.Elementwise(function="convert"):
            source, target = op.operands[0].dtype, op.result.dtype
            return dtypes.is_float(target) or (dtypes.is_integer(source) and dtypes.is_integer(target))
        case ops.Elementwise(function="mul") | ops.Dot():
            return not all(varied[:2])
        case ops.Elementwise(function="div"):
            return not varied[1] and dtypes.is_float(op.result.dtype)
        case ops.Elementwise():
            return op.function in ("add", "sub", "neg") or (op.function == "select" and not varied[0])
        case ops.Index():
            return True
        case ops.Reduce() | ops.Cumulative():
            return op.combiner == "add"
        case ops.Atomic():
            return op.kind == "add"
    return isinstance(op, ops.Load | ops.Store | ops.Reindex | ops.Reshape | ops.Concatenate | ops.For | ops.If)
