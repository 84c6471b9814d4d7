"""Where a block starts along one axis, as an expression that can be compared, and tested for alignment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tilax import _jax
from tilax.tracing.jaxprs import is_jaxpr

_MOST_ARGUMENTS = 12  # Of an index map that is compared with another.
_COUNT_ERRORS = ("positional argument", "values to unpack", "tuple index out of range")  # Python's own words.


@dataclass(frozen=True)
class Prefetch:
    """How to find a fusion's scalars among the arguments of an index map."""

    grid_len: int | None
    handler: Callable[..., Any] | None


@dataclass(frozen=True)
class MapArguments:
    """The arguments of an index map: the grid indices, then the prefetched Refs."""

    args: tuple[Any, ...]
    prefetch: Prefetch

    def scalar(self, position: int) -> Any:
        assert self.prefetch.handler and self.prefetch.grid_len is not None
        return self.prefetch.handler(*self.args[self.prefetch.grid_len :])[position][0]


@dataclass(frozen=True)
class Mapped:
    """One result of the author's index map. No valid result is above `high`, if that is known."""

    index_map: Callable[..., Any]
    axis: int
    high: float = field(default=np.inf, compare=False)


@dataclass(frozen=True)
class Scalar:
    """One of the fusion's prefetched scalars."""

    position: int


@dataclass(frozen=True)
class Quotient:
    dividend: Position
    divisor: int


@dataclass(frozen=True)
class Clamped:
    """The nearest value from 0 to `high`."""

    value: Position
    high: int


Term = Mapped | Scalar | Quotient | Clamped


@dataclass(frozen=True)
class Position:
    """A constant plus multiples of terms."""

    constant: int = 0
    terms: tuple[tuple[Term, int], ...] = field(default=(), compare=False)
    _unordered: frozenset[tuple[Term, int]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_unordered", frozenset(self.terms))

    @staticmethod
    def of(term: Term) -> Position:
        return Position(0, ((term, 1),))

    def __add__(self, other: Position | int) -> Position:
        if not isinstance(other, Position):
            return Position(self.constant + int(other), self.terms)
        sums = Counter(dict(self.terms))
        sums.update(dict(other.terms))
        return Position(self.constant + other.constant, tuple((term, n) for term, n in sums.items() if n))

    def __sub__(self, other: Position | int) -> Position:
        return self + other * -1

    def __mul__(self, factor: int) -> Position:
        return Position(self.constant * factor, tuple((term, n * factor) for term, n in self.terms if factor))

    def __floordiv__(self, divisor: int) -> Position:
        whole = Position(self.constant // divisor, tuple((t, n // divisor) for t, n in self.terms if n % divisor == 0))
        rest = self - whole * divisor
        return whole if rest.lies_in(0, divisor - 1) else whole + Position.of(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Position:
        return self - self // divisor * divisor

    def clamped(self, high: int) -> Position:
        if not self.terms or not high:
            return Position(min(max(self.constant, 0), high))
        return self if self.lies_in(0, high) else Position.of(Clamped(self, high))

    def is_multiple_of(self, size: int) -> bool:
        return self.constant % size == 0 and all(n % size == 0 for _, n in self.terms)

    def bounds(self) -> tuple[float, float]:
        ends = [sorted(n * end for end in _bounds(term)) for term, n in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    def lies_in(self, low: int, high: int) -> bool:
        least, most = self.bounds()
        return low <= least and most <= high

    def at(self, point: MapArguments) -> Any:
        parts = [_value(term, point) if n == 1 else _value(term, point) * n for term, n in self.terms]
        if self.constant or not parts:
            parts.append(self.constant)
        return sum(parts[1:], parts[0])

    def equals(self, other: Position) -> bool:
        """True only if they are equal at every point. Distinct index maps may compute the same thing.

        It is not known how many arguments they will get, so they must agree for each number that they all take.
        """
        if self == other:
            return True
        has_agreed = False
        for count in range(_MOST_ARGUMENTS + 1):
            with suppress(_WrongCount):
                if _key(self, count) != _key(other, count):
                    return False
                has_agreed = True
        return has_agreed


def _bounds(term: Term) -> tuple[float, float]:
    match term:
        case Mapped(high=high) | Clamped(high=high) if high < np.inf:
            return 0, high
        case Quotient(dividend, divisor) if np.isfinite(ends := dividend.bounds()).all():
            return ends[0] // divisor, ends[1] // divisor
        case _:
            return -np.inf, np.inf


def _value(term: Term, point: MapArguments) -> Any:
    match term:
        case Mapped(index_map, axis):
            return _entries(index_map(*point.args))[axis]
        case Scalar(position):
            start = jnp.asarray(point.scalar(position))  # It is a start that will be clamped, so it must not wrap.
            return jnp.clip(start, 0, min(jnp.iinfo(start.dtype).max, 2**31 - 1)).astype(jnp.int32)
        case Quotient(dividend, divisor):
            return dividend.at(point) // divisor
        case Clamped(value, high):
            return jnp.clip(value.at(point), 0, high)


def _entries(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def _key(position: Position, count: int) -> Hashable:
    """What `position` computes when index maps are given `count` arguments."""
    sums: Counter[Hashable] = Counter()
    for term, n in position.terms:
        match term:
            case Mapped():
                sums[_mapped_key(term, count)] += n
            case Quotient(inner, number) | Clamped(inner, number):
                sums[type(term).__name__, _key(inner, count), number] += n
            case _:
                sums[term] += n
    return position.constant, frozenset(sums.items())


class _WrongCount(Exception):
    """An index map cannot take this many arguments."""


def _mapped_key(term: Mapped, count: int) -> Hashable:
    """Equal for two terms only if they agree on all `count` integers. One that reads Refs or arrays is its own key."""
    try:
        traced = jax.make_jaxpr(lambda *ids: _entries(term.index_map(*ids))[term.axis])(*[np.int32(0)] * count)
        return _expressions(traced)
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        if any(words in str(error) for words in _COUNT_ERRORS):
            raise _WrongCount from None
        return term


def _expressions(closed: Any) -> Hashable:
    """Value numbering: an expression for each result, in terms of the arguments."""
    jaxpr, constants = _jax.open_jaxpr(closed)
    if constants or jaxpr.effects:
        raise ValueError("Its results depend on more than its arguments.")
    keys: dict[Any, Hashable] = {var: ("argument", n) for n, var in enumerate(jaxpr.invars)}

    def key(atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return keys[atom]
        return str(atom.aval), np.asarray(atom.val).tobytes()

    for eqn in jaxpr.eqns:
        params = tuple((name, _parameter_key(x)) for name, x in sorted(eqn.params.items()))
        operands = tuple(map(key, eqn.invars))
        keys |= {var: (eqn.primitive, params, operands, n) for n, var in enumerate(eqn.outvars)}
    return tuple(map(key, jaxpr.outvars))


def _parameter_key(x: Any) -> Hashable:
    if type(x) is tuple:
        return tuple(map(_parameter_key, x))
    return _expressions(x) if is_jaxpr(x) else repr(x)
