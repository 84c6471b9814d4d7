"""The CPU backend: tile ops become loop nests and micro-kernels, which are printed as C and compiled."""

from collections.abc import Collection
from dataclasses import replace

from tilax import passes
from tilax.backends.choices import DEFAULTS, Choices
from tilax.backends.compiled import Compiled
from tilax.backends.cpu.assign_layouts import assign_layouts
from tilax.backends.cpu.c_program import prelude
from tilax.backends.cpu.defer_zeroing import defer_zeroing
from tilax.backends.cpu.isa import native
from tilax.backends.cpu.join_programs import join_programs
from tilax.backends.cpu.library import FLAGS, build, generate, to_statements
from tilax.backends.cpu.stage_columns import stage_columns
from tilax.backends.cpu.stage_fields import stage_fields
from tilax.backends.cpu.sum_order import fix_sum_orders
from tilax.backends.cpu.tiling import fit_products, sharing, split_for_tasks
from tilax.backends.cpu.transpose_loops import transpose_loops
from tilax.ir import Kernel
from tilax.ir.verifier import refuse_assembly
from tilax.passes import pipeline
from tilax.passes.manager import PassManager
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.runtime import host
from tilax.tiling.join_dot_steps import join_dot_steps
from tilax.tiling.join_tiles import join_tiles
from tilax.tiling.order_programs import start_longest_first
from tilax.tiling.outline_programs import outline_programs
from tilax.tiling.privatise_atomics import privatise_atomics
from tilax.tiling.share_reductions import share_reductions

__all__ = ["FLAGS", "OPTIONAL", "compile_kernel", "generate", "native", "optimize", "prelude", "to_statements"]

_TARGET = Target(can_stop=True)
_OWN = (
    join_tiles,
    join_programs,
    join_dot_steps,
    outline_programs,
    share_reductions,
    fit_products,
    stage_columns,
    stage_fields,
    assign_layouts,
    transpose_loops,
    privatise_atomics,
    split_for_tasks,
    start_longest_first,
    defer_zeroing,
)
OPTIONAL = (*pipeline.OPTIONAL, *(step.__name__ for step in _OWN))


def optimize(kernel: Kernel, threads: int, without: Collection[str] = ()) -> Kernel:
    """Run the passes but the `OPTIONAL` ones in `without`, and make enough tasks for `threads`.

    How many threads there are never changes a result, but for the order in which atomics add up floats.
    """
    refuse_assembly(kernel)
    whole = passes.optimize(kernel, _TARGET, without=set(without) - {step.__name__ for step in _OWN})
    manager = PassManager("tasks", whole, without=without)
    if any([manager.run(join_tiles, in_groups=True), manager.run(join_programs)]):
        manager.run(simplify, _TARGET)
    manager.run(join_dot_steps)
    if kernel.team is None:  # These make tasks, and a core is one thread.
        manager.run(outline_programs, sharing())
        manager.run(share_reductions, sharing())
        manager.run(fit_products)
    manager.run(stage_columns)
    manager.run(stage_fields)
    manager.run(assign_layouts)
    manager.run(transpose_loops)
    is_reshaped = manager.result is not whole
    manager.run(fix_sum_orders)  # Before anything that knows the number of threads.
    uncut = manager.result
    if kernel.team is None:
        manager.run(privatise_atomics, threads)
        manager.run(split_for_tasks, threads)
        manager.run(start_longest_first)
    if is_reshaped or manager.result is not uncut:
        manager.run(simplify, _TARGET)  # Not sooner: it unwraps loops of one trip.
    manager.run(defer_zeroing)
    return manager.finish()


def compile_kernel(kernel: Kernel, *, choices: Choices = DEFAULTS) -> Compiled:
    isa = replace(native(), choices=choices)
    return build(optimize(kernel, host.usable_cpus() * choices.task_factor), isa)
