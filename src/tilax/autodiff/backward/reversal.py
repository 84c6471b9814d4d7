"""Reverse mode for a block, with checkpointing: primal ops run forwards, then linear ones are transposed in reverse.

    for %k in 0 .. %n with %s               for %k in 0 .. %n with %s: store @checkpoints[%k], %s; primal ops
      primal ops                    =>      for %k in %n - 1 down to 0
      linear ops                              %s = load @checkpoints[%k]; primal ops; transposed ops

A nested block is rematerialised when its turn comes, on copies of the memory that it saw. Whatever the linear ops do
not need is dead code, so an accumulator that only adds saves nothing. A loop that reads little of a buffer logs what
each of its loads gave, in place of such copies.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilax.analysis.effects import accesses, effects
from tilax.analysis.facts import Facts
from tilax.analysis.influence import Node
from tilax.autodiff.backward.cotangents import Cotangents
from tilax.ir import Affine, Block, Buffer, Op, Order, Value, Window, dtypes, ops, traverse
from tilax.ir.rewrite import Compound, keep_carries
from tilax.tiling.handover import slot

# Where each primal buffer that changes is now. A store to any other is dropped.
Memory: TypeAlias = dict[Buffer, Buffer]

# The bytes of one loop's checkpoints, if it has a bound and if it has none. Past them, steps are computed again.
_TAPE_BYTES, _OPEN_TAPE_BYTES = 64 << 20, 4 << 20
_LEAST_SLOTS = 16
_LOG_SAVING = 4  # Loads are logged if copies of their buffer would take this many times the room.


class Reverser(Cotangents):
    def __init__(self, body: Block, linear: Container[Node], *, has_padding: bool) -> None:
        super().__init__(linear, has_padding=has_padding)
        self.facts = Facts.throughout(body)
        self.changing = {buffer for buffer in effects(body.ops).writes if buffer not in linear}
        self.replayed: dict[Op, Value] = {}  # What the logged loads gave in the step that is about to be reversed.

    def reverse(self, block: Block, memory: Memory, seeds: Sequence[tuple[Value, Value]] = ()) -> dict[Value, Value]:
        """`seeds` pair yielded values with cotangents. Returns those of the block's parameters and free values."""
        outer, self.pending, memory = self.pending, {}, dict(memory)
        steps: list[tuple[Op, Callable[[], None]]] = []
        for op in block.ops:
            self.loc = op.loc
            if isinstance(op, ops.Allocate):
                buffer = op.buffer
                if buffer in self.linear:
                    self.shadows[buffer] = self.allocate(buffer.name, buffer.shape, dtypes.widened(buffer.dtype))
                else:
                    memory[buffer] = self.allocate(buffer.name, buffer.shape, buffer.dtype, zeroed=op.zeroed)
            elif isinstance(op, ops.Load) and op in self.replayed:
                self.primals[op.result] = self.replayed.pop(op)
            elif not any(map(self._is_linear, traverse.walk(op))) and not self._linear(traverse.results(op)):
                self._forward([op], memory)
            elif isinstance(op, ops.For):
                steps.append((op, self._loop(op, memory)))
            else:
                step = self._branch(op, memory) if isinstance(op, ops.If) else partial(self.transpose_op, op)
                steps.append((op, step))
        for value, cotangent in seeds:
            self.give(value, cotangent)
        for op, step in reversed(steps):
            self.loc = op.loc
            step()
        found, self.pending = self.pending, outer
        return found

    def _is_linear(self, op: Op) -> bool:
        if isinstance(op, ops.Store | ops.Atomic | ops.Allocate):
            return op.buffer in self.linear
        return not traverse.blocks(op) and bool(self._linear(traverse.results(op)))

    def _linear(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if value in self.linear]

    def _primal(self, op: Compound) -> Compound:
        return keep_carries(op, [result not in self.linear for result in op.results])

    # Forwards.

    def _stripped(self, block: Block, memory: Memory) -> Block:
        """The primal ops of `block`, on `memory`."""
        kept: list[Op] = []
        memory = memory | {op.buffer: op.buffer for op in block.ops if isinstance(op, ops.Allocate)}
        for op in block.ops:
            is_dropped = isinstance(op, ops.Access) and op.buffer in self.changing and op.buffer not in memory
            if is_dropped or self._is_linear(op):
                continue
            if isinstance(op, ops.Access):
                op = replace(op, buffer=memory.get(op.buffer, op.buffer))
            elif isinstance(op, ops.For | ops.While | ops.If):
                op = traverse.map_blocks(self._primal(op), lambda inner: self._stripped(inner, memory))
            kept.append(replace(op, order=Order.SEQUENTIAL) if isinstance(op, ops.For) else op)
        return replace(block, ops=tuple(kept))

    def _inline(self, block: Block, arguments: Sequence[Value] = ()) -> tuple[Value, ...]:
        values = {value: self.primals[value] for value in traverse.free_values(block)}
        copy = traverse.clone(block, values | dict(zip(block.params, arguments, strict=True)))
        self.ops += copy.ops
        return copy.yields

    def _forward(self, forward: Sequence[Op], memory: Memory) -> None:
        block = self._stripped(Block(ops=tuple(forward)), memory)
        results = tuple(value for op in block.ops for value in traverse.results(op))
        self.primals.update(zip(results, self._inline(replace(block, yields=results)), strict=True))

    def _copy(self, buffer: Buffer, value: Value) -> Buffer:
        copy = self.allocate(buffer.name, buffer.shape, buffer.dtype, zeroed=False)
        self.store(copy, None, value)
        return copy

    def _snapshot(self, op: Op, memory: Memory) -> Memory:
        """Copies of what `op` reads, as it is now."""
        read = effects([op]).reads
        return {buffer: self._copy(buffer, self.load(home)) for buffer, home in memory.items() if buffer in read}

    # Each of these runs an op forwards, and returns what runs it backwards.

    def _branch(self, op: ops.If, memory: Memory) -> Callable[[], None]:
        saved, free = self._snapshot(op, memory), self._linear(traverse.free_values(op))
        self._forward([op], memory)

        def backwards() -> None:
            cotangents = [self.pending.pop(result, None) for result in op.results]

            def side(block: Block) -> Callable[[], list[Value]]:
                seeds = [(x, cotangent) for x, cotangent in zip(block.yields, cotangents, strict=True) if cotangent]
                return lambda: self._gathered(self.reverse(block, saved, seeds), free)

            results = self.branch(self.primals[op.condition], side(op.then), side(op.otherwise))
            for value, cotangent in zip(free, results, strict=True):
                self.give(value, cotangent)

        return backwards

    def _gathered(self, found: dict[Value, Value], values: Sequence[Value]) -> list[Value]:
        return [found.get(value) or self.zeros(value) for value in values]

    def _loop(self, op: ops.For, memory: Memory) -> Callable[[], None]:
        bounds = traverse.map_operands(replace(op, inits=()), self.primals.__getitem__)
        lower, upper = bounds.lower, bounds.upper
        logged = [] if op.order is Order.PARALLEL else self._loads_to_log(op, memory)
        copied = {buffer: home for buffer, home in memory.items() if all(x.buffer is not buffer for x in logged)}
        saved, free = self._snapshot(op, copied), self._linear(traverse.free_values(op.body))
        if op.order is Order.PARALLEL:
            self._forward([op], memory)
            return lambda: self._independent_steps(op, lower, upper, saved, free)
        restore = self._with_checkpoints(op, lower, upper, memory, saved, logged)
        linear = keep_carries(op, [param in self.linear for param in op.carried])
        carried, yielded = linear.carried, linear.body.yields

        def step(turn: Value, *state: Value) -> list[Value]:
            counter = self.primals[op.counter] = self.index(upper - 1 - turn)
            found = self.reverse(op.body, restore(counter), list(zip(yielded, state, strict=False)))
            following = self._gathered(found, carried)
            for value, total in zip(free, state[len(carried) :], strict=True):
                following.append(self.apply("add", total, found[value]) if value in found else total)
            return following

        def backwards() -> None:
            state = [*map(self.take, linear.results), *map(self.zeros, free)]
            results = self.loop(0, upper - lower, step, state, grid_axis=op.grid_axis)
            for value, cotangent in zip([*linear.inits, *free], results, strict=True):
                self.give(value, cotangent)

        return backwards

    def _independent_steps(
        self, op: ops.For, lower: Affine, upper: Affine, memory: Memory, free: Sequence[Value]
    ) -> None:
        """They keep their order and carry nothing, so that the loop may prove parallel again."""
        totals = [self.allocate("total", value.shape, dtypes.widened(value.dtype)) for value in free]

        def step(counter: Value) -> None:
            self.primals[op.counter] = counter
            for total, cotangent in zip(totals, self._gathered(self.reverse(op.body, memory), free), strict=True):
                self.add_to(total, Window.whole(total.shape), cotangent)

        self.loop(lower, upper, step, grid_axis=op.grid_axis or 0)
        for value, total in zip(free, totals, strict=True):
            self.give(value, self.load(total))

    def _loads_to_log(self, op: ops.For, memory: Memory) -> list[ops.Load]:
        """All the loads of some buffers. Each runs once a step, and every step has room for a checkpoint."""
        most, seen, own = self.facts.range(op.trips)[1], effects([op]), set(op.body.ops)
        logged: list[ops.Load] = []
        state: list[Value | Buffer] = [*self._primal(op).carried]
        for buffer, group in accesses([op]).items():
            if buffer not in memory or buffer not in seen.reads:
                continue
            loads, is_written = [x for x in group if isinstance(x, ops.Load)], buffer in seen.writes
            is_little = _LOG_SAVING * sum(x.result.size for x in loads) * (1 if is_written else most) <= buffer.size
            if is_little and all(x in own and x.result not in self.linear for x in loads):
                logged += loads
            elif is_written:
                state.append(buffer)
        return logged if most * _bytes([*state, *(x.result for x in logged)]) <= _TAPE_BYTES else []

    def _with_checkpoints(
        self, op: ops.For, lower: Affine, upper: Affine, memory: Memory, saved: Memory, logged: Sequence[ops.Load]
    ) -> Callable[[Value], Memory]:
        """Run a sequential loop. Returns what sets its primal state to that at the start of a step."""
        written, primal = effects([op]).writes, self._primal(op)
        params, buffers = primal.carried, [buffer for buffer in saved if buffer in written]
        items: list[Value | Buffer] = [*params, *buffers]
        most, size = self.facts.range(op.trips)[1], max(1, _bytes(items))
        affordable = max(_LEAST_SLOTS, (_TAPE_BYTES if most * size <= 64 * _TAPE_BYTES else _OPEN_TAPE_BYTES) // size)
        slots = max(1, min(most, affordable))
        stride = self.constant(1, dtypes.INDEX)
        if slots < most:
            stride = self.apply("max", self.apply("div", self.index(upper - lower + slots - 1), slots), 1)
        tapes = [self.allocate("checkpoints", (slots, *x.shape), x.dtype, zeroed=False) for x in items]
        loaded = [x.result for x in logged]
        logs = [self.allocate("loaded", (slots, *x.shape), x.dtype, zeroed=False) for x in loaded]

        def place(counter: Value) -> tuple[list[Window], Value]:
            """The checkpoint before a step, and how many steps lie between them."""
            steps = self.index(Affine.of(counter) - lower)
            number = self.apply("min", self.apply("max", self.apply("div", steps, stride), 0), slots - 1)
            return [slot([Affine.of(number)], x.shape) for x in (*items, *loaded)], self.apply("rem", steps, stride)

        def advance(on: Memory) -> Callable[..., Sequence[Value]]:
            body = replace(primal.body, yields=(*primal.body.yields, *loaded))
            return lambda *state: self._inline(self._stripped(body, on), state)

        def record(counter: Value, *state: Value) -> Sequence[Value]:
            windows, since = place(counter)

            def save() -> None:
                values = [*state, *(self.load(memory[x]) for x in buffers)]
                for tape, window, value in zip(tapes, windows[: len(items)], values, strict=True):
                    self.store(tape, window, value)

            self.branch(self.apply("eq", since, 0), save)
            following = advance(memory)(counter, *state)
            for log, window, value in zip(logs, windows[len(items) :], following[len(params) :], strict=True):
                self.store(log, window, value)
            return following[: len(params)]

        def restore(counter: Value) -> Memory:
            windows, since = place(counter)
            values = list(map(self.load, tapes, windows))
            own = saved | {x: self._copy(x, value) for x, value in zip(buffers, values[len(params) :], strict=True)}
            state: Sequence[Value] = values[: len(params)]
            if logged:  # Each step has its checkpoint, so none lies between.
                self.replayed.update(zip(logged, map(self.load, logs, windows[len(items) :]), strict=True))
            else:
                state = self.loop(Affine.of(counter) - since, counter, advance(own), state)
            self.primals.update(zip(params, state, strict=True))
            return own

        results = self.loop(lower, upper, record, [self.primals[init] for init in primal.inits])
        self.primals.update(zip(primal.results, results, strict=True))
        return restore


def _bytes(items: Sequence[Value | Buffer]) -> int:
    return sum(x.size * x.dtype.itemsize for x in items)
