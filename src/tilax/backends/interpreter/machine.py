"""Walking a kernel's ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tilax import formats
from tilax.analysis.axes import space
from tilax.backends.interpreter import tiles, windows
from tilax.backends.interpreter.cores import Waits
from tilax.errors import DEADLOCK_SUMMARY, BoundsError, InternalError, KernelError, printable
from tilax.ir import Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, numerics, ops, to_text
from tilax.ir.numerics import Array
from tilax.ir.semaphores import as_counter
from tilax.ir.verifier import refuse_assembly
from tilax.passes.lower_language import lower_threads
from tilax.passes.lower_teams import lower_teams
from tilax.runtime.turns import take_turns

Memory: TypeAlias = dict[Buffer, Array]


def interpret(kernel: Kernel, inputs: Sequence[Array], *, reverse_parallel: bool = False) -> list[Array]:
    """The kernel's outputs. Memory that the IR leaves unspecified starts as `poison`, and the inputs never change.

    With `reverse_parallel`, parallel loops run backwards, which exposes one whose iterations do depend on each other.
    """
    kernel = lower_threads(lower_teams(kernel))
    memory = initial_memory(kernel, inputs)
    run_members(kernel, memory, lambda own, rank: Machine(own, reverse_parallel))
    return [memory[buffer] for buffer in kernel.outputs]


def initial_memory(kernel: Kernel, inputs: Sequence[Array]) -> Memory:
    memory: Memory = {}
    for buffer, given in zip(kernel.inputs, inputs, strict=True):
        array = np.array(given, order="C", copy=True if buffer in kernel.outputs else None)
        if (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            raise InternalError(f"{buffer} was given an array of {array.dtype}{list(array.shape)}")
        memory[buffer] = array
    return memory | {buffer: poison(buffer) for buffer in kernel.outputs if buffer not in memory}


def run_members(kernel: Kernel, memory: Memory, machine_for: Callable[[Memory, int], "Machine"]) -> None:
    """Run the body on a machine for each member of the kernel's team, or on one if it has none."""
    refuse_assembly(kernel)
    with np.errstate(all="ignore"):
        if (team := kernel.team) is None:
            machine_for(memory, 0).run(kernel.body)
            return
        waits = Waits(team)

        def member(rank: int, pause: Callable[[], None]) -> None:
            machine = machine_for(memory | {team.rank: np.array(rank, dtypes.INT32)}, rank)
            machine.blocks_on = kernel.blocks_on
            machine.block_until = lambda op, count, needed: waits.wait(rank, op, count, needed, pause)
            try:
                machine.run(kernel.body)
            except KernelError as error:
                if not str(error).startswith(DEADLOCK_SUMMARY):
                    error.args = (f"{error}\nThis happened on {team.name(rank)}.",)
                raise
            waits.running -= 1

        take_turns(team.members, member)


def poison(buffer: Buffer) -> Array:
    """Contents that stand out in a result: NaN, True, or an integer two thirds of the way to its type's limit."""
    value = np.nan if dtypes.is_float(buffer.dtype) else dtypes.limits(buffer.dtype)[1] // 3 * 2 + 1
    return np.full(buffer.shape, numerics.from_scalar(value, buffer.dtype))


class Machine:
    block_until: Callable[[ops.Wait, Array, int], None]  # For a member of a team.
    tests_rules = False  # Those that only a real chip punishes.

    def __init__(self, memory: Memory, reverse_parallel: bool = False) -> None:
        self.memory = memory
        self.values: dict[Value, Array] = {}  # Never changed in place, so they may be views of each other.
        self.reverse_parallel = reverse_parallel
        self.blocks_on: Callable[[ops.Signal | ops.Wait], bool] = lambda op: False
        self._counters: dict[Op, list[Op]] = {}  # The ops that do what a signal or a wait does.

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        self.values.update(zip(block.params, arguments, strict=True))
        for op in block.ops:
            if isinstance(op, ops.For | ops.While | ops.If):
                self.values.update(zip(op.results, self.control(op), strict=True))
                continue
            try:
                self.execute(op)
            except InternalError as error:
                raise InternalError(f"{error}\n  {to_text(op)}" + (f"\n  from {op.loc}" if op.loc else "")) from None
        return self.all(block.yields)

    def all(self, values: Iterable[Value]) -> list[Array]:
        return [self.values[value] for value in values]

    def optional(self, value: Value | None) -> Array | None:
        return None if value is None else self.values[value]

    def control(self, op: ops.For | ops.While | ops.If) -> list[Array]:
        if isinstance(op, ops.If):
            return self.run(op.then if self.values[op.condition] else op.otherwise)
        carried = self.all(op.inits)
        if isinstance(op, ops.While):
            again = self.values[op.condition]
            while again:
                again, *carried = self.run(op.body, carried)
            return carried
        for count in self.counts(op):
            carried = self.run(op.body, [np.array(count, dtypes.INDEX), *carried])
        return carried

    def counts(self, op: ops.For) -> Iterable[int]:
        counts = range(windows.scalar(op.lower, self.values), windows.scalar(op.upper, self.values))
        return counts[::-1] if self.reverse_parallel and op.order is Order.PARALLEL else counts

    def execute(self, op: Op) -> None:
        if isinstance(op, ops.PURE):
            self.values[op.result] = self.compute(op)
            return
        match op:
            case ops.Load(buffer=buffer):
                other = self.optional(op.other)
                self.values[op.result] = windows.read(self.memory[buffer], op.window, other, self.values)
            case ops.Store(buffer=buffer):
                windows.write(self.memory[buffer], op.window, self.values[op.value], self.values)
            case ops.Allocate(buffer=buffer):
                self.memory[buffer] = np.zeros(buffer.shape, buffer.dtype) if op.zeroed else poison(buffer)
            case ops.Atomic():
                self.atomic(op)
            case ops.Copy():
                self.run(op.body)
            case ops.Signal() | ops.Wait():
                self.count(op)
            case ops.Undefined():
                self.values[op.result] = self.values[op.source]
            case ops.Promise() | ops.GridStep() | ops.Visit():
                pass
            case ops.Assert():
                if op.kind != "rule" or self.tests_rules:
                    self.check(op)
            case ops.HostCall():
                self.values.update(zip(op.results, op.function(*self.all(op.operands)), strict=True))
            case ops.Print():
                text = formats.with_specs(op.text)
                pieces = (x if isinstance(x, str) else formats.render(self.values[x], spec) for x, spec in text)
                print(printable("".join(pieces)) + "\n", end="", flush=True)
            case _:
                raise InternalError("the interpreter has no rule for this op")

    def compute(self, op: Op) -> Array:
        values = self.values
        match op:
            case ops.Elementwise():
                return numerics.evaluate(op.function, self.all(op.operands), op.result.dtype)
            case ops.Constant():
                return values[op.result] if op.result in values else numerics.from_scalar(op.value, op.result.dtype)
            case ops.Index() if not op.result.shape:
                return np.array(windows.scalar(op.expression, values) % 2**64, np.uint64).astype(op.result.dtype)
            case ops.Index():
                exact = windows.tile(op.expression, op.result.shape, values)
                fitting = np.asarray(exact % 2**64, np.uint64) if exact.dtype == object else exact
                return np.broadcast_to(fitting.astype(op.result.dtype), op.result.shape)
            case ops.Reindex():
                source = np.asarray(values[op.source], order="C")
                return windows.read(source, op.window, self.optional(op.other), values)
            case ops.Reshape():
                return values[op.source].reshape(op.result.shape)
            case ops.Concatenate():
                return np.concatenate(self.all(op.operands), op.axis)
            case ops.Reduce():
                return tiles.reduce(op.combiner, values[op.source], op.axes)
            case ops.Cumulative():
                return tiles.cumulative(op.combiner, values[op.source], op.axis, op.reverse)
            case ops.Dot():
                product = tiles.dot(values[op.lhs], values[op.rhs], op.result.dtype)
                return product if op.acc is None else values[op.acc] + product
        raise InternalError("the interpreter has no rule for this op")

    def count(self, op: ops.Signal | ops.Wait) -> None:
        if isinstance(op, ops.Wait) and self.blocks_on(op):
            for offset in windows.locate(op.buffer.shape, op.window, self.values)[1]:
                count = self.memory[op.buffer].reshape(-1)[offset : offset + 1]
                self.block_until(op, count, int(self.values[op.needed]))
                count -= self.values[op.taken]
            return
        if op not in self._counters:
            as_counter(b := Builder(op.loc), op)
            self._counters[op] = b.ops
        for step in self._counters[op]:
            Machine.execute(self, step)  # The checker follows the signal, and not these.

    def atomic(self, op: ops.Atomic) -> None:
        active, offsets = windows.locate(op.buffer.shape, op.window, self.values)
        operands = self.all([op.value, op.expected or op.value])
        value, expected = (np.broadcast_to(x, op.window.shape)[active] for x in operands)
        found = np.zeros(op.window.shape, op.buffer.dtype)
        found[active] = tiles.atomic(op.kind, self.memory[op.buffer].reshape(-1), offsets, value, expected)
        if op.result is not None:
            self.values[op.result] = found

    def check(self, op: ops.Assert) -> None:
        failed = ~self.values[op.condition] & (True if op.where is None else self.values[op.where])
        if not failed.any():
            return
        shape = space(op)
        lane = np.unravel_index(np.argmax(np.broadcast_to(failed, shape)), shape)

        def show(piece: str | Value | ops.Text) -> str:
            if isinstance(piece, Value):
                return formats.render(np.asarray(np.broadcast_to(self.values[piece], shape)[lane]))
            return piece if isinstance(piece, str) else "".join(map(show, piece[1:])) * (show(piece[0]) == "True")

        cause = "".join(map(show, op.cause))
        raise (BoundsError if op.kind == "bounds" else KernelError)(op.summary, op.loc, cause=cause, fix=op.fix)
