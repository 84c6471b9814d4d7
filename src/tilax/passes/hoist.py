"""Loop-invariant code motion (LICM): what is the same in every iteration is computed once, before the loop.

    for %k                                  %w = load @w[...]
      %w = load @w[...]             =>      for %k
      ... %w ...                              ... %w ...

A load moves only if the loop neither writes its buffer nor synchronises. An access or a check moves only if it is in
range anyway, or if it was sure to run with no check left before it. Nothing leaves a parallel loop.
"""

from functools import cache

from tilax.analysis.effects import effects, holds_parallel_loop, is_parallel
from tilax.analysis.windows import unproven_range_guards, window_values
from tilax.ir import Kernel, Op, Value, ops, traverse
from tilax.ir.rewrite import update
from tilax.passes.rewriter import RewriterWithFacts


def hoist_scalars(kernel: Kernel) -> Kernel:
    """Hoist scalars and checks, so that later passes see which windows and conditions stay the same."""
    return _Hoister(tiles=False).run(kernel)


def hoist_loads(kernel: Kernel) -> Kernel:
    """Also hoist loads of tiles, and what is computed from them."""
    return _Hoister(tiles=True).run(kernel)


class _Hoister(RewriterWithFacts):
    def __init__(self, *, tiles: bool) -> None:
        super().__init__()
        self._tiles = tiles

    def rewrite(self, loop: Op) -> Op | None:
        if not isinstance(loop, ops.For | ops.While) or is_parallel(loop):
            return None
        done = effects([loop])
        tiles = self._tiles and not holds_parallel_loop(loop)
        runs = cache(lambda: isinstance(loop, ops.For) and self.facts.proves(loop.trips - 1))
        is_reached = True  # Whether no check or print stays in the loop before the op at hand.
        varying: set[Value] = set(loop.body.params)
        changing = done.writes | {op.buffer for op in loop.body.ops if isinstance(op, ops.Allocate)}
        kept: list[Op] = []
        for op in loop.body.ops:
            if not varying.isdisjoint(traverse.operands(op)):
                moves = False
            elif isinstance(op, ops.Load):
                moves = not done.synchronises and op.buffer not in changing and (tiles or not op.result.shape)
            elif isinstance(op, ops.PURE):
                # A tile made from nothing, or from a smaller one, is cheaper to make again than to keep.
                sizes = [value.size for value in traverse.operands(op)]
                moves = not op.result.shape or (tiles and op.result.size <= max(sizes, default=0))
            else:
                moves = isinstance(op, ops.Assert)
            if moves and (_cannot_fail(op) or (is_reached and runs()) or self._is_in_range(op)):
                self.emit(op)
            else:
                kept.append(op)
                varying.update(traverse.results(op))
                if is_reached and not isinstance(op, ops.PURE):
                    passed = effects([op])
                    is_reached = not (passed.asserts or passed.prints)
        return update(loop, body=update(loop.body, ops=tuple(kept)))

    def _is_in_range(self, op: Op) -> bool:
        if not isinstance(op, ops.Load | ops.Reindex):
            return False
        source = op.buffer if isinstance(op, ops.Load) else op.source
        return not unproven_range_guards(op.window, source.shape, self.facts)


def _cannot_fail(op: Op) -> bool:
    return isinstance(op, ops.PURE) and not (isinstance(op, ops.Reindex) and window_values(op.window))
