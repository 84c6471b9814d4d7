"""The operands and scratch of a call. A line of the kernel may ask for more of them while it is drawn."""

from dataclasses import dataclass

from fuzz.statements import Memory, Statements
from fuzz.values import SMALL, is_float, listed

_MOST_INPUTS = 6


@dataclass(eq=False)
class Operand:
    memory: Memory
    shape: tuple
    spec: str
    axes: set  # The axes of the grid on which each step has a block of its own.
    is_regular: bool = True  # Whether it depends on no other axis, and every block is visited.
    contents: str = ""  # For an input, the text of its array, with `{shape}` to fill in.
    alias: "Operand | None" = None  # For an input, the output that shares its memory.


class Operands(Statements):
    def __init__(self, *arguments, features):
        super().__init__(*arguments, features=features)
        self.grid, self.parallel, self.has_table, self.x64 = [], set(), False, False
        self.inputs, self.outputs, self.scratch = [], [], {}
        self.asks_for_inputs = False

    def spec(self, entries, indices):
        parameters = ", ".join([f"g{axis}" for axis in range(len(self.grid))] + ["table"] * self.has_table)
        return f"pl.BlockSpec({listed(entries)}, lambda {parameters}: {listed(indices)})"

    def contents_of(self, dtype, *, extreme=False):
        if is_float(dtype) or dtype == "bool":
            low, high = (0, 2) if dtype == "bool" else (-SMALL, SMALL + 1)
        elif dtype != "i4" and (extreme or self.may("extremes", 3)):
            return f"rng.choice(extremes({dtype}), {{shape}}).astype({dtype})"
        else:
            low, high = -100, 100
        return f"rng.integers({low}, {high}, {{shape}}).astype({dtype})"

    def add_input(self, operand, *, extreme=False):
        operand.contents = self.contents_of(operand.memory.dtype, extreme=extreme)
        self.inputs.append(operand)
        return operand.memory

    def add_initial(self, output):
        """An input that shares the output's memory, so that what no step writes is defined."""
        memory = Memory(f"initial{len(self.inputs)}", output.memory.shape, output.memory.dtype, False)
        memory.bound = output.memory.bound
        return self.add_input(Operand(memory, output.shape, output.spec, set(), alias=output))

    def _blocked(self, memory, batch, follows, short):
        """Each axis in `batch` gets a leading dimension. Dimension n moves with axis `follows[n]`, less `short[n]`."""
        follows, short = follows or [None] * len(memory.shape), short or [0] * len(memory.shape)
        dimensions = [(None, axis, 0) for axis in sorted(batch)] + list(zip(memory.shape, follows, short, strict=True))
        shape = tuple((size or 1) * (1 if axis is None else self.grid[axis]) - cut for size, axis, cut in dimensions)
        indices = ["0" if axis is None else f"g{axis}" for _, axis, _ in dimensions]
        spec = self.spec([size for size, _, _ in dimensions], indices)
        return Operand(memory, shape, spec, {axis for _, axis, _ in dimensions} - {None})

    def input(self, shape, dtype, *, follows=None, short=None, shared=(), extreme=False):
        free = [axis for axis in range(len(self.grid)) if axis not in (*(follows or ()), *shared)]
        batch = [axis for axis in free if not self.one_in(3)]
        memory = Memory(f"x{len(self.inputs)}", tuple(shape), dtype, False)
        return self.add_input(self._blocked(memory, batch, follows, short), extreme=extreme)

    def output(self, shape, dtype, *, follows=None, short=None, shared=(), filled=True):
        """Steps along the `shared` axes revisit one block. Unless it is `filled`, it starts with known contents."""
        batch = set(range(len(self.grid))) - set(follows or ()) - set(shared)
        operand = self._blocked(Memory(f"o{len(self.outputs)}", tuple(shape), dtype), batch, follows, short)
        self.outputs.append(operand)
        if not filled or self.indent > 1:
            self.add_initial(operand)
        return operand.memory

    def buffer(self, shape, dtype):
        memory = Memory(f"s{len(self.scratch)}", tuple(shape), dtype)
        self.scratch[memory.name] = f"pltpu.VMEM({memory.shape}, {dtype})"
        return memory

    def semaphores(self, count):
        self.scratch[name := f"s{len(self.scratch)}"] = f"pltpu.SemaphoreType.DMA(({count},))"
        return name

    def loaded(self, shape, dtype, **options):
        return self.contents(self.input(shape, dtype, **options))

    def tile(self, shape, dtype):
        """Mostly a whole new input, and at times something computed. A float is no larger than an input's."""
        return self.within(self.value(shape, dtype, 1), SMALL) if self.one_in(5) else self.loaded(shape, dtype)

    def result(self, x):
        self.emit(f"{self.output(x.shape, x.dtype).name}[...] = {x}")

    def read(self, shape, dtype, depth):
        if self.asks_for_inputs and len(self.inputs) < _MOST_INPUTS and not self.one_in(3):
            return self.loaded(shape, dtype)
        return super().read(shape, dtype, depth)
