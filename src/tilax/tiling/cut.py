"""The one way to cut a program. A pass only chooses the dimensions, and the sizes of their chunks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from tilax.analysis.effects import is_parallel
from tilax.ir import Block, Kernel, Op, traverse
from tilax.ir.remarks import remark
from tilax.tiling.axis_graph import Cuts
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.nests import map_nests, nested
from tilax.tiling.partials import Partials, split_reduction
from tilax.tiling.split_dimensions import split_dimensions
from tilax.tiling.strip_mine import strip_mine


def cut(program: ProgramBody, cuts: Cuts, into: Literal["programs", "loop"] | Partials) -> list[Op]:
    """What takes the place of the program's nest, or of its body if it has none.

    Programs take dimensions that have origins, and a loop those that have roots. Partials take one that has roots or
    is a loop's trips. Only they can be refused, and then no ops come back.
    """
    if isinstance(into, Partials):
        return split_reduction(program, cuts, into)
    body = split_dimensions(program, cuts) if into == "programs" else strip_mine(program, cuts)
    return [nested(program.nest, body.ops)] if program.nest else list(body.ops)


def split_programs(kernel: Kernel, choose: Callable[[ProgramBody], Cuts]) -> Kernel:
    """Add a loop to each outermost parallel nest, or make one, for each dimension that `choose` cuts."""

    def split(program: ProgramBody) -> list[Op] | None:
        chosen = [(dimension, size) for dimension, size in choose(program).items() if size < dimension.extent]
        cuts = dict(sorted(chosen, key=lambda choice: program.dimensions.index(choice[0])))
        for dimension, size in cuts.items():
            buffer, axis = dimension.origins[0]
            text = f"Along axis {axis} of {buffer.name}, {dimension.extent} lanes are cut into programs of {size}."
            remark("done", text, program.nest[0].loc if program.nest else kernel.loc)
        return cut(program, cuts, into="programs") if cuts else None

    if any(map(is_parallel, traverse.walk(kernel.body))):
        return map_nests(kernel, lambda nest: split(ProgramBody.of(nest)))
    body = split(ProgramBody(kernel.body))
    return replace(kernel, body=Block(ops=tuple(body))) if body else kernel
