"""Warning of an output that is certain to be left unwritten, in whole or in part.

This looks only at a call as its author wrote it, each time that it is traced. So no cache hides a warning, and no
derivative, fusion, shard or batch of the call adds one.
"""

from collections.abc import Callable
from typing import Any

from jax.export import is_symbolic_dim

from tilax import _jax
from tilax.errors import Location, function_location, warn
from tilax.language.debug import CheckEffect
from tilax.language.memory import holds_semaphores
from tilax.language.params import SideEffectType, side_effects
from tilax.language.specs import Blocked, Element
from tilax.tracing.outputs import blocks, stores
from tilax.tracing.outputs.parameters import is_dismissed, is_never_read, rebinding
from tilax.tracing.program import Operand, Program

_GARBAGE = "holds whatever was in that memory before."
_IF_INTENDED = " To leave it unwritten on purpose, start the parameter's name with an underscore."
_TO_KEEP = " To give the rest known values, pass them as an input, with input_output_aliases."


def warn_of_unwritten_outputs(program: Program, kernel: Callable[..., Any]) -> None:
    if any(axis.size == 0 for axis in program.grid):
        return
    jaxpr, _ = _jax.open_jaxpr(program.body)
    written, aliased = _jax.written_refs(jaxpr), {output for _, output in program.aliases}
    for n, output in enumerate(program.outputs):
        if n in aliased or 0 in output.shape or holds_semaphores(output.memory_space):
            continue
        position = len(program.inputs) + n
        # Eager mode, and Mosaic GPU's `pallas_call`, trace a write to each block whatever the kernel does.
        if jaxpr.invars[position] not in written or is_never_read(kernel, output.name):
            _warn_of_no_store(program, output, kernel)
        elif any(map(is_symbolic_dim, output.shape)):
            continue
        elif output.dims == tuple(map(Blocked, output.shape)):
            _warn_of_short_stores(program, position, kernel)
        else:
            _warn_of_missed_blocks(program, output, kernel)


def _warn_of_no_store(program: Program, output: Operand, kernel: Callable[..., Any]) -> None:
    name = output.name
    if is_dismissed(kernel, name):
        return
    summary = f"Nothing is stored in the output {name}, so it {_GARBAGE}"
    if loc := rebinding(kernel, name):
        cause = f"`{name} = value` gives the name another meaning, and leaves the Ref as it was."
        warn(summary, loc, cause=cause, fix=f"Write {name}[...] = value.")
    elif not _runs_for_effects(program):
        cause = "No line that was traced writes to it. A kernel's parameters are the inputs, and then the outputs."
        fix = f"Write {name}[...] = value.{_IF_INTENDED}"
        warn(summary, function_location(kernel) or program.loc, cause=cause, fix=fix)


def _runs_for_effects(program: Program) -> bool:
    """Whether it writes no output, and does something else that lasts. Its output may then be only for form."""
    jaxpr, _ = _jax.open_jaxpr(program.body)
    written, first = _jax.written_refs(jaxpr), len(program.inputs)
    if written.intersection(jaxpr.invars[first : first + len(program.outputs)]):
        return False
    is_on_mesh = program.cores is not None or program.place is not None
    updated = [
        *jaxpr.constvars,
        *(x for n, x in enumerate(jaxpr.invars[:first]) if is_on_mesh or n in dict(program.aliases)),
    ]
    return (
        not written.isdisjoint(updated)
        or side_effects(program.compiler_params) is not SideEffectType.PURE
        or _jax.reaches_host(program.body)
        or any(isinstance(effect, CheckEffect) for effect in program.body.effects)
        or bool(program.mesh)
    )


def _warn_of_short_stores(program: Program, position: int, kernel: Callable[..., Any]) -> None:
    output, sizes = program.operands[position], tuple(axis.size for axis in program.grid)
    region = stores.unreached(program, position, sizes)
    if not region or is_dismissed(kernel, output.name):
        return
    # If no grid would reach the end, the kernel means to write only a part.
    if better := stores.reaching_grid(program, position, sizes):
        cause = f"On the grid {_grid(sizes)}, no store of the kernel reaches that far."
        _warn_of_gap(output, region, program.loc, cause, _use_grid(better))


def _warn_of_missed_blocks(program: Program, output: Operand, kernel: Callable[..., Any]) -> None:
    sizes = tuple(axis.size for axis in program.grid)
    region = blocks.uncovered(program, output, sizes)
    if not region or is_dismissed(kernel, output.name):
        return
    chooser = "its index_map never selects" if output.index_map else "its BlockSpec has no index_map to select"
    cause = f"Its blocks have shape {output.block_shape}, and on the grid {_grid(sizes)} {chooser} that part."
    if better := blocks.covering_grid(program, output, sizes):
        fix = _use_grid(better)
    elif any(isinstance(dim, Element) for dim in output.dims):
        fix = "Use a grid and an index_map whose windows reach every element."
    else:
        counts = tuple(map(blocks.block_count, output.dims, output.shape))
        fix = f"Select every block, as grid={counts} does with an index_map that returns its arguments."
    _warn_of_gap(output, region, output.loc or program.loc, cause, fix)


def _warn_of_gap(output: Operand, region: blocks.Region, loc: Location | None, cause: str, fix: str) -> None:
    spans = zip(region, output.shape, strict=True)
    slices = ", ".join(":" if len(span) == length else f"{span.start}:{span.stop}" for span, length in spans)
    part = f"part [{slices}] of its array, of shape {output.shape},"
    summary = f"The grid does not cover the output {output.name}: {part} {_GARBAGE}"
    warn(summary, loc, cause=cause, fix=fix + _TO_KEEP + _IF_INTENDED)


def _use_grid(sizes: blocks.Sizes) -> str:
    return f"Use grid={_grid(sizes)}. pl.cdiv(length, block) counts the blocks of an axis, with any partial one."


def _grid(sizes: blocks.Sizes) -> str:
    return str(sizes).replace("None", "n")
