"""Dropping what no output, report or other program can observe."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias, TypeVar

from tilax.analysis.effects import effects, fills
from tilax.ir import Block, Buffer, Kernel, Op, Value, Window, ops, traverse

_Node: TypeAlias = Op | Value | Buffer
_Item = TypeVar("_Item")


def remove_dead_code(kernel: Kernel) -> Kernel:
    """Drop unused ops, carried values, scratch and results of atomics, and stores that nothing can read."""
    needs: dict[_Node, list[_Node]] = defaultdict(list)
    pending: list[_Node] = list(kernel.outputs)
    _connect(kernel.body, None, needs, pending)
    live: set[_Node] = set()
    while pending:
        if (node := pending.pop()) not in live:
            live.add(node)
            pending += needs.get(node, ())
    return replace(kernel, body=_sweep(kernel.body, live))


def _connect(block: Block, parent: Op | None, needs: dict[_Node, list[_Node]], roots: list[_Node]) -> None:
    unread = _unread_stores(block)
    for op in block.ops:
        mine = needs[op]
        if parent is not None:
            mine.append(parent)
        for result in traverse.results(op):
            needs[result].append(op)
        match op:
            case ops.For() | ops.While():
                loop_control = (
                    op.lower.values + op.upper.values if isinstance(op, ops.For) else (op.condition, op.body.yields[0])
                )
                mine += loop_control
                nexts = op.body.yields[len(op.body.yields) - len(op.inits) :]
                for result, param, init, following in zip(op.results, op.carried, op.inits, nexts, strict=True):
                    needs[result].append(param)
                    needs[param] += init, following
            case ops.If():
                mine.append(op.condition)
                for result, *yielded in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    needs[result] += yielded
            case _:
                mine += traverse.operands(op)
        if isinstance(op, ops.Allocate | ops.Store | ops.Atomic) and op not in unread:
            needs[op.buffer].append(op)
        if isinstance(op, ops.Load | ops.Atomic):
            mine.append(op.buffer)
        if isinstance(op, (ops.Print, ops.Assert, *ops.TEAMWORK)) or (isinstance(op, ops.Load) and op.volatile):
            roots += (op, op.buffer) if isinstance(op, ops.Attach) else (op,)
        for inner in traverse.blocks(op):
            _connect(inner, op, needs, roots)


def _unread_stores(block: Block) -> set[Op]:
    """The block's own stores that are overwritten, or whose scratch ends, before any read."""
    found: set[Op] = set()
    ended = {op.buffer for op in block.ops if isinstance(op, ops.Allocate)}
    overwritten: dict[Buffer, set[Window]] = defaultdict(set)
    for op in reversed(block.ops):
        if isinstance(op, ops.Store):
            if op.buffer in ended or op.window in overwritten[op.buffer]:
                found.add(op)
            elif fills(op.window, op.buffer):
                ended.add(op.buffer)
            else:
                overwritten[op.buffer].add(op.window)
        elif not isinstance(op, ops.PURE):
            seen = effects([op])
            for buffer in [*ended, *overwritten] if seen.synchronises else seen.reads:
                ended.discard(buffer)
                overwritten.pop(buffer, None)
    return found


def _sweep(block: Block, live: set[_Node]) -> Block:
    return replace(block, ops=tuple(_trim(op, live) for op in block.ops if op in live))


def _trim(op: Op, live: set[_Node]) -> Op:
    if isinstance(op, ops.Atomic) and op.result not in live:
        return replace(op, result=None)
    if not isinstance(op, ops.For | ops.While | ops.If):
        return op
    keep = [value in live for value in (op.results if isinstance(op, ops.If) else op.carried)]

    def kept(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
        """Items before the carried ones, a counter or a condition, always stay."""
        flags = [True] * (len(items) - len(keep)) + keep
        return tuple(item for item, flag in zip(items, flags, strict=False) if flag)

    trimmed = replace(op, results=kept(op.results))
    if not isinstance(trimmed, ops.If):
        trimmed = replace(trimmed, inits=kept(trimmed.inits))
    return traverse.map_blocks(trimmed, lambda b: _sweep(Block(kept(b.params), b.ops, kept(b.yields)), live))
