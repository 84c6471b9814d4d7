"""Signalling, awaiting and reading semaphores."""

import enum
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.memory import SemaphoreType, TpuMemorySpace
from tilax.language.scoped import Global
from tilax.language.views import describe, memory_space_of, require_ref, with_chosen


class DeviceIdType(enum.Enum):
    """Whether a device is named by its coordinates in the mesh, or by one number."""

    MESH = "mesh"
    LOGICAL = "logical"


def view_primitive(name: str, *, reads: Sequence[int] = (), writes: Sequence[int] = ()) -> Primitive:
    """A primitive with no result, for `bind_views`. `reads` and `writes` are positions among its views."""
    effects = {*map(_jax.ReadEffect, reads), *map(_jax.WriteEffect, writes)}
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], effects))
    return primitive


def bind_views(primitive: Primitive, views: Sequence[Any], values: Any = None, **params: Any) -> None:
    """The operands are the leaves of `tree`: the Ref under each view, the transforms of each, then `values`."""

    def bind(*chosen: Any) -> None:
        pairs = list(map(_jax.split_view, chosen))
        leaves, tree = jax.tree.flatten(([ref for ref, _ in pairs], [steps for _, steps in pairs], values))
        primitive.bind(*leaves, tree=tree, **params)

    with_chosen(bind, *views)


signal_p = view_primitive("tilax_semaphore_signal", reads=[0], writes=[0])
wait_p = view_primitive("tilax_semaphore_wait", reads=[0], writes=[0])

_COUNTING = (SemaphoreType.REGULAR, SemaphoreType.BARRIER)


def semaphore_signal(
    sem_or_view: Any,
    inc: ArrayLike = 1,
    *,
    device_id: Any = None,
    device_id_type: DeviceIdType = DeviceIdType.MESH,
    core_index: ArrayLike | None = None,
) -> None:
    """Add `inc` to a semaphore."""
    require_semaphore("semaphore_signal", sem_or_view, _COUNTING)
    if device_id is not None or core_index is not None:
        refuse_remote("A signal to another device or core")
    bind_views(signal_p, [sem_or_view], _count(inc))


def semaphore_wait(sem_or_view: Any, value: ArrayLike = 1, *, decrement: bool = True) -> None:
    """Wait until a semaphore holds at least `value`, then subtract that. A wait that cannot end is an error."""
    require_semaphore("semaphore_wait", sem_or_view, _COUNTING)
    amount = _count(value)
    bind_views(wait_p, [sem_or_view], (amount, amount if decrement is True else jnp.where(decrement, amount, 0)))


def semaphore_read(sem_or_view: Any) -> jax.Array:
    """The count of a semaphore of any kind, as an int32 scalar."""
    require_semaphore("semaphore_read", sem_or_view, list(SemaphoreType))
    return sem_or_view[...]


def get_barrier_semaphore(tag: Any = None) -> NoReturn:
    """The semaphore on which devices meet. Tilax refuses it."""
    refuse_remote("The barrier semaphore")


def refuse_remote(feature: str) -> NoReturn:
    raise UnsupportedError(
        f"{feature} is not supported.",
        _jax.caller_location(),
        cause="A kernel runs on one core of one device.",
        fix="Exchange data between kernels, with JAX's collectives under shard_map.",
    )


def require_semaphore(function: str, sem: Any, kinds: Collection[SemaphoreType]) -> None:
    require_ref(function, sem)
    space = memory_space_of(sem)
    space = space.space if isinstance(space, Global) else space
    # An operand in `SEMAPHORE` comes from another call, and its kind is not known.
    if space not in kinds and not (space is TpuMemorySpace.SEMAPHORE and sem.dtype == np.int32):
        given = f"a {space.name} semaphore" if isinstance(space, SemaphoreType) else f"a Ref of type {describe(sem)}"
        raise SpecError(
            f"{function} takes a {' or '.join(kind.name for kind in kinds)} semaphore.",
            _jax.caller_location(),
            cause=f"It was given {given}.",
            fix=f"Allocate one with pltpu.SemaphoreType.{next(iter(kinds)).name}, in scratch_shapes or run_scoped.",
        )
    if sem.shape:
        raise SpecError(
            f"{function} takes one semaphore.",
            _jax.caller_location(),
            cause=f"It was given an array of them, of shape {sem.shape}.",
            fix="Select one with sems.at[i].",
        )


def _count(value: ArrayLike) -> jax.Array:
    if np.ndim(value) or jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        raise SpecError(
            "A semaphore changes by an integer scalar.",
            _jax.caller_location(),
            cause=f"The amount has type {jax.typeof(value).str_short()}.",
            fix="Pass a Python int or an int32 scalar.",
        )
    return jnp.asarray(value, np.int32)
