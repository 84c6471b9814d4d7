"""The interpreter, watching for what compiled code cannot see: races, copies in flight and undefined values."""

from collections.abc import Sequence

from tilax.backends.checker.gpu import check_threads, has_threads
from tilax.backends.checker.machine import Watcher
from tilax.backends.checker.promises import assert_promises
from tilax.backends.checker.shadow import Shadow
from tilax.backends.checks import Checks
from tilax.backends.interpreter.machine import initial_memory, run_members
from tilax.ir import Kernel
from tilax.ir.numerics import Array
from tilax.passes.lower_teams import lower_teams


def check(kernel: Kernel, inputs: Sequence[Array], checks: Checks) -> list[Array]:
    """The outputs of a kernel, if it has no fault."""
    kernel = assert_promises(lower_teams(kernel))
    if has_threads(kernel):
        return check_threads(kernel, inputs, checks)
    memory = initial_memory(kernel, inputs)
    shadow = Shadow(kernel, checks, memory)
    run_members(kernel, memory, lambda own, rank: Watcher(own, shadow, rank))
    shadow.check_outputs(memory)
    return [memory[buffer] for buffer in kernel.outputs]
