"""`emit_pipeline_warp_specialized`, in which one thread fetches blocks for the others.

In compiled code each compute thread fetches for itself, so that none waits for another. The memory thread really fills
a shared ring only for the checker, and for a body whose writes another thread could see in its blocks.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.call.gpu_pipeline import Step, parse_sizes, walk
from tilax.call.gpu_pipeline_blocks import (
    Operand,
    Operands,
    Outputs,
    Point,
    as_tuple,
    block_names,
    blocked,
    fresh_block,
    match_operands,
)
from tilax.errors import SpecError, UnsupportedError
from tilax.language.control import when
from tilax.language.gpu.barriers import ClusterBarrier, InternalBarrier, barrier_arrive, barrier_wait
from tilax.language.gpu.scopes import allocate
from tilax.language.gpu.views import is_read_only
from tilax.language.memory import SemaphoreType
from tilax.language.scoped import run_scoped
from tilax.language.semaphores import semaphore_read, semaphore_signal
from tilax.language.tpu.interpret import checks_promises


class PipelinePipeline(enum.IntEnum):
    """Where a run stands in a chain of runs that prefetch for each other. It is a hint."""

    START = 0
    STEADY = 1
    STOP = 2


def emit_pipeline_warp_specialized(
    body: Callable[..., Any],
    *,
    grid: Any,
    memory_registers: int,
    in_specs: Any = (),
    out_specs: Any = (),
    max_concurrent_steps: int = 2,
    wg_axis: Hashable,
    num_compute_wgs: int,
    pipeline_state: Any = None,
    manual_produced_barriers: bool = False,
    manual_consumed_barriers: bool = False,
    compute_context: Callable[[Callable[[Any], Any]], None] | None = None,
    memory_thread_idx: int | None = None,
    manual_ready_barriers: bool = False,
) -> "SpecializedPipeline":
    """Return `run(*gmem_refs, allocations=None)`, which every thread of the block calls.

    Thread `num_compute_wgs` of `wg_axis` only fetches. Each other thread runs every step on the same input blocks, as
    `body(indices, *inputs, *outputs, *produced, *consumed, carry)`. The grid and the specs are as in `emit_pipeline`.

    Args:
        manual_produced_barriers: The body gets a barrier for each input, and awaits it before it uses the block.
            `manual_ready_barriers` is an older name.
        manual_consumed_barriers: The body gets a barrier for each input, and arrives there to free the block of
            `delay_release` steps ago.
        compute_context: Runs in each compute thread in place of the loop. It must call its argument once, with the
            first carry, and gets the last. Only then does the body take and return a carry.
        pipeline_state: A hint, which needs `allocations`. `memory_registers` and `memory_thread_idx` are hints too.
    """
    sizes = parse_sizes(grid, in_specs, max_concurrent_steps)
    if num_compute_wgs < 1 or memory_thread_idx not in (None, num_compute_wgs):
        raise SpecError.here(
            "The memory thread of a pipeline must come after its compute threads.",
            cause=f"num_compute_wgs is {num_compute_wgs}, and memory_thread_idx is {memory_thread_idx}.",
            fix="Give at least one compute thread, and leave memory_thread_idx out.",
        )
    manual = manual_produced_barriers or manual_ready_barriers, manual_consumed_barriers
    threads = wg_axis, num_compute_wgs, compute_context
    is_chained = pipeline_state is not None
    return SpecializedPipeline(body, sizes, in_specs, out_specs, max_concurrent_steps, *threads, *manual, is_chained)


@dataclass(frozen=True, eq=False)
class SpecializedPipeline:
    """What `emit_pipeline_warp_specialized` returns."""

    body: Callable[..., Any]
    sizes: Sequence[Any]
    in_specs: Any
    out_specs: Any
    slots: int
    axis: Hashable
    workers: int
    context: Callable[[Callable[[Any], Any]], None] | None
    awaits_by_hand: bool
    frees_by_hand: bool
    is_chained: bool

    def get_allocations(self, *gmem_refs: Any) -> tuple[()]:
        """A pytree for a collective `run_scoped`, whose result is passed as `allocations`. It is empty here."""
        self._operands(gmem_refs)
        return ()

    def _operands(self, refs: Sequence[Any]) -> Operands:
        specs = self.in_specs, self.out_specs
        return match_operands(refs, *specs, block_names(self.body, *specs))

    def __call__(self, *gmem_refs: Any, allocations: Any = None) -> None:
        if lax.axis_size(self.axis) <= self.workers:
            raise SpecError.here(
                "A warp-specialised pipeline has no memory thread.",
                cause=f"num_compute_wgs is {self.workers}, and {self.axis!r} has size {lax.axis_size(self.axis)}.",
                fix=f"Launch the kernel with num_threads={self.workers + 1}.",
            )
        if self.is_chained and allocations is None:
            cause = "Runs that prefetch for each other share their buffers."
            fix = "Pass run.get_allocations(*refs) through a collective run_scoped, and the result as allocations."
            raise SpecError.here("pipeline_state needs allocations.", cause=cause, fix=fix)
        run = _Run(self, self._operands(gmem_refs), allocations is None)
        if self.workers > 1 and blocked(run.operands.outputs):
            raise UnsupportedError.here(
                "A pipeline with several compute threads cannot have output blocks.",
                cause="Each thread would store the whole block, while the others still write to it.",
                fix="Let each thread copy out its own share, in the body or in compute_context.",
            )
        if run.has_met:
            run_scoped(run.start, collective_axes=self.axis)
        else:
            run.start()


class _NeedsSharedBlocksError(Exception):
    """The body writes to an input block or to its array, so the threads' own copies of the block could differ."""


@dataclass(frozen=True, eq=False)
class _Run:
    """One call of a pipeline."""

    pipeline: SpecializedPipeline
    operands: Operands
    has_met: bool

    def start(self) -> None:
        if not checks_promises.value:
            try:
                return self._split(_OwnCopies(self))
            except _NeedsSharedBlocksError:
                pass
        return self._split(_SharedRings(self))

    def _split(self, feed: "_OwnCopies | _SharedRings") -> None:
        landed = _barrier("the end of the pipeline", 1) if blocked(self.operands.outputs) else None

        def fetch() -> None:
            feed.fetch_all()
            if landed is not None:
                barrier_wait(landed)

        is_worker = lax.axis_index(self.pipeline.axis) != self.pipeline.workers
        lax.cond(is_worker, functools.partial(self._compute, feed, landed), fetch)

    def _compute(self, feed: "_OwnCopies | _SharedRings", landed: Any) -> None:
        pipeline, calls = self.pipeline, 0

        def steps(init: Any = None) -> Any:
            nonlocal calls
            calls += 1
            sent = Outputs(self.operands.outputs, pipeline.sizes, pipeline.slots)
            feed.begin_steps()
            carry = walk(pipeline.sizes, functools.partial(self._step, feed, sent), init)
            feed.end_steps()
            sent.end_run()
            if landed is not None:
                barrier_arrive(landed)
            return carry

        if pipeline.context is None:
            steps()
        else:
            pipeline.context(steps)
        if calls != 1:
            cause, fix = f"It was called {calls} times.", "Call it once, and do the rest before and after."
            raise SpecError.here("compute_context must call its argument once.", cause=cause, fix=fix)
        feed.leave()

    def _step(self, feed: "_OwnCopies | _SharedRings", sent: Outputs, point: Point, number: Any, carry: Any) -> Any:
        pipeline, operands = self.pipeline, self.operands
        blocks, produced, consumed = feed.take(point, number)
        args = [point, *operands.arguments(blocks | sent.buffers)]
        for is_manual, barriers in ((pipeline.awaits_by_hand, produced), (pipeline.frees_by_hand, consumed)):
            if is_manual:
                args += operands.in_tree.unflatten(barriers[x] if x in barriers else _inert() for x in operands.inputs)
        for barrier in () if pipeline.awaits_by_hand else produced.values():
            barrier_wait(barrier)
        call = Step(pipeline.body, tuple(args), carry, pipeline.context is not None)
        if checks_promises.value:
            carry = call.checked(list(blocks.values()), sent, number)
        elif isinstance(feed, _OwnCopies) and pipeline.workers > 1:
            staged = call.stage()
            if any(staged.writes(block) or staged.writes(x.ref) for x, block in blocks.items()):
                raise _NeedsSharedBlocksError
            carry = call.finish(staged)
        else:
            carry = call.run()
        for barrier in () if pipeline.frees_by_hand else consumed.values():
            barrier_arrive(barrier)
        sent.end_step(point)
        return carry


def _barrier(name: str, arrivals: int, count: int = 1) -> Any:
    return allocate(InternalBarrier(num_arrivals=arrivals, num_barriers=count).buffer(), name, "block")


def _inert() -> Any:
    return allocate(InternalBarrier(orders_tensor_core=True, is_inert=True).buffer(), "a barrier of the pipeline")


_Taken = tuple[dict[Operand, Any], dict[Operand, Any], dict[Operand, Any]]  # Blocks, and their two kinds of barrier.


class _OwnCopies:
    """Each compute thread fetches its own blocks."""

    def __init__(self, run: _Run) -> None:
        self._inputs, self._steps = blocked(run.operands.inputs), math.prod(run.pipeline.sizes)
        # Without a meeting, the kernel may have ordered only the memory thread after the writes of its data.
        self._begun = None if run.has_met else _barrier("the start of the pipeline", 1)
        # A thread may overwrite an array once it has its last block, which the others must then have too.
        workers = run.pipeline.workers
        self._fetched = _barrier("the last fetch of the pipeline", workers) if workers > 1 else None

    def fetch_all(self) -> None:
        if self._begun is not None:
            barrier_arrive(self._begun)

    def begin_steps(self) -> None:
        if self._begun is not None:
            barrier_wait(self._begun)

    def take(self, point: Point, number: jax.Array) -> _Taken:
        blocks = {x: fresh_block(x, point) for x in self._inputs}
        self._if_written(lambda: barrier_arrive(self._fetched, predicate=number == self._steps - 1))
        return blocks, {}, {}

    def end_steps(self) -> None:
        self._if_written(lambda: when(self._steps > 0)(lambda: barrier_wait(self._fetched)))

    def leave(self) -> None:
        pass

    def _if_written(self, action: Callable[[], None]) -> None:
        if self._fetched is not None and self._inputs:
            is_constant = functools.reduce(lax.bitwise_and, [is_read_only(x.ref) for x in self._inputs])
            lax.cond(is_constant, lambda: None, action)


class _Ring:
    """The slots of one input, with a barrier for each that says when it is full, and one that says when it is free."""

    def __init__(self, operand: Operand, size: int, workers: int) -> None:
        axes = as_tuple(getattr(operand.spec, "collective_axes", None)) if checks_promises.value else ()
        self.collective_axes = axes or None
        self.slots = allocate(operand.buffer(size), operand.name, "block")
        self.produced = _barrier(f"the produced barrier of {operand.name}", 1, size)
        # The last takes the arrivals of the first steps, which free nothing.
        counts: dict[str, Any] = {"num_arrivals": workers, "num_barriers": size + 1}
        freed: Any = ClusterBarrier(collective_axes=(axes,), orders_tensor_core=True, **counts).buffer()
        freed = replace(freed, memory_space=replace(freed.memory_space, is_users=False))
        self.consumed = allocate(freed, f"the consumed barrier of {operand.name}", "block")


class _SharedRings:
    """The memory thread fills rings, as on a GPU. Each thread counts its steps, so that a run goes on from the last."""

    def __init__(self, run: _Run) -> None:
        self._pipeline = pipeline = run.pipeline
        self._rings = {x: _Ring(x, pipeline.slots, pipeline.workers) for x in blocked(run.operands.inputs)}
        counts = allocate(SemaphoreType.REGULAR(lax.axis_size(pipeline.axis)), "the steps of the pipeline", "block")
        self._count = counts.at[lax.axis_index(pipeline.axis)]
        self._first, self._steps = semaphore_read(self._count), math.prod(pipeline.sizes)

    def _slot(self, number: Any) -> jax.Array:
        return lax.rem(self._first + number, np.int32(self._pipeline.slots))

    def fetch_all(self) -> None:
        def fetch(point: Point, number: jax.Array, carry: None) -> None:
            slot, is_used = self._slot(number), self._first + number >= self._pipeline.slots
            for operand, ring in self._rings.items():
                when(is_used)(functools.partial(barrier_wait, ring.consumed.at[slot]))
                operand.fetch(point, ring.slots.at[slot], ring.produced.at[slot], ring.collective_axes)

        walk(self._pipeline.sizes, fetch, None)
        semaphore_signal(self._count, self._steps)

    def begin_steps(self) -> None:
        pass

    def take(self, point: Point, number: jax.Array) -> _Taken:
        slot, rings = self._slot(number), self._rings.items()
        blocks, produced = {x: ring.slots.at[slot] for x, ring in rings}, {x: r.produced.at[slot] for x, r in rings}
        return blocks, produced, {x: self._consumed(x, number - x.delay) for x in self._rings}

    def _consumed(self, operand: Operand, number: Any) -> Any:
        return self._rings[operand].consumed.at[jnp.where(number >= 0, self._slot(number), self._pipeline.slots)]

    def end_steps(self) -> None:
        pass

    def leave(self) -> None:
        """Free the blocks that `delay_release` has kept."""
        for operand in self._rings:
            for back in range(operand.delay, 0, -1):
                barrier_arrive(self._consumed(operand, self._steps - back))
        semaphore_signal(self._count, self._steps)
