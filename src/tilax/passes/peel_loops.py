"""Moving what only the first or the last iteration does out of a loop, without copying its body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.effects import accesses, defined_in, effects, is_injective, window_values
from tilax.ir import Affine, Block, Buffer, Kernel, Op, Order, Value, ops, traverse
from tilax.ir.builder import like
from tilax.passes.rewriter import Rewriter, is_repeatable, needed_by

_CANDIDATES = 16  # At each end of a loop, so that long kernels take linear time.


def peel_loops(kernel: Kernel) -> Kernel:
    """Put `if k == first` before its loop, and `if k == last` after it, along with stores that the next trip repeats.

    Sound when the op commutes with those that it passes in the body, and the loop runs at least once. What it needs of
    the last trip is carried out, or loaded again if no write and no synchronisation comes after the first load.
    """
    return _Peeler().run(kernel)


class _Peeler(Rewriter):
    def rewrite(self, op: Op) -> None:
        if not isinstance(op, ops.For) or op.order is not Order.SEQUENTIAL:
            return self.emit(op)
        body = list(op.body.ops)
        local = {inner.buffer for inner in body if isinstance(inner, ops.Allocate)}
        leading, trailing = self._take_leading(op, body, local), self._take_trailing(op, body, local)
        if not leading and not trailing:
            return self.emit(op)
        self.changed = True

        def peeled() -> Sequence[Value]:
            first = dict(zip(op.body.params, (self.index(op.lower), *op.inits), strict=True))
            for piece in leading:
                self.inline(piece, first)
            return self._finish(replace(op, body=replace(op.body, ops=tuple(body))), trailing)

        runs = self.holds(op.upper - op.lower - 1)
        return self.emit(ops.If(op.results, runs, self.block((), peeled), Block(yields=op.inits)))

    def _is_skipped_when(self, op: Op, guard: Affine) -> bool:
        if not isinstance(op, ops.If) or op.results or op.otherwise.ops:
            return False
        with self.facts.scope():
            self.facts.assume(guard)
            return self.facts.decide(op.condition) is False

    def _take_leading(self, loop: ops.For, body: list[Op], local: set[Buffer]) -> list[Block]:
        """Remove the branches that can run before the loop. Each comes back with what it needs from the body."""
        not_first = Affine.of(loop.counter) - loop.lower - 1
        pieces = []
        for op in [op for op in body if self._is_skipped_when(op, not_first)][:_CANDIDATES]:
            earlier = body[: body.index(op)]
            checks = [x for x in earlier if isinstance(x, ops.Assert)]
            needed = {*checks, *needed_by(earlier, [value for x in (*checks, op) for value in traverse.free_values(x)])}
            piece = (*(x for x in earlier if x in needed), op)
            cheap = all(is_repeatable(x) and not isinstance(x, ops.Dot) for x in needed)
            if cheap and local.isdisjoint(accesses(piece)) and effects(piece).commutes_with(effects(earlier)):
                pieces.append(Block(ops=piece))
                body.remove(op)
        return pieces

    def _take_trailing(self, loop: ops.For, body: list[Op], local: set[Buffer]) -> list[Op]:
        """Remove the ops that can run after the loop."""
        not_last = loop.upper - 2 - loop.counter
        inner, done = defined_in(loop), effects(body)

        def is_repeated_store(op: Op) -> bool:
            is_unseen = isinstance(op, ops.Store) and op.buffer not in done.reads and not done.synchronises
            return is_unseen and isinstance(op, ops.Store) and inner.isdisjoint(window_values(op.window))

        moved = []
        for op in [op for op in body[::-1] if is_repeated_store(op) or self._is_skipped_when(op, not_last)][
            :_CANDIDATES
        ]:
            if local.isdisjoint(accesses([op])) and effects([op]).commutes_with(effects(body[body.index(op) + 1 :])):
                moved.append(op)
                body.remove(op)
        return moved[::-1]

    def _finish(self, loop: ops.For, trailing: Sequence[Op]) -> Sequence[Value]:
        """Emit the loop, and then `trailing` with the values that the last iteration had."""
        results = like(loop.results)
        last = dict(zip(loop.body.yields, results, strict=True))
        recovered, lost = _recover(loop, traverse.free_values(Block(ops=tuple(trailing))))
        lost_results = like(lost)
        last.update(zip(lost, lost_results, strict=True))
        last[loop.counter] = self.index(loop.upper - 1)
        body = Block((*loop.body.params, *like(lost)), loop.body.ops, (*loop.body.yields, *lost))
        inits = (*loop.inits, *(self.full(value.shape, 0, value.dtype) for value in lost))
        self.emit(replace(loop, results=(*results, *lost_results), inits=inits, body=body))
        self.inline(Block(ops=(*recovered, *trailing)), last)
        return results


def _recover(loop: ops.For, values: Sequence[Value]) -> tuple[list[Op], list[Value]]:
    """Ops that give `values` again after the loop, and the values that the loop must carry out for them."""
    inner, known = defined_in(loop), {loop.counter, *loop.body.yields}
    wanted = dict.fromkeys(values)
    changed = {op.buffer for op in loop.body.ops if isinstance(op, ops.Allocate)}
    stored: dict[Value, ops.Store] = {}
    recovered: list[Op] = []
    for op in reversed(loop.body.ops):
        if isinstance(op, ops.Store) and op.buffer not in changed and _keeps_value(op, inner):
            stored[op.value] = op
        for result in traverse.results(op):
            if result not in wanted or result in known:
                continue
            if result in stored:
                recovered.append(ops.Load(result, stored[result].buffer, stored[result].window, loc=op.loc))
            elif is_repeatable(op) and not isinstance(op, ops.Dot) and getattr(op, "buffer", None) not in changed:
                recovered.append(op)
                wanted.update(dict.fromkeys(traverse.operands(op)))
            else:
                continue
            del wanted[result]
        done = effects([op])
        changed |= done.writes | (accesses([loop]).keys() if done.synchronises else set())  # By another program.
    return recovered[::-1], [value for value in wanted if value in inner and value not in known]


def _keeps_value(store: ops.Store, inner: set[Value]) -> bool:
    """Whether a load through the same window, after the loop, gives the stored value back."""
    window = store.window
    is_whole = store.value.shape == window.shape and window.is_total and is_injective(window)
    return is_whole and inner.isdisjoint(window_values(window))
