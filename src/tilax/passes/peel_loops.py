"""Loop peeling without a copy of the body: what only the first or the last iteration does moves out of the loop.

    for %k in 0 .. %n                       if %n > 0
      if %k == 0: store @acc, 0               store @acc, 0
      ...                           =>        for %k in 0 .. %n
      if %k == %n - 1: store @out               ...
                                              store @out

So does a store that the next iteration overwrites. Sound when the op commutes with those that it passes in the body.
What it needs of the last iteration is carried out, or rematerialised if no write or synchronisation comes between.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.effects import accesses, defined_in, effects
from tilax.analysis.rematerialise import backward_slice, is_cheap
from tilax.analysis.windows import injective, window_values
from tilax.ir import Affine, Block, Buffer, Kernel, Op, Order, Value, ops, traverse
from tilax.ir.builder import like
from tilax.passes.rewriter import RewriterWithFacts

_CANDIDATES = 16  # At each end of a loop, so that long kernels take linear time.


def peel_loops(kernel: Kernel) -> Kernel:
    return _Peeler().run(kernel)


class _Peeler(RewriterWithFacts):
    def rewrite(self, op: Op) -> Op | None:
        if not isinstance(op, ops.For) or op.order is not Order.SEQUENTIAL:
            return None
        body = list(op.body.ops)
        local = {inner.buffer for inner in body if isinstance(inner, ops.Allocate)}
        leading, trailing = self._take_leading(op, body, local), self._take_trailing(op, body, local)
        if not leading and not trailing:
            return None

        def peeled() -> Sequence[Value]:
            first = dict(zip(op.body.params, (self.index(op.lower), *op.inits), strict=True))
            for prologue in leading:
                self.ops += traverse.clone(prologue, first).ops
            return self._finish(replace(op, body=replace(op.body, ops=tuple(body))), trailing)

        return ops.If(op.results, self.holds(op.trips - 1), self.block((), peeled), Block(yields=op.inits))

    def _is_skipped_when(self, op: Op, guard: Affine) -> bool:
        if not isinstance(op, ops.If) or op.results or op.otherwise.ops:
            return False
        with self.facts.scope():
            self.facts.assume(guard)
            return self.facts.decide(op.condition) is False

    def _take_leading(self, loop: ops.For, body: list[Op], local: set[Buffer]) -> list[Block]:
        """Remove the branches that can run before the loop. Each comes back with what it needs from the body."""
        not_first = Affine.of(loop.counter) - loop.lower - 1
        prologues = []
        for op in [op for op in body if self._is_skipped_when(op, not_first)][:_CANDIDATES]:
            earlier = body[: body.index(op)]
            checks = [x for x in earlier if isinstance(x, ops.Assert)]
            needed = {*checks, *backward_slice(earlier, traverse.free_values(Block(ops=(*checks, op))))}
            prologue = (*(x for x in earlier if x in needed), op)
            if all(map(is_cheap, needed)) and _can_pass(prologue, earlier, local):
                prologues.append(Block(ops=prologue))
                body.remove(op)
        return prologues

    def _take_trailing(self, loop: ops.For, body: list[Op], local: set[Buffer]) -> list[Op]:
        """Remove the ops that can run after the loop."""
        not_last = loop.upper - 2 - loop.counter
        inner, done = defined_in(loop), effects(body)

        def is_repeated_store(op: Op) -> bool:
            if not isinstance(op, ops.Store) or op.buffer in done.reads or done.synchronises:
                return False
            return inner.isdisjoint(window_values(op.window))

        moved = []
        candidates = [op for op in body[::-1] if is_repeated_store(op) or self._is_skipped_when(op, not_last)]
        for op in candidates[:_CANDIDATES]:
            if _can_pass([op], body[body.index(op) + 1 :], local):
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
        self.ops += traverse.clone(Block(ops=(*recovered, *trailing)), last).ops
        return results


def _can_pass(moved: Sequence[Op], passed: Sequence[Op], local: set[Buffer]) -> bool:
    return local.isdisjoint(accesses(moved)) and effects(moved).commutes_with(effects(passed))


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
            elif is_cheap(op) and getattr(op, "buffer", None) not in changed:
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
    is_whole = store.value.shape == window.shape and window.is_total and injective(window)
    return is_whole and inner.isdisjoint(window_values(window))
