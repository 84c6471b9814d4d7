"""The CPU backend: tile ops become loop nests and micro-kernels, which are printed as C and compiled."""

import os
from collections.abc import Collection
from dataclasses import replace

from tilax import passes
from tilax.backends.compiled import Compiled
from tilax.backends.cpu.c_program import prelude, print_program
from tilax.backends.cpu.fuse import fuse_rows
from tilax.backends.cpu.isa import Isa, native
from tilax.backends.cpu.lower import lower
from tilax.ir import Kernel
from tilax.ir.verifier import refuse_assembly
from tilax.passes.join_dot_steps import join_dot_steps
from tilax.passes.simplify import simplify
from tilax.passes.split_dimensions import split_for_tasks
from tilax.passes.target import Target
from tilax.runtime import cpu, toolchain

# Integers wrap, buffers are read under several types, and only the code that asks for it fuses multiply and add.
FLAGS = ("-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-w", "-Wno-psabi")
_TARGET = Target(can_stop=True)
_TASKS_PER_THREAD = 4  # More than one, so that threads which start late or run slowly do not hold up the rest.


def generate(kernel: Kernel, isa: Isa) -> str:
    """The C for `kernel` as it stands, which follows `prelude(isa)`."""
    return print_program(replace(kernel, body=fuse_rows(lower(kernel.body, isa))), isa)


def optimize(kernel: Kernel, threads: int, without: Collection[str] = ()) -> Kernel:
    """Run the passes, and make enough tasks for `threads`. How many there are never changes a result."""
    refuse_assembly(kernel)
    whole = passes.optimize(kernel, _TARGET, without=without)
    cut = split_for_tasks(whole, threads * _TASKS_PER_THREAD)
    return join_dot_steps(whole if cut is whole else simplify(cut, _TARGET))


def compile_kernel(kernel: Kernel) -> Compiled:
    isa = native()
    optimized = optimize(kernel, os.cpu_count() or 1)
    source = generate(optimized, isa)
    library = toolchain.build_library(prelude(isa) + source, [*FLAGS, *isa.flags])
    return Compiled(cpu.payload(library, isa.features), source, optimized)
