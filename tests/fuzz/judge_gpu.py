"""Interprets the launches of the CUDA backend, at any stage between the tiled kernel and the printed source."""

from dataclasses import replace

import numpy as np
from backends.cpu.standalone import packed

from tilax.backends.cuda.dialect import Barrier, BoxLoad, BoxStore, padded
from tilax.backends.cuda.launches import PROGRAMS
from tilax.backends.interpreter import windows
from tilax.backends.interpreter.machine import Machine, poison
from tilax.ir import Affine, Buffer, Window, dtypes, lane, linearize, ops, traverse


class LaunchMachine(Machine):
    def launch(self, kernel, module, bodies):
        """Run the module's steps, with `bodies` in the place of its functions."""
        for view, slot in module.slots.items():
            if view not in kernel.operands and slot != module.slots[module.workspace]:
                self.memory[view] = np.frombuffer(packed(self.memory[kernel.operands[slot]]), np.uint8)
        for number, counters in module.steps:
            body = bodies[number]
            is_whole = any(isinstance(op, ops.For) and op.grid_axis == PROGRAMS for op in traverse.walk(body))
            program = traverse.free_values(body)  # Its number, once that loop is shared out, if it needs one.
            for n in reversed(range(1 if is_whole else module.functions[number].programs)):
                self.values.update(dict.fromkeys(program, np.array(n, dtypes.INT32)))
                self.run(body, [np.array(counter, dtypes.INDEX) for counter in counters])

    def execute(self, op):
        match op:
            case Barrier():
                pass
            case BoxLoad():
                self.values[op.result] = windows.read(*self.box(op, op.result.shape), None, self.values)
            case BoxStore():
                windows.write(*self.box(op, op.value.shape), self.values[op.value], self.values)
            case ops.Reindex() if op.source.shape:  # Once movement is legal, a window may reach a tile's padding.
                held = poison(Buffer("padded", padded(op.source.shape), op.source.dtype))
                held[tuple(map(slice, op.source.shape))] = self.values[op.source]
                self.values[op.result] = windows.read(held, op.window, self.optional(op.other), self.values)
            case ops.Elementwise() if op.function.startswith("quick_"):
                super().execute(replace(op, function=op.function.removeprefix("quick_")))
            case ops.Elementwise(function="round_tf32" | "opaque"):
                self.values[op.result] = self.values[op.operands[0]]
            case ops.Atomic() if op.value.dtype != op.buffer.dtype:
                words = Buffer("words", (op.buffer.size,), op.value.dtype)
                self.memory[words] = self.memory[op.buffer].reshape(-1).view(words.dtype)
                window = replace(op.window, index=(linearize(op.window.index, op.buffer.shape),))
                super().execute(replace(op, buffer=words, window=window))
            case _:
                super().execute(op)

    def box(self, op, shape):
        view = op.descriptor
        steps = [*[Affine()] * (len(op.start) - 2), lane(0), lane(1)]
        index = tuple(start + step for start, step in zip(op.start, steps, strict=True))
        edges = tuple(size - 1 - position for size, position in zip(view.shape, index, strict=True))
        return self.memory[view.buffer].reshape(view.shape), Window(shape, index, index + edges)
