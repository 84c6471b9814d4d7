"""What the checker keeps beside a kernel's memory."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from tilax.backends.checker import places, reports
from tilax.backends.checker.bits import Bits
from tilax.backends.checker.order import EventLog
from tilax.backends.checker.undefined import Origin
from tilax.backends.checks import Checks, Response
from tilax.backends.interpreter.machine import Memory
from tilax.errors import KernelError, Location, TilaxWarning
from tilax.ir import Buffer, Kernel, dtypes, numerics, ops, traverse
from tilax.ir.numerics import Array

UNWRITTEN = 1  # The mark of memory that nothing has written or read.


@dataclass(frozen=True, slots=True)
class Stamps:
    """For each element, the numbers of the accesses that a later one may race with. Zero stands for none.

    Accesses of one kind other than "write" do not race with each other. So beside the last of them, one that may run
    at the same time as it is kept. The arrays of a kind are made at its first access.
    """

    shape: tuple[int, ...]
    by_kind: dict[str, list[Array]] = field(default_factory=dict)

    def of(self, kind: str) -> list[Array]:
        if kind not in self.by_kind:
            self.by_kind[kind] = [np.zeros(self.shape, np.int32) for _ in range(1 if kind == "write" else 2)]
        return self.by_kind[kind]


class Roles:
    """What each buffer is to the checker."""

    def __init__(self, kernel: Kernel, checks: Checks) -> None:
        buffers = {*kernel.operands, *traverse.scratch(kernel.body)}
        self.scratch = {buffer for buffer in buffers if buffer.space in ("scratch", "smem", "tmem")}
        self.private = {*self.scratch, *(kernel.outputs[n] for n in checks.unused)}  # Each program has its own.
        self.raced = {*self.scratch, *kernel.outputs, *(buffer for buffer in buffers if buffer.space == "block")}
        self.semaphores = {op.buffer for op in traverse.walk(kernel.body) if isinstance(op, ops.COUNTING)}


class Shadow:
    def __init__(self, kernel: Kernel, checks: Checks, memory: Memory) -> None:
        self.kernel, self.checks, self.history = kernel, checks, EventLog()
        self.origins = [Origin("unwritten")] * 2
        self.bits = Bits(self.origins)
        self.marks: dict[Buffer, Array] = {}
        self.stamps: dict[Buffer, Stamps] = {}
        self.reported: set[tuple[type, Location | None]] = set()
        self.roles = Roles(kernel, checks)
        for buffer in kernel.outputs:
            self.begin(buffer, memory, self.marks, self.stamps, is_fresh=buffer not in kernel.inputs)

    def begin(
        self, buffer: Buffer, memory: Memory, marks: dict[Buffer, Array], stamps: dict[Buffer, Stamps], is_fresh: bool
    ) -> None:
        """Start to watch a buffer that the kernel writes."""
        is_unwritten = is_fresh or buffer in self.roles.scratch
        if is_unwritten:
            memory[buffer] = np.full(buffer.shape, self.garbage(buffer.dtype))
        if buffer not in self.roles.semaphores:
            marks[buffer] = np.full(buffer.shape, UNWRITTEN * is_unwritten, np.int32)
            if buffer in self.roles.raced:
                stamps[buffer] = Stamps(buffer.shape)

    def garbage(self, dtype: dtypes.DType) -> Array:
        extreme = np.nan if dtypes.is_float(dtype) else dtypes.limits(dtype)[1]
        return numerics.from_scalar(extreme if self.checks.fills_with_nan else 0, dtype)

    def mark(self, origin: Origin) -> np.int32:
        self.origins.append(origin)
        return np.int32(len(self.origins) - 1)

    def respond(self, response: Response, fault: KernelError) -> None:
        if response == "raise":
            raise fault
        if response == "warn" and (key := (type(fault), fault.loc)) not in self.reported:
            self.reported.add(key)
            warnings.warn(str(fault), TilaxWarning, stacklevel=1)

    def check_outputs(self, memory: Memory) -> None:
        for buffer in self.kernel.outputs:
            marks = self.marks.get(buffer)
            if marks is None or buffer in self.roles.private or not marks.any():
                continue
            if self.checks.allows_unwritten and not (marks := np.where(marks == UNWRITTEN, 0, marks)).any():
                continue
            origin = self.origins[marks[marks > 0].min()]
            alike = np.array([(x.kind, x.loc) == (origin.kind, origin.loc) for x in self.origins])
            elements = places.elements(buffer, np.flatnonzero(alike[marks] & (marks > 0)))
            if origin.loc is None and origin.kind == "unwritten":
                self.respond(self.checks.undefined, reports.never_written(elements, self.kernel.loc))
            else:
                label = f"It is stored at {origin.stored_at}"
                origin = replace(origin, loc=origin.loc or self.kernel.loc)
                fault = reports.undefined(origin, f"reaches {elements}", origin.stored_by, label)
                self.respond(self.checks.undefined, fault)
