"""Where each operand's block lies at each point of a grid, or of a sample of a large one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilax import _jax
from tilax.analysis.effects import effects
from tilax.backends.interpreter import interpret
from tilax.errors import TilaxError
from tilax.frontend.blocks import block_view
from tilax.frontend.converter import Converter, GridPoint
from tilax.frontend.views import Clipped, Memory
from tilax.ir import Affine, Block, Buffer, Kernel, Value, Window, dtypes
from tilax.language.specs import Squeezed
from tilax.tracing.program import Fused, Operand, Program

_MOST_POINTS = 1024
Values = Sequence[np.ndarray | None]  # The operands of a call, where they are known.


@dataclass(frozen=True, slots=True)
class OperandBlocks:
    name: str
    is_output: bool
    dtype: str
    shape: tuple[int, ...]
    block: tuple[int, ...]
    starts: list[list[int]] | None  # The block's first element at each point, in row-major order of the points.
    note: str = ""


@dataclass(frozen=True, slots=True)
class Walk:
    sizes: list[int]
    steps: list[list[int]]  # The indices shown of each axis. The points are their product.
    operands: list[OperandBlocks]
    notes: list[str]


def unfused(program: Program, values: Values) -> tuple[Program, Values]:
    """The call within a fusion, which has the grid."""
    if not isinstance(program, Fused):
        return program, values
    jaxpr, _ = _jax.open_jaxpr(program.graph)
    call = next(eqn for eqn in jaxpr.eqns if "program" in eqn.params)
    known = dict(zip(map(id, jaxpr.invars), _first_element(program, values), strict=False))
    return unfused(call.params["program"], [known.get(id(x)) for x in call.invars])


def walk_grid(program: Program, values: Values) -> Walk:
    notes = ["This is the first element of the vmap."] if program.batches else []
    program, values = unfused(program, values)
    values = _first_element(program, values)
    given = iter(values)
    known = [next(given) if axis.size is None else axis.size for axis in program.grid]
    sizes = [1 if size is None else max(0, int(size)) for size in known]
    steps = _sample(sizes)
    if any(size is None for size in known):
        notes.append("The grid's size is only known when the kernel runs. One step of each such axis is shown.")
    if (shown := math.prod(map(len, steps))) < math.prod(sizes):
        notes.append(f"{shown:,} of {math.prod(sizes):,} points are shown: the first and last steps of each long axis.")
    points = np.array(list(itertools.product(*steps)), np.int32).reshape(shown, len(steps))
    operands = []
    for n, operand in enumerate(program.operands):
        try:
            starts = _starts(program, operand, sizes, points, values)
            note = "" if starts is not None else "Its place depends on values that are only known when the kernel runs."
        except TilaxError as error:
            starts, note = None, str(error).partition("\n")[0]
        block = tuple(1 if isinstance(dim, Squeezed) else dim.block_size for dim in operand.dims)
        is_output = n >= len(program.inputs)
        operands.append(OperandBlocks(operand.name, is_output, str(operand.dtype), operand.shape, block, starts, note))
    return Walk(sizes, steps, operands, notes)


def _first_element(program: Program, values: Values) -> Values:
    for batch in program.batches:
        pairs = zip(values, batch.axes, strict=False)
        values = [x if x is None or axis is None else x.take(0, axis) if batch.size else None for x, axis in pairs]
    return values


def _sample(sizes: Sequence[int]) -> list[list[int]]:
    counts = list(sizes)
    while math.prod(counts) > _MOST_POINTS:
        longest = counts.index(max(counts))
        counts[longest] = (counts[longest] + 1) // 2
    if 0 in counts:
        return [[] for _ in sizes]
    return [[*range(n - n // 2), *range(size - n // 2, size)] for n, size in zip(counts, sizes, strict=True)]


def _starts(
    program: Program, operand: Operand, sizes: Sequence[int], points: np.ndarray, values: Values
) -> list[list[int]] | None:
    """Run the index map in the interpreter, so that it means just what it means to the compiler."""
    if not len(points) or not operand.shape:
        return [[] for _ in points]
    cx = Converter(operand.loc)
    cx.bounds = "zero" if program.reads_past_bounds else "raise"
    grid = Buffer("grid", (len(points), len(sizes) + 1), dtypes.INT32)
    result = Buffer("starts", (len(points), len(operand.shape)), dtypes.INDEX)
    scalars = [Buffer("axis_index", (), dtypes.INT32) for _ in program.outer_axes]
    tables = [Buffer(x.name, x.shape, np.dtype(x.dtype)) for x in program.inputs[: program.num_prefetch]]
    array = Memory(operand.name, operand.shape, operand.dtype, Buffer(operand.name, operand.shape, dtypes.INT32))

    def at_point(row: Value) -> None:
        def place(column: int) -> Window:
            return Window((), (Affine.of(row), Affine.of(column)))

        ids = [cx.load(grid, place(k)) for k in range(len(sizes))]
        cx.point = GridPoint(
            (*ids, *(cx.load(x, Window((), ())) for x in scalars)),
            tuple(cx.constant(size, dtypes.INT32) for size in sizes),
            (*(axis.name for axis in program.grid), *program.outer_axes),
        )
        index = [Affine()] * len(operand.dims)
        if operand.index_map is not None:
            refs = [Memory(x.name, x.shape, x.dtype, x) for x in tables]
            index = list(map(cx.affine, cx.inline(operand.index_map, [*ids, *refs])))
        view = block_view(operand, array, index)
        assert isinstance(view, Clipped)
        for axis, start in enumerate(view.starts):
            cx.store(result, place(axis), cx.index(start))

    cx.loop(0, len(points), at_point)
    body = Block(ops=tuple(cx.ops))
    inputs = {grid: np.pad(points, [(0, 0), (0, 1)])}  # No buffer is empty, even without a grid.
    read = effects(body.ops).reads
    for buffer, value in zip([*scalars, *tables], values[program.num_scalars - len(scalars) :], strict=False):
        if buffer in read:
            if value is None:
                return None
            inputs[buffer] = np.asarray(value)
    [starts] = interpret(Kernel("blocks", tuple(inputs), (result,), body), [*inputs.values()])
    return list(starts.tolist())
