"""What each buffer is to the checker, as a kernel's notes tell."""

from tilax.backends.checks import Checks
from tilax.ir import Kernel, ops, traverse


class Roles:
    def __init__(self, kernel: Kernel, checks: Checks) -> None:
        everything = list(traverse.walk(kernel.body))
        notes = [op for op in everything if isinstance(op, ops.Note)]
        # The user's scratch, with the number of leading axes, of devices and cores, that it has gained.
        self.scratch = {op.buffer: len(op.window.index) - len(op.window.shape) for op in notes if op.kind == "scratch"}
        self.private = {*self.scratch, *(kernel.outputs[n] for n in checks.unused)}  # Each program has its own.
        self.raced = {*self.scratch, *kernel.outputs, *(op.buffer for op in notes if op.kind == "block")}
        self.semaphores = {op.buffer for op in notes if op.kind in ("signal", "wait")}
        self.semaphores |= {op.buffer for op in everything if isinstance(op, ops.Signal | ops.Wait)}
