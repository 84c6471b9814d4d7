"""The program dependence graph: what each op, value and buffer depends on, through data, memory or control.

It ignores the order of accesses and takes each buffer as a whole, so it may have too many edges, but never too few.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from tilax.ir import Block, Buffer, Kernel, Op, Value, ops, traverse

Node: TypeAlias = Op | Value | Buffer
_WRITERS = (ops.Allocate, ops.Store, ops.Atomic, *ops.TEAMWORK)


def dependence_graph(body: Block) -> dict[Node, list[Node]]:
    """A loop or a branch depends only on what decides whether its blocks run, and the ops in them depend on it."""
    needs: dict[Node, list[Node]] = defaultdict(list)
    for op in traverse.walk(body):
        mine = needs[op]
        for result in traverse.results(op):
            needs[result].append(op)
        if isinstance(op, ops.PURE):
            mine += traverse.operands(op)
            continue
        if isinstance(op, ops.For | ops.While):
            mine += traverse.deciding(op) if isinstance(op, ops.For) else (op.condition, op.body.yields[0])
            for carry in op.carries:
                needs[carry.result].append(carry.param)
                needs[carry.param] += carry.init, carry.following
        elif isinstance(op, ops.If):
            mine.append(op.condition)
            for result, *yielded in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                needs[result] += yielded
        else:
            mine += traverse.operands(op)
        if isinstance(op, _WRITERS):
            needs[op.buffer].append(op)
        if isinstance(op, (ops.Load, ops.Atomic, *ops.TEAMWORK)):
            mine.append(op.buffer)
        for block in traverse.blocks(op):
            for inner in block.ops:
                needs[inner].append(op)
    return needs


def reachable(edges: Mapping[Node, Iterable[Node]], roots: Iterable[Node]) -> set[Node]:
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += edges.get(node, ())
    return found


def influenced(kernel: Kernel, sources: Iterable[Buffer]) -> set[Node]:
    """Taint analysis: all that may depend on the contents of `sources`."""
    feeds: dict[Node, list[Node]] = defaultdict(list)
    for node, needed in dependence_graph(kernel.body).items():
        for source in needed:
            feeds[source].append(node)
    return reachable(feeds, sources)
