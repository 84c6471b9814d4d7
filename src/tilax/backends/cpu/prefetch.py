"""Where software prefetching pays: the processor follows long runs by itself, but only while something reads them."""

from tilax.backends.cpu.statements import LoopNest, Region, Strips
from tilax.ir import Affine, Block, Buffer, Kernel, Lane, Op, dtypes, ops, traverse

AHEAD_BYTES = 4096
_UNCACHED_BYTES = 4 << 20
_NEXT_ROWS_BYTES = 128 << 10


def is_uncached(buffer: Buffer) -> bool:
    return buffer.size * dtypes.bits(buffer.dtype) >= 8 * _UNCACHED_BYTES


def plan_prefetches(kernel: Kernel) -> dict[Op, Affine]:
    """For some loads, the offset in their buffer to prefetch along with each vector."""
    large = set(filter(is_uncached, kernel.operands))
    plan: dict[Op, Affine] = {}

    def visit(block: Block, step: int | None) -> None:
        first_reader: dict[tuple[Buffer, Affine], LoopNest | None] = {}
        for statement in block.ops:
            if isinstance(statement, Strips):
                visit(statement.body, statement.step)
            for inner in traverse.blocks(statement):
                visit(inner, None)
            if not isinstance(statement, LoopNest) or not statement.shape:
                continue
            for op in (op for op in statement.ops if isinstance(op, ops.Load) and op.buffer in large):
                offset = Region(op.buffer, op.window.index).offset
                reader = first_reader.setdefault((op.buffer, offset), statement)
                if reader is None or not offset.without_lanes().is_scalar:
                    continue
                if reader is statement:
                    distance = _later_run(statement, op, offset)
                else:
                    distance, first_reader[op.buffer, offset] = _next_rows(statement, op, offset, step), None
                if distance:
                    plan[op] = offset + distance

    visit(kernel.body, None)
    return plan


def _later_run(nest: LoopNest, load: ops.Load, offset: Affine) -> int:
    """A block of columns is read in runs too short for the processor to see coming."""
    run = 1
    for axis in reversed(range(len(nest.shape))):
        stride, size = offset.coefficient(Lane(axis)), run * dtypes.bits(load.buffer.dtype) // 8
        if stride != run:
            return stride * (AHEAD_BYTES // size) if 64 <= size <= AHEAD_BYTES and abs(stride) > 2 * run else 0
        run *= nest.shape[axis]
    return 0


def _next_rows(nest: LoopNest, load: ops.Load, offset: Affine, step: int | None) -> int:
    """While rows are read a second time, from the cache, memory is free to bring the next ones."""
    if offset.coefficient(Lane(len(nest.shape) - 1)) != 1:
        return 0
    if step is not None:
        distance = offset.coefficient(Lane(0)) * step
    else:
        distance = min(nest.shape[0], load.buffer.shape[-1]) if len(nest.shape) == 1 else 0
    return distance if distance * load.buffer.dtype.itemsize <= _NEXT_ROWS_BYTES else 0
