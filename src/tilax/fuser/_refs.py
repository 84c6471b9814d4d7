"""Reads and writes of Refs, as ops on arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax import _jax
from tilax.fuser._equations import scope_of
from tilax.fuser._marks import write_p
from tilax.fuser._refusals import NoRule

READ, WRITES = "get", ("swap", "addupdate")


def is_ref_type(aval: _jax.Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_access(eqn: _jax.Eqn) -> bool:
    return eqn.primitive.name in (READ, *WRITES)


def access(eqn: _jax.Eqn, contents: Any, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """The results of an access to a Ref with these contents, and the contents after it."""
    name = eqn.primitive.name
    indices = operands[1:] if name == READ else operands[2:]
    starts, sizes = _window(eqn, indices, contents.shape)
    with scope_of(eqn):
        old = contents if sizes == contents.shape else lax.dynamic_slice(contents, starts, sizes)
        if name != READ:
            new = jnp.reshape(operands[1], sizes)
            contents = write_p.bind(contents, old + new if name == "addupdate" else new, *starts)
        return [jnp.reshape(old, var.aval.shape) for var in eqn.outvars], contents


def _window(eqn: _jax.Eqn, indices: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]]:
    transforms = jax.tree.unflatten(eqn.params["tree"], indices)
    if not transforms:
        return [0] * len(shape), shape
    if len(transforms) > 1 or not hasattr(transforms[0], "indices"):
        raise NoRule(eqn, "It goes through a view of the Ref.")
    starts, sizes = [], []
    for index in transforms[0].indices:
        is_slice = hasattr(index, "stride")
        if (index.stride != 1 or not isinstance(index.size, int)) if is_slice else jnp.ndim(index):
            raise NoRule(eqn, "It selects something other than a rectangle of the Ref.")
        starts.append(index.start if is_slice else index)
        sizes.append(index.size if is_slice else 1)
    traced = next((x.dtype for x in starts if isinstance(x, jax.core.Tracer)), jnp.int32)
    starts = [lax.convert_element_type(x, traced) for x in starts]
    return list(map(_from_the_front, starts, shape)), tuple(sizes)


def _from_the_front(start: Any, length: int) -> Any:
    """A negative start counts from the end."""
    return lax.select(start < 0, start + jnp.asarray(length).astype(start.dtype), start)
