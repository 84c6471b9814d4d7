"""Turning a call into one kernel: batches and the grid become loops, and each block a view of its operand."""

from collections.abc import Sequence

from tilax.frontend.chip_rules import is_checked_as_triton
from tilax.frontend.converter import Converter, GridPoint
from tilax.frontend.fused import open_fused
from tilax.frontend.gpu.launch import emit_launch
from tilax.frontend.grid import GridLoops
from tilax.frontend.semaphores import scope_semaphores
from tilax.frontend.sizes import load_sizes
from tilax.frontend.team import Member, emit_teams, needs_team
from tilax.frontend.views import Memory, View, batch_element, storage_type, writable_type
from tilax.ir import Block, Buffer, Kernel, Order, Value, dtypes, verify
from tilax.ir.values import Space
from tilax.ir.verifier import refuse_symbolic_tiles
from tilax.language.memory import holds_semaphores
from tilax.tracing.program import Axis, Batch, Fused, Program
from tilax.tracing.symbols import factored, symbols_of


def build_kernel(program: Program) -> Kernel:
    """The kernel's operands are the call's in their storage types, and widened where sub-byte ones may be written."""
    cx, symbols = Converter(program.loc), symbols_of(program)
    table = load_sizes(cx, symbols)
    arrays = _arrays(cx, program)
    count = program.num_scalars + len(program.inputs)
    inputs, outputs = (tuple(array.buffer for array in some) for some in (arrays[:count], arrays[count:]))

    def body(member: Member | None = None) -> None:
        if program.place:
            cx.use_stand_ins(program.inputs, arrays[program.num_scalars :])
            emit_launch(cx, program, arrays)
            if member:
                member.meet()
        elif all(batch.size != 0 for batch in program.batches):
            _emit_batches(cx, program, program.batches, arrays, member)

    if needs_team(program):
        emit_teams(cx, program, body)
    else:
        for buffer in outputs:
            if buffer.space == "semaphore" and buffer.size and buffer not in inputs:
                cx.store(buffer, None, cx.constant(0, buffer.dtype))
        body()
        cx.ops[:0] = cx.globals
    kernel = Kernel(program.name, inputs + table, outputs, Block(ops=tuple(cx.ops)), program.loc)
    if symbols:
        refuse_symbolic_tiles(kernel.body)
    verify(kernel)
    return kernel


def _arrays(cx: Converter, program: Program) -> list[Memory]:
    """The call's operands, then its results."""
    scalars = [f"grid[{k}]" for k, axis in enumerate(program.grid) if axis.size is None]
    scalars += [f"axis_index({name!r})" for name in program.outer_axes]
    types = [(name, (), dtypes.INT32) for name in scalars] + [(x.name, x.shape, x.dtype) for x in program.operands]
    first_output, arrays = len(scalars) + len(program.inputs), []
    counts = {n for n, x in enumerate(program.operands, len(scalars)) if holds_semaphores(x.memory_space)}
    for position, (name, own_shape, dtype) in enumerate(types):
        shape = tuple(map(cx.dimension, program.batched_shape(position, own_shape)))
        held_shape, held = storage_type(shape, dtype)
        is_widened = position >= first_output or (held != dtypes.BOOL and dtypes.bits(held) == 1)  # XLA packs no bits.
        space: Space = "semaphore" if position in counts else "operand"
        buffer = Buffer(name, held_shape, writable_type(held) if is_widened else held, space)
        arrays.append(Memory(name, shape, dtype, buffer))
    for i, o in program.aliases:
        source = arrays[len(scalars) + i]
        arrays[len(scalars) + i] = Memory(source.name, source.shape, source.dtype, arrays[first_output + o].buffer)
    return arrays


def _emit_batches(
    cx: Converter, program: Program, batches: Sequence[Batch], arrays: Sequence[View], member: Member | None
) -> None:
    if not batches and isinstance(program, Fused):
        inner, views = open_fused(program, arrays)
        _emit_batches(cx, inner, inner.batches, views, member)
        return
    if not batches:
        _emit_grid(cx, program, arrays, member)
        return

    def element(counter: Value) -> None:
        views = [batch_element(x, axis, counter) for x, axis in zip(arrays, batches[0].axes, strict=True)]
        _emit_batches(cx, program, batches[1:], views, member)

    cx.loop(0, cx.length(batches[0].size), element, order=Order.DECLARED)


def _from_table(cx: Converter, program: Program, axis: Axis) -> Value | None:
    """A size of the grid in the terms of the arrays' lengths, so that the passes can prove its blocks in bounds."""
    if axis.symbol is None:
        return None
    multiple, symbol = factored(axis.symbol)
    fits = multiple <= symbols_of(program).get(symbol, 0) and symbol in cx.symbols
    return cx.index(cx.length(axis.symbol), (), dtypes.INT32) if fits else None


def _emit_grid(cx: Converter, program: Program, arrays: Sequence[View], member: Member | None) -> None:
    cx.bounds = "zero" if program.reads_past_bounds else "raise"  # Of a fused call, only the call within knows.
    cx.is_triton = is_checked_as_triton(program)
    scalars = iter([x.read(cx, x.whole()) for x in arrays[: program.num_scalars]])
    sizes = [next(scalars) if axis.size is None else cx.constant(axis.size, dtypes.INT32) for axis in program.grid]
    sizes = [_from_table(cx, program, axis) or size for axis, size in zip(program.grid, sizes, strict=True)]
    first_core = {name: cx.constant(0, dtypes.INT32) for name, _ in (program.cores.meshes if program.cores else ())}
    cores = member.core_indices() if member else first_core
    cx.point = GridPoint((*cores.values(), *scalars), (), (*cores, *program.outer_axes))
    cx.use_stand_ins(program.inputs, arrays[program.num_scalars :])
    nest = GridLoops(cx, program, arrays[program.num_scalars :], sizes)
    body = cx.block((), nest.emit)
    cx.ops += (body if cx.talks else scope_semaphores(body, nest.scratch)).ops
    if member:
        member.finish(body, [array.buffer_below for array in arrays])
