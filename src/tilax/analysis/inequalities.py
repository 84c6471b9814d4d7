"""The integer prover: Fourier-Motzkin elimination with a budget, and case splits on `min`, `max` and `select`.

To prove `n - i - 1 >= 0`, it takes the atom that was defined last, `i`, and puts in a bound such as `i <= n - 1`, each
of its cases, or the end of its range. It fails safely: False means only that it found no proof.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from tilax.ir import Affine, Atom, Lane, Shape, Value, dtypes

Range: TypeAlias = tuple[int, int]  # Both ends are included.
Case: TypeAlias = tuple[tuple[Affine, ...], Affine]  # What holds in this case, and what the atom then equals.

_EVALUABLE = 1 << 62  # Half of what int64 holds, which leaves a backend room to negate a guard or step past it.
_STEPS = 48  # Eliminations that one proof may try.
_BOUNDS_KEPT = 8  # For each atom, so that long kernels take linear time.
_TILES_AFTER = 1 << 40
_ABSENT = object()
_PROOFS_KEPT = 1 << 14


class _Known(NamedTuple):
    """What is known of one atom. It is the latest atom of each of its bounds."""

    range: Range
    bounds: tuple[Affine, ...] = ()
    cases: tuple[Case, ...] = ()


_NOTHING = _Known((0, 0))  # Only its bounds and cases are read.


class _Proof(NamedTuple):
    """The outcome of a search, and all that it read. Wherever that is the same, so is the outcome."""

    succeeded: bool
    atoms: list[Atom]  # By rank.
    known: list[_Known | None]


# Each pass learns the facts of a kernel anew and asks the same questions, most of which use up their budget.
_proofs: dict[tuple[Affine, Shape], list[_Proof]] = {}


def tightened(guard: Affine) -> Affine:
    """The same inequality over the integers, with coprime coefficients."""
    divisor = math.gcd(*[n for _, n in guard.terms])
    if divisor <= 1:
        return guard
    return Affine(tuple((atom, n // divisor) for atom, n in guard.terms), guard.constant // divisor)


def in_worst_lane(guard: Affine, shape: Shape) -> Affine:
    """`guard` at the position that makes its lane terms least."""
    if not (steps := guard.lanes):
        return guard
    return guard.without_lanes() + sum(n * (shape[axis] - 1) for axis, n in steps.items() if n < 0)


class Inequalities:
    """A guard is an expression that is at least 0. Guards on tiles hold lane by lane.

    What `declare` says of an atom holds wherever the atom is visible. What `assume` says lasts until `scope` ends.
    """

    def __init__(self) -> None:
        self._ranks = _Ranks()
        self._declared = 0
        self._known: dict[Atom, _Known] = {}
        self._undo: list[tuple[dict[Any, Any], Any, Any]] = []
        self._steps = 0
        self._read: set[Atom] = set()  # By the search at hand.

    def scope(self) -> _Scope:
        return _Scope(self._undo)

    def set_in_scope(self, table: dict[Any, Any], key: object, item: object) -> None:
        """Set an entry of any table until the current scope ends."""
        self._undo.append((table, key, table.get(key, _ABSENT)))
        table[key] = item

    def declare(
        self, atom: Value, within: Range | None = None, bounds: Iterable[Affine] = (), cases: Iterable[Case] = ()
    ) -> None:
        """Introduce an atom. Its `bounds` and `cases` speak only of earlier atoms."""
        lowest, highest = dtypes.limits(atom.dtype)
        if within is None or within[0] < lowest or within[1] > highest:
            within = lowest, highest
        self._declared += 1
        # Tiles come after scalars, so that a goal about scalars never meets the lanes of some other shape.
        self._ranks[atom] = self._declared + (_TILES_AFTER if atom.shape else 0)
        self._known[atom] = _Known(within, tuple([bound for bound in bounds if len(bound.terms) > 1]), tuple(cases))

    def assume(self, guard: Affine) -> None:
        """Take `guard` as true. If it has lanes, the scope must end before another shape is at hand."""
        if not guard.terms:
            return
        guard = tightened(guard)
        terms = dict(guard.terms)
        self._read.update(terms)
        atom = max(terms, key=self._ranks.__getitem__)
        (low, high), bounds, cases = self._known.get(atom) or _Known(self._range(atom, ()))
        if len(terms) > 1 or isinstance(atom, Lane):
            # The oldest two are those of the declaration.
            kept = guard, *bounds[: _BOUNDS_KEPT - 2], *bounds[_BOUNDS_KEPT - 2 :][-2:]
            self.set_in_scope(self._known, atom, _Known((low, high), kept, cases))
            return
        narrowed = (max(low, -guard.constant), high) if terms[atom] > 0 else (low, min(high, guard.constant))
        if narrowed != (low, high):
            self.set_in_scope(self._known, atom, _Known(narrowed, bounds, cases))
            for bound in bounds:  # `atom >= 1` and `atom <= x` give `x >= 1`.
                if len(bound.terms) == 2 and not bound.lanes and bound.coefficient(atom) * terms[atom] < 0:
                    self.assume(bound + guard * abs(bound.coefficient(atom)))

    def range(self, expression: Affine, shape: Shape = ()) -> Range:
        """Quick constant bounds, which ignore how atoms relate."""
        return self._sum_range(expression.terms, expression.constant, shape)

    def is_evaluable(self, guard: Affine, shape: Shape = ()) -> bool:
        """Whether 64-bit arithmetic gives the sign of `guard`. Any guard may be reasoned with, but only these run."""
        low, high = self.range(guard, shape)
        return abs(low) < _EVALUABLE and abs(high) < _EVALUABLE

    def proves(self, guard: Affine, shape: Shape = ()) -> bool:
        """Whether `guard >= 0` in every lane of `shape`. False means only that no proof was found."""
        low, high = self._sum_range(guard.terms, guard.constant, shape)
        if low >= 0 or high < 0:
            return low >= 0
        if len(_proofs) > _PROOFS_KEPT:
            _proofs.clear()
        earlier = _proofs.setdefault((guard, shape), [])
        for proof in reversed(earlier[-_BOUNDS_KEPT:]):
            if list(map(self._known.get, proof.atoms)) == proof.known and self._by_rank(proof.atoms) == proof.atoms:
                return proof.succeeded
        self._steps, self._read = _STEPS, set()
        succeeded = self._search(dict(guard.terms), guard.constant, shape)
        atoms = self._by_rank(self._read)
        earlier.append(_Proof(succeeded, atoms, list(map(self._known.get, atoms))))
        return succeeded

    def refutes(self, guard: Affine, shape: Shape = ()) -> bool:
        return self.proves(-guard - 1, shape)

    def has_cases(self, atom: Value) -> bool:
        return bool(self._known.get(atom, _NOTHING).cases)

    def only_case(self, atom: Value, shape: Shape) -> Affine | None:
        """What a `min`, `max` or `select` equals, if only one of its cases can arise."""
        cases = self._known.get(atom, _NOTHING).cases
        possible = [value for given, value in cases if not any(self.refutes(guard, shape) for guard in given)]
        return possible[0] if len(possible) == 1 else None

    def _by_rank(self, atoms: Iterable[Atom]) -> list[Atom]:
        return sorted(atoms, key=self._ranks.__getitem__)

    def _range(self, atom: Atom, shape: Shape) -> Range:
        if isinstance(atom, Value):
            known = self._known.get(atom)
            return known.range if known else dtypes.limits(atom.dtype)
        return 0, (shape[atom.axis] - 1 if atom.axis < len(shape) else dtypes.limits(dtypes.INDEX)[1])

    def _sum_range(self, terms: Iterable[tuple[Atom, int]], constant: int, shape: Shape) -> Range:
        low = high = constant
        for atom, n in terms:
            known = self._known.get(atom)
            least, most = known.range if known and type(atom) is Value else self._range(atom, shape)
            low += n * (least if n > 0 else most)
            high += n * (most if n > 0 else least)
        return low, high

    def _search(self, terms: dict[Atom, int], constant: int, shape: Shape) -> bool:
        """The goal is a table of terms, which is quicker to change than an `Affine`."""
        self._read.update(terms)
        low, high = self._sum_range(terms.items(), constant, shape)
        if low >= 0 or high < 0 or self._steps <= 0:
            return low >= 0
        self._steps -= 1
        atom = max(terms, key=self._ranks.__getitem__)
        rest = terms.copy()
        n = rest.pop(atom)
        _, bounds, cases = self._known.get(atom, _NOTHING)
        for bound in bounds:
            m = bound.coefficient(atom)
            if m * n > 0 and self._search(*_eliminated(terms, constant, abs(m), bound, abs(n)), shape):
                return True
        in_cases = (self._search_case(_plus(rest, x, n), constant + x.constant * n, given, shape) for given, x in cases)
        if cases and all(in_cases):
            return True
        return self._search(rest, constant + n * self._range(atom, shape)[n < 0], shape)

    def _search_case(self, terms: dict[Atom, int], constant: int, given: tuple[Affine, ...], shape: Shape) -> bool:
        """Whether the goal holds in this case, or the case never arises."""
        with self.scope():
            for guard in given:
                self.assume(guard)
            if self._search(terms, constant, shape):
                return True
        return any(self._search(_plus({}, guard, -1), -guard.constant - 1, shape) for guard in given)


class _Ranks(dict[Atom, int]):
    """The order of elimination. Lanes come before every declared atom, and undeclared ones before lanes."""

    def __missing__(self, atom: Atom) -> int:
        return -1 - atom.axis if isinstance(atom, Lane) else -_TILES_AFTER - atom.serial


class _Scope:
    """On exit, undoes each `set_in_scope` since it was made."""

    def __init__(self, undo: list[tuple[dict[Any, Any], Any, Any]]) -> None:
        self._undo, self._mark = undo, len(undo)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        while len(self._undo) > self._mark:
            table, key, old = self._undo.pop()
            if old is _ABSENT:
                del table[key]
            else:
                table[key] = old


def _plus(terms: dict[Atom, int], expression: Affine, factor: int) -> dict[Atom, int]:
    """The terms of `terms + factor * expression`."""
    total = terms.copy()
    for atom, n in expression.terms:
        total[atom] = total.get(atom, 0) + n * factor
        if not total[atom]:
            del total[atom]
    return total


def _eliminated(terms: dict[Atom, int], constant: int, m: int, bound: Affine, n: int) -> tuple[dict[Atom, int], int]:
    """`m * goal - n * bound`, tightened. Since `m * goal` is a multiple of `m`, it need only be above `-m`."""
    scaled = terms if m == 1 else {atom: k * m for atom, k in terms.items()}
    total, constant = _plus(scaled, bound, -n), constant * m - bound.constant * n + m - 1
    if (divisor := math.gcd(*total.values())) <= 1:
        return total, constant
    return {atom: k // divisor for atom, k in total.items()}, constant // divisor
