"""Proving that an index expression is never negative, by eliminating its atoms, latest first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tilax.ir import Affine, Atom, Lane, Shape, Value, dtypes

Range: TypeAlias = tuple[int, int]  # Both ends are included.
Case: TypeAlias = tuple[tuple[Affine, ...], Affine]  # What holds in this case, and what the atom then equals.

_EVALUABLE = 1 << 62  # Half of what int64 holds, which leaves a backend room to negate a guard or step past it.
_STEPS = 48  # Eliminations that one proof may try.
_BOUNDS_KEPT = 8  # For each atom, so that long kernels take linear time.
_TILES_AFTER = 1 << 40
_ABSENT = object()


def tightened(guard: Affine) -> Affine:
    """The same inequality over the integers, with coprime coefficients."""
    divisor = math.gcd(*(n for _, n in guard.terms))
    if divisor <= 1:
        return guard
    return Affine(tuple((atom, n // divisor) for atom, n in guard.terms), guard.constant // divisor)


def in_worst_lane(guard: Affine, shape: Shape) -> Affine:
    """`guard` at the position that makes its lane terms least."""
    return guard.without_lanes() + sum(n * (shape[axis] - 1) for axis, n in guard.lanes.items() if n < 0)


class Inequalities:
    """A guard is an expression that is at least 0. Guards on tiles hold lane by lane.

    What `declare` says of an atom holds wherever the atom is visible. What `assume` says lasts until `scope` ends.
    """

    def __init__(self) -> None:
        self._rank: dict[Atom, int] = {}
        self._declared = 0
        self._ranges: dict[Value, Range] = {}
        self._bounds: dict[Atom, tuple[Affine, ...]] = {}  # Guards, filed under their latest atom.
        self._cases: dict[Value, Sequence[Case]] = {}
        self._undo: list[tuple[dict[Any, Any], Any, Any]] = []
        self._steps = 0

    @contextmanager
    def scope(self) -> Iterator[None]:
        mark = len(self._undo)
        try:
            yield
        finally:
            while len(self._undo) > mark:
                table, key, old = self._undo.pop()
                if old is _ABSENT:
                    del table[key]
                else:
                    table[key] = old

    def set_in_scope(self, table: dict[Any, Any], key: object, item: object) -> None:
        """Set an entry of any table until the current scope ends."""
        self._undo.append((table, key, table.get(key, _ABSENT)))
        table[key] = item

    def declare(
        self, atom: Value, within: Range | None = None, bounds: Iterable[Affine] = (), cases: Sequence[Case] = ()
    ) -> None:
        """Introduce an atom. Its `bounds` and `cases` speak only of earlier atoms."""
        lowest, highest = dtypes.limits(atom.dtype)
        self._declared += 1
        self._rank[atom] = self._declared + (_TILES_AFTER if atom.shape else 0)
        self._ranges[atom] = within if within and lowest <= within[0] and within[1] <= highest else (lowest, highest)
        self._bounds[atom] = tuple(bound for bound in bounds if len(bound.terms) > 1)
        self._cases[atom] = cases

    def assume(self, guard: Affine) -> None:
        """Take `guard` as true. If it has lanes, the scope must end before another shape is at hand."""
        guard = tightened(guard)
        if guard.is_constant:
            return
        atom, n = self._latest(guard)
        known = self._bounds.get(atom, ())
        if len(guard.terms) > 1 or isinstance(atom, Lane):
            self.set_in_scope(self._bounds, atom, (guard, *known[: _BOUNDS_KEPT - 2], *known[_BOUNDS_KEPT - 2 :][-2:]))
            return
        low, high = self._range(atom, ())
        narrowed = (max(low, -guard.constant), high) if n > 0 else (low, min(high, guard.constant))
        if narrowed != (low, high):
            self.set_in_scope(self._ranges, atom, narrowed)
            for bound in known:  # `atom >= 1` and `atom <= x` give `x >= 1`.
                if len(bound.terms) == 2 and not bound.lanes and bound.coefficient(atom) * n < 0:
                    self.assume(bound + guard * abs(bound.coefficient(atom)))

    def range(self, expression: Affine, shape: Shape = ()) -> Range:
        """Quick constant bounds, which ignore how atoms relate."""
        low = high = expression.constant
        for atom, n in expression.terms:
            least, most = self._range(atom, shape)
            low += n * (least if n > 0 else most)
            high += n * (most if n > 0 else least)
        return low, high

    def is_evaluable(self, guard: Affine, shape: Shape = ()) -> bool:
        """Whether 64-bit arithmetic gives the sign of `guard`. Any guard may be reasoned with, but only these run."""
        return max(map(abs, self.range(guard, shape))) < _EVALUABLE

    def proves(self, guard: Affine, shape: Shape = ()) -> bool:
        """Whether `guard >= 0` in every lane of `shape`. False means only that no proof was found."""
        self._steps = _STEPS
        return self._search(guard, shape)

    def refutes(self, guard: Affine, shape: Shape = ()) -> bool:
        return self.proves(-guard - 1, shape)

    def _range(self, atom: Atom, shape: Shape) -> Range:
        if isinstance(atom, Lane):
            return 0, (shape[atom.axis] - 1 if atom.axis < len(shape) else dtypes.limits(dtypes.INDEX)[1])
        return self._ranges.get(atom) or dtypes.limits(atom.dtype)

    def _latest(self, expression: Affine) -> tuple[Atom, int]:
        """Tiles come after scalars, so that a goal about scalars never meets the lanes of some other shape."""
        return max(expression.terms, key=lambda term: self._rank.get(term[0], -1))

    def _search(self, goal: Affine, shape: Shape) -> bool:
        low, high = self.range(goal, shape)
        if low >= 0 or high < 0 or self._steps <= 0:
            return low >= 0
        self._steps -= 1
        atom, n = self._latest(goal)
        for bound in self._bounds.get(atom, ()):
            m = bound.coefficient(atom)
            if m * n > 0 and self._search(tightened(goal * abs(m) - bound * abs(n) + (abs(m) - 1)), shape):
                return True
        rest = Affine(tuple(term for term in goal.terms if term[0] is not atom), goal.constant)
        cases = self._cases.get(atom) if isinstance(atom, Value) else None
        if cases and all(self._search_case(rest + equal * n, given, shape) for given, equal in cases):
            return True
        return self._search(rest + n * self._range(atom, shape)[n < 0], shape)

    def _search_case(self, goal: Affine, given: Sequence[Affine], shape: Shape) -> bool:
        with self.scope():
            for guard in given:
                self.assume(guard)
            if self._search(goal, shape):
                return True
        return any(self._search(-guard - 1, shape) for guard in given)
