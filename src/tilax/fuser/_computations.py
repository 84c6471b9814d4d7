"""What an index map does to its arguments, as a value that can be compared."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from tilax import _jax
from tilax.tracing.jaxprs import is_jaxpr

_COUNT_ERRORS = ("positional argument", "values to unpack", "tuple index out of range")  # Python's own words.


class WrongCount(Exception):
    """The function cannot take this many arguments."""


class _HoldsArray(Exception):
    """The jaxpr holds an array."""


def computation(function: Callable[..., Any], count: int) -> Hashable | None:
    """Equal for two functions only if they agree on all `count` integers. None for one that reads Refs or arrays."""
    try:
        return _results(jax.make_jaxpr(function)(*[np.int32(0)] * count))
    except _HoldsArray:
        return None
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        if any(words in str(error) for words in _COUNT_ERRORS):
            raise WrongCount from None
        return None


def _results(closed: Any) -> Hashable:
    """Value numbering: an expression for each result, in terms of the arguments."""
    jaxpr, constants = _jax.open_jaxpr(closed)
    if constants or jaxpr.effects:
        raise _HoldsArray
    keys: dict[Any, Hashable] = {var: ("argument", n) for n, var in enumerate(jaxpr.invars)}

    def key(atom: Any) -> Hashable:
        if not isinstance(atom, Literal):
            return keys[atom]
        return str(atom.aval), np.asarray(atom.val).tobytes()

    for eqn in jaxpr.eqns:
        params = tuple((name, _parameter(x)) for name, x in sorted(eqn.params.items()))
        operands = tuple(map(key, eqn.invars))
        keys |= {var: (eqn.primitive, params, operands, n) for n, var in enumerate(eqn.outvars)}
    return tuple(map(key, jaxpr.outvars))


def _parameter(x: Any) -> Hashable:
    if type(x) is tuple:
        return tuple(map(_parameter, x))
    return _results(x) if is_jaxpr(x) else repr(x)
