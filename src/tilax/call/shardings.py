"""Shardings over explicit mesh axes. Each device runs the whole call, and then keeps its part of a result."""

from typing import Any

import jax
from jax.sharding import NamedSharding


def explicit_sharding(array: Any) -> NamedSharding | None:
    """How a type, or anything with a `sharding`, is cut along explicit axes. None if it is not."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    current = jax.sharding.get_abstract_mesh()
    named = {*jax.tree.leaves(spec.partitions), *spec.unreduced, *spec.reduced}
    if named and named <= set(mesh.explicit_axes) and (current.empty or current == mesh):
        return NamedSharding(mesh, spec)
    return None


def resharded(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """A whole array, cut as `sharding` says."""
    if sharding.spec.unreduced:  # A whole array is the sum of itself and zeros, which JAX has no cast to say.
        sharding = sharding.update(spec=sharding.spec.update(unreduced=frozenset()))
    result: jax.Array = jax.sharding.reshard(x, sharding)
    return result
