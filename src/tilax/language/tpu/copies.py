"""Copies between Refs. Each happens when it starts, and its semaphores count the bytes."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from tilax.errors import SpecError
from tilax.language.memory import SemaphoreType
from tilax.language.semaphores import bind_remote, require_semaphore, signal_p
from tilax.language.tpu.peers import DeviceIdType, Peer, find_peer
from tilax.language.views import bind_views, describe, may_match, memory_space_of, require_ref, view_primitive

# The views of a copy are its source and its destination. Those of the other two are a semaphore, and the view whose
# bytes it counts.
copy_p = view_primitive("tilax_copy", reads=[0], writes=[1])
copy_signal_p = view_primitive("tilax_copy_signal", reads=[0], writes=[0])
copy_wait_p = view_primitive("tilax_copy_wait", reads=[0], writes=[0])


@dataclass(frozen=True, eq=False)
class AsyncCopy:
    """Describes a copy. A wait is not tied to a start: it takes its own size in bytes from the semaphore."""

    src_ref: Any
    dst_ref: Any
    dst_sem: Any
    src_sem: Any = None
    device_id: Any = None
    device_id_type: DeviceIdType = DeviceIdType.MESH
    _peer: Peer | None = None  # Who holds the destination and its semaphore.

    @property
    def is_remote(self) -> bool:
        return self._peer is not None

    def start(self, priority: int = 0, *, add: bool = False) -> None:
        """Begin the copy. With `add` it adds into the destination. `priority` is a hint."""
        if priority < 0:
            raise SpecError.here("The priority of a copy is negative.", cause=f"It is {priority}.", fix="Use 0.")
        signals = ("landed",) * (self.dst_sem is not None) + ("sent",) * (self.src_sem is not None)
        _copy(self.src_ref, self.dst_ref, add, self._peer, signals)
        for sem, peer, ends in ((self.dst_sem, self._peer, "landed"), (self.src_sem, None, "sent")):
            if sem is not None and memory_space_of(sem) is SemaphoreType.REGULAR:
                moves_any = functools.reduce(operator.and_, (size > 0 for size in self.dst_ref.shape), True)
                bind_remote(signal_p, [sem], jnp.int32(moves_any), peer, ends=ends)
            elif sem is not None:
                bind_remote(copy_signal_p, [sem, self.dst_ref], None, peer, ends=ends)

    def wait(self) -> None:
        if self.src_sem is not None:
            self.wait_read()
        if self.dst_sem is not None or self.src_sem is None:
            self.wait_write()

    def wait_write(self) -> None:
        """Wait until the destination is written."""
        _wait("sem", self.dst_sem, self.dst_ref)

    wait_recv = wait_write

    def wait_read(self) -> None:
        """Wait until the source may change."""
        _wait("src_sem", self.src_sem, self.src_ref)

    def wait_send(self) -> None:
        """`wait_read`, for a remote copy."""
        if not self.is_remote:
            raise RuntimeError("wait_send is for remote copies. Call wait or wait_read on a local one.")
        self.wait_read()


def make_async_copy(
    src_ref: Any, dst_ref: Any, sem: Any = None, *, src_sem: Any = None, _unsafe_no_write_effect: bool = False
) -> AsyncCopy:
    """Describe a copy between two views, whose starts and sizes may be traced. It moves nothing until `start`.

    On a regular semaphore a copy counts as 1, and `semaphore_wait` awaits it.
    """
    for ref in (src_ref, dst_ref):
        require_ref("A copy", ref)
    for each in (sem, src_sem):
        if each is not None:
            require_semaphore("A copy", each, [SemaphoreType.DMA, SemaphoreType.REGULAR])
    return AsyncCopy(src_ref, dst_ref, sem, src_sem)


def async_copy(
    src_ref: Any,
    dst_ref: Any,
    sem: Any = None,
    *,
    src_sem: Any = None,
    priority: int = 0,
    add: bool = False,
    _unsafe_no_write_effect: bool = False,
) -> AsyncCopy:
    """Start a copy, and return its description to wait on."""
    copy = make_async_copy(src_ref, dst_ref, sem, src_sem=src_sem)
    copy.start(priority, add=add)
    return copy


def sync_copy(src_ref: Any, dst_ref: Any, *, add: bool = False) -> None:
    """Copy between two equal pytrees of Refs."""
    sides: list[Any] = [jax.tree.flatten(src_ref), jax.tree.flatten(dst_ref)]
    (sources, source_tree), (destinations, destination_tree) = sides
    if (sources or destinations) and source_tree != destination_tree:
        raise SpecError.here(
            "sync_copy takes two pytrees of one structure.",
            cause=f"The sources are {source_tree}, and the destinations {destination_tree}.",
            fix="Give one destination for each source, nested in the same way.",
        )
    for ref in (*sources, *destinations):
        require_ref("sync_copy", ref)
    for source, destination in zip(sources, destinations, strict=True):
        _copy(source, destination, add)


def make_async_remote_copy(
    src_ref: Any,
    dst_ref: Any,
    send_sem: Any,
    recv_sem: Any,
    device_id: Any,
    device_id_type: DeviceIdType | None = DeviceIdType.MESH,
) -> AsyncCopy:
    """Describe a copy into `dst_ref` on another device or core. It counts on `recv_sem` there, and `send_sem` here."""
    if device_id is None:
        cause, fix = "It is None.", "Name the target, or use make_async_copy."
        raise SpecError.here("A remote copy needs a device_id.", cause=cause, fix=fix)
    local = make_async_copy(src_ref, dst_ref, recv_sem, src_sem=send_sem)
    kind = device_id_type or DeviceIdType.MESH
    return replace(local, device_id=device_id, device_id_type=kind, _peer=find_peer(device_id, kind))


def async_remote_copy(
    src_ref: Any,
    dst_ref: Any,
    send_sem: Any,
    recv_sem: Any,
    device_id: Any,
    device_id_type: DeviceIdType | None = DeviceIdType.MESH,
) -> AsyncCopy:
    """Start a remote copy, and return its description to wait on."""
    copy = make_async_remote_copy(src_ref, dst_ref, send_sem, recv_sem, device_id, device_id_type)
    copy.start()
    return copy


def _copy(source: Any, destination: Any, add: bool, peer: Peer | None = None, signals: tuple[str, ...] = ()) -> None:
    """With no `signals` to follow it, the copy is synchronous."""
    if not may_match(source, destination):
        raise SpecError.here(
            "The two sides of a copy differ in shape or dtype.",
            cause=f"The source is {describe(source)}, and the destination {describe(destination)}.",
            fix="A copy neither broadcasts nor converts. Make the views agree with .at, .reshape or .bitcast.",
        )
    bind_remote(copy_p, [source, destination], None, peer, add=add, signals=signals)


def _wait(argument: str, sem: Any, view: Any) -> None:
    if sem is None:
        raise SpecError.here(
            "This copy has no semaphore to wait on.",
            cause=f"It was made without `{argument}`.",
            fix=f"Pass a DMA semaphore as `{argument}`.",
        )
    require_semaphore("The wait of a copy", sem, [SemaphoreType.DMA])
    bind_views(copy_wait_p, [sem, view])
