"""The Mosaic GPU dialect's `emit_pipeline`: a nest of plain loops, whose steps copy their blocks in and out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tilax import _jax
from tilax.call.gpu_pipeline_blocks import (
    Operand,
    Operands,
    Outputs,
    OwnRing,
    Point,
    SharedBlocksError,
    Staged,
    as_tuple,
    block_names,
    blocked,
    fresh_block,
    match_operands,
)
from tilax.errors import SpecError
from tilax.language.gpu.loops import Carry, as_size, carrying_loop
from tilax.language.gpu.notes import commit_smem
from tilax.language.gpu.scopes import Owner, scope_p
from tilax.language.gpu.teams import place_for
from tilax.language.tpu.interpret import checks_promises


def emit_pipeline(
    body: Callable[..., Any],
    *,
    grid: Any,
    in_specs: Any = (),
    out_specs: Any = (),
    max_concurrent_steps: int = 1,
    init_carry: Any = None,
) -> Callable[..., Any]:
    """Return `run(*gmem_refs)`, which walks `grid` in row-major order and calls `body(indices, *inputs, *outputs)`.

    Args:
        body: Takes a tuple of int32 indices, then a block in `SMEM` for each Ref. It may write to its input blocks.
        grid: The sizes. A traced one may be 0.
        in_specs: A `BlockSpec` for each input. An edge block reads zeros. With `memory_space=GMEM` the body gets the
            whole Ref.
        out_specs: The same for the outputs. A block starts undefined, and is stored whole.
        max_concurrent_steps: A hint, which must exceed each `delay_release`.
        init_carry: With it, `body` takes the carry last and returns the next, and `run` returns the last one.
    """
    sizes = parse_sizes(grid, in_specs, max_concurrent_steps)

    def run(*gmem_refs: Any) -> Any:
        operands = match_operands(gmem_refs, in_specs, out_specs, block_names(body, in_specs, out_specs))
        return run_pipeline(body, sizes, operands, max_concurrent_steps, init_carry)

    return run


def run_pipeline(
    body: Callable[..., Any], sizes: Sequence[Any], operands: Operands, slots: int, init_carry: Any = None
) -> Any:
    place, inputs = place_for("A pipeline"), blocked(operands.inputs)
    is_reachable = place.blocks > 1 and place.threads == 1 and not place.is_warp
    owner: Owner = "block" if is_reachable else "caller"
    sent = Outputs(operands.outputs, sizes, slots, owner)

    def run(rings: dict[Operand, OwnRing]) -> Any:
        def step(point: Point, number: jax.Array, carry: Any) -> Any:
            blocks = {x: rings[x].block(point, number) if rings else fresh_block(x, point) for x in inputs}
            call = Step(body, (point, *operands.arguments(blocks | sent.buffers)), carry, init_carry is not None)
            if checks_promises.value:
                carry = call.checked(list(blocks.values()), sent, number)
            else:
                carry = (
                    call.unless(Staged.reaches_other_blocks) if is_reachable and inputs and not rings else call.run()
                )
            sent.end_step(point)
            return carry

        with _scope([*(ring.slots for ring in rings.values()), *sent.buffers.values()]):
            carry = walk(sizes, step, init_carry)
            sent.end_run()
        return carry

    if not checks_promises.value:
        with suppress(SharedBlocksError):
            return run({})
    return run({x: OwnRing(x, owner) for x in inputs})


@contextmanager
def _scope(buffers: Sequence[Any]) -> Iterator[None]:
    """Tell the checker that a GPU would allocate these as `run_scoped` does, and reuse their memory afterwards."""
    refs = [_jax.split_view(x)[0] for x in buffers] if checks_promises.value else []
    if refs:
        scope_p.bind(*refs, is_entry=True, meets=False)
    yield
    if refs:
        scope_p.bind(*refs, is_entry=False, meets=False)


def parse_sizes(grid: Any, in_specs: Any, max_concurrent_steps: int) -> list[Any]:
    delay = max((getattr(spec, "delay_release", 0) for spec in jax.tree.leaves(in_specs)), default=0)
    if max_concurrent_steps <= delay:
        raise SpecError.here(
            "max_concurrent_steps must exceed delay_release.",
            cause=f"They are {max_concurrent_steps} and {delay}, so no slot would be free for the next block.",
            fix=f"Make max_concurrent_steps at least {delay + 1}.",
        )
    return [as_size("a pipeline's grid", n, lowest=1) for n in as_tuple(grid)]


def walk(sizes: Sequence[Any], step: Callable[[Point, jax.Array, Any], Any], init: Any) -> Any:
    """Call `carry = step(point, number, carry)` at each point of a grid. `number` counts the steps before."""

    def nest(point: Point, number: jax.Array, carry: Any) -> Any:
        if len(point) == len(sizes):
            return step(point, number, carry)
        size = sizes[len(point)]
        return carrying_loop(size, lambda index, carry: nest((*point, index), number * size + index, carry), carry)

    return nest((), jnp.int32(0), init)


@dataclass(frozen=True, eq=False)
class Step:
    """One call of the user's body. Its first argument is the point."""

    body: Callable[..., Any]
    args: tuple[Any, ...]
    carry: Any
    has_carry: bool

    def run(self) -> Any:
        if self.has_carry:
            return self.body(*self.args, self.carry)
        self.body(*self.args)
        return None

    def _stage(self) -> Staged:
        return Staged(lambda: Carry.of(self.carry).arrays(self.run()))

    def _finish(self, staged: Staged) -> Any:
        return Carry.of(self.carry).rebuild(staged.run())

    def unless(self, needs_shared_blocks: Callable[[Staged], bool]) -> Any:
        """`run`, or raise `SharedBlocksError` if the traced body says so."""
        staged = self._stage()
        if needs_shared_blocks(staged):
            raise SharedBlocksError
        return self._finish(staged)

    def checked(self, inputs: Sequence[Any], outputs: Outputs, number: jax.Array) -> Any:
        """`run`, with what only the checker needs around it."""
        staged = self._stage()
        outputs.forget(self.args[0], number, staged)
        carry = self._finish(staged)
        if any(map(staged.writes, inputs)):  # The next copy into that slot is the pipeline's, and so is its fence.
            commit_smem()
        return carry
