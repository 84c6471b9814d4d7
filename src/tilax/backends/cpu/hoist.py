"""Moves the packing of an operand that a loop does not change out of that loop."""

from collections import Counter
from dataclasses import replace

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import Multiply, Nest, Transpose, accesses
from tilax.ir import Block, Builder, Op, Order, Value, ops, traverse


def hoist_packing(block: Block) -> Block:
    """Sound for a statement that is the only writer of the loop's own scratch, reads nothing that the loop changes,
    and follows no Assert, which might be what keeps its loads in bounds.
    """
    b = Builder()
    for statement in block.ops:
        statement = traverse.map_blocks(statement, hoist_packing)
        if isinstance(statement, ops.For) and statement.order is not Order.PARALLEL:
            statement = _hoist(b, statement)
        b.emit(statement)
    return replace(block, ops=tuple(b.ops))


def _hoist(b: Builder, loop: ops.For) -> ops.For:
    body = loop.body
    if any(map(ops.synchronises, statements.walk(body))):
        return loop
    writers = Counter(region.buffer for region, writes in accesses(body) if writes)
    own = {op.buffer: op for op in body.ops if isinstance(op, ops.Allocate)}
    packed = {op.rhs.buffer for op in body.ops if isinstance(op, Multiply)}
    changing: set[Value] = set(body.params)
    moved: dict[Op, None] = {}
    for statement in body.ops:
        if any(isinstance(op, ops.Assert | ops.Atomic) for op in statements.walk(statement)):
            break
        changing.update(traverse.results(statement))
        if not isinstance(statement, Nest | Transpose) or not changing.isdisjoint(statements.free_values(statement)):
            continue
        touched = list(accesses(statement))
        packs = all(region.buffer in own and region.buffer in packed for region, writes in touched if writes)
        if packs and all(writers[region.buffer] == writes for region, writes in touched):
            moved.update(dict.fromkeys([*(own[region.buffer] for region, writes in touched if writes), statement]))
    if not moved:
        return loop
    b.ops += (op for op in moved if isinstance(op, ops.Allocate))
    early = Block(ops=tuple(op for op in moved if not isinstance(op, ops.Allocate)))
    b.emit(ops.If((), b.holds(loop.upper - loop.lower - 1), early, loc=loop.loc))
    return replace(loop, body=replace(body, ops=tuple(op for op in body.ops if op not in moved)))
