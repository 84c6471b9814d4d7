"""What each buffer is to the checker."""

from tilax.backends.checks import Checks
from tilax.ir import Kernel, ops, traverse


class Roles:
    def __init__(self, kernel: Kernel, checks: Checks) -> None:
        buffers = {*kernel.operands, *traverse.scratch(kernel.body)}
        self.scratch = {buffer for buffer in buffers if buffer.space == "scratch"}
        self.private = {*self.scratch, *(kernel.outputs[n] for n in checks.unused)}  # Each program has its own.
        self.raced = {*self.scratch, *kernel.outputs, *(buffer for buffer in buffers if buffer.space == "block")}
        self.semaphores = {op.buffer for op in traverse.walk(kernel.body) if isinstance(op, ops.COUNTING)}
