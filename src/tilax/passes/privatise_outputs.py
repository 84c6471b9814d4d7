"""Giving each step of the grid its own copy of an output window that it uses as scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilax.analysis.effects import accesses, defined_in, effects, is_injective, window_values
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Window, ops, traverse


def privatise_outputs(kernel: Kernel) -> Kernel:
    """Redirect a fixed window to scratch, which only the last step writes back.

    Sound when every step overwrites the window before reading it, and touches no other part of the buffer.
    """
    facts = Facts.throughout(kernel.body)
    changed = False

    def visit(op: Op) -> Op:
        nonlocal changed
        if isinstance(op, ops.For) and op.grid_axis is not None and op.order is not Order.PARALLEL:
            for buffer, group in accesses([op]).items():
                if buffer in kernel.outputs and _is_workspace(op, group):
                    private = _privatised([op], buffer, facts)
                    changed |= private is not None
                    op = private or op
        return traverse.map_blocks(op, visit_block)

    def visit_block(block: Block) -> Block:
        return replace(block, ops=tuple(map(visit, block.ops)))

    body = visit_block(kernel.body)
    return replace(kernel, body=body) if changed else kernel


def _is_workspace(loop: ops.For, group: Sequence[ops.Access]) -> bool:
    window = group[0].window
    if {type(op) for op in group} != {ops.Load, ops.Store} or any(op.window != window for op in group):
        return False
    is_fixed = window.is_total and is_injective(window) and defined_in(loop).isdisjoint(window_values(window))
    return is_fixed and not effects([loop]).synchronises


def _privatised(nest: Sequence[ops.For], buffer: Buffer, facts: Facts) -> ops.For | None:
    """Rewrite the innermost loop of `nest`, going further in until a body starts by overwriting the window."""
    loop = nest[-1]
    first, *others = (op for op in loop.body.ops if buffer in accesses([op]))
    if isinstance(first, ops.Store):
        return replace(loop, body=_with_copy(nest, first))
    if others or not isinstance(first, ops.For) or not facts.proves(first.upper - first.lower - 1):
        return None
    if (inner := _privatised([*nest, first], buffer, facts)) is None:
        return None
    return replace(loop, body=replace(loop.body, ops=tuple(inner if op is first else op for op in loop.body.ops)))


def _with_copy(nest: Sequence[ops.For], first: ops.Store) -> Block:
    buffer, window, body = first.buffer, first.window, nest[-1].body
    b = Builder(first.loc)
    copy = b.allocate(buffer.name, window.shape, buffer.dtype, zeroed=False)

    def redirect(block: Block) -> Block:
        moved = (
            replace(op, buffer=copy, window=Window.whole(copy.shape))
            if isinstance(op, ops.Access) and op.buffer is buffer
            else traverse.map_blocks(op, redirect)
            for op in block.ops
        )
        return replace(block, ops=tuple(moved))

    b.ops += redirect(body).ops
    tests = [b.holds(Affine.of(loop.counter) + 1 - loop.upper) for loop in nest]
    b.branch(reduce(lambda x, y: b.apply("and", x, y), tests), lambda: b.store(buffer, window, b.load(copy)))
    return replace(body, ops=tuple(b.ops))
