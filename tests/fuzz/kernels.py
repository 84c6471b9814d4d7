"""Random calls of `pallas_call`, each a Python program that uses only the public API."""

import contextlib
import math
from dataclasses import dataclass

import jax
import numpy as np
from fuzz import (
    access_idioms,
    arithmetic_idioms,
    axis_idioms,
    dot_idioms,
    index_idioms,
    memory_idioms,
    share_idioms,
    tensor_idioms,
)
from fuzz.operands import Operand, Operands
from fuzz.statements import Memory
from fuzz.values import Counter, is_float, listed
from hypothesis import strategies as st

# What Pallas defines too, on everyday numbers.
PLAIN = frozenset(
    {"views", "bitcasts", "masks", "gathers", "atomics", "copies", "scoped", "while", "scan", "aliases", "vmap"}
    | {"prefetch", "dynamic grid", "declarations", "written inputs"}
)
FEATURES = PLAIN | {
    "zeros",  # Reads of edge padding and of fresh scratch, which Tilax defines and Pallas does not.
    "overruns",  # Reads out of bounds, under `disable_bounds_checks`.
    "state",  # Scratch that passes from step to step of a declared axis.
    "extremes",  # Integers from the ends of their types.
    "packed",
    "idioms",
}
# How often each is drawn, and the numbers of grid axes that suit it. The weights let every pass fire.
_IDIOMS = {
    arithmetic_idioms.matmul: (8, (0, 0, 1, 1, 2, 2, 3)),
    arithmetic_idioms.softmax: (8, (0, 0, 1)),
    tensor_idioms.normalised_softmax: (3, (0, 0, 1)),
    arithmetic_idioms.masked_dot: (3, (0, 0, 1)),
    arithmetic_idioms.ragged_batch: (4, (0, 0, 1)),
    arithmetic_idioms.recurrence: (3, (0, 0, 1)),
    arithmetic_idioms.limited_result: (1, (0, 1)),
    arithmetic_idioms.reduction: (1, (0, 0, 1)),
    arithmetic_idioms.expression: (2, (0, 1)),
    arithmetic_idioms.regrouping: (4, (0, 1)),
    arithmetic_idioms.special_floats: (2, (0, 1)),
    arithmetic_idioms.signed_division: (3, (0, 1)),
    dot_idioms.loop_of_dots: (10, (0, 0, 1)),
    dot_idioms.thin_dot: (6, (0, 0, 1)),
    share_idioms.shared_operand: (11, (2, 2, 3)),
    tensor_idioms.dense_layer: (10, (0, 0, 1, 1, 2)),
    tensor_idioms.shallow_dot: (4, (0, 0, 1)),
    tensor_idioms.transposed_chain: (9, (0, 0, 1)),
    tensor_idioms.repeated_load: (6, (0, 0, 1)),
    tensor_idioms.causal_attention: (14, (0, 1, 1, 1, 2)),
    axis_idioms.small_programs: (5, (1, 1, 2)),
    axis_idioms.column_walk: (5, (0, 0, 1)),
    axis_idioms.fields: (6, (0, 1)),
    axis_idioms.short_rows: (4, (0, 1)),
    access_idioms.fields: (8, (0, 0, 1)),
    access_idioms.records: (4, (0, 0, 1)),
    access_idioms.repeats: (3, (0, 1, 1)),
    access_idioms.small_table: (4, (0, 0, 1)),
    memory_idioms.outliving_value: (4, (0, 1)),
    memory_idioms.state: (3, (1, 1, 2)),
    memory_idioms.bookkeeping: (11, (1, 1, 2)),
    memory_idioms.prefetching: (10, (0, 1, 1, 2)),
    memory_idioms.staged_copies: (8, (0, 0, 1)),
    memory_idioms.checkpoint: (2, (0, 1)),
    memory_idioms.unrolled: (4, (0, 0, 1)),
    memory_idioms.row_scan: (6, (0, 1)),
    memory_idioms.row_map: (9, (0, 0, 0, 1)),
    memory_idioms.replicas: (1, (0, 1)),
    memory_idioms.shared_workspace: (6, (1, 2)),
    memory_idioms.histogram: (3, (1, 1, 2)),
    memory_idioms.triangle: (7, (1, 1, 2)),
    memory_idioms.pipeline: (1, (0, 1)),
    memory_idioms.wild_indices: (4, (0, 0, 1)),
    index_idioms.regular_indices: (12, (0, 1, 1)),
    index_idioms.one_hot: (10, (0, 1)),
    index_idioms.rotating_carries: (6, (0, 1)),
    index_idioms.gathered_rows: (3, (0, 1)),
}
DTYPES = ("f32", "i32", "f32", "i32", "bf16", "i8", "bool", "u32", "f16", "u8", "i16", "f8", "i4", "f64", "i64", "u64")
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
from numpy import int8 as i8, int16 as i16, int32 as i32, int64 as i64, uint64 as u64


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 1, 2, 3, 4, 7, low, low + 1, high, high - 1, high // 2 + 1, high // 4 + 1, low // 2], dtype)

"""


@dataclass(frozen=True, repr=False)
class Case:
    """`source` defines `call` and `operands`. The case prints as a script that runs one on the other."""

    source: str
    x64: bool
    seed: int  # Of the machine that it is compiled for.
    may_warn: bool  # Whether a declared axis may have to run in order.

    imports = _IMPORTS

    def __repr__(self):
        setting = 'jax.config.update("jax_enable_x64", True)\n' * self.x64
        return f"\n# Machine {self.seed}.\n{self.imports}{_PRELUDE}{setting}\n{self.source}\nprint(call(*operands))\n"

    def _repr_pretty_(self, printer, cycle):
        """Hypothesis would otherwise print the fields."""
        printer.text(repr(self))

    def load(self, modules=None):
        """The function and its operands, on Tilax or on stand-ins for the modules that it imports."""
        names = dict(modules or {})
        exec(compile(("" if modules else self.imports) + _PRELUDE, "<imports>", "exec"), names)
        exec(compile(self.source, "<kernel>", "exec"), names)
        return names["call"], names["operands"]

    def run(self, modules=None):
        with jax.enable_x64(self.x64), np.errstate(all="ignore"):
            call, operands = self.load(modules)
            return [np.asarray(x) for x in call(*operands)]


def _operand(s, name, *, is_output):
    block, dtype, grid = s.shape(), s.pick(s.dtypes), s.grid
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
            kind = s.pick(["plain"] * 6 + ["reversed", "halved", "mixed"] + ["table"] * s.has_table * 2)
            forms = {"plain": g, "reversed": f"{count - 1} - {g}", "halved": f"{g} // 2"}
            index = (forms | {"mixed": f"({g} + g0) % {count}", "table": f"table[{g}] % {count}"})[kind]
            axes |= {axis} if kind in ("plain", "reversed") else set()
            is_regular &= kind in ("plain", "reversed")
            if s.overruns and not is_output and s.one_in(3):
                index = f"{index} + {s.pick([1, -1, 2])}"
        extent = count * (size or 1) - (s.number(0, size - 1) if size and s.may("zeros", 3) else 0)
        if size and kind == "plain" and not is_output and s.may("zeros", 6):
            step, low = s.number(1, size), s.number(0, size - 1)
            entry, index, extent = f"pl.Element({size}, ({low}, {size}))", f"({index}) * {step}", count * step
        shape, entries, indices = [*shape, extent], [*entries, entry], [*indices, index]
    return Operand(Memory(name, block, dtype, is_output), tuple(shape), s.spec(entries, indices), axes, is_regular)


def _free_body(s):
    """Any statements, on operands with any index maps."""
    declares, unset, every_axis = s.may("declarations", 3), [], set(range(len(s.grid)))
    for n in range(s.number(1, 3)):
        x = _operand(s, f"x{n}", is_output=False)
        if not declares and s.may("written inputs", 12):
            x.memory = Memory(x.memory.name, x.memory.shape, x.memory.dtype)
        s.memories.append(s.add_input(x))
    for n in range(s.number(1, 2)):
        out = _operand(s, f"o{n}", is_output=True)
        while "aliases" not in s.features and not out.is_regular:
            out = _operand(s, f"o{n}", is_output=True)
        s.outputs.append(out)
        if not out.is_regular or s.may("aliases", 4):
            initial = s.add_initial(out)
            s.memories += [out.memory] + [initial] * (not is_float(initial.dtype) and s.one_in(3))
        else:
            unset.append(out)
    outputs = [out.memory for out in s.outputs]
    scratch = [s.buffer(s.pick([outputs[0].shape, s.shape()]), s.dtype()) for _ in range(s.pick([0, 0, 1, 2]))]

    # Without state, declared axes are independent: scratch starts afresh at the first step of the axes after them.
    s.parallel = set.intersection(*(out.axes for out in s.outputs)) if declares else set()
    has_state = s.may("state", 3)
    if scratch and not has_state:
        s.parallel = {axis for axis in s.parallel if s.parallel >= {*range(axis)}}
    fresh = [(out.memory, every_axis - out.axes) for out in unset]
    for memory in scratch:
        if not has_state and (s.parallel or "zeros" not in s.features or s.one_in(2)):
            fresh.append((memory, set(range(s.number(len(s.parallel), len(s.grid)), len(s.grid)))))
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
            s.observe(s.contents(memory), s.pick(outputs))


def _idiomatic_body(s, idioms):
    """Each idiom has operands of its own."""
    s.parallel = set(range(s.number(1, len(s.grid)))) if s.grid and s.may("declarations", 2) else set()
    s.asks_for_inputs = True
    s.memories.append(s.input(s.shape(), s.dtype()))
    for idiom in idioms:
        with s.when(s.condition()) if s.one_in(8) else contextlib.nullcontext():
            idiom(s)


@st.composite
def cases(draw, dtypes=DTYPES, features=FEATURES):
    """Calls whose every output element is defined, and exact. Narrow `dtypes` and `features` to get a sublanguage."""
    s = Operands(draw, [], [], 0, features=features)
    weighted = [idiom for idiom, (weight, _) in _IDIOMS.items() for _ in range(weight)]
    idioms = [s.pick(weighted) for _ in range(s.pick([0, 1, 2, 2, 2]) if "idioms" in features else 0)]
    if share_idioms.shared_operand in idioms and not s.one_in(8):  # Another's dots would keep the programs apart.
        idioms = [share_idioms.shared_operand]
    is_large = not idioms and s.one_in(4)
    s.dtypes = [s.pick(dtypes) for _ in range(3)]
    s.sizes = [s.pick(_LARGE_SIZES if is_large and n < 2 else _SMALL_SIZES) for n in range(3)]
    s.largest = 40_000 if is_large else 2_000
    rank = s.pick(_IDIOMS[idioms[0]][1] if idioms else (0, 1, 2) if is_large else (0, 1, 1, 2, 2, 3))
    s.grid = [s.pick([2, 3, 1] if is_large else [2, 3, 2, 4, 1]) for _ in range(rank)]
    if idioms == [share_idioms.shared_operand]:  # A long axis is joined in groups, and a short one whole.
        s.grid = s.pick([[1, 6], [1, 8], [2, 6], [2, 2], [2, 3], [3, 2], [2, 4], s.grid])
    if memory_idioms.shared_workspace in idioms:  # Steps can only share it along an axis that has several.
        s.grid = [max(n, 2) for n in s.grid] or [2]
    s.has_table, s.repeats = s.may("prefetch", 4), math.prod(s.grid) * (8 if is_large else 1)
    s.overruns = s.may("overruns", 4)
    for axis, n in enumerate(s.grid):
        s.emit(f"g{axis} = pl.program_id({axis})")
        s.counters.append(Counter(f"g{axis}", n))
    if idioms:
        _idiomatic_body(s, idioms)
    else:
        _free_body(s)
    x64 = s.x64 or any(dtype.endswith("64") for dtype in s.dtypes)
    return Case(_source(s), x64, s.number(0, 2**16), may_warn=bool(s.parallel and s.scratch))


def _source(s):
    arrays = [((4,), s.contents_of("i32"))] * s.has_table + [(x.shape, x.contents) for x in s.inputs]
    in_axes = [s.pick([0, None]) if n < len(arrays) - 1 else 0 for n in range(len(arrays))] if s.may("vmap", 8) else []
    if in_axes:
        arrays = [((2,) * (axis == 0) + shape, text) for axis, (shape, text) in zip(in_axes, arrays, strict=True)]
    if any("sem)" in line for line in s.lines):
        s.scratch["sem"] = "pltpu.SemaphoreType.DMA"
    names = ["table"] * s.has_table + [x.memory.name for x in s.inputs + s.outputs] + list(s.scratch)
    aliases = {s.has_table + n: s.outputs.index(x.alias) for n, x in enumerate(s.inputs) if x.alias}
    semantics = tuple("parallel" if axis in s.parallel else "arbitrary" for axis in range(len(s.grid)))
    params = [f"dimension_semantics={semantics}"] * bool(s.parallel) + ["disable_bounds_checks=True"] * s.overruns
    body = "\n".join(s.lines)
    return f"""\
def kernel({", ".join(names)}):
{body or "    pass"}

call = pl.pallas_call(
    kernel,
    [{", ".join(f"jax.ShapeDtypeStruct({x.shape}, {x.memory.dtype})" for x in s.outputs)}],
    grid_spec=pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch={int(s.has_table)},
        grid={listed(f"jnp.int32({n})" if s.may("dynamic grid", 10) else n for n in s.grid)},
        in_specs=[{", ".join(x.spec for x in s.inputs)}],
        out_specs=[{", ".join(x.spec for x in s.outputs)}],
        scratch_shapes=[{", ".join(s.scratch.values())}],
    ),
    input_output_aliases={aliases},
    compiler_params={f"pltpu.CompilerParams({', '.join(params)})" if params else None},
)
{f"call = jax.vmap(call, {tuple(in_axes)})" if in_axes else ""}
rng = np.random.default_rng(0)
operands = [{", ".join(text.format(shape=shape) for shape, text in arrays)}]
"""
