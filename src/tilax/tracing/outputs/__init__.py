"""Warning of an output that is certain to be left unwritten, in whole or in part.

This looks only at a call as its author wrote it, each time that it is traced. So no cache hides a warning, and no
derivative, fusion, shard or batch of the call adds one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.export import is_symbolic_dim

from tilax import _jax
from tilax.errors import function_location, warn
from tilax.language.debug import CheckEffect
from tilax.language.memory import holds_semaphores
from tilax.language.params import SideEffectType, side_effects
from tilax.language.specs import Blocked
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
        # Mosaic GPU's `pallas_call` copies each block out, whether or not the kernel has written it.
        if jaxpr.invars[position] not in written or (program.place and is_never_read(kernel, output.name)):
            _warn_of_no_store(program, output, kernel)
        elif not any(map(is_symbolic_dim, output.shape)):
            _warn_of_gap(program, position, kernel)


def _warn_of_no_store(program: Program, output: Operand, kernel: Callable[..., Any]) -> None:
    name = output.name
    if is_dismissed(kernel, name):
        return
    summary = f"Nothing is stored in the output {name}, so it {_GARBAGE}"
    if loc := rebinding(kernel, name):
        cause = f"`{name} = value` gives the name another meaning, and leaves the Ref as it was."
        warn(summary, loc, cause=cause, fix=f"Write {name}[...] = value.")
    elif not _runs_for_effects(program):
        cause = (
            "No line of the kernel that was traced writes to it. Its parameters are the inputs, and then the outputs."
        )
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


def _warn_of_gap(program: Program, position: int, kernel: Callable[..., Any]) -> None:
    output, sizes = program.operands[position], tuple(axis.size for axis in program.grid)
    if output.dims == tuple(map(Blocked, output.shape)):
        if not (region := stores.unreached(program, position, sizes)) or is_dismissed(kernel, output.name):
            return
        better = stores.reaching_grid(program, position, sizes)
        if better is None:  # The stores do not follow the grid, so the kernel means to write only a part.
            return
        loc, cause = program.loc, f"On the grid {_grid(sizes)}, no store of the kernel reaches that far."
    else:
        if not (region := blocks.uncovered(program, output, sizes)) or is_dismissed(kernel, output.name):
            return
        better, loc = blocks.covering_grid(program, output, sizes), output.loc or program.loc
        chooser = "its index_map never selects" if output.index_map else "its BlockSpec has no index_map to select"
        cause = f"Its blocks have shape {output.block_shape}, and on the grid {_grid(sizes)} {chooser} that part."
    if better:
        fix = f"Use grid={_grid(better)}. pl.cdiv(length, block) counts the blocks of an axis, with any partial one."
    else:
        counts = tuple(map(blocks.block_count, output.dims, output.shape))
        example = (
            f", such as grid={counts} with an index_map that returns its arguments" if math.prod(counts) > 1 else ""
        )
        is_blocked = not any(hasattr(dim, "padding") for dim in output.dims)
        fix = f"Use a grid and an index_map that reach every block{example if is_blocked else ''}."
    summary = f"The grid does not cover the output {output.name}: {_part(region, output.shape)} {_GARBAGE}"
    warn(summary, loc, cause=cause, fix=fix + _TO_KEEP + _IF_INTENDED)


def _grid(sizes: Sequence[int | None]) -> str:
    return str(tuple(sizes)).replace("None", "n")


def _part(region: Sequence[range], shape: Sequence[int]) -> str:
    slices = [
        ":" if len(span) == length else f"{span.start}:{span.stop}" for span, length in zip(region, shape, strict=True)
    ]
    return f"part [{', '.join(slices)}] of its array, of shape {tuple(shape)},"
