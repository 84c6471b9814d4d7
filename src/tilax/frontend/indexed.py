"""The view `ref[indices]`, and its bounds checks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilax.frontend.chip_rules import forbid_negative
from tilax.frontend.converter import Converter, Item
from tilax.frontend.gpu.views import Owned
from tilax.frontend.views import Clipped, Derived, bounds, saturated, shown
from tilax.ir import Affine, Shape, Value, Window, dtypes, lane, ops
from tilax.ir.builder import extent
from tilax.ir.lengths import is_symbolic
from tilax.ir.values import broadcast_shapes
from tilax.language.access import Slice
from tilax.tracing.program import ZERO_READS_FIX


@dataclass(frozen=True)
class Indexed(Derived):
    """`parent[indices]`, as in NumPy. Each is a `Slice` or a compact integer array.

    If the size of a slice is a `Value`, whoever makes the window keeps its active lanes within `sizes`.
    """

    indices: tuple[Any, ...]
    array_shape: Shape  # What the integer arrays broadcast to.
    is_loose: bool = False  # Whether it only adds offsets, even negative ones, and leaves the bounds to a view below.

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
        lengths = self.arrange([i.size for i in self.indices if isinstance(i, Slice)])
        return tuple(saturated(cx, cx.affine(n)) for n in lengths)

    def read(self, cx: Converter, window: Window, volatile: bool = False) -> Item:
        place = self._place(cx, window)
        if cx.bounds == "zero":
            return self.read_inside(cx, window, place, volatile, "outside")
        return self.parent.read(cx, place, volatile)

    def on_parent(self, cx: Converter, window: Window) -> Window:
        with cx.updating():
            return self._place(cx, window)

    def _place(self, cx: Converter, window: Window) -> Window:
        """The window on the parent, kept within it as `cx.bounds` says."""
        first, last = self.array_axis, self.array_axis + len(self.array_shape)
        offsets = iter(window.index[:first] + window.index[last:])
        positions, guards = [], list(window.guards)
        active = _ActiveLanes(cx, window)
        for axis, (index, size) in enumerate(zip(self.indices, self.parent.shape, strict=True)):
            if isinstance(index, Slice):
                start, offset = cx.affine(index.start), next(offsets) * index.stride
                given, position = start + offset, saturated(cx, start) + offset
                if any(value.dtype == dtypes.UINT64 for value in start.values):
                    given = start  # Past the last uint64, the sum would be reported as a small index.
                is_static = isinstance(index.start, int) and isinstance(index.size, int) and not is_symbolic(size)
                is_safe = is_static and 0 <= index.start < size - (index.size - 1) * index.stride
            else:
                if isinstance(index, Value) and index.shape:
                    index = _look_up(cx, index, replace(window, index=window.index[first:last], mask=None))
                given, is_safe = cx.affine(index), False
                position = saturated(cx, given) if self.is_loose else _from_end(cx, index, size)
            positions.append(position)
            if not (is_safe or self.is_loose) and cx.bounds != "unchecked":
                guards += self._check(cx, axis, given, position, window, active)
                if not isinstance(index, Slice):
                    forbid_negative(cx, self.name, axis, given, window)
        return replace(window, index=tuple(positions), guards=tuple(guards))

    def _check(
        self, cx: Converter, axis: int, given: Affine, position: Affine, window: Window, active: "_ActiveLanes"
    ) -> list[Affine]:
        """Guards that keep `position` on `axis` of the parent. Unless a read may leave it, they are asserted too."""
        size = self.parent.shape[axis]
        guards = bounds(position, cx.length(size), window.shape)
        if not guards or cx.bounds == "zero":
            return guards
        text: ops.Text
        is_box = active.is_box and position.without_lanes().is_scalar
        if is_box and position.lanes:
            guards = list(map(active.least, guards))
        if is_box and given.lanes:
            text = ("it takes indices ", shown(cx, active.least(given)), " to ", shown(cx, -active.least(-given)))
        else:
            text = ("the index is ", shown(cx, given, window.shape))
        if any(map(is_symbolic, self.parent.shape)):
            text = (f"Axis {axis} has size ", cx.index(cx.length(size)), ", and ", *text)
        else:
            text = (f"Axis {axis} of its shape {self.parent.shape} has size {size}, and ", *text)
        is_view = isinstance(self.parent, Derived) and not isinstance(self.parent, Clipped | Owned)
        target = f"a view of {self.name}" if is_view else self.name
        cx.emit(
            ops.Assert(
                cx.active(Window(window.shape, (), tuple(guards))),
                None if window.is_total else active.any if is_box else cx.active(window),
                f"An access to {target} is out of bounds.",
                (*text, "."),
                "Keep the index in range, or mask off the lanes that leave it."
                + ZERO_READS_FIX * (cx.bounds == "raise"),
            )
        )
        return guards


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
        return self.cx.all_hold(*lengths, *(guard for guard in self.window.guards if guard.is_scalar))

    def least(self, expression: Affine) -> Affine:
        return sum((self._ends[axis][n < 0] * n for axis, n in expression.lanes.items()), expression.without_lanes())


def _from_end(cx: Converter, index: Value | int, size: int) -> Affine:
    """An integer index, counted from the end if it is negative."""
    given = saturated(cx, cx.affine(index))
    if given.is_constant:
        return given + cx.length(size) if given.constant < 0 else given
    (value,) = given.values
    if not dtypes.is_signed(value.dtype):
        return given
    if size > dtypes.limits(value.dtype)[1]:
        value = cx.convert(value, dtypes.INDEX)
    length = cx.index(cx.length(size), (), value.dtype) if is_symbolic(size) else size
    return Affine.of(cx.select(cx.apply("lt", value, 0), cx.apply("add", value, length), value))


def _look_up(cx: Converter, array: Value, window: Window) -> Value:
    """The elements of a compact `array` that `window` selects, in the least shape that holds them."""
    index = tuple(i if n > 1 else Affine() for i, n in zip(window.index, array.shape, strict=True))
    guards = tuple(g for i, n in zip(index, array.shape, strict=True) for g in bounds(i, n, window.shape))
    shape = broadcast_shapes(*(extent(i, window.shape) for i in index))
    if not guards and shape == array.shape and index == Window.whole(shape).index:
        return array
    return cx.reindex(array, Window(shape, index, guards))
