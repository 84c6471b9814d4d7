"""Views of an operand on other devices of an enclosing `shard_map`."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError
from tilax.language.gpu.atomics import ATOMIC_KINDS, require_reduction
from tilax.language.gpu.memory import GMEM, require_space
from tilax.language.gpu.teams import as_axes
from tilax.language.gpu.views import SameType
from tilax.language.tpu.peers import DeviceIdType, Peer, RemoteEffect, find_peer
from tilax.language.views import Choice, view_primitive, with_transform

# JAX's own reads and writes cannot say that they reach another device, so making the view does.
reach_p = view_primitive("tilax_reach_devices")

_COMBINERS = {
    "add": jnp.add,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnDevice(SameType):
    peer: Peer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnDevices(SameType):
    peers: list[Peer]


@dataclass(frozen=True)
class PeerMemRef:
    """Names the device of a remote Ref. It does nothing."""

    device_id: Any
    device_id_type: DeviceIdType


def peers_along(function: str, collective_axes: Any) -> list[dict[Any, int]]:
    """The id of each device that differs from the caller only along these axes, the caller included."""
    names = as_axes(collective_axes)
    mesh = jax.sharding.get_abstract_mesh()
    if not names or not all(name in mesh.manual_axes for name in names):
        raise SpecError.here(
            f"{function} takes axes of an enclosing shard_map.",
            cause=f"It was given {collective_axes!r}, and those axes are {tuple(mesh.manual_axes)}.",
            fix="Put the kernel inside jax.shard_map, and name axes of its mesh.",
        )
    return [{names: n} for n in range(math.prod(mesh.shape[name] for name in names))]


def _reaching(function: str, ref: Any, transform: Any, peer: Peer) -> Any:
    if isinstance(ref, Choice):
        return ref.map(lambda each: _reaching(function, each, transform, peer))
    require_space(function, ref, GMEM)
    if any(isinstance(step, OnDevice | OnDevices) for step in _jax.split_view(ref)[1]):
        cause, fix = "It was given a remote or multicast view.", "Pass the Ref itself."
        raise SpecError.here(f"{function} takes a Ref on the caller's own device.", cause=cause, fix=fix)
    reach_p.bind(remote=RemoteEffect(peer.mesh))
    return with_transform(ref, transform)


def remote_ref(ref: Any, device_id: Any, device_id_type: DeviceIdType = DeviceIdType.MESH) -> Any:
    """The same operand on another device, for indexing, copies and atomics."""
    peer = find_peer(device_id, device_id_type)
    return _reaching("remote_ref", ref, OnDevice(peer), peer)


def multicast_ref(ref: Any, collective_axes: Hashable) -> Any:
    """The target of a write or a copy that goes to `ref` on every device along these axes of the mesh."""
    peers = [find_peer(device, None) for device in peers_along("multicast_ref", collective_axes)]
    return _reaching("multicast_ref", ref, OnDevices(peers), peers[0])


def each_target(view: Any) -> list[Any]:
    """A remote view for each device of a multicast one. Any other view stands for itself."""
    ref, steps = _jax.split_view(view)
    for n, step in enumerate(steps):
        if isinstance(step, OnDevices):
            remote: list[Any] = [OnDevice(peer) for peer in step.peers]
            return [_jax.TransformedRef(ref, (*steps[:n], each, *steps[n + 1 :])) for each in remote]
    return [view]


def multimem_store(source: ArrayLike, ref: Any, collective_axes: Hashable) -> None:
    """Write an array to `ref` on every device along these axes of the mesh."""
    multicast_ref(ref, collective_axes)[...] = source


def multimem_load_reduce(ref: Any, *, collective_axes: Hashable, reduction_op: str) -> jax.Array:
    """Combine `ref` over the devices along these axes of the mesh, in their order, by one of the atomic operations."""
    require_space("multimem_load_reduce", ref, GMEM)
    require_reduction("multimem_load_reduce", reduction_op, ref.dtype, ATOMIC_KINDS)
    values = [remote_ref(ref, device)[...] for device in peers_along("multimem_load_reduce", collective_axes)]
    return functools.reduce(_COMBINERS[reduction_op], values)
