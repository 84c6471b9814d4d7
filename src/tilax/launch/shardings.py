"""Giving arrays their types on a mesh. Outside `shard_map` each device runs the whole call, and keeps its part."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding


def result_type(shape: Sequence[int], dtype: Any, varying: frozenset[Hashable], operands: Sequence[Any]) -> Any:
    """The type of an array that is whole on each device of the present mesh, or else of that of the operands' types."""
    meshes = (jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in operands))
    aval = jax.core.ShapedArray(shape, dtype)
    if (mesh := next((mesh for mesh in meshes if not mesh.empty), None)) is None:
        return aval
    manual = jax.sharding.ManualAxisType(varying=varying)
    return aval.update(sharding=NamedSharding(mesh, jax.P()), manual_axis_type=manual)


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


def vary(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    """`x`, with a type that varies along at least these axes of a `shard_map`."""
    missing = axes - jax.typeof(x).manual_axis_type.varying
    result: jax.Array = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x
    return result


def spread_axes(batch: Any, operands: Sequence[Any]) -> frozenset[Hashable]:
    """The axes of a `shard_map` that `vmap(..., spmd_axis_name=...)` adds around a call, which did not see them."""
    varying = (name for x in operands for name in jax.typeof(x).manual_axis_type.varying)
    return frozenset(batch.spmd_name or ()).intersection(varying)


def shard_batch(results: Sequence[Any], batch: Any, operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Cut the first axis of each result as `vmap` found the batch axis of the operands cut."""
    if not batch.explicit_mesh_axis:
        return list(results)
    mesh = next(jax.typeof(x).sharding.mesh for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return [resharded(x, NamedSharding(mesh, jax.P(batch.explicit_mesh_axis))) for x in results]
