"""Random calls of `pallas_call`, each a Python program that uses only the public API."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from fuzz.statements import Memory, Statements
from fuzz.values import SMALL, Counter, is_float, listed
from hypothesis import strategies as st

FEATURES = frozenset(
    {"views", "bitcasts", "masks", "gathers", "atomics", "copies", "scoped", "while", "scan", "aliases", "vmap"}
    | {"prefetch", "dynamic grid", "declarations", "written inputs"}
    | {"zeros"}  # Reads of edge padding and of fresh scratch, which Tilax defines and Pallas does not.
)
DTYPES = ("f32", "i32", "f32", "i32", "bf16", "i8", "bool", "u32", "f16", "u8", "i16", "f8", "i4", "f64", "i64")
_SMALL_SIZES = (2, 1, 3, 4, 5, 7, 8, 9, 16, 17, 24, 33)
_LARGE_SIZES = (48, 64, 65, 100, 128, 130, 200, 257)

_IMPORTS = """\
import jax
import jax.numpy as jnp
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
"""
_PRELUDE = """\
import numpy as np
from ml_dtypes import bfloat16 as bf16, float8_e4m3fn as f8, int4 as i4
from numpy import bool_ as bool, float16 as f16, float32 as f32, float64 as f64, uint8 as u8, uint32 as u32
from numpy import int8 as i8, int16 as i16, int32 as i32, int64 as i64
"""


@dataclass(frozen=True, repr=False)
class Case:
    """`source` defines `call` and `operands`. The case prints as a script that runs one on the other."""

    source: str
    x64: bool

    def __repr__(self):
        setting = 'jax.config.update("jax_enable_x64", True)\n' * self.x64
        return f"\n{_IMPORTS}{_PRELUDE}{setting}\n{self.source}\nprint(call(*operands))\n"

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would otherwise print the fields."""
        printer.text(repr(self))

    def load(self, modules=None):
        """The function and its operands, on Tilax or on stand-ins for the modules that it imports."""
        names = dict(modules or {})
        exec(compile(("" if modules else _IMPORTS) + _PRELUDE, "<imports>", "exec"), names)
        exec(compile(self.source, "<kernel>", "exec"), names)
        return names["call"], names["operands"]

    def run(self, modules=None):
        with jax.enable_x64(self.x64), np.errstate(over="ignore"):
            call, operands = self.load(modules)
            return [np.asarray(x) for x in call(*operands)]


@dataclass
class _Operand:
    memory: Memory
    shape: tuple
    spec: str
    axes: set  # The axes of the grid on which each step has a block of its own.
    is_regular: bool  # Whether it depends on no other axis, and every block is visited.


def _operand(s, name, grid, has_table, *, is_output):
    block, dtype = s.shape(), s.pick(s.dtypes)
    if s.memories and s.one_in(2):
        block = s.pick(s.memories).shape
    sizes = list(block)
    if grid and (not sizes or s.one_in(4)):
        sizes.insert(s.number(0, len(sizes)), None)
    free, shape, entries, indices, axes, is_regular = list(range(len(grid))), [], [], [], set(), True
    for size in sizes:
        entry, index, count, kind = size, "0", 1, "whole"
        if free and not s.one_in(4):
            axis = free.pop(s.number(0, len(free) - 1))
            g, count = f"g{axis}", grid[axis]
            kind = s.pick(["plain"] * 6 + ["reversed", "halved", "mixed"] + ["table"] * has_table * 2)
            forms = {"plain": g, "reversed": f"{count - 1} - {g}", "halved": f"{g} // 2"}
            index = (forms | {"mixed": f"({g} + g0) % {count}", "table": f"table[{g}] % {count}"})[kind]
            axes |= {axis} if kind in ("plain", "reversed") else set()
            is_regular &= kind in ("plain", "reversed")
        extent = count * (size or 1) - (s.number(0, size - 1) if size and s.may("zeros", 3) else 0)
        if size and kind == "plain" and not is_output and s.may("zeros", 6):
            step, low = s.number(1, size), s.number(0, size - 1)
            entry, index, extent = f"pl.Element({size}, ({low}, {size}))", f"{index} * {step}", count * step
        shape, entries, indices = [*shape, extent], [*entries, entry], [*indices, index]
    parameters = ", ".join([f"g{axis}" for axis in range(len(grid))] + ["table"] * has_table)
    spec = f"pl.BlockSpec({listed(entries)}, lambda {parameters}: {listed(indices)})"
    return _Operand(Memory(name, block, dtype, is_output), tuple(shape), spec, axes, is_regular)


def _random_array(shape, dtype):
    low, high = (-SMALL, SMALL + 1) if is_float(dtype) else (0, 2) if dtype == "bool" else (-100, 100)
    return f"rng.integers({low}, {high}, {shape}).astype({dtype})"


@st.composite
def cases(draw, dtypes=DTYPES, features=FEATURES):
    """Calls whose every output element is defined, and exact. Narrow `dtypes` and `features` to get a sublanguage."""
    s = Statements(draw, [], [], 0, features=features)
    is_large = s.one_in(4)
    s.dtypes = [s.pick(dtypes) for _ in range(3)]
    s.sizes = [s.pick(_LARGE_SIZES if is_large and n < 2 else _SMALL_SIZES) for n in range(3)]
    s.largest = 40_000 if is_large else 2_000
    grid = [
        s.pick([2, 3, 1] if is_large else [2, 3, 1, 4])
        for _ in range(s.pick([0, 1, 2] if is_large else [0, 1, 1, 2, 2, 3]))
    ]
    has_table, declares = s.may("prefetch", 4), s.may("declarations", 3)
    s.repeats = math.prod(grid) * (8 if is_large else 1)
    for axis, n in enumerate(grid):
        s.emit(f"g{axis} = pl.program_id({axis})")
        s.counters.append(Counter(f"g{axis}", n))

    inputs, outputs, aliases, unset = [], [], {}, []
    for n in range(s.number(1, 3)):
        inputs.append(x := _operand(s, f"x{n}", grid, has_table, is_output=False))
        if not declares and s.may("written inputs", 12):
            x.memory = Memory(x.memory.name, x.memory.shape, x.memory.dtype)
        s.memories.append(x.memory)
    for n in range(s.number(1, 2)):
        outputs.append(out := _operand(s, f"o{n}", grid, has_table, is_output=True))
        while "aliases" not in features and not out.is_regular:
            outputs[n] = out = _operand(s, f"o{n}", grid, has_table, is_output=True)
        if not out.is_regular or s.may("aliases", 4):
            aliases[has_table + len(inputs)] = n
            initial = Memory(f"initial{n}", out.memory.shape, out.memory.dtype, False)
            initial.bound = out.memory.bound
            inputs.append(_Operand(initial, out.shape, out.spec, set(), False))
            s.memories += [out.memory] + [initial] * (not is_float(initial.dtype) and s.one_in(3))
        else:
            unset.append(out)
    scratch = [
        Memory(f"s{n}", s.pick([outputs[0].memory.shape, s.shape()]), s.dtype()) for n in range(s.pick([0, 0, 1, 2]))
    ]

    # Declared axes must be independent, so scratch starts afresh at the first step of the axes after them.
    parallel = set.intersection(*(out.axes for out in outputs)) if declares else set()
    if scratch:
        parallel = {axis for axis in parallel if parallel >= {*range(axis)}}
    fresh = [(out.memory, set(range(len(grid))) - out.axes) for out in unset]
    for memory in scratch:
        if parallel or "zeros" not in features or s.one_in(2):
            fresh.append((memory, set(range(s.number(len(parallel), len(grid)), len(grid)))))
        else:
            s.memories.append(memory)
    for memory, axes in fresh:
        if axes and not s.one_in(4):
            with s.when(" & ".join(f"(g{axis} == 0)" for axis in sorted(axes))):
                s.fill(memory, s.number(0, 1))
        else:
            s.fill(memory, s.number(0, 3))
        s.memories.append(memory)
    s.block(s.pick([0, 1, 1, 2]), most=3)
    for memory in scratch:
        with s.when(s.condition() if s.one_in(2) else "True"):
            s.observe(s.contents(memory), s.pick(outputs).memory)

    arrays = [((4,), "i32")] * has_table + [(x.shape, x.memory.dtype) for x in inputs]
    in_axes = [s.pick([0, None]) if n < len(arrays) - 1 else 0 for n in range(len(arrays))] if s.may("vmap", 8) else []
    if in_axes:
        arrays = [((2,) * (axis == 0) + shape, dtype) for axis, (shape, dtype) in zip(in_axes, arrays, strict=True)]
    names = ["table"] * has_table + [x.memory.name for x in inputs + outputs] + [x.name for x in scratch]
    types = [f"pltpu.VMEM({x.shape}, {x.dtype})" for x in scratch]
    if any("async_copy" in line for line in s.lines):
        names, types = [*names, "sem"], [*types, "pltpu.SemaphoreType.DMA"]
    semantics = tuple("parallel" if axis in parallel else "arbitrary" for axis in range(len(grid)))
    body = "\n".join(s.lines)
    source = f"""\
def kernel({", ".join(names)}):
{body or "    pass"}

call = pl.pallas_call(
    kernel,
    [{", ".join(f"jax.ShapeDtypeStruct({x.shape}, {x.memory.dtype})" for x in outputs)}],
    grid_spec=pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch={int(has_table)},
        grid={listed(f"jnp.int32({n})" if s.may("dynamic grid", 10) else n for n in grid)},
        in_specs=[{", ".join(x.spec for x in inputs)}],
        out_specs=[{", ".join(x.spec for x in outputs)}],
        scratch_shapes=[{", ".join(types)}],
    ),
    input_output_aliases={aliases},
    compiler_params={f"pltpu.CompilerParams(dimension_semantics={semantics})" if parallel else None},
)
{f"call = jax.vmap(call, {tuple(in_axes)})" if in_axes else ""}
rng = np.random.default_rng(0)
operands = [{", ".join(_random_array(*array) for array in arrays)}]
"""
    return Case(source, x64="f64" in s.dtypes or "i64" in s.dtypes)
