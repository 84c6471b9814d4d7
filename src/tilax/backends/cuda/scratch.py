"""Scratch lives in the workspace: one array in global memory, which XLA allocates with the call's results."""

from collections.abc import Iterable, Sequence

from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, lanes, ops
from tilax.ir.rewrite import rewrite

_ALIGNMENT = 128
_ZEROED_AT_ONCE = 4096


def lay_out(buffers: Iterable[Buffer], described: Iterable[Buffer] = ()) -> tuple[dict[Buffer, int], int]:
    """The offset of each buffer, and the bytes that they take in all. An element takes a byte or more.

    Those that are `described` come first. Each lies at a multiple of its own size, as `rebase_descriptors` needs.
    """
    offsets, end = {}, 0
    for buffer in sorted(described, key=_bytes, reverse=True):
        offsets[buffer] = _round_up(end, _bytes(buffer))
        end = _round_up(offsets[buffer] + _bytes(buffer), _ALIGNMENT)
    for buffer in buffers:
        if buffer not in offsets:
            offsets[buffer] = end
            end += _round_up(_bytes(buffer), _ALIGNMENT)
    return offsets, end


def _bytes(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def zero(b: Builder, buffer: Buffer) -> None:
    """Clear `buffer`, a small tile at a time."""
    room, reverse = _ZEROED_AT_ONCE, []
    for n in reversed(buffer.shape):
        reverse.append(min(n, room))
        room = max(1, room >> (n - 1).bit_length())
    shape = tuple(reversed(reverse))
    nothing = b.constant(0, buffer.dtype)

    def clear(index: Sequence[Affine]) -> None:
        axis = len(index)
        if axis == len(shape):
            guards = tuple(n - 1 - i for i, n, step in zip(index, buffer.shape, shape, strict=True) if n % step)
            b.store(buffer, Window(shape, tuple(index), guards), nothing)
        elif shape[axis] == buffer.shape[axis]:
            clear([*index, lanes(shape)[axis]])
        else:
            steps = -(-buffer.shape[axis] // shape[axis])
            b.loop(0, steps, lambda i: clear([*index, lanes(shape)[axis] + Affine.of(i) * shape[axis]]))

    clear([])


def zero_scratch(block: Block) -> Block:
    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.Allocate) or not op.zeroed:
            return None
        b.emit(ops.Allocate(op.buffer, zeroed=False))
        zero(b, op.buffer)
        return ()

    return rewrite(block, rule)
