"""The state of a batch of programs, and running a basic block on some of its threads."""

import math
from functools import cached_property

import numpy as np

from rig.ptx.errors import Fault, Unsupported
from rig.ptx.formats import POISON, UINT, poison, reinterpret
from rig.ptx.races import RaceDetector

WARP = 32


def _coordinate(number, sizes, axis):
    return number // math.prod(sizes[:axis]) % sizes[axis]


SPECIAL_REGISTERS = {
    "%laneid": lambda m: m.lane,
    "%warpid": lambda m: m.thread // WARP,
    "%lanemask_eq": lambda m: 1 << m.lane,
    "%lanemask_lt": lambda m: (1 << m.lane) - 1,
    "%lanemask_le": lambda m: (2 << m.lane) - 1,
    "%lanemask_gt": lambda m: -(2 << m.lane),
    "%lanemask_ge": lambda m: -(1 << m.lane),
    # A launch without clusters has one program in each.
    "%cluster_ctarank": lambda m: 0,
    "%cluster_nctarank": lambda m: 1,
}
for _axis, _name in enumerate("xyz"):
    SPECIAL_REGISTERS |= {
        f"%tid.{_name}": lambda m, axis=_axis: _coordinate(m.thread, m.block, axis),
        f"%ntid.{_name}": lambda m, axis=_axis: m.block[axis],
        f"%ctaid.{_name}": lambda m, axis=_axis: _coordinate(m.numbers[m.program], m.grid, axis),
        f"%nctaid.{_name}": lambda m, axis=_axis: m.grid[axis],
        f"%cluster_ctaid.{_name}": lambda m: 0,
        f"%cluster_nctaid.{_name}": lambda m: 1,
    }
    SPECIAL_REGISTERS[f"%clusterid.{_name}"] = SPECIAL_REGISTERS[f"%ctaid.{_name}"]
    SPECIAL_REGISTERS[f"%nclusterid.{_name}"] = SPECIAL_REGISTERS[f"%nctaid.{_name}"]


class Lanes:
    """A set of the machine's threads."""

    def __init__(self, mask):
        self.mask, self.count = mask, np.count_nonzero(mask)
        self.is_everyone = self.count == mask.size

    @cached_property
    def threads(self):
        return np.flatnonzero(self.mask)

    @cached_property
    def _runs(self):
        """A width, and which runs of that many threads are in the set. Whole warps are much quicker to copy."""
        warps = np.flatnonzero(self.mask.reshape(-1, WARP).all(axis=1))
        return (WARP, warps) if WARP * len(warps) == self.count else (1, self.threads)

    def where(self, condition):
        if condition.size == 1 and condition[0]:
            return self
        narrowed = Lanes(self.mask & condition)
        return self if narrowed.count == self.count else narrowed

    def pick(self, x):
        """A register's elements for these threads."""
        if x.size == 1:
            return x.repeat(self.count)
        if self.is_everyone:
            return x
        width, runs = self._runs
        return x.reshape(-1, width).take(runs, axis=0).ravel()

    def spread(self, x):
        """The inverse of `pick`, along the last axis."""
        if self.is_everyone:
            return np.ascontiguousarray(x)
        (width, runs), outer = self._runs, x.shape[:-1]
        whole = np.zeros((*outer, self.mask.size), x.dtype)
        whole.reshape(*outer, -1, width)[..., runs, :] = x.reshape(*outer, -1, width)
        return whole


class Machine:
    """Threads are numbered through the batch, and each program has a whole number of warps."""

    def __init__(self, code, memory, parameters, grid, block, shared_bytes, numbers):
        self.memory, self.grid, self.block = memory, grid, block
        self.numbers = np.array(numbers)  # Each program's place in the grid.
        self.width = -(-math.prod(block) // WARP) * WARP
        self.size = len(numbers) * self.width
        self.program, self.thread = np.divmod(np.arange(self.size), self.width)
        self.lane = self.thread % WARP
        self.alive = self.thread < math.prod(block)

        self.registers = list(code.initial)
        for name, slot in code.specials.items():
            self.registers[slot] = np.atleast_1d(SPECIAL_REGISTERS[name](self)).astype(np.uint32)

        self.parameters, self.variables = parameters, code.module.variables
        self.shared_end, self.local_end = code.dynamic_shared + shared_bytes, code.layouts["local"].end
        self.shared_stride, self.local_stride = -(-self.shared_end // 1024) * 1024, -(-self.local_end // 16) * 16
        self.shared = poison(len(numbers) * self.shared_stride)
        self.local = poison(self.size * self.local_stride)

        self.races = RaceDetector(self)
        self.mbarriers = {}  # By program and address.
        self.queues = {}  # Of asynchronous work, by its kind.
        self.instruction = None  # The one that is running.
        self.changes = 0  # Goes up whenever global memory or an mbarrier may have changed.
        self.polled = False  # Whether a thread has looked at something for which it may be waiting.

    def whole(self, x):
        """A register with an element for each thread, even if they all agree."""
        return x.repeat(self.size) if x.size == 1 else x

    def describe(self, thread):
        return f"thread {self.thread[thread]} of program {self.numbers[self.program[thread]]}"

    def read(self, operand):
        return reinterpret(self.registers[operand.slot], operand.dtype)

    def run(self, block, lanes, alone):
        """`alone` says that every other thread has exited, so that its registers need not be preserved."""
        registers, last_guard, guarded = self.registers, None, None
        try:
            for op in block.ops:
                active = lanes
                if op.guard:
                    if registers[op.guard.slot] is POISON:
                        raise Fault("the guard has never been set")
                    if registers[op.guard.slot] is not last_guard:
                        last_guard, guarded = registers[op.guard.slot], lanes.where(self.read(op.guard))
                    active = guarded
                if active.count:
                    self._execute(op, active, merge=active is not lanes or (op.escapes and not alone))
                for slot in op.frees:
                    registers[slot] = POISON
        except (Fault, Unsupported) as error:
            raise type(error)(f"{error}, in {op.instruction}") from None

    def finish(self):
        """Every thread has exited."""
        for queue in self.queues.values():
            queue.finish()
        self.races.check()
        if any(barrier.copies for barrier in self.mbarriers.values()):
            raise Fault("a program has ended while the copy engine may still be writing its shared memory")

    def _execute(self, op, lanes, merge):
        registers = self.registers
        values = [x if (x := registers[slot]).dtype is dtype else reinterpret(x, dtype) for slot, dtype in op.sources]
        if op.has_effect:
            self.instruction = op.instruction
            results = op.compute(self, lanes, *values)
        else:
            results = op.compute(*values)
        if not op.targets:
            return
        if len(op.targets) == 1 and not merge:
            registers[op.targets[0].slot] = results
            return
        for (slot, dtype), value in zip(op.targets, [results] if len(op.targets) == 1 else results, strict=True):
            if merge:
                bits = dtype if dtype.kind == "b" else UINT[dtype.itemsize]
                value = np.where(lanes.mask, reinterpret(value, bits), reinterpret(registers[slot], bits))
            registers[slot] = value


def one_or_all(results):
    """What an op returns, given a result for each of its targets."""
    return results[0] if len(results) == 1 else results
