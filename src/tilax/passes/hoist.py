"""Moving what a loop does not change out of it."""

from __future__ import annotations

from dataclasses import replace

from tilax.analysis.effects import effects, unproven_range_guards, window_values
from tilax.ir import Kernel, Op, Order, Value, ops, traverse
from tilax.passes.rewriter import Rewriter, holds_parallel_loop


def hoist_scalars(kernel: Kernel) -> Kernel:
    """Hoist invariant scalars and checks, so that later passes see which windows and conditions stay the same."""
    return _Hoister(tiles=False).run(kernel)


def hoist_loads(kernel: Kernel) -> Kernel:
    """Also hoist invariant tile loads, and what is computed from them, but never out of a parallel loop."""
    return _Hoister(tiles=True).run(kernel)


class _Hoister(Rewriter):
    """An access moves only if it is in range anyway, or if it ran unconditionally with no check left before it."""

    def __init__(self, *, tiles: bool) -> None:
        super().__init__()
        self._tiles = tiles

    def rewrite(self, op: Op) -> None:
        if isinstance(op, ops.While) or (isinstance(op, ops.For) and op.order is not Order.PARALLEL):
            op = self._hoist_from(op)
        self.emit(op)

    def _hoist_from(self, loop: ops.For | ops.While) -> Op:
        done = effects([loop])
        tiles = self._tiles and not holds_parallel_loop(loop)
        certain = isinstance(loop, ops.For) and self.facts.proves(loop.upper - loop.lower - 1)
        varying: set[Value] = set(loop.body.params)
        changing = done.writes | {op.buffer for op in loop.body.ops if isinstance(op, ops.Allocate)}
        kept: list[Op] = []
        for op in loop.body.ops:
            if isinstance(op, ops.Load):
                moves = not done.synchronises and op.buffer not in changing and (tiles or not op.result.shape)
            elif isinstance(op, ops.PURE):
                # A tile made from nothing, or from a smaller one, is cheaper to make again than to keep.
                sizes = [value.size for value in traverse.operands(op)]
                moves = not op.result.shape or (tiles and op.result.size <= max(sizes, default=0))
            else:
                moves = certain and isinstance(op, ops.Assert)
            if moves and varying.isdisjoint(traverse.operands(op)) and (certain or self._is_in_range(op)):
                self.emit(op)
                self.changed = True
            else:
                kept.append(op)
                varying.update(traverse.results(op))
                if certain and not isinstance(op, ops.PURE):
                    passed = effects([op])
                    certain = not (passed.asserts or passed.prints)
        return replace(loop, body=replace(loop.body, ops=tuple(kept)))

    def _is_in_range(self, op: Op) -> bool:
        if not isinstance(op, ops.Load | ops.Reindex):
            return True
        window, source = op.window, op.buffer if isinstance(op, ops.Load) else op.source
        if isinstance(op, ops.Reindex) and not window_values(window):
            return True
        return not unproven_range_guards(window, source.shape, self.facts)
