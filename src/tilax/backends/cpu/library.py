"""From optimised IR to a payload: lowering to statements, printing them as C, and compiling that."""

from dataclasses import replace

from tilax.backends.compiled import Compiled
from tilax.backends.cpu.c_program import prelude, print_program
from tilax.backends.cpu.fuse import fuse_rows
from tilax.backends.cpu.hoist import hoist_packing
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.lower import lower
from tilax.backends.cpu.reshapes import view_reshapes
from tilax.backends.cpu.verifier import verify_statements
from tilax.ir import Kernel
from tilax.passes.manager import PassManager
from tilax.runtime import cpu, toolchain

# Integers wrap, buffers are read under several types, and only the code that asks for it fuses multiply and add.
FLAGS = ("-O2", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-w", "-Wno-psabi")


def generate(kernel: Kernel, isa: Isa) -> str:
    """The C for `kernel` as it stands, which follows `prelude(isa)`."""
    return print_program(to_statements(kernel, isa), isa)


def to_statements(kernel: Kernel, isa: Isa) -> Kernel:
    manager = PassManager("statements", kernel.body)
    manager.run(view_reshapes)
    manager.run(lower, isa)
    manager.run(hoist_packing)
    manager.run(fuse_rows)
    lowered = replace(kernel, body=manager.result)
    verify_statements(lowered)
    return lowered


def build(kernel: Kernel, isa: Isa) -> Compiled:
    """Compile `kernel` as it stands."""
    source = generate(kernel, isa)
    library = toolchain.build_library(prelude(isa) + source, [*FLAGS, *isa.flags])
    return Compiled(cpu.payload(library, isa.features), source, kernel)
