"""The CPU backend: tile ops become loop nests and micro-kernels, which are printed as C and compiled."""

from dataclasses import replace

from tilax import passes
from tilax.backends.compiled import Compiled
from tilax.backends.cpu.c_program import prelude, print_program
from tilax.backends.cpu.fuse import fuse
from tilax.backends.cpu.isa import Isa, native
from tilax.backends.cpu.lower import lower
from tilax.ir import Kernel
from tilax.passes.target import Target
from tilax.runtime import cpu, toolchain

# Integers wrap, buffers are read under several types, and only the code that asks for it fuses multiply and add.
FLAGS = ("-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-w")


def generate(kernel: Kernel, isa: Isa) -> str:
    """The C for `kernel` as it stands, which follows `prelude(isa)`."""
    return print_program(replace(kernel, body=fuse(lower(kernel.body, isa))), isa)


def compile_kernel(kernel: Kernel) -> Compiled:
    isa = native()
    optimized = passes.optimize(kernel, Target(can_stop=True))
    source = generate(optimized, isa)
    library = toolchain.build_library(prelude(isa) + source, [*FLAGS, *isa.flags])
    return Compiled(cpu.payload(library, isa.features), source, optimized)
