"""LICM for packing: a dot's operand that a loop does not change is packed once, before the loop.

    for %i                                    if the loop has a trip: @packed = pack @w
      @packed = pack @w               =>      for %i
      multiply @x[%i], @packed                  multiply @x[%i], @packed

Sound for a statement that is the only writer of the loop's own scratch, reads nothing that the loop changes, and
follows no Assert, which might be what keeps its loads in bounds.
"""

from collections import Counter
from dataclasses import replace

from tilax.backends.cpu import statements
from tilax.backends.cpu.statements import LoopNest, Multiply, ThinMultiply, Transpose, accesses
from tilax.ir import Block, Builder, Op, Order, Value, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import rewrite


def hoist_packing(body: Block) -> Block:
    return rewrite(body, _hoist)


def _hoist(b: Builder, loop: Op) -> Op | None:
    if not isinstance(loop, ops.For) or loop.order is Order.PARALLEL:
        return None
    body = loop.body
    packed = {op.rhs.buffer for op in body.ops if isinstance(op, Multiply)}
    packed |= {op.lhs.buffer for op in body.ops if isinstance(op, Multiply | ThinMultiply)}
    if not packed or any(map(ops.synchronises, statements.walk(body))):
        return None
    writers = Counter(region.buffer for region, writes in accesses(body) if writes)
    own = {op.buffer: op for op in body.ops if isinstance(op, ops.Allocate)}
    changing: set[Value] = set(body.params)
    moved: dict[Op, None] = {}
    for statement in body.ops:
        if any(isinstance(op, ops.Assert | ops.Atomic) for op in statements.walk(statement)):
            break
        changing.update(traverse.results(statement))
        if not isinstance(statement, LoopNest | Transpose) or not changing.isdisjoint(statements.uses(statement)):
            continue
        touched = list(accesses(statement))
        packs = all(region.buffer in own and region.buffer in packed for region, writes in touched if writes)
        if packs and all(writers[region.buffer] == writes for region, writes in touched):
            moved.update(dict.fromkeys([*(own[region.buffer] for region, writes in touched if writes), statement]))
    if not moved:
        return None
    remark("done", "An operand of a dot is packed once, before this loop.", loop.loc)
    b.ops += (op for op in moved if isinstance(op, ops.Allocate))
    early = Block(ops=tuple(op for op in moved if not isinstance(op, ops.Allocate)))
    b.emit(ops.If((), b.holds(loop.upper - loop.lower - 1), early, loc=loop.loc))
    return replace(loop, body=replace(body, ops=tuple(op for op in body.ops if op not in moved)))
