"""Where a block starts along one axis: an affine expression, in integers that are only known at a point of the grid."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tilax import _jax
from tilax.ir import Affine, Value, dtypes
from tilax.tracing.jaxprs import is_jaxpr

_UNBOUNDED = (-np.inf, np.inf)
_MOST_ARGUMENTS = 12  # Of an index map that is compared with another.
_COUNT_ERRORS = ("positional argument", "values to unpack", "tuple index out of range")  # Python's own words.


MapArguments: TypeAlias = Sequence[Any]  # The arguments of an index map: the grid indices, then the prefetched Refs.


@dataclass(frozen=True)
class Prefetch:
    """How to find a fusion's scalars among the arguments of an index map."""

    grid_len: int | None
    handler: Callable[..., Any] | None


@dataclass(frozen=True)
class Scalar:
    """One of a fusion's prefetched scalars. It keeps its handler, since a block may go on to another fusion."""

    fusion: Callable[..., Any]
    position: int
    prefetch: Prefetch = field(compare=False)

    def read(self, point: MapArguments) -> Any:
        assert self.prefetch.handler and self.prefetch.grid_len is not None
        return self.prefetch.handler(*point[self.prefetch.grid_len :])[self.position][0]

    def as_start(self) -> Affine:
        return _unknown("prefetched", self)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unknown(Value):
    """An atom of a position. Unlike other values, two with one definition are equal.

    Equal sums may still list their atoms in different orders. `==` then misses them, and `always_equal` does not.
    """

    definition: tuple[Any, ...]  # A case of `_value`.
    bounds: tuple[float, float]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unknown) and self.definition == other.definition

    def __hash__(self) -> int:
        return hash(self.definition)


def _unknown(*definition: Any, bounds: tuple[float, float] = _UNBOUNDED) -> Affine:
    return Affine.of(_Unknown((), dtypes.INT32, definition=definition, bounds=bounds))


def mapped(index_map: Callable[..., Any], axis: int, high: int | None = None) -> Affine:
    """One result of the author's index map. No valid result is above `high`, if that is known."""
    return _unknown("mapped", index_map, axis, bounds=_UNBOUNDED if high is None else (0, high))


def quotient(x: Affine, divisor: int) -> Affine:
    """`x // divisor`. The terms that `divisor` divides stay affine."""
    whole = Affine.sum(((atom, n // divisor) for atom, n in x.terms if n % divisor == 0), x.constant // divisor)
    rest = x - whole * divisor
    if lies_in(rest, 0, divisor - 1):
        return whole
    low, high = _bounds(rest)
    bounds = (low // divisor, high // divisor) if np.isfinite([low, high]).all() else _UNBOUNDED
    return whole + _unknown("quotient", rest, divisor, bounds=bounds)


def remainder(x: Affine, divisor: int) -> Affine:
    return x - quotient(x, divisor) * divisor


def clamped(x: Affine, high: int) -> Affine:
    """The nearest value from 0 to `high`."""
    if x.is_constant or not high:
        return Affine.of(min(max(x.constant, 0), high))
    return x if lies_in(x, 0, high) else _unknown("clamped", x, high, bounds=(0, high))


def is_multiple(x: Affine, size: int) -> bool:
    return x.constant % size == 0 and all(n % size == 0 for _, n in x.terms)


def lies_in(x: Affine, low: int, high: int) -> bool:
    least, most = _bounds(x)
    return low <= least and most <= high


def _bounds(x: Any) -> tuple[float, float]:
    ends = [sorted(n * end for end in atom.bounds) for atom, n in x.terms]
    return x.constant + sum(low for low, _ in ends), x.constant + sum(high for _, high in ends)


def value_at(x: Affine, point: MapArguments) -> Any:
    parts = [_value(atom, point) if n == 1 else _value(atom, point) * n for atom, n in x.terms]
    if x.constant or not parts:
        parts.append(x.constant)
    return sum(parts[1:], parts[0])


def _value(atom: Any, point: MapArguments) -> Any:
    match atom.definition:
        case "mapped", index_map, axis:
            return _entries(index_map(*point))[axis]
        case "prefetched", scalar:
            start = jnp.asarray(scalar.read(point))  # It is a start that will be clamped, so it must not wrap.
            return jnp.clip(start, 0, min(jnp.iinfo(start.dtype).max, 2**31 - 1)).astype(jnp.int32)
        case "quotient", x, divisor:
            return value_at(x, point) // divisor
        case "clamped", x, high:
            return jnp.clip(value_at(x, point), 0, high)


def _entries(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def always_equal(a: Affine, b: Affine) -> bool:
    """True only if they are equal at every point. Distinct index maps may compute the same thing.

    It is not known how many arguments they will get, so they must agree for each number that they all take.
    """
    if a == b:
        return True
    has_agreed = False
    for count in range(_MOST_ARGUMENTS + 1):
        with suppress(_WrongCount):
            if _key(a, count) != _key(b, count):
                return False
            has_agreed = True
    return has_agreed


def _key(position: Any, count: int) -> Hashable:
    """What `position` computes when index maps are given `count` arguments."""
    sums: Counter[Hashable] = Counter()
    for atom, n in position.terms:
        match atom.definition:
            case "mapped", index_map, axis:
                sums[_mapped_key(index_map, axis, count)] += n
            case definition:
                sums[tuple(_key(x, count) if isinstance(x, Affine) else x for x in definition)] += n
    return position.constant, frozenset(sums.items())


class _WrongCount(Exception):
    """An index map cannot take this many arguments."""


def _mapped_key(index_map: Callable[..., Any], axis: int, count: int) -> Hashable:
    """Two keys are equal only if they agree on all `count` integers. A map that reads memory is its own key."""
    try:
        traced = jax.make_jaxpr(lambda *ids: _entries(index_map(*ids))[axis])(*[np.int32(0)] * count)
        return _expressions(traced)
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        if any(words in str(error) for words in _COUNT_ERRORS):
            raise _WrongCount from None
        return index_map, axis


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
