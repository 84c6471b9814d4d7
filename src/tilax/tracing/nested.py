"""Tracing a grid of steps within a kernel into a `Program` whose operands are Refs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from tilax import _jax
from tilax.errors import Location
from tilax.language.grid import current_grid, num_programs, pipeline_grid, program_id, program_id_p
from tilax.language.memory import TpuMemorySpace, array_type, ref_type
from tilax.language.specs import BlockSpec
from tilax.language.tpu.blocks import checked_block_index
from tilax.language.views import bind_views
from tilax.tracing.arguments import narrow_size, parse_dims
from tilax.tracing.program import Axis, Operand, Program

# Its views are the operands of `program`. Its values are the sizes of the grid, the start and the length of this
# core's share of each axis, the indices and the sizes of the enclosing grid, and what the body and each index map
# close over. Those jaxprs take that first.
nested_p = Primitive("tilax_nested")
nested_p.multiple_results = True


@nested_p.def_effectful_abstract_eval
def _effects(*avals: _jax.Aval, program: Program, tree: Any) -> tuple[list[Any], set[Any]]:
    refs = [n for n, aval in enumerate(avals) if isinstance(aval, jax.ref.AbstractRef)]
    others = {effect for effect in program.body.effects if not _jax.is_on_ref(effect)}
    return [], {*map(_jax.ReadEffect, refs), *map(_jax.WriteEffect, refs), *others}


@dataclass(frozen=True, eq=False)
class BlockedRef:
    ref: Any
    spec: BlockSpec
    is_output: bool


def run_nested(
    step: Callable[..., None],
    axes: tuple[Axis, ...],
    sizes: Sequence[Any],
    starts: Sequence[Any],
    lengths: Sequence[Any],
    windows: Sequence[BlockedRef],
    loc: Location | None,
    *,
    keeps_grid: bool,
) -> None:
    """Call `step` on each point from `starts` to `starts + lengths` of the grid, and its blocks of `windows`.

    With `keeps_grid`, `program_id` and `num_programs` go on describing the enclosing grid.
    """
    ordered = sorted(windows, key=lambda window: window.is_output)
    outer_sizes = current_grid.value or ()
    visible = outer_sizes if keeps_grid else tuple(axis.size for axis in axes)
    operands, captured = [], []
    for window in ordered:
        name, shape, spec = f"operand {windows.index(window)} of the pipeline", tuple(window.ref.shape), window.spec
        dims = parse_dims(name, spec, shape)
        indices = functools.partial(checked_block_index, spec, len(shape))
        with pipeline_grid(visible, is_enclosing=keeps_grid):
            index_map, closure = _converted(lambda *point, f=indices: f(point), [array_type((), np.int32)] * len(axes))
        operands.append(Operand(name, shape, window.ref.dtype, dims, index_map, None, spec._loc))
        captured.append(closure)

    def body(*blocks: Any) -> None:
        point = tuple(program_id_p.bind(axis=k) for k in range(len(axes)))
        step(point, *(blocks[ordered.index(window)] for window in windows))

    with pipeline_grid(visible, is_enclosing=keeps_grid):
        jaxpr, closure = _converted(body, [ref_type(x.block_shape, x.dtype, TpuMemorySpace.VMEM) for x in operands])
    count = sum(not window.is_output for window in windows)
    grid = tuple(replace(axis, size=n if isinstance(n, int) else None) for axis, n in zip(axes, lengths, strict=True))
    program = Program("pipeline", jaxpr, grid, tuple(operands[:count]), tuple(operands[count:]), loc=loc)
    outer_axes = range(len(outer_sizes))
    enclosing = list(map(program_id, outer_axes)), list(map(num_programs, outer_axes))
    lengths = list(map(narrow_size, lengths, axes))
    bounds = [[jnp.asarray(n, np.int32) for n in numbers] for numbers in (sizes, starts, lengths, *enclosing)]
    bind_views(nested_p, [window.ref for window in ordered], (*bounds, closure, captured), program=program)


def _converted(function: Callable[..., Any], avals: Sequence[_jax.Aval]) -> tuple[_jax.ClosedJaxpr, list[Any]]:
    """A jaxpr that takes what `function` closes over before its own arguments, and those values."""
    closed = _jax.trace(function, avals)
    if not (count := len(closed.consts)):
        return closed, []
    types = [*map(jax.typeof, closed.consts), *avals]
    return _jax.trace(lambda *args: _jax.run_jaxpr(closed, args[:count], args[count:]), types), list(closed.consts)
