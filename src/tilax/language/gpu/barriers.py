"""Barriers. Every so many arrivals complete a phase, and each warp counts the phases that it has awaited."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.control import when
from tilax.language.gpu.memory import BarrierMemory
from tilax.language.gpu.notes import checker_rule
from tilax.language.gpu.scopes import OneBuffer
from tilax.language.gpu.teams import as_axes, block_index, cluster_axes
from tilax.language.gpu.views import on_block
from tilax.language.memory import MemoryRef, array_type
from tilax.language.views import bind_views, describe, memory_space_of, require_ref, view_primitive

arrive_p = view_primitive("tilax_arrive", reads=[0], writes=[0])
await_p = view_primitive("tilax_await", reads=[0], writes=[0])  # With a result, it only tests.


@dataclass(frozen=True, kw_only=True)
class _Barriers(OneBuffer):
    num_arrivals: int = 1
    num_barriers: int | Sequence[int] = ()
    orders_tensor_core: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.num_arrivals, int | np.integer) or self.num_arrivals < 1:
            cause, fix = f"num_arrivals is {self.num_arrivals!r}.", "Give a static int of at least 1."
            raise SpecError.here("A phase of a barrier takes at least one arrival.", cause=cause, fix=fix)
        shape = self.num_barriers if isinstance(self.num_barriers, Sequence) else (self.num_barriers,)
        object.__setattr__(self, "num_barriers", array_type(shape, np.int32).shape)

    def _described(self, memory: BarrierMemory) -> MemoryRef:
        """A lone barrier has an axis, as in JAX 0.10, so that both `barrier` and `barrier.at[0]` name it."""
        assert isinstance(self.num_barriers, tuple)
        return MemoryRef(array_type(self.num_barriers or (1,), np.int32), memory)


@dataclass(frozen=True, kw_only=True)
class Barrier(_Barriers):
    """Barriers of a block, in an array of shape `num_barriers`. Every `num_arrivals` arrivals complete a phase.

    Only one with `orders_tensor_core` orders work on TMEM.
    """

    def buffer(self) -> MemoryRef:
        return self._described(BarrierMemory(int(self.num_arrivals), bool(self.orders_tensor_core)))


@dataclass(frozen=True, kw_only=True)
class InternalBarrier(_Barriers):
    """A `Barrier` that the user did not write. The checker lets its phases run ahead of their waits."""

    is_inert: bool = False  # Whether arrivals do nothing, and waits return at once.

    def buffer(self) -> MemoryRef:
        arrivals, orders = int(self.num_arrivals), bool(self.orders_tensor_core)
        return self._described(BarrierMemory(arrivals, orders, is_users=False, is_inert=self.is_inert))


@dataclass(frozen=True, kw_only=True)
class ClusterBarrier(_Barriers):
    """Barriers at which a block's neighbours arrive too.

    An entry of `collective_axes` is an axis of the cluster, or a tuple of axes that count as one. An arrival goes to
    each block that differs from the caller in at most one entry. With `leader_tracked` it goes only to block 0 along
    the one axis, which alone may wait.
    """

    collective_axes: tuple[Hashable, ...]
    leader_tracked: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        axes = self.collective_axes
        object.__setattr__(self, "collective_axes", as_axes(axes))
        if self.leader_tracked and (len(self.collective_axes) != 1 or isinstance(self.collective_axes[0], tuple)):
            cause, fix = f"collective_axes is {axes!r}.", "Name one axis of the cluster."
            raise SpecError.here("A leader-tracked barrier has one collective axis.", cause=cause, fix=fix)

    def buffer(self) -> MemoryRef:
        entries = [cluster_axes("ClusterBarrier", entry) for entry in self.collective_axes]
        cluster_axes("ClusterBarrier", tuple(name for entry in entries for name in entry))
        arrivals = int(self.num_arrivals) * (1 + sum(math.prod(entry.values()) - 1 for entry in entries))
        neighbours, orders = tuple(map(tuple, entries)), bool(self.orders_tensor_core)
        return self._described(BarrierMemory(arrivals, orders, True, neighbours, bool(self.leader_tracked)))


def require_barrier(function: str, barrier: Any) -> BarrierMemory:
    """Check that this is one barrier, and say how it counts."""
    require_ref(function, barrier)
    if not isinstance(memory := memory_space_of(barrier), BarrierMemory):
        raise SpecError.here(
            f"{function} takes a barrier.",
            cause=f"It was given a Ref of type {describe(barrier)} in {memory}.",
            fix="Allocate one with plgpu.Barrier(), in scratch_types or run_scoped.",
        )
    if math.prod(barrier.shape) != 1:
        cause = f"It was given an array of them, of shape {barrier.shape}."
        raise SpecError.here(f"{function} takes one barrier.", cause=cause, fix="Select one with barriers.at[i].")
    return memory


def arrive(
    barrier: Any,
    *,
    cause: str | None = None,
    block: Any = None,
    predicate: ArrayLike | None = None,
    is_half: bool = False,
) -> None:
    """One arrival: at the barrier of the block with this number, or else wherever this barrier's arrivals go.

    `cause` and `is_half` are those of `Arrive` in the IR.
    """
    memory = require_barrier("An arrival", barrier)
    if memory.is_inert:
        return

    @when(True if predicate is None else predicate)
    def _() -> None:
        for target in _targets(memory) if block is None else [block]:
            view = barrier if target is None else on_block(barrier, target)
            bind_views(arrive_p, [view], memory=memory, cause=cause, is_half=is_half)


def _targets(memory: BarrierMemory) -> list[Any]:
    """The blocks that an arrival goes to. None is the caller's."""
    if memory.leader_tracked:
        return [block_index({memory.neighbours[0][0]: 0})]
    targets: list[Any] = [None]
    for entry in memory.neighbours:
        sizes = cluster_axes("ClusterBarrier", entry)
        for steps in list(itertools.product(*map(range, sizes.values())))[1:]:
            moves = zip(sizes.items(), map(np.int32, steps), strict=True)
            targets.append(block_index({x: lax.rem(lax.axis_index(x) + step, np.int32(n)) for (x, n), step in moves}))
    return targets


def _await(function: str, barrier: Any, *results: Any) -> list[jax.Array]:
    memory = require_barrier(function, barrier)
    if memory.is_inert:
        return [jnp.bool_(True) for _ in results]
    if memory.leader_tracked:
        ((axis,),) = memory.neighbours
        checker_rule(
            lax.axis_index(axis) == 0,
            "A block waits on a leader-tracked barrier without being the leader.",
            f"Arrivals go only to block 0 along {axis!r}.",
            f"Wait under pl.when(lax.axis_index({axis!r}) == 0).",
        )
    return bind_views(await_p, [barrier], memory=memory, results=results)


def barrier_arrive(barrier: Any, *, predicate: ArrayLike | None = None) -> None:
    """Make one arrival, unless `predicate` is false. It never blocks."""
    require_barrier("barrier_arrive", barrier)
    arrive(barrier, predicate=predicate)


def barrier_wait(barrier: Any) -> None:
    """The caller's `k`-th wait on a barrier returns once that has completed `k` phases."""
    _await("barrier_wait", barrier)


def barrier_arrive_and_wait(barrier: Any) -> None:
    """`barrier_arrive`, then `barrier_wait`."""
    barrier_arrive(barrier)
    barrier_wait(barrier)


def barrier_test(barrier: Any) -> jax.Array:
    """Whether a wait would return now. If so, this counts as that wait."""
    return _await("barrier_test", barrier, array_type((), np.bool_))[0]
