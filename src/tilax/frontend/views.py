"""Refs and their views.

A view is a buffer under a chain of steps. An access starts as a window on the last view, and each step rewrites it
as a window on its parent. Windows stay affine, unless the user gathers or a reshape cuts across the lanes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import ml_dtypes
import numpy as np

from tilax.errors import SpecError
from tilax.frontend.converter import Converter, Item
from tilax.frontend.values import Bundle, kind_of, part_types, parts
from tilax.ir import Affine, Buffer, DType, Lane, Shape, Value, Window, dtypes, lane, linearize, ops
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


def storage_type(shape: Shape, dtype: Any) -> tuple[Shape, DType]:
    """The buffer under a Ref. Further axes hold the two parts of a complex number, or the data of a key."""
    element = jax.core.ShapedArray((), dtype)
    if kind_of(element) == "plain":
        return shape, np.dtype(dtype)
    inner, part = part_types(element)[0]
    return (*shape, *(inner or (2,))), part


@dataclass(frozen=True)
class View:
    """`window.mask` is the user's mask throughout. Bounds that the steps add are guards."""

    name: str
    shape: Shape
    dtype: DType
    is_write_only: ClassVar[bool] = False

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        """Where in memory `window` lies. This emits its bounds checks."""
        raise NotImplementedError

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        """Inactive lanes are zero. The result is a `Bundle` if the elements are complex numbers or keys."""
        raise NotImplementedError

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        raise NotImplementedError

    def sizes(self, cx: Converter) -> tuple[Affine, ...]:
        """The length of each axis. Where that is only known at run time, `shape` holds an upper bound."""
        return tuple(map(Affine.of, self.shape))

    def whole(self, mask: Value | None = None) -> Window:
        return replace(Window.whole(self.shape), mask=mask)

    def chain(self) -> Iterator[View]:
        """This view, then each one under it."""
        yield self

    @property
    def root(self) -> View:
        return list(self.chain())[-1]

    @property
    def buffer_below(self) -> Buffer | None:
        """None for a view that computes its elements."""
        return self.root.buffer if isinstance(self.root, Memory) else None

    def moved_to(self, buffer: Buffer) -> View:
        """The same view of another buffer."""
        changes: dict[str, Any] = (
            {"parent": self.parent.moved_to(buffer)} if isinstance(self, Step) else {"buffer": buffer}
        )
        return replace(self, **changes)


@dataclass(frozen=True)
class Memory(View):
    """A whole buffer, whose type may be wider than the Ref's."""

    buffer: Buffer

    @staticmethod
    def allocate(cx: Converter, name: str, shape: Shape, dtype: DType, *, zeroed: bool = True) -> Memory:
        stored_shape, stored_type = storage_type(shape, dtype)
        buffer = Buffer(name, stored_shape, writable_type(stored_type))
        if buffer.size:
            cx.emit(ops.Allocate(buffer, zeroed))
        return Memory(name, shape, dtype, buffer)

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        return self.buffer, window

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        words = [
            cx.load(self.buffer, word, volatile=volatile)
            if self.buffer.size
            else cx.full(window.shape, 0, self.buffer.dtype)
            for word in self._words(window)
        ]
        if not self._inner_shape:
            return cx.convert(words[0], self.dtype)
        if isinstance(self.dtype, np.dtype):
            return Bundle(tuple(words))
        data = cx.concatenate([cx.reshape(word, (*window.shape, 1)) for word in words], len(window.shape))
        return Bundle((cx.reshape(data, (*window.shape, *self._inner_shape)),))

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        if not self.buffer.size:
            return
        words = parts(value)
        if not isinstance(self.dtype, np.dtype):
            data, lanes = cx.broadcast(words[0], (*window.shape, *self._inner_shape)), Window.whole(window.shape)
            words = tuple(cx.reindex(data, word) for word in self._words(lanes))
        for place, word in zip(self._words(window), words, strict=True):
            cx.store(self.buffer, place, cx.convert(word, self.buffer.dtype))

    @property
    def _inner_shape(self) -> Shape:
        return self.buffer.shape[len(self.shape) :]

    def _words(self, window: Window) -> list[Window]:
        """A window on the buffer for each of the numbers that make up an element."""
        return [replace(window, index=(*window.index, *map(Affine.of, k))) for k in np.ndindex(self._inner_shape)]


@dataclass(frozen=True)
class Step(View):
    """A view whose elements are elements of its parent."""

    parent: View

    def on_parent(self, cx: Converter, window: Window) -> Window:
        raise NotImplementedError

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        return self.parent.locate(cx, self.on_parent(cx, window))

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        return self.parent.read(cx, self.on_parent(cx, window), volatile)

    def write(self, cx: Converter, window: Window, value: Item) -> None:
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
        for start, kept, size in zip(self.starts, self.kept, self.parent.sizes(cx), strict=True):
            offset, length = next(offsets) if kept else (Affine(), 1)
            index.append(start + offset)
            if not (start.is_constant and size.is_constant and 0 <= start.constant <= size.constant - length):
                guards += bounds(index[-1], size, window.shape)
        return replace(window, index=tuple(index), guards=tuple(guards))


@dataclass(frozen=True)
class GridBlock(Clipped):
    """A block of an operand. Pallas leaves the lanes outside the array undefined."""

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        place = self.on_parent(cx, window)
        item = self.parent.read(cx, place, volatile)
        if not cx.checking or len(place.guards) == len(window.guards):
            return item
        inside = cx.active(Window(window.shape, (), place.guards[len(window.guards) :]))
        return cx.undefined(item, cx.apply("or", inside, cx.apply("not", cx.active(window))), "padding", self.name)


@dataclass(frozen=True)
class Indexed(Step):
    """`parent[indices]`, as in NumPy. Each is a `Slice` or a compact integer array.

    If the size of a slice is a `Value`, whoever makes the window keeps its active lanes within `sizes`.
    """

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

    def arrange(self, lengths: Sequence[Any]) -> tuple[Any, ...]:
        """The view's shape, given the length of each slice."""
        return (*lengths[: self.array_axis], *self.array_shape, *lengths[self.array_axis :])

    def sizes(self, cx: Converter) -> tuple[Affine, ...]:
        return tuple(map(cx.affine, self.arrange([i.size for i in self.indices if isinstance(i, Slice)])))

    def on_parent(self, cx: Converter, window: Window) -> Window:
        first, last = self.array_axis, self.array_axis + len(self.array_shape)
        offsets = iter(window.index[:first] + window.index[last:])
        positions, guards = [], list(window.guards)
        active = _ActiveLanes(cx, window)
        for axis, (index, size) in enumerate(zip(self.indices, self.parent.shape, strict=True)):
            if isinstance(index, Slice):
                given = position = cx.affine(index.start) + next(offsets) * index.stride
                is_static = isinstance(index.start, int) and isinstance(index.size, int)
                is_safe = is_static and 0 <= index.start < size - (index.size - 1) * index.stride
            else:
                if isinstance(index, Value) and index.shape:
                    index = _look_up(cx, index, replace(window, index=window.index[first:last], mask=None))
                given, position, is_safe = cx.affine(index), _from_end(cx, index, size), False
            positions.append(position)
            if not is_safe:
                guards += self._check(cx, axis, given, position, window, active)
        return replace(window, index=tuple(positions), guards=tuple(guards))

    def _check(
        self, cx: Converter, axis: int, given: Affine, position: Affine, window: Window, active: _ActiveLanes
    ) -> list[Affine]:
        """Assert that `position` is on `axis` of the parent, and return guards that say the same."""
        size = self.parent.shape[axis]
        guards = bounds(position, size, window.shape)
        if not guards:
            return []
        shown: ops.Text
        is_box = active.is_box and position.without_lanes().is_scalar
        for_each_lane = guards
        if is_box and position.lanes:
            guards = list(map(active.least, guards))
            shown = ("it takes indices ", cx.index(active.least(given)), " to ", cx.index(-active.least(-given)))
        else:
            shown = ("the index is ", cx.index(given, extent(given, window.shape)))
        is_view = isinstance(self.parent, Step) and not isinstance(self.parent, Clipped)
        target = f"a view of {self.name}" if is_view else self.name
        cx.emit(
            ops.Assert(
                cx.active(Window(window.shape, (), tuple(guards))),
                None if window.is_total else active.any if is_box else cx.active(window),
                f"An access to {target} is out of bounds.",
                (f"Axis {axis} of its shape {self.parent.shape} has size {size}, and ", *shown, "."),
                "Keep the index in range, or mask off the lanes that leave it.",
            )
        )
        return for_each_lane if cx.checking else guards  # The checker may be asked to read the lanes that are inside.


class _ActiveLanes:
    """The active lanes of a window. If they form a box, a check of its corners stands for a check of each lane."""

    def __init__(self, cx: Converter, window: Window) -> None:
        self.cx, self.window = cx, window
        self.is_box = window.mask is None and all(
            guard.without_lanes().is_scalar and list(guard.lanes.values()) in ([], [1], [-1]) for guard in window.guards
        )

    @functools.cached_property
    def _ends(self) -> list[tuple[Affine, Affine]]:
        """The first and last active lane along each axis."""
        ends = [(Affine(), Affine.of(n - 1)) for n in self.window.shape]
        for guard in self.window.guards:
            for axis, sign in guard.lanes.items():
                (first, last), rest = ends[axis], guard - lane(axis) * sign
                if sign > 0:
                    ends[axis] = Affine.of(self.cx.apply("max", self.cx.index(first), self.cx.index(-rest))), last
                else:
                    ends[axis] = first, Affine.of(self.cx.apply("min", self.cx.index(last), self.cx.index(rest)))
        return ends

    @functools.cached_property
    def any(self) -> Value:
        lengths = [last - first for first, last in self._ends if not (last - first).is_constant]
        return self.cx.active(Window((), (), (*lengths, *(guard for guard in self.window.guards if guard.is_scalar))))

    def least(self, expression: Affine) -> Affine:
        return sum((self._ends[axis][n < 0] * n for axis, n in expression.lanes.items()), expression.without_lanes())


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
            case "Pad":
                view = _padded(cx, view, transform.shape)
            case "Relabel" | "MemorySpaceCastTransform":
                pass
            case other:
                raise cx.unsupported(f"A view made by {other}", "Use .at, .reshape, .transpose or .bitcast.")
    return view


def _padded(cx: Converter, view: View, shape: Shape) -> View:
    for axis, (size, length) in enumerate(zip(view.sizes(cx), shape, strict=True)):
        if not size.is_constant:
            cx.emit(
                ops.Assert(
                    cx.active(Window((), (), (size, length - size))),
                    None,
                    f"A slice of {view.name} does not fit its block.",
                    ("It has size ", cx.index(size), f" along axis {axis}, where the block has size {length}."),
                    "Keep the size between 0 and the bound.",
                )
            )
    return Clipped(view.name, shape, view.dtype, view, (Affine(),) * len(shape), (True,) * len(shape))


def _indexed(cx: Converter, view: View, indices: tuple[Any, ...], array_shape: Shape) -> View:
    indices = tuple(i.read(cx, i.whole()) if isinstance(i, View) else i for i in indices)
    for index in indices:
        start = index.start if isinstance(index, Slice) else index
        if isinstance(start, Value) and not dtypes.is_integer(start.dtype):
            raise SpecError(
                f"An index of {view.name} is not an integer.",
                cx.loc,
                cause=f"It has dtype {start.dtype}.",
                fix="Convert it with .astype(jnp.int32). To choose lanes by a condition, pass a mask to load or store.",
            )
    indices = tuple(
        Slice(*(x if isinstance(x, Value) else int(x) for x in (i.start, i.size, i.stride)))
        if isinstance(i, Slice)
        else i
        for i in indices
    )
    slices = [(i.size, size) for i, size in zip(indices, view.shape, strict=True) if isinstance(i, Slice)]
    step = Indexed(view.name, (), view.dtype, view, indices, array_shape)
    return replace(step, shape=step.arrange([bound if isinstance(n, Value) else n for n, bound in slices]))


def _bitcast(cx: Converter, view: View, dtype: DType) -> View:
    if any(kind_of(jax.core.ShapedArray((), x)) != "plain" for x in (view.dtype, dtype)):
        raise cx.unsupported(f"A view of {view.dtype} as {dtype}", "Pass the parts as real arrays.")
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


def bounds(position: Affine, size: Affine | int, shape: Shape) -> list[Affine]:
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
    guards = tuple(g for i, n in zip(index, array.shape, strict=True) for g in bounds(i, n, window.shape))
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
    if not bounds(rest, divisor, shape):
        return quotient, rest
    # If everything but the lanes is a multiple of `grain`, and the lanes stay within one grain, they never carry.
    varying = Affine(tuple(term for term in rest.terms if isinstance(term[0], Lane)))
    grain = math.gcd(divisor, rest.constant, *(n for atom, n in rest.terms if isinstance(atom, Value)))
    spread = Affine() if bounds(varying, grain, shape) else varying
    dividend = cx.index(rest - spread, extent(rest - spread, shape))
    truncated = cx.apply("div", dividend, divisor)
    is_short = cx.apply("lt", cx.apply("rem", dividend, divisor), 0)
    carry = cx.select(is_short, cx.apply("sub", truncated, 1), truncated)
    return quotient + carry, spread + cx.apply("sub", dividend, cx.apply("mul", carry, divisor))
