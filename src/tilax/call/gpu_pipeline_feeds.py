"""How the compute threads of a warp-specialised pipeline get their input blocks.

In compiled code each fetches for itself, so that none waits for another. The memory thread really fills shared rings
only for the checker, and for a body that could tell the difference.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.call.gpu_pipeline import walk
from tilax.call.gpu_pipeline_blocks import Operand, Point, as_tuple, fresh_block
from tilax.language.control import when
from tilax.language.gpu.barriers import ClusterBarrier, InternalBarrier, barrier_arrive, barrier_wait
from tilax.language.gpu.scopes import allocate
from tilax.language.gpu.views import is_read_only
from tilax.language.memory import SemaphoreType
from tilax.language.semaphores import semaphore_read, semaphore_signal


@dataclass(frozen=True, eq=False)
class Plan:
    """Thread `workers` along `axis` is the memory thread, and a GPU gives each input this many `slots`."""

    sizes: Sequence[Any]
    slots: int
    axis: Hashable
    workers: int


class Taken(NamedTuple):
    """The input blocks of a step, and their barriers if they have any."""

    blocks: dict[Operand, Any]
    produced: dict[Operand, Any]
    consumed: dict[Operand, Any]


def shared_barrier(name: str, arrivals: int, count: int = 1) -> Any:
    return allocate(InternalBarrier(num_arrivals=arrivals, num_barriers=count).buffer(), name, "block")


class Feed:
    """The memory thread calls `fetch_all`. A compute thread calls the rest, in this order."""

    def fetch_all(self) -> None:
        raise NotImplementedError

    def begin_steps(self) -> None:
        pass

    def take(self, point: Point, number: jax.Array) -> Taken:
        raise NotImplementedError

    def end_steps(self) -> None:
        pass

    def leave(self) -> None:
        """After all of `compute_context`."""


class OwnCopies(Feed):
    """Each compute thread fetches its own blocks."""

    def __init__(self, plan: Plan, inputs: Sequence[Operand], *, has_met: bool) -> None:
        self._inputs, self._steps = inputs, math.prod(plan.sizes)
        # Without a meeting, the kernel may have ordered only the memory thread after the writes of its data.
        self._begun = None if has_met else shared_barrier("the start of the pipeline", 1)
        # A thread may overwrite an array once it has its last block, which the others must then have too.
        has_others = plan.workers > 1 and inputs
        self._fetched = shared_barrier("the last fetch of the pipeline", plan.workers) if has_others else None

    def fetch_all(self) -> None:
        if self._begun is not None:
            barrier_arrive(self._begun)

    def begin_steps(self) -> None:
        if self._begun is not None:
            barrier_wait(self._begun)

    def take(self, point: Point, number: jax.Array) -> Taken:
        blocks = {x: fresh_block(x, point) for x in self._inputs}
        self._if_written(lambda: barrier_arrive(self._fetched, predicate=number == self._steps - 1))
        return Taken(blocks, {}, {})

    def end_steps(self) -> None:
        self._if_written(lambda: when(self._steps > 0)(lambda: barrier_wait(self._fetched)))

    def _if_written(self, action: Callable[[], None]) -> None:
        if self._fetched is not None:
            is_constant = functools.reduce(lax.bitwise_and, [is_read_only(x.ref) for x in self._inputs])
            lax.cond(is_constant, lambda: None, action)


class _Ring:
    """The slots of one input, with a barrier for each that says when it is full, and one that says when it is free."""

    def __init__(self, operand: Operand, plan: Plan) -> None:
        self.axes = as_tuple(getattr(operand.spec, "collective_axes", None))
        self.slots = allocate(operand.buffer(plan.slots), operand.name, "block")
        self.produced = shared_barrier(f"the produced barrier of {operand.name}", 1, plan.slots)
        # The last takes the arrivals of the first steps, which free nothing.
        freed: Any = ClusterBarrier(
            collective_axes=(self.axes,),
            num_arrivals=plan.workers,
            num_barriers=plan.slots + 1,
            orders_tensor_core=True,
        ).buffer()
        freed = replace(freed, memory_space=replace(freed.memory_space, is_users=False))
        self.consumed = allocate(freed, f"the consumed barrier of {operand.name}", "block")


class SharedRings(Feed):
    """The memory thread fills rings, as on a GPU. Each thread counts its steps, so that a run goes on from the last."""

    def __init__(self, plan: Plan, inputs: Sequence[Operand]) -> None:
        self._plan, self._rings = plan, {x: _Ring(x, plan) for x in inputs}
        counts = allocate(SemaphoreType.REGULAR(lax.axis_size(plan.axis)), "the steps of the pipeline", "block")
        self._count = counts.at[lax.axis_index(plan.axis)]
        self._first, self._steps = semaphore_read(self._count), math.prod(plan.sizes)

    def _slot(self, number: Any) -> jax.Array:
        return lax.rem(self._first + number, np.int32(self._plan.slots))

    def _consumed(self, operand: Operand, number: Any) -> Any:
        return self._rings[operand].consumed.at[jnp.where(number >= 0, self._slot(number), self._plan.slots)]

    def fetch_all(self) -> None:
        def fetch(point: Point, number: jax.Array, carry: None) -> None:
            slot, is_used = self._slot(number), self._first + number >= self._plan.slots
            for operand, ring in self._rings.items():
                when(is_used)(functools.partial(barrier_wait, ring.consumed.at[slot]))
                operand.fetch(point, ring.slots.at[slot], ring.produced.at[slot], ring.axes or None)

        walk(self._plan.sizes, fetch, None)
        semaphore_signal(self._count, self._steps)

    def take(self, point: Point, number: jax.Array) -> Taken:
        slot, rings = self._slot(number), self._rings.items()
        return Taken(
            {x: ring.slots.at[slot] for x, ring in rings},
            {x: ring.produced.at[slot] for x, ring in rings},
            {x: self._consumed(x, number - x.delay) for x in self._rings},
        )

    def leave(self) -> None:
        for operand in self._rings:
            for back in range(operand.delay, 0, -1):  # The blocks that `delay_release` has kept.
                barrier_arrive(self._consumed(operand, self._steps - back))
        semaphore_signal(self._count, self._steps)
