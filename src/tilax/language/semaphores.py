"""Signalling, awaiting and reading semaphores."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.gpu.teams import current_place
from tilax.language.memory import SemaphoreType, TpuMemorySpace
from tilax.language.scoped import BarrierSpace, Global
from tilax.language.tpu.peers import DeviceIdType, Peer, RemoteEffect, find_peer
from tilax.language.views import bind_views, describe, memory_space_of, require_ref, view_primitive


def bind_remote(primitive: Primitive, views: Sequence[Any], values: Any, peer: Peer | None, **params: Any) -> None:
    """`bind_views` for a primitive that can write to a peer."""
    bind_views(primitive, views, (values, peer), remote=peer and RemoteEffect(peer.mesh), **params)


signal_p = view_primitive("tilax_semaphore_signal", reads=[0], writes=[0])
wait_p = view_primitive("tilax_semaphore_wait", reads=[0], writes=[0])

_COUNTING = (SemaphoreType.REGULAR, SemaphoreType.BARRIER)


def semaphore_signal(
    sem_or_view: Any,
    inc: ArrayLike = 1,
    *,
    device_id: Any = None,
    device_id_type: DeviceIdType | None = DeviceIdType.MESH,
    core_index: ArrayLike | None = None,
) -> None:
    """Add `inc` to a semaphore: this core's own, or the same one on another device or core."""
    require_semaphore("semaphore_signal", sem_or_view, _COUNTING)
    is_local = device_id is None and core_index is None
    amount = _count(inc)
    peer = None if is_local else find_peer(device_id, device_id_type, core_index)
    bind_remote(signal_p, [sem_or_view], amount, peer, ends=None)


def semaphore_wait(sem_or_view: Any, value: ArrayLike = 1, *, decrement: bool = True) -> None:
    """Wait until a semaphore holds at least `value`, then subtract that. A wait that cannot end is an error."""
    require_semaphore("semaphore_wait", sem_or_view, _COUNTING)
    amount = _count(value)
    bind_views(wait_p, [sem_or_view], (amount, amount if decrement is True else jnp.where(decrement, amount, 0)))


def semaphore_read(sem_or_view: Any) -> jax.Array:
    """The count of a semaphore of any kind, as an int32 scalar."""
    require_semaphore("semaphore_read", sem_or_view, list(SemaphoreType))
    return sem_or_view[...]


def get_barrier_semaphore(tag: Any = None) -> Any:
    """A semaphore of this core that needs no allocation. Within a kernel, equal tags give the same one."""
    return jax.empty_ref(jax.core.ShapedArray((), np.int32), memory_space=BarrierSpace(tag))


def require_semaphore(function: str, sem: Any, kinds: Collection[SemaphoreType]) -> None:
    require_ref(function, sem)
    space = memory_space_of(sem)
    space = space.space if isinstance(space, Global | BarrierSpace) else space
    # An operand in `SEMAPHORE` comes from another call, and its kind is not known.
    if space not in kinds and not (space is TpuMemorySpace.SEMAPHORE and sem.dtype == np.int32):
        given = f"a {space.name} semaphore" if isinstance(space, SemaphoreType) else f"a Ref of type {describe(sem)}"
        dialect, scratch = ("plgpu", "scratch_types") if current_place.value else ("pltpu", "scratch_shapes")
        raise SpecError.here(
            f"{function} takes a {' or '.join(kind.name for kind in kinds)} semaphore.",
            cause=f"It was given {given}.",
            fix=f"Allocate one with {dialect}.SemaphoreType.{next(iter(kinds)).name}, in {scratch} or run_scoped.",
        )
    if sem.shape:
        raise SpecError.here(
            f"{function} takes one semaphore.",
            cause=f"It was given an array of them, of shape {sem.shape}.",
            fix="Select one with sems.at[i].",
        )


def _count(value: ArrayLike) -> jax.Array:
    if np.ndim(value) or jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        raise SpecError.here(
            "A semaphore changes by an integer scalar.",
            cause=f"The amount has type {jax.typeof(value).str_short()}.",
            fix="Pass a Python int or an int32 scalar.",
        )
    return jnp.asarray(value, np.int32)
