"""Running a launch outside `jit`, under JAX's debugging options."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.errors import Location, TilaxError


class InvalidValueError(TilaxError, FloatingPointError):
    """What `jax.debug_nans` and `jax.debug_infs` raise for a kernel."""


@dataclass(frozen=True)
class Keyed:
    """A function that stands for all others with an equal key."""

    key: Hashable
    function: Callable[..., Any] = field(compare=False)


@_jax.cache(1024)
def _jitted(keyed: Keyed) -> Callable[..., Any]:
    """Keys compare by content, so code that builds the same call again and again compiles it once."""
    return jax.jit(lambda *operands: keyed.function(*operands))


def run_eagerly(function: Keyed, operands: Sequence[Any], name: str, loc: Location | None) -> Any:
    """On a NaN, JAX runs a jitted function again one primitive at a time. A kernel is the last step of that search."""
    jitted = _jitted(function)
    if not (_jax.option("jax_debug_nans") or _jax.option("jax_debug_infs")):
        with jax.disable_jit(False):
            return _call(jitted, operands)
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _call(jitted, operands)
    refuse_invalid_values(results, name, loc)
    return results


def refuse_invalid_values(results: Sequence[jax.Array], name: str, loc: Location | None) -> None:
    """Raise for a NaN or an infinity, if JAX's options ask for that."""
    nans, infs = _jax.option("jax_debug_nans"), _jax.option("jax_debug_infs")
    for position, result in enumerate(results if nans or infs else ()):
        for shard in result.addressable_shards if jnp.issubdtype(result.dtype, jnp.inexact) else ():
            values = np.asarray(shard.data)
            if nans and np.isnan(values).any():
                raise _invalid("nan", position, name, loc)
            if infs and np.isinf(values).any():
                raise _invalid("inf", position, name, loc)


def _call(jitted: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """After one success, `jit` takes a fast path that raises XLA's errors as ValueError. They start with a status."""
    try:
        return jitted(*operands)
    except ValueError as error:
        if type(error) is ValueError and re.match(r"(ABORTED|FAILED_PRECONDITION|RESOURCE_EXHAUSTED): ", str(error)):
            raise jax.errors.JaxRuntimeError(str(error)) from None
        raise


def _invalid(kind: str, position: int, name: str, loc: Location | None) -> InvalidValueError:
    return InvalidValueError(
        f"invalid value ({kind}) encountered in {name}.",  # JAX's own words.
        loc,
        cause=f"Output {position} holds one, and jax_debug_{kind}s is on.",
        fix="To find the operation that makes a NaN, run the call under tilax.checked(nans=True).",
    )
