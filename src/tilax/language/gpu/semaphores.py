"""A GPU's semaphores. They are those of the core language, but a count need not end at 0."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError
from tilax.language import semaphores
from tilax.language.gpu.devices import peers_along
from tilax.language.gpu.scopes import allocate
from tilax.language.gpu.teams import current_place, place_for
from tilax.language.memory import SemaphoreType

_BARRIER_SEMAPHORES = 1024


def _require_scope(memory_scope: str) -> None:
    if memory_scope not in ("sys", "gpu"):
        cause, fix = f"It is {memory_scope!r}.", 'Use "sys" or "gpu".'
        raise SpecError.here("memory_scope is unknown.", cause=cause, fix=fix)


def semaphore_signal(semaphore: Any, inc: ArrayLike = 1, *, device_id: Any = None, memory_scope: str = "sys") -> None:
    """Add `inc` to a semaphore, or to the same block's on another device. `memory_scope` is a hint."""
    _require_scope(memory_scope)
    semaphores.semaphore_signal(semaphore, inc, device_id=device_id)


def semaphore_wait(semaphore: Any, value: ArrayLike = 1, *, decrement: bool = True, memory_scope: str = "sys") -> None:
    """Wait until a semaphore holds at least `value`, then subtract that. `memory_scope` is a hint."""
    _require_scope(memory_scope)
    semaphores.semaphore_wait(semaphore, value, decrement=decrement)


@dataclass(frozen=True)
class SemaphoreSignal:
    """One signal for `semaphore_signal_parallel`."""

    ref: Any
    _: KW_ONLY
    device_id: Any
    inc: ArrayLike = 1


def semaphore_signal_parallel(*signals: SemaphoreSignal) -> None:
    """Make each of the signals, in any order."""
    for signal in signals:
        semaphore_signal(signal.ref, signal.inc, device_id=signal.device_id)


def semaphore_signal_multicast(semaphore: Any, value: ArrayLike = 1, *, collective_axes: Hashable) -> None:
    """Signal on every device along these axes of the mesh, the caller included."""
    for device in peers_along("semaphore_signal_multicast", collective_axes):
        semaphore_signal(semaphore, value, device_id=device)


def alloc_semaphore(shape: Sequence[int] = ()) -> Any:
    """Outside a kernel: a `jax.Ref` of semaphores at 0, which keep their counts from one kernel to the next."""
    if current_place.value is not None:
        cause, fix = "It makes an operand.", "Call it before the kernel, or use pl.get_global."
        raise SpecError.here("alloc_semaphore was called within a kernel.", cause=cause, fix=fix)
    description = SemaphoreType.REGULAR(shape)
    counts = jnp.zeros(description.shape, description.dtype)
    if _jax.checks_varying_axes():  # Each device has counts of its own.
        counts = jax.lax.pcast(counts, tuple(jax.sharding.get_abstract_mesh().manual_axes), to="varying")
    return jax.new_ref(counts, memory_space=description.memory_space)


def get_barrier_semaphore() -> Any:
    """1,024 semaphores of the device, which start at 0 in each launch. Each call in a kernel gives the same."""
    if place_for("get_barrier_semaphore").collective_id is None:
        cause, fix = "On a GPU it says which semaphores to use.", "Pass one in plgpu.CompilerParams."
        raise SpecError.here("get_barrier_semaphore needs a collective_id.", cause=cause, fix=fix)
    name = "the barrier semaphore"
    return allocate(SemaphoreType.BARRIER((_BARRIER_SEMAPHORES,)), name, "device", key=name)
