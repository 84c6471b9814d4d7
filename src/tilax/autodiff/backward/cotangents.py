"""Transposition rules: the adjoint of each linear op that has no blocks.

    %y = mul %x, %c                 =>      %x' += mul %y', %c
    %y = load @x[w]                 =>      atomic add @x'[w], %y'

A cotangent has its value's shape, and is kept in a compute type. The cotangent of a buffer is its shadow memory.
"""

from collections.abc import Container
from dataclasses import replace

from tilax.analysis.influence import Node
from tilax.analysis.windows import injective, is_box
from tilax.ir import Affine, Buffer, Builder, Op, Value, Window, dtypes, lane, lanes, linearize, ops, traverse


class Cotangents(Builder):
    def __init__(self, linear: Container[Node], *, has_padding: bool) -> None:
        super().__init__()
        self.linear = linear
        # Padding that is masked out or never stored may hold infinities. Its cotangents are zero, and must stay so.
        self.has_padding = has_padding
        self.primals: dict[Value, Value] = {}  # The latest recomputation of each value that is not linear.
        self.shadows: dict[Buffer, Buffer] = {}
        self.pending: dict[Value, Value] = {}  # The cotangents gathered so far in the block at hand.

    def zeros(self, value: Value) -> Value:
        return self.full(value.shape, 0, dtypes.widened(value.dtype))

    def take(self, value: Value) -> Value:
        return self.pending.pop(value, None) or self.zeros(value)

    def give(self, value: Value | None, cotangent: Value) -> None:
        """Add to the cotangent of an operand, summing over the axes along which it was stretched."""
        if value is None or value not in self.linear:
            return
        stretched = [axis for axis in range(len(cotangent.shape)) if not value.shape or value.shape[axis] == 1]
        cotangent = self.reduce("add", self.convert(cotangent, dtypes.widened(value.dtype)), stretched)
        cotangent = self.broadcast(cotangent, value.shape) if value.shape else self.reshape(cotangent, ())
        self.pending[value] = self.apply("add", self.pending[value], cotangent) if value in self.pending else cotangent

    def transpose_op(self, old: Op) -> None:
        op = traverse.rename(old, self.primals)
        if isinstance(op, ops.Store | ops.Atomic):
            self._write(op)
            return
        (result,) = traverse.results(op)
        if (cotangent := self.pending.pop(result, None)) is None:
            return
        match op:
            case ops.Elementwise():
                self._elementwise(op, cotangent)
            case ops.Load() | ops.Reindex():
                if op.other in self.linear:
                    self.give(op.other, self.select(self.active(op.window), self.zeros(result), cotangent))
                if isinstance(op, ops.Reindex) and op.source in self.linear:
                    self.give(op.source, self._scattered(op.source, op.window, cotangent))
                elif isinstance(op, ops.Load) and op.buffer in self.linear:
                    self.add_to(self.shadows[op.buffer], op.window, cotangent)
            case ops.Index():
                for atom, factor in op.expression.terms:
                    if isinstance(atom, Value) and atom in self.linear:
                        self.give(atom, self.index(Affine.of(cotangent) * factor, cotangent.shape, cotangent.dtype))
            case ops.Reshape():
                self.give(op.source, self.reshape(cotangent, op.source.shape))
            case ops.Concatenate():
                starts = [0] * len(result.shape)
                for operand in op.operands:
                    self.give(operand, self.slice(cotangent, starts, operand.shape))
                    starts[op.axis] += operand.shape[op.axis]
            case ops.Reduce():
                self.give(op.source, self.broadcast(cotangent, op.source.shape))
            case ops.Cumulative():
                self.give(op.source, self.cumulative("add", cotangent, op.axis, not op.reverse))
            case ops.Dot():
                self._dot(op, cotangent)

    def _elementwise(self, op: ops.Elementwise, cotangent: Value) -> None:
        first, last, zero = op.operands[0], op.operands[-1], self.constant(0, cotangent.dtype)
        match op.function:
            case "select":
                self.give(op.operands[1], self.select(first, cotangent, zero))
                self.give(last, self.select(first, zero, cotangent))
            case "mul" | "div":
                varied, factor = (first, last) if first in self.linear else (last, first)
                product = self.apply(op.function, cotangent, factor)
                if self.has_padding:
                    product = self.select(self.apply("eq", cotangent, 0), zero, product)
                self.give(varied, product)
            case _:
                self.give(last, self.apply("neg", cotangent) if op.function in ("neg", "sub") else cotangent)
                self.give(first if len(op.operands) > 1 else None, cotangent)

    def _dot(self, op: ops.Dot, cotangent: Value) -> None:
        self.give(op.acc, cotangent)
        is_left, rank = op.lhs in self.linear, len(cotangent.shape)
        if not is_left and op.rhs not in self.linear:
            return
        # Only bfloat16 has the range that a cotangent needs.
        dtype = dtypes.BFLOAT16 if op.lhs.dtype == dtypes.BFLOAT16 else cotangent.dtype
        other = self.convert(op.rhs if is_left else op.lhs, dtype)
        if self.has_padding:
            is_used = self.reduce("or", self.apply("ne", cotangent, 0), [rank - 1 - is_left])
            other = self.select(is_used, other, self.constant(0, dtype))
        operands = self.convert(cotangent, dtype), self.transpose(other, [*range(rank - 2), rank - 1, rank - 2])
        lhs, rhs = operands if is_left else operands[::-1]
        self.give(op.lhs if is_left else op.rhs, self.dot(lhs, rhs, cotangent.dtype, None, op.precision))

    def _write(self, op: ops.Store | ops.Atomic) -> None:
        shadow, window = self.shadows[op.buffer], op.window
        if op.value in self.linear:
            self.give(op.value, self.load(shadow, window if isinstance(op, ops.Atomic) else self._winners(op)))
        if isinstance(op, ops.Store):
            self.store(shadow, window, self.constant(0, shadow.dtype))

    def _winners(self, op: ops.Store) -> Window:
        """The lanes of a store that no later lane overwrites."""
        window = op.window
        if injective(window):
            return window
        ranks = self.index(linearize(lanes(window.shape), window.shape), window.shape, dtypes.INT32)
        table = self.allocate("last lanes", op.buffer.shape, dtypes.INT32, zeroed=False)
        self.store(table, window, ranks)
        wins = self.apply("eq", self.load(table, window), ranks)
        return replace(window, mask=wins if window.mask is None else self.apply("and", wins, window.mask))

    def add_to(self, buffer: Buffer, window: Window, cotangent: Value) -> None:
        """As an atomic. Those that need not be are made plain later."""
        window, cotangent = self._collapsed(window, cotangent)
        self.emit(ops.Atomic(None, "add", buffer, window, self.convert(cotangent, buffer.dtype)))

    def _collapsed(self, window: Window, cotangent: Value) -> tuple[Window, Value]:
        """Sum the lanes that differ only along axes that the window's index ignores."""
        long_axes = [n for n, size in enumerate(window.shape) if size > 1]
        idle = [n for n in long_axes if not any(x.varies_along(n) for x in window.index)]
        if not idle:
            return window, cotangent
        shape, mask = tuple(1 if n in idle else size for n, size in enumerate(window.shape)), None
        if not window.is_total:
            active = self.broadcast(self.active(window), window.shape)
            cotangent = self.select(active, cotangent, self.constant(0, cotangent.dtype))
            mask = self.reduce("or", active, idle)
        return Window(shape, window.index, (), mask), self.reduce("add", cotangent, idle)

    def _scattered(self, source: Value, window: Window, cotangent: Value) -> Value:
        """The cotangent of `source`, given that of a window on it."""
        window, cotangent = self._collapsed(window, cotangent)
        if is_box(Window(window.shape, window.index)) and all(len(x.lanes) <= 1 for x in window.index):
            if not window.is_total:
                cotangent = self.select(self.active(window), cotangent, self.constant(0, cotangent.dtype))
            return self.reindex(cotangent, _inverse(window, source))
        table = self.allocate("scattered", source.shape, cotangent.dtype)
        self.add_to(table, window, cotangent)
        return self.load(table)


def _inverse(window: Window, source: Value) -> Window:
    """For a window that is a slice, perhaps transposed or reversed: which of its lanes each element went to."""
    index, guards = [Affine()] * len(window.shape), list[Affine]()
    for position, x, size in zip(lanes(source.shape), window.index, source.shape, strict=True):
        ((axis, sign),) = x.lanes.items() or [(None, 1)]
        offset, length = (position - x.without_lanes()) * sign, 1 if axis is None else window.shape[axis]
        if axis is not None:
            index[axis] = offset
        if length != size or x != (Affine() if axis is None else lane(axis)):
            guards += offset, length - 1 - offset
    return Window(source.shape, tuple(index), tuple(guards))
