"""Naming another device or core, as the target of a copy or a signal."""

import enum
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Effect

from tilax import _jax
from tilax.errors import SpecError

# The name and the size of each mesh of cores that the kernel being traced runs on. Cores are numbered through them all.
current_cores = jax.make_user_context(default_value=())


class DeviceIdType(enum.Enum):
    """Whether a device is named by its coordinates in the mesh, or by one number."""

    MESH = "mesh"
    LOGICAL = "logical"


@dataclass(frozen=True)
class RemoteEffect(Effect):
    """Marks a body that reaches into another core or device."""

    mesh: tuple[tuple[Hashable, int], ...]  # The axes of the devices, or none if it stays on its own.


_jax.allow_effect(RemoteEffect)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Peer:
    device: Any  # Its row-major position in the mesh, or None for the caller's.
    core: Any  # Or None for the caller's.
    indices: list[Any]  # What the user gave. `limits` has a description and a size for each.
    limits: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    mesh: tuple[tuple[Hashable, int], ...] = field(metadata={"static": True})


def find_peer(device_id: Any, device_id_type: DeviceIdType | None, core_index: Any = None) -> Peer:
    mesh = jax.sharding.get_abstract_mesh()
    axes = {name: size for name, size in mesh.shape.items() if name in mesh.manual_axes}
    cores: dict[Hashable, int] = dict(current_cores.value)
    indices, limits = [], []

    def checked(index: Any, what: str, size: int) -> jax.Array:
        if index is None or np.ndim(index) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
            _refuse(f"The {what} is {index!r}.", "Pass a Python int or an int32 scalar.")
        indices.append(jnp.asarray(index, np.int32))
        limits.append((what, size))
        return indices[-1]

    kind = DeviceIdType(device_id_type or DeviceIdType.MESH)
    given = {} if device_id is None else _by_axis(device_id, kind, axes, cores)
    places: dict[Hashable, Any] = {}
    for key, index in given.items():
        names, sizes = key if isinstance(key, tuple) else (key,), axes | cores
        if unknown := [name for name in names if name not in sizes or name in places]:
            cause = f"It names {unknown[0]!r} twice, or no such axis exists."
            _refuse(cause, f"Use each of {list(sizes)} once at most.")
        what = "device id"
        if len(names) == 1:
            what = "core index" if names[0] in cores else f"device id along {names[0]!r}"
        rest = checked(index, what, math.prod(sizes[name] for name in names))
        for name in reversed(names[1:]):
            rest, places[name] = lax.div(rest, np.int32(sizes[name])), lax.rem(rest, np.int32(sizes[name]))
        places.update(dict.fromkeys(names[:1], rest))

    core, first = None, 0
    for name, count in cores.items():
        core = first + places[name] if name in places else core
        first += count
    if core_index is not None:
        if core is not None:
            _refuse("It names a core, and so does core_index.", "Leave one of them out.")
        core = checked(core_index, "core index", first or 1)
    if math.prod(axes.values()) == 1 or places.keys().isdisjoint(axes):
        return Peer(None, core, indices, tuple(limits), ())
    if len(axes) < len(mesh.shape):
        _refuse("The enclosing shard_map leaves some axes of its mesh to XLA.", "Make all of them manual.")
    device: Any = 0
    for name, size in axes.items():
        device = device * size + (places[name] if name in places else lax.axis_index(name))
    return Peer(device, core, indices, tuple(limits), tuple(axes.items()))


def _by_axis(
    device_id: Any, kind: DeviceIdType, axes: Mapping[Hashable, int], cores: Mapping[Hashable, int]
) -> Mapping[Any, Any]:
    if isinstance(device_id, Mapping):
        if kind is DeviceIdType.LOGICAL:
            _refuse("A LOGICAL id is one number, and this is a dict.", "Use DeviceIdType.MESH.")
        return device_id
    coordinates = tuple(device_id) if isinstance(device_id, tuple | list) else (device_id,)
    if len(coordinates) == 1 and (kind is DeviceIdType.LOGICAL or not axes):
        return {tuple(axes): coordinates[0]}
    if kind is DeviceIdType.LOGICAL or len(coordinates) not in (len(axes), len(axes) + min(1, len(cores))):
        cause = f"It has {len(coordinates)} entries, and the mesh of the enclosing shard_map has the axes {list(axes)}."
        _refuse(cause, "Give a MESH id one index for each axis, or use a dict. A LOGICAL id is one number.")
    return dict(zip([*axes, *cores], coordinates, strict=False))


def _refuse(cause: str, fix: str) -> NoReturn:
    raise SpecError.here("The target of a remote copy or signal is not valid.", cause=cause, fix=fix)
