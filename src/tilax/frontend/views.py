"""Refs and their views.

A view is a buffer under a chain of steps. An access starts as a window on the last view, and each step rewrites it
as a window on its parent. Windows stay affine, unless the user gathers or a reshape cuts across the lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from tilax.errors import SpecError
from tilax.frontend.converter import Converter
from tilax.ir import Affine, Buffer, DType, Lane, Shape, Value, Window, dtypes, linearize, ops
from tilax.ir.builder import extent
from tilax.ir.values import broadcast_shapes
from tilax.language.access import Slice


def writable_type(dtype: DType) -> DType:
    """How elements are kept in memory that is written: never packed."""
    if dtypes.bits(dtype) >= 8:
        return dtype
    if dtypes.is_float(dtype):
        return np.dtype(ml_dtypes.float8_e4m3fn)
    return dtypes.integer(8, signed=dtypes.is_signed(dtype))


@dataclass(frozen=True)
class View:
    """`window.mask` is the user's mask throughout. Bounds that the steps add are guards."""

    name: str
    shape: Shape
    dtype: DType

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        """Where in memory `window` lies. This emits its bounds checks."""
        raise NotImplementedError

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        """Inactive lanes are zero."""
        raise NotImplementedError

    def write(self, cx: Converter, window: Window, value: Value) -> None:
        raise NotImplementedError

    def whole(self, mask: Value | None = None) -> Window:
        return replace(Window.whole(self.shape), mask=mask)

    def chain(self) -> Iterator[View]:
        """This view, then each one under it."""
        yield self


@dataclass(frozen=True)
class Memory(View):
    """A whole buffer, whose type may be wider than the Ref's."""

    buffer: Buffer

    @staticmethod
    def allocate(cx: Converter, name: str, shape: Shape, dtype: DType, *, zeroed: bool = True) -> Memory:
        buffer = Buffer(name, shape, writable_type(dtype))
        if buffer.size:
            cx.emit(ops.Allocate(buffer, zeroed))
        return Memory(name, shape, dtype, buffer)

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        return self.buffer, window

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        if not self.buffer.size:
            return cx.full(window.shape, 0, self.dtype)
        return cx.convert(cx.load(self.buffer, window, volatile=volatile), self.dtype)

    def write(self, cx: Converter, window: Window, value: Value) -> None:
        if self.buffer.size:
            cx.store(self.buffer, window, cx.convert(value, self.buffer.dtype))


@dataclass(frozen=True)
class Step(View):
    """A view whose elements are elements of its parent."""

    parent: View

    def on_parent(self, cx: Converter, window: Window) -> Window:
        raise NotImplementedError

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        return self.parent.locate(cx, self.on_parent(cx, window))

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        return self.parent.read(cx, self.on_parent(cx, window), volatile)

    def write(self, cx: Converter, window: Window, value: Value) -> None:
        self.parent.write(cx, self.on_parent(cx, window), value)

    def chain(self) -> Iterator[View]:
        yield self
        yield from self.parent.chain()


@dataclass(frozen=True)
class Clipped(Step):
    """A box that may overhang its parent. Lanes outside read as zero, and writes to them are lost."""

    starts: tuple[Affine, ...]
    kept: tuple[bool, ...]  # For each axis of the parent, whether the box has it.

    def on_parent(self, cx: Converter, window: Window) -> Window:
        offsets = iter(zip(window.index, self.shape, strict=True))
        index, guards = [], list(window.guards)
        for start, kept, size in zip(self.starts, self.kept, self.parent.shape, strict=True):
            offset, length = next(offsets) if kept else (Affine(), 1)
            index.append(start + offset)
            if not (start.is_constant and 0 <= start.constant <= size - length):
                guards += _bounds(index[-1], size, window.shape)
        return replace(window, index=tuple(index), guards=tuple(guards))


@dataclass(frozen=True)
class Indexed(Step):
    """`parent[indices]`, as in NumPy. Each is a `Slice` or a compact integer array."""

    indices: tuple[Any, ...]
    array_shape: Shape  # What the integer arrays broadcast to.

    @property
    def array_axis(self) -> int:
        """Where the axes of the integer arrays go: in their place if they are adjacent, and otherwise first."""
        places = [axis for axis, index in enumerate(self.indices) if not isinstance(index, Slice)]
        return places[0] if places and places[-1] - places[0] == len(places) - 1 else 0

    @property
    def may_repeat(self) -> bool:
        """Whether two lanes can be one element."""
        return math.prod(self.array_shape) > 1 or any(isinstance(i, Slice) and i.stride == 0 for i in self.indices)

    def on_parent(self, cx: Converter, window: Window) -> Window:
        first, last = self.array_axis, self.array_axis + len(self.array_shape)
        offsets = iter(window.index[:first] + window.index[last:])
        positions, guards = [], list(window.guards)
        for axis, (index, size) in enumerate(zip(self.indices, self.parent.shape, strict=True)):
            if isinstance(index, Slice):
                given = position = cx.affine(index.start) + next(offsets) * index.stride
                is_safe = isinstance(index.start, int) and 0 <= index.start < size - (index.size - 1) * index.stride
            else:
                if isinstance(index, Value) and index.shape:
                    index = _look_up(cx, index, replace(window, index=window.index[first:last], mask=None))
                given, position, is_safe = cx.affine(index), _from_end(cx, index, size), False
            positions.append(position)
            if not is_safe:
                guards += self._check(cx, axis, given, position, window)
        return replace(window, index=tuple(positions), guards=tuple(guards))

    def _check(self, cx: Converter, axis: int, given: Affine, position: Affine, window: Window) -> list[Affine]:
        """Assert that `position` is on `axis` of the parent, and return guards that say the same."""
        size = self.parent.shape[axis]
        guards = _bounds(position, size, window.shape)
        if not guards:
            return []
        shown: ops.Text
        if window.mask is None and position.lanes and position.without_lanes().is_scalar:
            guards = [_least(guard, window.shape) for guard in guards]
            first, last = _least(given, window.shape), -_least(-given, window.shape)
            shown = ("it takes indices ", cx.index(first), " to ", cx.index(last))
        else:
            shown = ("the index is ", cx.index(given, extent(given, window.shape)))
        is_view = isinstance(self.parent, Step) and not isinstance(self.parent, Clipped)
        target = f"a view of {self.name}" if is_view else self.name
        cx.emit(
            ops.Assert(
                cx.active(Window(window.shape, (), tuple(guards))),
                window.mask,
                f"An access to {target} is out of bounds.",
                (f"Axis {axis} of its shape {self.parent.shape} has size {size}, and ", *shown, "."),
                "Keep the index in range, or mask off the lanes that leave it.",
            )
        )
        return guards


@dataclass(frozen=True)
class Transposed(Step):
    permutation: tuple[int, ...]

    def on_parent(self, cx: Converter, window: Window) -> Window:
        return replace(window, index=tuple(window.index[axis] for axis in np.argsort(self.permutation)))


@dataclass(frozen=True)
class Reshaped(Step):
    def on_parent(self, cx: Converter, window: Window) -> Window:
        index: list[Affine] = []
        for own, parents in _matching_axes(self.shape, self.parent.shape):
            rest, digits = linearize(window.index[own], self.shape[own]), []
            for size in reversed(self.parent.shape[parents][1:]):
                rest, digit = _divide(cx, rest, size, window.shape)
                digits.append(digit)
            index += [rest, *reversed(digits)][: len(self.parent.shape[parents])]
        return replace(window, index=tuple(index))


@dataclass(frozen=True)
class Bitcast(Step):
    """The same bits. Neighbours along the second-last axis share a wider element, the first in its low bits."""

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        raise cx.unsupported("An atomic update of a bitcast view", "Update the Ref in its own dtype.")

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Value:
        own, parents = dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)
        if own == parents:
            return cx.bitcast(self.parent.read(cx, window, volatile), self.dtype)
        if own < parents:
            words, shift = self._containing(cx, window)
            return _from_bits(
                cx, cx.apply("shr", self._word(cx, self.parent.read(cx, words, volatile)), shift), self.dtype
            )
        word = self._word(cx, cx.constant(0, dtypes.UINT32))
        for shift_by, piece in self._pieces(window):
            word = cx.apply(
                "or", word, cx.apply("shl", self._word(cx, self.parent.read(cx, piece, volatile)), shift_by)
            )
        return _from_bits(cx, word, self.dtype)

    def write(self, cx: Converter, window: Window, value: Value) -> None:
        own, parents = dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)
        if own == parents:
            self.parent.write(cx, window, cx.bitcast(value, self.parent.dtype))
        elif own > parents:
            for shift_by, piece in self._pieces(window):
                field = cx.apply("shr", self._word(cx, value), shift_by)
                self.parent.write(cx, piece, _from_bits(cx, field, self.parent.dtype))
        else:
            # Lanes may share a word, so each field of the words gets a pass of its own.
            words, shift = self._containing(cx, window)
            for shift_by in range(0, parents, own):
                mine = cx.apply("eq", shift, shift_by)
                chosen = replace(words, mask=mine if window.mask is None else cx.apply("and", window.mask, mine))
                others = (1 << parents) - 1 - (((1 << own) - 1) << shift_by)
                kept = cx.apply("and", self._word(cx, self.parent.read(cx, chosen)), others)
                word = cx.apply("or", kept, cx.apply("shl", self._word(cx, value), shift_by))
                self.parent.write(cx, chosen, _from_bits(cx, word, self.parent.dtype))

    @property
    def _word_type(self) -> DType:
        return dtypes.integer(max(32, dtypes.bits(self.dtype), dtypes.bits(self.parent.dtype)), signed=False)

    def _word(self, cx: Converter, x: Value) -> Value:
        return cx.convert(cx.bitcast(x, dtypes.integer(dtypes.bits(x.dtype), signed=False)), self._word_type)

    def _containing(self, cx: Converter, window: Window) -> tuple[Window, Value]:
        """The wider elements that hold the lanes, and each lane's first bit there."""
        *batch, row, column = window.index
        width = dtypes.bits(self.dtype)
        row, field = _divide(cx, row, dtypes.bits(self.parent.dtype) // width, window.shape)
        shift = cx.index(field * width, extent(field, window.shape), self._word_type)
        return replace(window, index=(*batch, row, column)), shift

    def _pieces(self, window: Window) -> list[tuple[int, Window]]:
        """The narrower elements that make up the lanes, each with its first bit."""
        *batch, row, column = window.index
        width = dtypes.bits(self.parent.dtype)
        count = dtypes.bits(self.dtype) // width
        return [(n * width, replace(window, index=(*batch, row * count + n, column))) for n in range(count)]


def transformed(cx: Converter, view: View, transforms: Sequence[Any]) -> View:
    """Apply JAX's transforms, whose leaves have been replaced by compact frontend values."""
    for transform in transforms:
        name, shape, dtype = view.name, view.shape, view.dtype
        match type(transform).__name__:
            case "NDIndexer":
                view = _indexed(cx, view, tuple(transform.indices), tuple(transform.int_indexer_shape))
            case "ReshapeTransform":
                view = Reshaped(name, tuple(transform.shape), dtype, view)
            case "TransposeTransform":
                permutation = tuple(transform.permutation)
                view = Transposed(name, tuple(shape[axis] for axis in permutation), dtype, view, permutation)
            case "BitcastTransform":
                view = _bitcast(cx, view, np.dtype(transform.dtype))
            case other:
                raise cx.unsupported(f"A view made by {other}", "Use .at, .reshape, .transpose or .bitcast.")
    return view


def _indexed(cx: Converter, view: View, indices: tuple[Any, ...], array_shape: Shape) -> View:
    for index in indices:
        start = index.start if isinstance(index, Slice) else index
        if isinstance(start, Value) and not dtypes.is_integer(start.dtype):
            raise SpecError(
                f"An index of {view.name} is not an integer.",
                cx.loc,
                cause=f"It has dtype {start.dtype}.",
                fix="Convert it with .astype(jnp.int32). To choose lanes by a condition, pass a mask to load or store.",
            )
        if isinstance(index, Slice) and isinstance(index.size, Value):
            raise cx.unsupported("A slice whose size is traced", "Give a static size, and mask off the extra lanes.")
    indices = tuple(
        Slice(i.start if isinstance(i.start, Value) else int(i.start), int(i.size), int(i.stride))
        if isinstance(i, Slice)
        else i
        for i in indices
    )
    sizes = [index.size for index in indices if isinstance(index, Slice)]
    step = Indexed(view.name, (), view.dtype, view, indices, array_shape)
    return replace(step, shape=(*sizes[: step.array_axis], *array_shape, *sizes[step.array_axis :]))


def _bitcast(cx: Converter, view: View, dtype: DType) -> View:
    shape, old, new = view.shape, dtypes.bits(view.dtype), dtypes.bits(dtype)
    if dtypes.BOOL in (view.dtype, dtype) or (old != new and (len(shape) < 2 or shape[-2] * old % new)):
        raise SpecError(
            f"{view.name}, which is {view.dtype}{list(shape)}, cannot be viewed as {dtype}.",
            cx.loc,
            cause="A bitcast takes numbers, and a change of width rescales the second-last axis.",
            fix="Reshape the Ref so that this axis holds a whole number of the new elements.",
        )
    if old != new:
        shape = (*shape[:-2], shape[-2] * old // new, shape[-1])
    return Bitcast(view.name, shape, dtype, view)


def _from_bits(cx: Converter, word: Value, dtype: DType) -> Value:
    return cx.bitcast(cx.convert(word, dtypes.integer(dtypes.bits(dtype), signed=False)), dtype)


def _least(expression: Affine, shape: Shape) -> Affine:
    """The minimum of `expression` over its lanes."""
    return expression.without_lanes() + sum(min(0, n * (shape[axis] - 1)) for axis, n in expression.lanes.items())


def _bounds(position: Affine, size: int, shape: Shape) -> list[Affine]:
    """Guards that keep `position` below `size`, without those that plainly hold."""
    return [guard for guard in (position, size - 1 - position) if guard.values or _least(guard, shape).constant < 0]


def _from_end(cx: Converter, index: Value | int, size: int) -> Affine:
    """An integer index, counted from the end if it is negative."""
    given = cx.affine(index)
    if given.is_constant:
        return given + size if given.constant < 0 else given
    (value,) = given.values
    if not dtypes.is_signed(value.dtype):
        return given
    if size > dtypes.limits(value.dtype)[1]:
        value = cx.convert(value, dtypes.INDEX)
    return Affine.of(cx.select(cx.apply("lt", value, 0), cx.apply("add", value, size), value))


def _look_up(cx: Converter, array: Value, window: Window) -> Value:
    """The elements of a compact `array` that `window` selects, in the least shape that holds them."""
    index = tuple(i if n > 1 else Affine() for i, n in zip(window.index, array.shape, strict=True))
    guards = tuple(g for i, n in zip(index, array.shape, strict=True) for g in _bounds(i, n, window.shape))
    shape = broadcast_shapes(*(extent(i, window.shape) for i in index))
    if not guards and shape == array.shape and index == Window.whole(shape).index:
        return array
    return cx.reindex(array, Window(shape, index, guards))


def _matching_axes(a: Shape, b: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut two shapes of one size into the shortest runs of axes that have equal sizes."""
    i = j = 0
    while i < len(a) or j < len(b):
        end_a, end_b = min(i + 1, len(a)), min(j + 1, len(b))
        while (size_a := math.prod(a[i:end_a])) != (size_b := math.prod(b[j:end_b])):
            end_a, end_b = (end_a + 1, end_b) if size_a < size_b else (end_a, end_b + 1)
        yield slice(i, end_a), slice(j, end_b)
        i, j = end_a, end_b


def _divide(cx: Converter, expression: Affine, divisor: int, shape: Shape) -> tuple[Affine, Affine]:
    """The floored quotient and the remainder."""
    whole, constant = divmod(expression.constant, divisor)
    quotient = Affine.sum(((atom, n // divisor) for atom, n in expression.terms if n % divisor == 0), whole)
    rest = Affine.sum(((atom, n) for atom, n in expression.terms if n % divisor), constant)
    if not _bounds(rest, divisor, shape):
        return quotient, rest
    # If everything but the lanes is a multiple of `grain`, and the lanes stay within one grain, they never carry.
    varying = Affine(tuple(term for term in rest.terms if isinstance(term[0], Lane)))
    grain = math.gcd(divisor, rest.constant, *(n for atom, n in rest.terms if isinstance(atom, Value)))
    spread = Affine() if _bounds(varying, grain, shape) else varying
    dividend = cx.index(rest - spread, extent(rest - spread, shape))
    truncated = cx.apply("div", dividend, divisor)
    is_short = cx.apply("lt", cx.apply("rem", dividend, divisor), 0)
    carry = cx.select(is_short, cx.apply("sub", truncated, 1), truncated)
    return quotient + carry, spread + cx.apply("sub", dividend, cx.apply("mul", carry, divisor))
