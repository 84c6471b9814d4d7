"""`emit_pipeline_warp_specialized`, in which one thread fetches blocks for the others."""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from tilax.call.gpu_pipeline import Step, parse_sizes, walk
from tilax.call.gpu_pipeline_blocks import (
    Operand,
    Operands,
    Outputs,
    Point,
    SharedBlocksError,
    Staged,
    block_names,
    blocked,
    match_operands,
)
from tilax.call.gpu_pipeline_feeds import Feed, OwnCopies, Plan, SharedRings, shared_barrier
from tilax.errors import SpecError, UnsupportedError
from tilax.language.gpu.barriers import InternalBarrier, barrier_arrive, barrier_wait
from tilax.language.gpu.scopes import Owner, allocate
from tilax.language.gpu.teams import place_for
from tilax.language.scoped import run_scoped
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
    plan = Plan(parse_sizes(grid, in_specs, max_concurrent_steps), max_concurrent_steps, wg_axis, num_compute_wgs)
    if num_compute_wgs < 1 or memory_thread_idx not in (None, num_compute_wgs):
        raise SpecError.here(
            "The memory thread of a pipeline must come after its compute threads.",
            cause=f"num_compute_wgs is {num_compute_wgs}, and memory_thread_idx is {memory_thread_idx}.",
            fix="Give at least one compute thread, and leave memory_thread_idx out.",
        )
    manual = manual_produced_barriers or manual_ready_barriers, manual_consumed_barriers
    return SpecializedPipeline(body, plan, in_specs, out_specs, compute_context, *manual, pipeline_state is not None)


@dataclass(frozen=True, eq=False)
class SpecializedPipeline:
    """What `emit_pipeline_warp_specialized` returns."""

    body: Callable[..., Any]
    plan: Plan
    in_specs: Any
    out_specs: Any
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
        axis, workers = self.plan.axis, self.plan.workers
        if lax.axis_size(axis) <= workers:
            raise SpecError.here(
                "A warp-specialised pipeline has no memory thread.",
                cause=f"num_compute_wgs is {workers}, and {axis!r} has size {lax.axis_size(axis)}.",
                fix=f"Launch the kernel with num_threads={workers + 1}.",
            )
        if self.is_chained and allocations is None:
            cause = "Runs that prefetch for each other share their buffers."
            fix = "Pass run.get_allocations(*refs) through a collective run_scoped, and the result as allocations."
            raise SpecError.here("pipeline_state needs allocations.", cause=cause, fix=fix)
        run = _Run(self, self._operands(gmem_refs), allocations is None)
        if workers > 1 and blocked(run.operands.outputs):
            raise UnsupportedError.here(
                "A pipeline with several compute threads cannot have output blocks.",
                cause="Each thread would store the whole block, while the others still write to it.",
                fix="Let each thread copy out its own share, in the body or in compute_context.",
            )
        if run.has_met:
            run_scoped(run.start, collective_axes=axis)
        else:
            run.start()


@dataclass(frozen=True, eq=False)
class _Run:
    """One call of a pipeline."""

    pipeline: SpecializedPipeline
    operands: Operands
    has_met: bool

    def start(self) -> None:
        plan, inputs = self.pipeline.plan, blocked(self.operands.inputs)
        if not checks_promises.value:
            with suppress(SharedBlocksError):
                return self._split(OwnCopies(plan, inputs, has_met=self.has_met))
        return self._split(SharedRings(plan, inputs))

    def _split(self, feed: Feed) -> None:
        plan = self.pipeline.plan
        landed = shared_barrier("the end of the pipeline", 1) if blocked(self.operands.outputs) else None

        def fetch() -> None:
            feed.fetch_all()
            if landed is not None:
                barrier_wait(landed)

        lax.cond(lax.axis_index(plan.axis) != plan.workers, functools.partial(self._compute, feed, landed), fetch)

    def _compute(self, feed: Feed, landed: Any) -> None:
        plan, context, calls = self.pipeline.plan, self.pipeline.context, 0
        owner: Owner = "block" if place_for("A pipeline").blocks > 1 else "caller"  # Only one thread has outputs.

        def steps(init: Any = None) -> Any:
            nonlocal calls
            calls += 1
            sent = Outputs(self.operands.outputs, plan.sizes, plan.slots, owner)
            feed.begin_steps()
            carry = walk(plan.sizes, functools.partial(self._step, feed, sent), init)
            feed.end_steps()
            sent.end_run()
            if landed is not None:
                barrier_arrive(landed)
            return carry

        if context is None:
            steps()
        else:
            context(steps)
        if calls != 1:
            cause, fix = f"It was called {calls} times.", "Call it once, and do the rest before and after."
            raise SpecError.here("compute_context must call its argument once.", cause=cause, fix=fix)
        feed.leave()

    def _step(self, feed: Feed, sent: Outputs, point: Point, number: jax.Array, carry: Any) -> Any:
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
        elif isinstance(feed, OwnCopies):
            carry = call.unless(functools.partial(self._could_tell, blocks))
        else:
            carry = call.run()
        for barrier in () if pipeline.frees_by_hand else consumed.values():
            barrier_arrive(barrier)
        sent.end_step(point)
        return carry

    def _could_tell(self, blocks: dict[Operand, Any], body: Staged) -> bool:
        """Whether the body would behave differently if each thread had copies of its own."""
        writes = any(body.writes(block) or body.writes(x.ref) for x, block in blocks.items())
        return (writes and self.pipeline.plan.workers > 1) or body.reaches_other_blocks()


def _inert() -> Any:
    return allocate(InternalBarrier(orders_tensor_core=True, is_inert=True).buffer(), "a barrier of the pipeline")
