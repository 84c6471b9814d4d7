"""Appending ops to a block, with their result types worked out."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tilax.errors import Location
from tilax.ir import dtypes, functions, ops
from tilax.ir.affine import Affine, Indexable, Window, lane, lanes
from tilax.ir.dtypes import DType
from tilax.ir.functions import Combiner, Scalar
from tilax.ir.ops import Block, Op, Order
from tilax.ir.values import Buffer, Shape, Value, broadcast_shapes

Body: TypeAlias = Callable[..., Sequence[Value] | None]


def like(values: Sequence[Value]) -> tuple[Value, ...]:
    """Fresh values of the same types."""
    return tuple(Value(value.shape, value.dtype) for value in values)


def extent(expression: Affine, shape: Shape) -> Shape:
    """The least shape that holds `expression`, whose lanes are those of `shape`."""
    if expression.is_scalar:
        return ()
    return tuple(n if expression.varies_along(axis) else 1 for axis, n in enumerate(shape))


def _rounded(value: Scalar, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype).astype(dtypes.widened(dtype)).item()


_rounded_integer = functools.lru_cache(4096)(_rounded)  # Not for floats: 0.0 and -0.0 are equal keys.


class Builder:
    def __init__(self, loc: Location | None = None) -> None:
        self.ops: list[Op] = []
        self.loc = loc

    def emit(self, op: Op) -> None:
        self.ops.append(replace(op, loc=self.loc) if op.loc is None and self.loc is not None else op)

    def _define(self, kind: Callable[..., Op], shape: Shape, dtype: DType, *operands: Any) -> Value:
        return self.fold(kind(Value(tuple(shape), dtype), *operands, loc=self.loc))

    def fold(self, op: Any) -> Value:
        """Emit an op that has one result. A builder that simplifies may give another value for it."""
        self.emit(op)
        result: Value = op.result
        return result

    @contextmanager
    def at(self, loc: Location | None) -> Iterator[None]:
        outer, self.loc = self.loc, loc or self.loc
        try:
            yield
        finally:
            self.loc = outer

    def block(self, params: Sequence[Value], body: Body) -> Block:
        """Collect what `body(*params)` emits. It returns the values to yield."""
        outer, self.ops = self.ops, []
        try:
            yields = body(*params) or ()
            return Block(tuple(params), tuple(self.ops), tuple(yields))
        finally:
            self.ops = outer

    def constant(self, value: Scalar, dtype: DType) -> Value:
        exact = _rounded_integer(value, dtype) if type(value) is int else _rounded(value, dtype)
        return self._define(ops.Constant, (), dtype, exact)

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Value:
        return self.broadcast(self.constant(value, dtype), shape)

    def index(self, expression: Indexable, shape: Shape = (), dtype: DType = dtypes.INDEX) -> Value:
        return self._define(ops.Index, shape, dtype, Affine.of(expression))

    def holds(self, guard: Affine, shape: Shape = ()) -> Value:
        """`guard >= 0`, in the least shape that stretches to `shape`. The guard must fit in int64."""
        return self.apply("le", 0, self.index(guard, extent(guard, shape)))

    def active(self, window: Window) -> Value:
        """Which lanes of `window` are active, in a shape that stretches to the window's."""
        active = window.mask
        for guard in window.guards:
            test = self.holds(guard, window.shape)
            active = test if active is None else self.apply("and", active, test)
        return self.constant(True, dtypes.BOOL) if active is None else active

    def apply(self, function: str, *operands: Value | Scalar) -> Value:
        """One of `functions.ARITHMETIC`. Numbers take the type of the values, and storage types are widened around it.

        Widening changes the meaning of `shr`, `sar`, `popcount` and `clz`, so their callers choose the type.
        """
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        wide = dtypes.widened(dtype)
        values = tuple([self.convert(x if isinstance(x, Value) else self.constant(x, dtype), wide) for x in operands])
        shape = broadcast_shapes(*[value.shape for value in values])
        if functions.ARITHMETIC[function].compares:
            return self._define(ops.Elementwise, shape, dtypes.BOOL, function, values)
        return self.convert(self._define(ops.Elementwise, shape, wide, function, values), dtype)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        shape = broadcast_shapes(condition.shape, if_true.shape, if_false.shape)
        return self._define(ops.Elementwise, shape, if_true.dtype, "select", (condition, if_true, if_false))

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._define(ops.Elementwise, x.shape, dtype, "convert", (x,))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._define(ops.Elementwise, x.shape, dtype, "bitcast", (x,))

    def reindex(self, source: Value, window: Window, other: Value | None = None) -> Value:
        return self._define(ops.Reindex, window.shape, source.dtype, source, window, other)

    def broadcast(self, x: Value, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        """Put axis `i` of `x` at `axes[i]` of `shape`, by default at `i`, and stretch."""
        shape = tuple(shape)
        if x.shape == shape and (axes is None or list(axes) == list(range(len(shape)))):
            return x
        axes = range(len(x.shape)) if axes is None else axes
        index = tuple(lane(axis) if n > 1 else Affine() for axis, n in zip(axes, x.shape, strict=True))
        return self.reindex(x, Window(shape, index))

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        shape = tuple(x.shape[axis] for axis in permutation)
        return self.broadcast(x, shape, [list(permutation).index(axis) for axis in range(len(shape))])

    def slice(self, x: Value, starts: Sequence[Indexable], shape: Shape) -> Value:
        index = tuple(position + start for position, start in zip(lanes(shape), starts, strict=True))
        return self.reindex(x, Window(tuple(shape), index))

    def reshape(self, x: Value, shape: Shape) -> Value:
        """A reshape that only adds or drops axes of size 1 is a `Reindex`."""
        shape = tuple(shape)
        if [n for n in x.shape if n > 1] != [n for n in shape if n > 1]:
            return self._define(ops.Reshape, shape, x.dtype, x)
        long_axes = (axis for axis, n in enumerate(shape) if n > 1)
        index = tuple(lane(next(long_axes)) if n > 1 else Affine() for n in x.shape)
        return x if x.shape == shape else self.reindex(x, Window(shape, index))

    def concatenate(self, operands: Sequence[Value], axis: int) -> Value:
        first = operands[0]
        if len(operands) == 1:
            return first
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in operands), *first.shape[axis + 1 :])
        return self._define(ops.Concatenate, shape, first.dtype, tuple(operands), axis)

    def reduce(self, combiner: Combiner, x: Value, axes: Sequence[int]) -> Value:
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] > 1))
        if not axes:
            return x
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
        wide = self.convert(x, dtypes.widened(x.dtype))
        return self.convert(self._define(ops.Reduce, shape, wide.dtype, combiner, wide, axes), x.dtype)

    def cumulative(self, combiner: Combiner, x: Value, axis: int, reverse: bool = False) -> Value:
        wide = self.convert(x, dtypes.widened(x.dtype))
        return self.convert(self._define(ops.Cumulative, x.shape, wide.dtype, combiner, wide, axis, reverse), x.dtype)

    def dot(
        self, lhs: Value, rhs: Value, dtype: DType, acc: Value | None = None, precision: ops.Precision = "default"
    ) -> Value:
        return self._define(ops.Dot, (*lhs.shape[:-1], rhs.shape[-1]), dtype, lhs, rhs, acc, precision)

    def allocate(self, name: str, shape: Shape, dtype: DType, *, zeroed: bool = True) -> Buffer:
        buffer = Buffer(name, tuple(shape), dtype)
        self.emit(ops.Allocate(buffer, zeroed))
        return buffer

    def load(
        self, buffer: Buffer, window: Window | None = None, other: Value | None = None, volatile: bool = False
    ) -> Value:
        window = window or Window.whole(buffer.shape)
        return self._define(ops.Load, window.shape, buffer.dtype, buffer, window, other, volatile)

    def store(self, buffer: Buffer, window: Window | None, value: Value) -> None:
        self.emit(ops.Store(buffer, window or Window.whole(buffer.shape), value))

    def atomic(
        self, kind: ops.AtomicKind, buffer: Buffer, window: Window, value: Value, expected: Value | None = None
    ) -> Value:
        return self._define(ops.Atomic, window.shape, buffer.dtype, kind, buffer, window, value, expected)

    def copy(self, kind: ops.CopyKind, body: Body) -> None:
        self.emit(ops.Copy(kind, self.block((), body)))

    def team(self, level: str, size: int, body: Body, *, talks: bool = False) -> None:
        """`body(index)` is what each member does."""
        self.emit(ops.Team(level, size, self.block([Value((), dtypes.INT32)], body), talks))

    def loop(
        self,
        lower: Indexable,
        upper: Indexable,
        body: Body,
        inits: Sequence[Value] = (),
        order: Order = Order.SEQUENTIAL,
        grid_axis: int | None = None,
    ) -> tuple[Value, ...]:
        """`body(counter, *carried)` returns the next carried values."""
        block = self.block((Value((), dtypes.INDEX), *like(inits)), body)
        results = like(inits)
        self.emit(ops.For(results, Affine.of(lower), Affine.of(upper), tuple(inits), block, order, grid_axis))
        return results

    def loop_while(self, condition: Value, body: Body, inits: Sequence[Value] = ()) -> tuple[Value, ...]:
        """`body(*carried)` returns whether to go on, then the next carried values."""
        block = self.block(like(inits), body)
        results = like(inits)
        self.emit(ops.While(results, condition, tuple(inits), block))
        return results

    def branch(self, condition: Value, then: Body, otherwise: Body = tuple) -> tuple[Value, ...]:
        taken, other = self.block((), then), self.block((), otherwise)
        results = like(taken.yields)
        self.emit(ops.If(results, condition, taken, other))
        return results
