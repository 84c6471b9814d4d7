"""The CPU backend: tile ops become loop nests and micro-kernels, which are printed as C and compiled."""

from collections.abc import Callable, Collection
from dataclasses import replace

from tilax import passes
from tilax.backends.choices import DEFAULTS, Choices
from tilax.backends.compiled import Compiled
from tilax.backends.cpu.c_program import prelude, print_program
from tilax.backends.cpu.fuse import fuse_rows
from tilax.backends.cpu.isa import Isa, native
from tilax.backends.cpu.lower import lower
from tilax.ir import Kernel
from tilax.ir.verifier import refuse_assembly
from tilax.passes import pipeline
from tilax.passes.join_dot_steps import join_dot_steps
from tilax.passes.order_programs import start_longest_first
from tilax.passes.outline_programs import outline_programs
from tilax.passes.privatise_atomics import privatise_atomics
from tilax.passes.share_reductions import share_reductions
from tilax.passes.simplify import simplify
from tilax.passes.split_dimensions import split_for_tasks
from tilax.passes.target import Target
from tilax.runtime import cpu, host, toolchain

# Integers wrap, buffers are read under several types, and only the code that asks for it fuses multiply and add.
FLAGS = ("-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-w", "-Wno-psabi")
_TARGET = Target(can_stop=True)
_PROGRAMS = 64  # With fewer, reductions are shared. That reorders sums, so the number is the same on every machine.
_STEPS: dict[str, Callable[[Kernel, int], Kernel]] = {
    "join_dot_steps": lambda kernel, _: join_dot_steps(kernel),
    "outline_programs": lambda kernel, _: outline_programs(kernel, _PROGRAMS),
    "share_reductions": lambda kernel, _: share_reductions(kernel, _PROGRAMS),
    "privatise_atomics": privatise_atomics,
    "split_for_tasks": split_for_tasks,
    "start_longest_first": lambda kernel, _: start_longest_first(kernel),
}
OPTIONAL = (*pipeline.OPTIONAL, *_STEPS)


def generate(kernel: Kernel, isa: Isa) -> str:
    """The C for `kernel` as it stands, which follows `prelude(isa)`."""
    return print_program(replace(kernel, body=fuse_rows(lower(kernel.body, isa))), isa)


def optimize(kernel: Kernel, threads: int, without: Collection[str] = ()) -> Kernel:
    """Run the passes but the `OPTIONAL` ones in `without`, and make enough tasks for `threads`.

    How many threads there are never changes a result, but for the order in which atomics add up floats.
    """
    refuse_assembly(kernel)
    whole = kernel = passes.optimize(kernel, _TARGET, without=set(without) - _STEPS.keys())
    for name, step in _STEPS.items():
        is_idle = kernel.team is not None and name != "join_dot_steps"  # The rest make tasks, and a core is one thread.
        kernel = kernel if name in without or is_idle else step(kernel, threads)
    return kernel if kernel is whole else simplify(kernel, _TARGET)  # Not sooner: it unwraps loops of one trip.


def compile_kernel(kernel: Kernel, *, choices: Choices = DEFAULTS) -> Compiled:
    isa = replace(native(), choices=choices)
    optimized = optimize(kernel, host.usable_cpus() * choices.task_factor)
    source = generate(optimized, isa)
    library = toolchain.build_library(prelude(isa) + source, [*FLAGS, *isa.flags])
    return Compiled(cpu.payload(library, isa.features), source, optimized)
