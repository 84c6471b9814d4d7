"""Overlap analysis: whether two windows meet, whether one repeats an element, and whether one covers a buffer."""

from collections.abc import Container
from typing import Protocol, TypeAlias

from tilax.analysis.inequalities import Inequalities, Range, in_worst_lane
from tilax.ir import Affine, Buffer, Shape, Value, Window

Span: TypeAlias = tuple[Affine, Affine]  # Scalar expressions for a first and a last position.
Box: TypeAlias = tuple[Span, ...]  # A span along each axis of a buffer.


class Prover(Protocol):
    def range(self, expression: Affine, shape: Shape = ()) -> Range: ...
    def proves(self, guard: Affine, shape: Shape = ()) -> bool: ...


def window_values(window: Window) -> list[Value]:
    found = [value for expression in window.index + window.guards for value in expression.values]
    return found if window.mask is None else [*found, window.mask]


def is_gather(window: Window) -> bool:
    return any(value.shape for expression in window.index for value in expression.values)


def is_box(window: Window) -> bool:
    """Whether the window touches every element between its first and last corners."""
    steps = [step for x in window.index for step in x.lanes.items()]
    distinct = len({axis for axis, _ in steps}) == len(steps)
    return window.is_total and not is_gather(window) and distinct and all(abs(n) == 1 for _, n in steps)


def length(expression: Affine, shape: Shape) -> int:
    """How many positions the lanes of `shape` spread `expression` over, gaps included."""
    return 1 + sum(abs(n) * (shape[axis] - 1) for axis, n in expression.lanes.items())


def span(expression: Affine, shape: Shape, facts: Prover, unknown: Container[Value] = ()) -> Span:
    """The least and the greatest that `expression` may be, in any lane and for any values of the `unknown`."""
    loose = Affine(tuple((x, n) for x, n in expression.terms if isinstance(x, Value) and (x.shape or x in unknown)))
    low, high = facts.range(loose, shape)
    rest = expression - loose if loose.terms else expression
    return in_worst_lane(rest, shape) + low, high - in_worst_lane(-rest, shape)


def bounding_box(window: Window, facts: Prover) -> Box:
    return tuple(span(x, window.shape, facts) for x in window.index)


def spans_disjoint(a: Span, b: Span, facts: Prover) -> bool:
    if a[0].terms == a[1].terms == b[0].terms == b[1].terms:  # Unrolled code is full of these, and they need no proof.
        return a[1].constant < b[0].constant or b[1].constant < a[0].constant
    return facts.proves(b[0] - a[1] - 1) or facts.proves(a[0] - b[1] - 1)


def disjoint(a: Window, b: Window, facts: Prover) -> bool:
    """Whether two windows on one buffer share no element, when their atoms have the same values."""
    for x, y in zip(a.index, b.index, strict=True):
        if x.terms == y.terms and not is_gather(a):
            if abs(x.constant - y.constant) >= length(x, tuple(map(max, a.shape, b.shape))):
                return True
            if a.shape == b.shape:
                continue
        if x != y and spans_disjoint(span(x, a.shape, facts), span(y, b.shape, facts), facts):
            return True
    return False


def clashing_axes(window: Window) -> list[int]:
    """The axes of the tile along which two lanes may have the same index."""
    unknown = {axis for axis, n in enumerate(window.shape) if n > 1}
    for expression in window.index:
        if any(value.size > 1 for value in expression.values):
            continue
        reach = 0
        for step, axis in sorted((abs(n), axis) for axis, n in expression.lanes.items() if window.shape[axis] > 1):
            if step <= reach:
                break
            reach += step * (window.shape[axis] - 1)
        else:
            unknown -= expression.lanes.keys()
    return sorted(unknown)


def injective(window: Window) -> bool:
    """Whether no two lanes meet at one element. No gather counts, whatever its other axes do."""
    return not is_gather(window) and not clashing_axes(window)


def covers(window: Window, buffer: Buffer) -> bool:
    """Whether the window touches every element of the buffer."""
    return tuple(length(x, window.shape) for x in window.index) == buffer.shape and is_box(window)


def offsets_within(inner: Window, outer: Window) -> list[int] | None:
    """The lane of `outer` at which `inner` starts, if that is fixed and `inner` is a slice of it."""
    if len(inner.shape) != len(outer.shape) or not outer.is_total or is_gather(outer):
        return None
    starts = [0] * len(outer.shape)
    for x, y in zip(inner.index, outer.index, strict=True):
        if not (x - y).is_constant or len(y.lanes) > 1 or set(y.lanes.values()) - {1} or (x != y and not y.lanes):
            return None
        for axis in y.lanes:
            starts[axis] = (x - y).constant
    fits = all(0 <= start <= m - n for start, n, m in zip(starts, inner.shape, outer.shape, strict=True))
    return (
        starts
        if fits and sum(len(y.lanes) for y in outer.index) == len({a for y in outer.index for a in y.lanes})
        else None
    )


def range_guards(window: Window, shape: Shape) -> list[Affine]:
    """The guards that keep a window inside a source of `shape`."""
    return [guard for x, size in zip(window.index, shape, strict=True) for guard in (x, size - 1 - x)]


def unproven_range_guards(window: Window, shape: Shape, facts: Inequalities) -> list[Affine]:
    """Those that do not follow from the facts and the window's own guards."""
    with facts.scope():
        for guard in [guard for guard in window.guards if facts.is_evaluable(guard, window.shape)]:
            facts.assume(guard)
        return [guard for guard in range_guards(window, shape) if not facts.proves(guard, window.shape)]
