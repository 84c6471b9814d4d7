"""Launching a kernel: which threads run which block next.

The earliest block that has threads runs first, which makes them reconverge. Threads wait before a barrier for their
program, and before a collective instruction for their warp. Those that spin give way to all the others.
"""

import math

import numpy as np

from rig.ptx.errors import Fault
from rig.ptx.formats import POISON
from rig.ptx.linking import EXIT
from rig.ptx.machine import WARP, Lanes, Machine

BATCH_THREADS = 8192  # Enough to hide the cost of a call to NumPy.
MOST_STEPS = 20_000_000  # Of one batch. Beyond that it is taken to hang.
_MOST_SHARED_BYTES = 227 * 1024


def launch(entry, memory, arguments, grid, block, shared_bytes, cooperative=False):
    """Run a kernel to its end. Only in a cooperative launch may a program wait for any other."""
    grid, block, code = tuple(grid), tuple(block), entry.code
    if (sizes := list(map(len, arguments))) != entry.parameter_sizes:
        raise Fault(f"{entry.name} takes arguments of {entry.parameter_sizes} bytes, and was given {sizes}")
    if entry.required_block not in (None, block) or not 0 < math.prod(block) <= entry.most_threads:
        raise Fault(f"{entry.name} cannot have a block of {block} threads")
    if min(grid) < 1 or grid[0] >= 2**31 or max(grid[1:]) >= 2**16 or shared_bytes > _MOST_SHARED_BYTES:
        raise Fault(f"no GPU launches a grid of {grid} with {shared_bytes} bytes of shared memory")
    parameters, programs = code.layouts["param"].filled(arguments), math.prod(grid)
    batch = programs if cooperative else max(1, BATCH_THREADS // max(WARP, math.prod(block)))
    with np.errstate(all="ignore"):
        for first in range(0, programs, batch):
            numbers = range(first, min(first + batch, programs))
            _Scheduler(code, Machine(code, memory, parameters, grid, block, shared_bytes, numbers)).run()


class _Scheduler:
    def __init__(self, code, machine):
        self.blocks, self.machine = code.blocks, machine
        self.ready = {code.start: Lanes(machine.alive)}  # By the block that they run next.
        self.spinning = {}  # Likewise.
        self.steps, self.turns = 0, 0
        self.snapshot, self.snapshot_turn = None, 0

    def run(self):
        machine = self.machine
        while self.ready or self.spinning:
            number, lanes = self._choose()
            block, alone = self.blocks[number], not self.ready and not self.spinning
            if block.barrier:
                machine.races.barrier(lanes, alone)
            machine.run(block, lanes, alone)
            self.steps += 1 + len(block.ops)
            self._branch(number, lanes)
        machine.finish()

    def _choose(self):
        """Remove some threads that can run from `ready`. Return their block's number, and them."""
        if len(self.ready) == 1 and not self.spinning:
            return self.ready.popitem()
        width = self.machine.width
        for number in sorted(self.ready):
            block, lanes = self.blocks[number], self.ready[number]
            if block.barrier or block.group > 1:
                lanes = self._complete(lanes, width if block.barrier else math.gcd(block.group, width))
            if lanes.count:
                return self._take(number, lanes)
        if self.spinning:
            while self.spinning:
                _add(self.ready, *self.spinning.popitem())
            return self._choose()
        for number in sorted(self.ready):
            if not self.blocks[number].barrier:  # Its instructions will say whether part of a warp is enough.
                return self._take(number, self.ready[number])
        lines = sorted(self.blocks[number].barrier.line for number in self.ready)
        raise Fault(f"the threads of a program wait at different barriers, on lines {lines}")

    def _complete(self, lanes, width):
        """Those of `lanes` whose group of `width` threads has no living thread elsewhere."""
        elsewhere = (self.machine.alive & ~lanes.mask).reshape(-1, width).any(axis=1)
        return lanes.where(~elsewhere.repeat(width))

    def _take(self, number, lanes):
        waiting = self.ready.pop(number)
        if lanes is not waiting:
            self.ready[number] = Lanes(waiting.mask & ~lanes.mask)
        return number, lanes

    def _branch(self, number, lanes):
        machine, block, loops = self.machine, self.blocks[number], False
        for successor, taken in self._ways(block, lanes):
            if successor == EXIT:
                machine.alive = machine.alive & ~taken.mask
            elif successor > number:
                _add(self.ready, successor, taken)
            else:
                _add(self.spinning if machine.polled else self.ready, successor, taken)
                loops = True
        if loops:
            machine.polled = False
            self._watch()

    def _ways(self, block, lanes):
        if not block.selector:
            return [(block.successors[0], lanes)]
        if self.machine.registers[block.selector.slot] is POISON:
            raise Fault("a branch depends on a register that has never been set")
        selector = self.machine.read(block.selector)
        chosen = selector if selector.size == 1 else lanes.pick(selector)
        low, high = int(chosen.min()), int(chosen.max())
        if high >= len(block.successors):
            raise Fault(f"an indirect branch has no target {high}")
        if low == high:
            return [(block.successors[low], lanes)]
        return [(block.successors[int(n)], lanes.where(selector == n)) for n in np.unique(chosen)]

    def _watch(self):
        """Brent's cycle detection: a machine that comes back to an earlier state will do so for ever."""
        if self.steps > MOST_STEPS:
            raise Fault(f"the kernel hangs: it has not ended after {MOST_STEPS} instructions")
        self.turns += 1
        if self.turns >= max(256, 2 * self.snapshot_turn):
            *values, shared, local = self._state()
            self.snapshot, self.snapshot_turn = [*values, shared.copy(), local.copy()], self.turns
        elif 16 * self.turns < 17 * self.snapshot_turn:  # Comparing at every turn would slow down long loops.
            state = self._state()
            if len(state) == len(self.snapshot) and all(map(_same, state, self.snapshot)):
                raise Fault(f"deadlock: threads wait for ever, after {self.machine.instruction}")

    def _state(self):
        machine = self.machine
        paths = [*sorted(self.ready.items()), *sorted(self.spinning.items())]
        summary = np.array([machine.changes, len(self.ready), *(number for number, _ in paths)])
        return [summary, *(lanes.mask for _, lanes in paths), *machine.registers, machine.shared, machine.local]


def _add(paths, number, lanes):
    paths[number] = Lanes(paths[number].mask | lanes.mask) if number in paths else lanes


def _same(a, b):
    return a is b or a.tobytes() == b.tobytes()
