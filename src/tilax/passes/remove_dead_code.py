"""Dead code and dead store elimination, by marking from what can be observed and sweeping the rest.

    %0 = load @x
    %1 = exp %0                     %0 = load @x
    store @out, %1          =>      store @out, %0
    store @out, %0

Unused carried values, scratch and results of atomics go too. Sound because every op with another effect is kept, as is
each write to memory that outlives the code, unless it is overwritten before any read or synchronisation.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tilax.analysis.effects import effects, impure_ops
from tilax.analysis.influence import Node, dependence_graph, reachable
from tilax.analysis.windows import covers
from tilax.ir import Block, Buffer, Kernel, Op, Window, ops, traverse
from tilax.ir.rewrite import Root, keep_carries, update

_REMOVABLE = (ops.Allocate, ops.Load, ops.Store, ops.Atomic, ops.For, ops.While, ops.If)  # Beside the pure ops.


def remove_dead_code(root: Root, keeping: Iterable[Op] = ()) -> Root:
    """What outlives a kernel is its outputs. What outlives a block is all memory that it does not allocate."""
    body: Block = root.body if isinstance(root, Kernel) else root
    needs = dependence_graph(body)
    impure: list[Op] = impure_ops(body.ops)
    blocks = [body, *(block for op in impure for block in traverse.blocks(op))]
    dead_stores = {store for block in blocks for store in _dead_stores(block)}
    for buffer in {store.buffer for store in dead_stores}:
        needs[buffer] = [op for op in needs[buffer] if op not in dead_stores]
    observed: list[Node] = [*keeping, *body.yields, *filter(_is_observed, impure)]
    observed += [op.buffer for op in impure if isinstance(op, ops.Attach)]
    if isinstance(root, Block):
        observed += effects(body.ops).writes - traverse.scratch(body)
        return _sweep(root, reachable(needs, observed))
    return update(root, body=_sweep(body, reachable(needs, [*observed, *root.outputs])))


def _is_observed(op: Op) -> bool:
    return not isinstance(op, _REMOVABLE) or (isinstance(op, ops.Load) and op.volatile)


def _dead_stores(block: Block) -> list[ops.Store]:
    """The block's own stores that are overwritten, or whose scratch ends, before any read."""
    found = []
    ended = {op.buffer for op in block.ops if isinstance(op, ops.Allocate)}
    overwritten: dict[Buffer, set[Window]] = defaultdict(set)
    for op in reversed(block.ops):
        if isinstance(op, ops.Store):
            if op.buffer in ended or op.window in overwritten[op.buffer]:
                found.append(op)
            elif covers(op.window, op.buffer):
                ended.add(op.buffer)
            else:
                overwritten[op.buffer].add(op.window)
        elif (ended or overwritten) and not isinstance(op, ops.PURE):
            seen = effects([op])
            for buffer in [*ended, *overwritten] if seen.synchronises else seen.reads:
                ended.discard(buffer)
                overwritten.pop(buffer, None)
    return found


def _sweep(block: Block, live: set[Node]) -> Block:
    return update(block, ops=tuple(_trim(op, live) for op in block.ops if op in live))


def _trim(op: Op, live: set[Node]) -> Op:
    if isinstance(op, ops.PURE):
        return op
    if isinstance(op, ops.Atomic) and op.result and op.result not in live:
        return replace(op, result=None)
    if isinstance(op, ops.For | ops.While | ops.If):
        op = keep_carries(op, [value in live for value in (op.results if isinstance(op, ops.If) else op.carried)])
    return traverse.map_blocks(op, lambda block: _sweep(block, live))
