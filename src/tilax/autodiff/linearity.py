"""Which values and buffers of a kernel depend on some of its inputs, and whether they do so linearly."""

import itertools
from collections.abc import Collection, Iterator

from tilax.analysis.effects import window_values
from tilax.ir import Block, Buffer, Op, Value, dtypes, ops, traverse


def dependent_items(body: Block, inputs: Collection[Buffer]) -> set[Value | Buffer]:
    reaches: dict[Value | Buffer, list[Value | Buffer]] = {}
    for op in traverse.walk(body):
        for source, target in _flows(op):
            reaches.setdefault(source, []).append(target)
    found, pending = set[Value | Buffer](), list[Value | Buffer](inputs)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += reaches.get(item, ())
    return found


def _flows(op: Op) -> Iterator[tuple[Value | Buffer, Value | Buffer]]:
    if isinstance(op, ops.For | ops.While):
        following = op.body.yields[isinstance(op, ops.While) :]
        for init, param, again, result in zip(op.inits, op.carried, following, op.results, strict=True):
            yield from ((init, param), (again, param), (param, result))
    elif isinstance(op, ops.If):
        for block in traverse.blocks(op):
            yield from zip(block.yields, op.results, strict=True)
    else:
        written = [op.buffer] if isinstance(op, ops.Store | ops.Atomic) else []
        read = [op.buffer] if isinstance(op, ops.Load | ops.Atomic) else []
        sources: list[Value | Buffer] = [*traverse.operands(op), *read]
        targets: list[Value | Buffer] = [*traverse.results(op), *written]
        yield from itertools.product(sources, targets)


def is_linear(op: Op, dependent: Collection[Value | Buffer]) -> bool:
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
            return dtypes.is_float(op.result.dtype) or all(
                dtypes.is_integer(x.dtype) for x in (op.result, *op.operands)
            )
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
