"""Producer-consumer fusion through scratch: each row is computed in the loop that reads it, and stored from there.

    store @rows, exp (load @x)                      for %t
    for %t                                            %h = ... exp (load @x[%t]) ...
      %h = ... load @rows[%t] ...           =>        store @out[%t], %h
      store @rows[%t], %h
    store @out, (load @rows)

Sound when each step has a row of its own, and all else is rematerialised from read-only operands. A store moves into
the loop only if the loop writes every row, and nothing in between touches its target or can fail.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tilax.analysis.effects import accesses, effects
from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser
from tilax.analysis.windows import injective, is_box, length, window_values
from tilax.ir import Block, Buffer, Builder, Kernel, Op, Value, Window, ops, traverse
from tilax.ir.rewrite import Rewriter, replace_ops, update

_SHORTEST_ROW = 16  # Shorter rows would waste the vector lanes that the whole tile fills.


def forward_rows(kernel: Kernel) -> Kernel:
    return _Forwarder(kernel).run(kernel) if traverse.scratch(kernel.body) else kernel


def _is_by_rows(group: Sequence[ops.Access], loop: ops.For) -> bool:
    """Whether the accesses share a long window, which moves by its own length at each step and by nothing else."""
    window = group[0].window
    moving = [x for x in window.index if x.values]
    if len(moving) != 1 or set(window_values(window)) != {loop.counter} or not (is_box(window) and injective(window)):
        return False
    last = window.index[-1]
    return (
        list(last.lanes.values()) == [1]
        and length(last, window.shape) >= _SHORTEST_ROW
        and abs(moving[0].coefficient(loop.counter)) == length(moving[0], window.shape)
        and all(op.window == window and op in loop.body.ops and not isinstance(op, ops.Atomic) for op in group)
    )


def _is_whole(op: ops.Load | ops.Store, buffer: Buffer) -> bool:
    return op.buffer is buffer and op.window == Window.whole(buffer.shape)


class _Forwarder(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._scratch, self._read_only = traverse.scratch(kernel.body), kernel.read_only
        self._definitions = traverse.definitions(kernel.body)

    def rewrite_block(self, block: Block) -> Block:
        body = list(super().rewrite_block(block).ops)
        for at, loop in enumerate(body):
            if not isinstance(loop, ops.For) or effects([loop]).synchronises:
                continue
            replacements: dict[Op, list[Op]] = {}
            for buffer, group in accesses([loop]).items():
                if buffer in self._scratch and _is_by_rows(group, loop):
                    inside = [loop, *(op for new in replacements.values() for op in new)]
                    with suppress(CannotRematerialise):
                        replacements |= self._fuse_producer(body[:at], group[0])
                    with suppress(CannotRematerialise):
                        replacements |= self._fuse_consumer(body, loop, group[-1], set(accesses(inside)))
            body[at] = update(loop, body=replace_ops(loop.body, replacements))
        return update(block, ops=tuple(body))

    def _rows(self, b: Builder, is_visible: Callable[[Value], bool]) -> Rematerialiser:
        """A window that moves is computed again, since to slice it would keep the whole tile."""
        return Rematerialiser(
            b, self._definitions, self._read_only, lambda x, window: is_visible(x) and not window_values(window)
        )

    def _fuse_producer(self, earlier: Sequence[Op], load: ops.Access) -> dict[Op, list[Op]]:
        fill = next((op for op in reversed(earlier) if load.buffer in effects([op]).writes), None)
        if not (isinstance(load, ops.Load) and isinstance(fill, ops.Store) and _is_whole(fill, load.buffer)):
            return {}
        b, shape = Builder(load.loc), load.window.shape
        row = b.broadcast(self._rows(b, lambda _: True).value(fill.value, load.window), shape)
        return {load: [*b.ops, ops.Reindex(load.result, row, Window.whole(shape), loc=load.loc)]}

    def _fuse_consumer(self, body: list[Op], loop: ops.For, last: Op, touched: set[Buffer]) -> dict[Op, list[Op]]:
        """Move the first store that follows from what the loop leaves in a buffer to just after its `last` access."""
        if not isinstance(last, ops.Store) or not loop.trips.is_constant:
            return {}
        if loop.trips.constant * math.prod(last.window.shape) != last.buffer.size:  # The rows do not meet.
            return {}
        b, late, derived = Builder(), set(loop.results), set[Value]()
        rows = self._rows(b, lambda value: value not in late)
        for op in body[body.index(loop) + 1 :]:
            late.update(traverse.results(op))
            if isinstance(op, ops.Load) and _is_whole(op, last.buffer):
                derived.add(op.result)
                rows.known[op.result, last.window] = last.value
            elif isinstance(op, ops.PURE):
                if not derived.isdisjoint(traverse.operands(op)):
                    derived.add(op.result)
            elif isinstance(op, ops.Store) and op.value in derived:
                if op.buffer in touched | self._scratch or op.window.shape != last.buffer.shape:
                    return {}
                if not injective(op.window):
                    return {}
                b.loc = op.loc
                b.emit(replace(op, window=rows.window(op.window, last.window), value=rows.value(op.value, last.window)))
                body.remove(op)
                return {last: [last, *b.ops]}
            else:
                done = effects([op])
                if done.asserts or done.prints or done.synchronises or last.buffer in done.writes:
                    return {}
                touched |= done.reads | done.writes
        return {}
