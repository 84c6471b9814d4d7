"""Constant folding at every iteration: computing with NumPy what does not depend on memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from tilax.ir import Affine, Block, Lane, Op, Shape, Value, numerics, ops
from tilax.ir.numerics import Array
from tilax.ir.remarks import remark

_POINTS = 1 << 16
_ELEMENTS = 1 << 21  # In one array.
_BUDGET = 1 << 25  # In all arrays together. Past it, nothing more is known.
_DEPTH = 64


class Points:
    """The times that a block runs, in order. Arrays have one leading axis over the points, which may be stretched.

    `certain` says that each point does run, and `complete` that none is left out.
    """

    def __init__(self, definitions: Mapping[Value, Op], parent: Points | None = None, origin: Array | None = None):
        self._definitions = definitions
        self._parent = parent
        self._origin = np.zeros(1, np.int64) if origin is None else origin
        self._counters: dict[Value, Array] = {}
        self._known: dict[Value, Array | None] = {}
        self._root: Points = parent._root if parent else self
        self._spent = 0
        self.count = len(self._origin)
        self.certain: bool = parent.certain if parent else True
        self.complete: bool = parent.complete if parent else True

    def enter(self, op: Op, block: Block) -> Points:
        """The points of a block of `op`. Where that is not known, one uncertain point for each of these."""
        if isinstance(op, ops.If) and (condition := self.value(op.condition)) is not None:
            taken = np.broadcast_to(condition, self.count) == (block is op.then)
            return Points(self._definitions, self, np.flatnonzero(taken))
        if isinstance(op, ops.For):
            lower, upper = self.at_each(op.lower), self.at_each(op.upper)
            if lower is not None and upper is not None:
                return self._iterations(op, lower, upper)
        return self.somewhere()

    def somewhere(self) -> Points:
        """The points of a block within this one, of which nothing is known."""
        inner = Points(self._definitions, self, np.arange(self.count))
        inner.certain = False
        return inner

    def at(self, counter: Value, position: int) -> Points:
        """These points, at one trip of a loop within them."""
        inner = self.somewhere()
        inner._counters[counter] = np.full(self.count, position, np.int64)
        return inner

    def _iterations(self, loop: ops.For, lower: Array, upper: Array) -> Points:
        trips = np.maximum(upper - lower, 0)
        complete = trips.sum(dtype=np.float64) <= _POINTS
        kept = trips if complete else np.minimum(trips, max(2, _POINTS // self.count))
        origin = np.repeat(np.arange(self.count), kept)
        step = np.arange(len(origin)) - (np.cumsum(kept) - kept)[origin]
        # Of too long a loop, keep both ends.
        counter = lower[origin] + np.where(step < kept[origin] // 2, step, step + (trips - kept)[origin])
        if len(origin) > _POINTS:
            origin, counter = (np.concatenate([x[: _POINTS // 2], x[-_POINTS // 2 :]]) for x in (origin, counter))
        inner = Points(self._definitions, self, origin)
        self._root._spent += len(origin)
        inner._counters[loop.counter] = counter
        if not complete:
            inner.complete = False
            remark("budget", f"A loop runs over {_POINTS:,} times, so its indices were not all listed.", loop.loc)
        return inner

    def origins(self, ancestor: Points) -> Array:
        """For each point, the point of `ancestor` within which it runs."""
        if self is ancestor or self._parent is None:
            return np.arange(self.count)
        return self._parent.origins(ancestor)[self._origin]

    def _affords(self, size: int) -> bool:
        if self.count * size <= _ELEMENTS:
            self._root._spent += self.count * size
            if self._root._spent <= _BUDGET:
                return True
        remark("budget", "Some indices take too many values to be listed, so they count as unknown.")
        return False

    def _counter(self, value: Value) -> Array | None:
        if value in self._counters or self._parent is None:
            return self._counters.get(value)
        outer = self._parent._counter(value)
        return None if outer is None else outer[self._origin]

    def value(self, value: Value, depth: int = _DEPTH) -> Array | None:
        if value not in self._known:
            op = self._definitions.get(value)
            if op is None:
                self._known[value] = self._counter(value)
            elif depth and self._affords(value.size):
                self._known[value] = self._result(op, depth - 1)
        return self._known.get(value)

    def stretched(self, value: Value, shape: Shape, depth: int = _DEPTH) -> Array | None:
        """`value`, with as many axes as a tile of `shape`."""
        found = self.value(value, depth)
        return found if found is None or value.shape else found.reshape(-1, *(1 for _ in shape))

    def expression(self, expression: Affine, shape: Shape = (), depth: int = _DEPTH) -> Array | None:
        if not self._affords(math.prod(shape)) or expression.largest_number >> 63:
            return None
        total = np.full((1,) * (1 + len(shape)), expression.constant, np.int64)
        for atom, n in expression.terms:
            term: Array | None
            if isinstance(atom, Lane):
                term = np.arange(shape[atom.axis]).reshape(-1, *(1 for _ in shape[atom.axis + 1 :]))
            elif (term := self.stretched(atom, shape, depth)) is None:
                return None
            total = total + n * term.astype(np.int64)
        return total

    def at_each(self, expression: Affine) -> Array | None:
        """A scalar expression, with one element for each point."""
        found = self.expression(expression) if expression.is_scalar else None
        return None if found is None else np.broadcast_to(found, self.count)

    def _result(self, op: Op, depth: int) -> Array | None:
        match op:
            case ops.Constant():
                return numerics.from_scalar(op.value, op.result.dtype).reshape(1)
            case ops.Index():
                found = self.expression(op.expression, op.result.shape, depth)
                return None if found is None else found.astype(op.result.dtype)
            case ops.Elementwise():
                operands = []
                for x in op.operands:
                    if (found := self.stretched(x, op.result.shape, depth)) is None:
                        return None
                    operands.append(found)
                return numerics.evaluate(op.function, operands, op.result.dtype)
            case ops.Reindex() if op.window.is_total and (source := self.value(op.source, depth)) is not None:
                index = [np.arange(len(source)).reshape(-1, *(1 for _ in op.result.shape))]
                for expression, size in zip(op.window.index, source.shape[1:], strict=True):
                    if (found := self.expression(expression, op.result.shape, depth)) is None:
                        return None
                    index.append(np.clip(found, 0, size - 1))
                return np.asarray(source[tuple(index)])
        return None
