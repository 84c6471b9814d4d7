"""Finishing a large accumulator in two halves, so that the arithmetic before its store has registers to work in.

Sound because no two lanes of the store meet, and what is repeated is pure or reads memory that has not changed.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.axes import Part, keeps_apart, operand_parts
from tilax.backends.cuda.dialect import drop_unused
from tilax.ir import Affine, Builder, Kernel, Op, Value, ops
from tilax.ir.rewrite import rewrite
from tilax.tiling.chunks import Chunk, emit_chunk


def halve_epilogues(kernel: Kernel, lanes: int) -> Kernel:
    """Cut by columns each store of `lanes` lanes or more, with the elementwise ops and loads that lead up to it."""

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.Store) or op.value.size < lanes:
            return None
        axis, width = len(op.window.shape) - 1, op.window.shape[-1]
        if width == 1 or width.bit_count() != 1 or not keeps_apart(op.window, axis):
            return None
        steps = _steps(b.ops, op, axis)
        if not any(isinstance(step, ops.Elementwise) and step.function != "convert" for step, _ in steps):
            return None
        for start in (0, width // 2):
            _emit_half(b, steps, Chunk(width, width // 2, Affine.of(start)))
        return ()

    return replace(kernel, body=drop_unused(rewrite(kernel.body, rule)))


def _steps(before: Sequence[Op], store: ops.Store, axis: int) -> list[tuple[Op, int]]:
    """The ops to cut, in order and with their axes. They go back no further than the last effect or loop."""
    wanted = set(operand_parts(store, axis) or ())
    steps: list[tuple[Op, int]] = [(store, axis)]
    for op in reversed(before):
        is_steady = isinstance(op, ops.Load) and not op.volatile and op.buffer is not store.buffer
        if not (is_steady or isinstance(op, ops.PURE)):
            break
        if isinstance(op, ops.Elementwise | ops.Index | ops.Reindex | ops.Load):
            for cut in range(len(op.result.shape)):
                if (op.result, cut) in wanted and (parts := operand_parts(op, cut)) is not None:
                    wanted.update(parts)
                    steps.append((op, cut))
    return steps[::-1]


def _emit_half(b: Builder, steps: Sequence[tuple[Op, int]], chunk: Chunk) -> None:
    halves: dict[Part, Value] = {}

    def half(value: Value, axis: int | None) -> Value:
        if axis is not None and (value, axis) not in halves:
            starts = [chunk.start * (n == axis) for n in range(len(value.shape))]
            halves[value, axis] = b.slice(value, starts, chunk.shape(value.shape, axis))
        return halves.get((value, axis), value)

    for op, axis in steps:
        with b.at(op.loc):
            halves |= emit_chunk(b, op, axis, chunk, half)
