"""What Tilax defines and a real chip punishes, as ops for the checker. Compiled code holds none of them."""

from collections.abc import Sequence

from jax.export import is_symbolic_dim

from tilax.frontend.converter import Converter
from tilax.ir import Affine, Value, Window, ops
from tilax.language.memory import stays_in_place
from tilax.language.params import TritonCompilerParams
from tilax.language.specs import BlockDim, Blocked, Element
from tilax.tracing.program import Program


def is_checked_as_triton(program: Program) -> bool:
    return program.checks and isinstance(program.compiler_params, TritonCompilerParams)


def forbid_negative(cx: Converter, name: str, axis: int, index: Affine, window: Window) -> None:
    """Triton adds a computed index to a pointer as it is, where Tilax would count it from the end."""
    if cx.is_triton and not index.is_constant:
        (value,) = index.values
        if value.dtype.kind == "i":
            summary = f"An access to {name} has a negative index in a live lane."
            reason = ". Triton does not count a computed index from the end, so a GPU reaches before the start."
            cause: ops.Text = (f"On axis {axis} the index is ", value, reason)
            fix = "Add `index >= 0` to the mask. To count from the end, add the length of the axis."
            live = None if window.is_total else cx.active(window)
            cx.emit(ops.Assert(cx.apply("le", 0, value), live, summary, cause, fix, "rule"))


def note_visit(cx: Converter, program: Program, n: int, index: Sequence[Affine]) -> None:
    """Tell the checker that the grid is at this block of operand `n`, if a TPU writes that out and never fetches it.

    A pipeline's `Program` has no `checks`, so its blocks are not followed. Nor are they in JAX's simulator.
    """
    operand, output = program.operands[n], n - len(program.inputs)
    if not program.checks or is_checked_as_triton(program) or not _is_only_written_out(program, output):
        return
    number, count = Affine(), 1
    for position, dim, size in zip(index, operand.dims, operand.shape, strict=True):
        first, choices = _positions(dim, size)
        number, count = number * choices + position - first, count * choices
    indices: tuple[Value, ...] = tuple(map(cx.index, index))
    cx.emit(ops.Visit(output, operand.name, indices, cx.index(number), count, loc=operand.loc or program.loc))


def _is_only_written_out(program: Program, output: int) -> bool:
    """An aliased output does not count, as a kernel can read what it wrote through the input."""
    if output < 0 or any(output == aliased for _, aliased in program.aliases):
        return False
    operand = program.outputs[output]
    if 0 in operand.shape or any(map(is_symbolic_dim, operand.shape)):
        return False
    return operand.index_map is not None and not operand.may_return and not stays_in_place(operand.memory_space)


def _positions(dim: BlockDim, size: int) -> tuple[int, int]:
    """The least index that a block may have along an axis, and a bound on how many there are."""
    if isinstance(dim, Element):
        return -dim.block_size, dim.block_size + size + sum(dim.padding) + 1
    return 0, -(-size // dim.block_size) if isinstance(dim, Blocked) else size
