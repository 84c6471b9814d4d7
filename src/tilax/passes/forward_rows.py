"""Removing scratch that only hands rows to a loop, or collects rows from it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tilax.analysis.effects import accesses, effects, is_box, is_injective, window_values
from tilax.analysis.facts import through
from tilax.analysis.pieces import read_only_operands
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Value, Window, broadcast_shapes, ops, traverse
from tilax.ir.rewrite import replace_ops

_SHORTEST_ROW = 16  # Shorter rows would waste the vector lanes that the whole tile fills.
_DEEPEST = 64  # The longest chain of ops that moves.


def forward_rows(kernel: Kernel) -> Kernel:
    """Compute rows of scratch in the loop that reads them, and store rows where they would be copied afterwards.

    Sound when each step has a row of its own, and the rest of what is computed comes from read-only operands. A store
    moves into a loop only if the loop writes every row, and nothing in between touches its target or can fail.
    """
    forwarder = _Forwarder(kernel)
    body = forwarder.visit(kernel.body)
    return replace(kernel, body=body) if forwarder.changed else kernel


class _NotByRowsError(Exception):
    """A tile cannot be computed a row at a time."""


class _Rows(Builder):
    """Computes windows of tiles inside a loop. `late` holds the values that are defined only after it."""

    def __init__(self, definitions: Mapping[Value, Op], read_only: set[Buffer], late: set[Value]) -> None:
        super().__init__()
        self._definitions, self._read_only, self._late = definitions, read_only, late
        self.known: dict[tuple[Value, Window], Value] = {}

    def part(self, value: Value, window: Window, depth: int = _DEEPEST) -> Value:
        """What `value`, stretched, holds in `window`. The result may need stretching too."""
        index = tuple(x if n > 1 else Affine() for x, n in zip(window.index, value.shape, strict=False))
        window = Window(window.shape if index else (), index)
        if (value, window) not in self.known:
            self.known[value, window] = self._compute(value, window, depth - 1)
        return self.known[value, window]

    def _compute(self, value: Value, window: Window, depth: int) -> Value:
        if value not in self._late and not window_values(window):
            return self.reindex(value, window)
        match op := self._definitions.get(value) if depth else None:
            case ops.Constant():
                return self.constant(op.value, value.dtype)
            case ops.Index():
                return self.index(self._expression(op.expression, window, depth), window.shape, value.dtype)
            case ops.Elementwise():
                operands = tuple(self.part(x, window, depth) for x in op.operands)
                result = Value(broadcast_shapes(*(x.shape for x in operands)), value.dtype)
                self.emit(replace(op, result=result, operands=operands))
                return result
            case ops.Reindex() if op.window.is_total:
                return self.part(op.source, self.window(op.window, window, depth), depth)
            case ops.Load() if op.buffer in self._read_only and not op.volatile:
                other = op.other and self.part(op.other, window, depth)
                return self.load(op.buffer, self.window(op.window, window, depth), other)
        raise _NotByRowsError

    def _expression(self, expression: Affine, window: Window, depth: int) -> Affine:
        moved = expression.substitute(lambda x: self.part(x, window, depth) if isinstance(x, Value) else x)
        if (seen := through(moved, window)) is None:
            raise _NotByRowsError
        return seen

    def window(self, outer: Window, window: Window, depth: int = _DEEPEST) -> Window:
        """The part of `outer` that lies in `window`."""
        moved = outer.map_expressions(lambda x: self._expression(x, window, depth))
        return replace(moved, shape=window.shape, mask=outer.mask and self.part(outer.mask, window, depth))


def _is_row(window: Window, loop: ops.For) -> bool:
    """Whether a window moves by its own length at each step, depends on nothing else, and is long enough."""
    moving = [axis for axis, x in enumerate(window.index) if x.values]
    if len(moving) != 1 or set(window_values(window)) != {loop.counter}:
        return False
    if not is_box(window) or not is_injective(window):
        return False
    last, x = window.index[-1], window.index[moving[0]]
    if list(last.lanes.values()) != [1] or window.shape[next(iter(last.lanes))] < _SHORTEST_ROW:
        return False
    length = 1 + sum(window.shape[axis] - 1 for axis in x.lanes)
    return abs(x.coefficient(loop.counter)) == length


def _covers(window: Window, loop: ops.For, buffer: Buffer) -> bool:
    """Whether the steps of a loop, whose windows are in range and do not meet, touch all of a buffer."""
    trips = loop.upper - loop.lower
    return trips.is_constant and trips.constant * math.prod(window.shape) == buffer.size


def _is_whole(op: Op, buffer: Buffer) -> bool:
    return isinstance(op, ops.Load | ops.Store) and op.window == Window.whole(buffer.shape)


class _Forwarder:
    def __init__(self, kernel: Kernel) -> None:
        self.changed = False
        self._scratch = traverse.scratch(kernel.body)
        self._read_only = read_only_operands(kernel)
        self._definitions = traverse.definitions(kernel.body)

    def visit(self, block: Block) -> Block:
        body = [traverse.map_blocks(op, self.visit) for op in block.ops]
        for at, loop in enumerate(body):
            if isinstance(loop, ops.For):
                replacements: dict[Op, list[Op]] = {}
                for group, window in self._row_buffers(loop):
                    inside = [loop, *(op for new in replacements.values() for op in new)]
                    with suppress(_NotByRowsError):
                        replacements |= self._feed(body[:at], group, window)
                    with suppress(_NotByRowsError):
                        replacements |= self._drain(body, loop, group[-1], set(accesses(inside)))
                if replacements:
                    self.changed = True
                    body[at] = replace(loop, body=replace_ops(loop.body, replacements))
        return replace(block, ops=tuple(body))

    def _row_buffers(self, loop: ops.For) -> Iterator[tuple[list[ops.Access], Window]]:
        """The accesses to each scratch buffer of which a step sees one window, its own."""
        for buffer, group in accesses([loop]).items():
            window = group[0].window
            if buffer not in self._scratch or not _is_row(window, loop) or effects([loop]).synchronises:
                continue
            if all(op.window == window and op in loop.body.ops and not isinstance(op, ops.Atomic) for op in group):
                yield group, window

    def _feed(self, earlier: Sequence[Op], group: Sequence[ops.Access], window: Window) -> dict[Op, list[Op]]:
        load = group[0]
        fill = next((op for op in reversed(earlier) if load.buffer in effects([op]).writes), None)
        if not (isinstance(load, ops.Load) and isinstance(fill, ops.Store) and _is_whole(fill, load.buffer)):
            return {}
        rows = _Rows(self._definitions, self._read_only, set())
        rows.loc = load.loc
        row = rows.broadcast(rows.part(fill.value, window), window.shape)
        return {load: [*rows.ops, ops.Reindex(load.result, row, Window.whole(window.shape), loc=load.loc)]}

    def _drain(self, body: list[Op], loop: ops.For, last: ops.Access, touched: set[Buffer]) -> dict[Op, list[Op]]:
        """Move the first store that follows from what the loop leaves in a buffer to just after its `last` access."""
        if not isinstance(last, ops.Store) or not _covers(last.window, loop, last.buffer):
            return {}
        at, late, derived = body.index(loop), set(loop.results), set[Value]()
        rows = _Rows(self._definitions, self._read_only, late)
        for position, op in enumerate(body[at + 1 :], at + 1):
            late.update(traverse.results(op))
            if isinstance(op, ops.Load) and op.buffer is last.buffer and _is_whole(op, last.buffer):
                derived.add(op.result)
                rows.known[op.result, last.window] = last.value
            elif isinstance(op, ops.PURE):
                if not derived.isdisjoint(traverse.operands(op)):
                    derived.add(op.result)
            elif isinstance(op, ops.Store) and op.value in derived:
                if op.buffer in touched or op.buffer in self._scratch:
                    return {}
                if op.window.shape != last.buffer.shape or not is_injective(op.window):
                    return {}
                rows.loc = op.loc
                rows.store(op.buffer, rows.window(op.window, last.window), rows.part(op.value, last.window))
                del body[position]
                return {last: [last, *rows.ops]}
            else:
                done = effects([op])
                if done.asserts or done.prints or done.synchronises or last.buffer in done.writes:
                    return {}
                touched |= done.reads | done.writes
        return {}
