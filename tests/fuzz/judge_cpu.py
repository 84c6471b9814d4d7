"""Interprets the CPU backend's statements. A lane that the backend calls dead is left holding poison."""

import itertools

import numpy as np

from tilax.backends.cpu.statements import (
    BeginRun,
    EndRun,
    Fold,
    LoopNest,
    Multiply,
    Prefetch,
    Region,
    Scan,
    Strips,
    Swap,
    ThinMultiply,
    Transpose,
    accesses,
)
from tilax.backends.interpreter import tiles, windows
from tilax.backends.interpreter.machine import Machine, poison
from tilax.errors import InternalError
from tilax.ir import Buffer, Lane, functions, numerics, ops
from tilax.ir.numerics import COMBINERS


class StatementMachine(Machine):
    rows = None  # Those of the current strip.

    def execute(self, op):
        match op:
            case LoopNest():
                _NestRun(self, op).run()
            case Multiply():
                self.multiply(op)
            case ThinMultiply():
                self.thin_multiply(op)
            case Transpose():
                self.transpose(op)
            case Swap():
                self.memory[op.first], self.memory[op.second] = self.memory[op.second], self.memory[op.first]
            case Strips():
                for top in range(0, op.rows, op.step):
                    self.memory.update({buffer: poison(buffer) for buffer in op.local})
                    self.rows = range(top, min(top + op.step, op.rows))
                    self.run(op.body)
                self.rows = None
            case ops.Load() if not op.result.shape:
                _NestRun(self, LoopNest((), (), (op,))).run()
            case _:
                super().execute(op)

    def flat(self, buffer, offsets):
        if np.size(offsets) and not 0 <= np.min(offsets) <= np.max(offsets) < buffer.size:
            raise InternalError(f"an access leaves {buffer.name}")
        return self.memory[buffer].reshape(-1)

    def live(self, extent):
        limit = extent.size if extent.limit is None else windows.scalar(extent.limit, self.values)
        return max(0, min(extent.size, limit))

    def offsets(self, region, *positions):
        return windows.scalar(region.start, self.values) + sum(x * region.stride(n) for n, x in enumerate(positions))

    def multiply(self, op):
        format, panel = op.format, op.tile[1]
        every_row = np.array(self.rows or range(op.rows.size))[:, None]
        rows, columns = every_row[every_row[:, 0] < self.live(op.rows)], np.arange(self.live(op.columns))
        at = self.offsets(op.lhs, rows, np.arange(op.words * format.group))
        lhs = self.flat(op.lhs.buffer, at)[at]
        at = self.offsets(op.rhs, np.arange(op.words), columns[:, None] // panel) + columns[:, None] % panel
        words = self.flat(op.rhs.buffer, at)[at].view(format.word) ^ np.array(format.flip, format.word)
        product = tiles.dot(lhs, np.ascontiguousarray(words).view(format.element).T, op.out.buffer.dtype)
        at, everywhere = (
            self.offsets(op.out, rows, columns),
            self.offsets(op.out, every_row, np.arange(op.columns.size)),
        )
        out = self.flat(op.out.buffer, everywhere)
        total = out[at] + product if op.accumulate else product
        is_live = np.ones(total.shape, bool)
        if op.diagonal is not None:
            is_live &= columns < windows.scalar(op.diagonal, self.values) + op.diagonal.coefficient(Lane(0)) * rows
        out[everywhere] = poison(Buffer("dead", (), out.dtype))
        out[at[is_live]] = total[is_live]

    def thin_multiply(self, op):
        rows, columns = np.arange(op.rows)[:, None], np.arange(op.columns.size)
        shape = (op.columns.size, op.depth) if op.along_k else (op.depth, op.columns.size)
        _NestRun(self, LoopNest(shape, (), op.rhs.ops)).run()
        rhs = np.broadcast_to(self.values[op.rhs.yields[0]], (op.depth * op.columns.size,)).reshape(shape)
        at = self.offsets(op.lhs, rows, np.arange(op.depth))
        product = tiles.dot(self.flat(op.lhs.buffer, at)[at], rhs.T if op.along_k else rhs, op.out.buffer.dtype)
        at = self.offsets(op.out, rows, columns)
        out = self.flat(op.out.buffer, at)
        out[at] = out[at] + product if op.accumulate else product
        out[at[:, self.live(op.columns) :]] = poison(Buffer("dead", (), out.dtype))

    def transpose(self, op):
        rows, columns = np.arange(self.live(op.rows))[:, None, None], np.arange(op.columns)[:, None]
        source, target = (self.memory[x.buffer].reshape(-1).view(np.uint8) for x in (op.source, op.target))
        read = self.offsets(op.source, rows) * op.source.buffer.dtype.itemsize + 4 * columns + np.arange(4)
        written = 4 * (self.offsets(op.target, rows // op.panel, columns) + rows % op.panel) + np.arange(4)
        target[written] = source[read] ^ np.array([op.flip], np.uint32).view(np.uint8)


class _NestRun:
    """Runs as many points at once as no order can tell apart. A vector spans its whole row: any width must do."""

    def __init__(self, machine, nest):
        self.machine, self.nest, self.values = machine, nest, machine.values
        self.points = []  # For each axis, the position of each point at hand.
        self.folds = {op: ([], []) for op in nest.ops if isinstance(op, Fold)}

    def run(self):
        nest = self.nest
        spans = [range(n) for n in nest.shape]
        if self.machine.rows and spans:
            spans[0] = self.machine.rows
        marks = [n for n, op in enumerate(nest.ops) if isinstance(op, BeginRun | EndRun)]
        serial = set(range(len(spans) - 1)) if marks else self.serial_axes()
        for box in itertools.product(*([[n] for n in x] if axis in serial else [x] for axis, x in enumerate(spans))):
            self.points = [x.reshape(-1) for x in np.meshgrid(*box, indexing="ij")]
            self.count = len(self.points[0]) if self.points else 1
            live = self.holds(nest.guards)
            self.points, self.count = [x[live] for x in self.points], np.count_nonzero(live)
            if self.count and marks:
                self.in_runs(*marks)
            elif self.count:
                self.execute_all(nest.ops)
        for op, (offsets, terms) in self.folds.items():
            offsets, dtype = np.concatenate(offsets), op.buffer.dtype
            memory = self.machine.flat(op.buffer, offsets)
            memory[offsets] = numerics.from_scalar(functions.identity(op.combiner, dtype), dtype)
            COMBINERS[op.combiner].at(memory, offsets, np.concatenate(terms))

    def in_runs(self, begin, end):
        row, body, closing = self.points, self.nest.ops, self.nest.ops[end]
        first, limit = int(row[-1][0]), int(row[-1][-1]) + 1

        def execute(body, stop):
            chosen = (row[-1] >= first) & (row[-1] < stop)
            self.points, self.count = [x[chosen] for x in row], np.count_nonzero(chosen)
            self.execute_all(body)

        execute(body[:begin], first + 1)
        while first < limit:
            self.values[body[begin].result] = np.array(first)
            execute(body[begin + 1 : end], first + 1)
            stop = int(self.values[closing.end])
            assert stop > first, "a run is empty"
            is_general = closing.general is not None and stop - first < 3 and first % 3
            stop += 5 * bool(is_general)
            execute(closing.general.ops if is_general else body[end + 1 :], stop)
            first = stop

    def execute_all(self, body):
        for op in body:
            if isinstance(op, Fold):
                self.folds[op][0].append(self.each(self.offset(op)))
                self.folds[op][1].append(self.each(self.values[op.value]))
            elif not isinstance(op, Prefetch):
                self.execute(op)

    def serial_axes(self):
        rank, touched = len(self.nest.shape), list(accesses(self.nest))
        serial = set()
        for buffer in {region.buffer for region, writes in touched if writes}:
            regions = [region for region, _ in touched if region.buffer is buffer]
            if len(regions) > 1:
                own = (x for x in regions[0].index if len(x.lanes) == 1 and x.without_lanes().is_scalar)
                apart = {axis for x in own for axis in x.lanes} if len(set(regions)) == 1 else set()
                serial |= set(range(rank)) - apart
        return serial if self.nest.scalar else serial - {rank - 1}

    def each(self, x):
        return np.broadcast_to(x, (self.count,))

    def number(self, expression):
        total = np.array(expression.constant % 2**64, np.uint64).astype(np.int64)
        for atom, n in expression.terms:
            term = self.points[atom.axis] if isinstance(atom, Lane) else self.values[atom].astype(np.int64)
            total = total + term * np.array(n % 2**64, np.uint64).astype(np.int64)
        return total

    def holds(self, guards, mask=None):
        active = self.each(True if mask is None else self.values[mask])
        for guard in guards:
            active = active & (self.number(guard) >= 0)
        return active

    def offset(self, op):
        return self.number(Region(op.buffer, op.window.index).offset)

    def define(self, value, x):
        self.values[value] = np.asarray(x) if value.shape else np.asarray(x).reshape(-1)[:1].reshape(())

    def execute(self, op):
        values = self.values
        if isinstance(op, ops.Access):
            active = self.holds(op.window.guards, op.window.mask)
            offsets = self.each(self.offset(op))[active]
            memory, found = self.machine.flat(op.buffer, offsets), np.zeros(self.count, op.buffer.dtype)
        match op:
            case ops.Index():
                self.define(op.result, np.asarray(self.number(op.expression)).astype(op.result.dtype))
            case ops.Load():
                if op.other:
                    found[...] = values[op.other]
                found[active] = memory[offsets]
                self.define(op.result, found)
            case ops.Store():
                distinct, last = np.unique(offsets[::-1], return_index=True)
                memory[distinct] = self.each(values[op.value])[active][::-1][last]
            case ops.Atomic():
                operands = (self.each(values[x])[active] for x in (op.value, op.expected or op.value))
                found[active] = tiles.atomic(op.kind, memory, offsets, *operands)
                if op.result:
                    self.define(op.result, found)
            case Scan():
                rows = self.each(values[op.value]).reshape(-1, self.nest.shape[-1])
                self.define(op.result, tiles.cumulative(op.combiner, rows, 1, False).reshape(-1))
            case ops.Assert():
                if (~values[op.condition] & (True if op.where is None else values[op.where])).any():
                    raise InternalError(f"a check fails: {op.summary}")
            case _:
                self.define(op.result, self.machine.compute(op))
