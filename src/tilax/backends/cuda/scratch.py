"""Scratch lives in the workspace: one array in global memory, which XLA allocates with the call's results."""

from collections.abc import Callable, Iterable, Sequence

from tilax.ir import Affine, Block, Buffer, Builder, Op, Order, Shape, Value, Window, lanes, ops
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


def fit_tile(shape: Shape, room: int, first: Sequence[int] = (), longest: int = 0) -> Shape:
    """A tile of at most `room` lanes. The `first` axes take up to `longest` each, and the others share from the end."""
    tile = {}
    for axis in dict.fromkeys((*first, *reversed(range(len(shape))))):
        tile[axis] = min(shape[axis], room, longest if axis in first else room)
        room = max(1, room >> (tile[axis] - 1).bit_length())
    return tuple(tile[axis] for axis in range(len(shape)))


def for_each_tile(b: Builder, shape: Shape, tile: Shape, order: Order, visit: Callable[[Window], None]) -> None:
    """Emit loops that cover an array. A parallel nest has one for every axis, so that it is always a launch."""

    def nest(index: tuple[Affine, ...]) -> None:
        axis = len(index)
        if axis == len(shape):
            edges = tuple(n - 1 - i for i, n, step in zip(index, shape, tile, strict=True) if n % step)
            visit(Window(tile, index, edges))
        elif tile[axis] == shape[axis] and order is Order.SEQUENTIAL:
            nest((*index, lanes(tile)[axis]))
        else:
            steps = -(-shape[axis] // tile[axis])
            b.loop(0, steps, lambda i: nest((*index, lanes(tile)[axis] + Affine.of(i) * tile[axis])), order=order)

    nest(())


def zero(b: Builder, buffer: Buffer) -> None:
    """Clear `buffer`, a small tile at a time."""
    tile, nothing = fit_tile(buffer.shape, _ZEROED_AT_ONCE), b.constant(0, buffer.dtype)
    for_each_tile(b, buffer.shape, tile, Order.SEQUENTIAL, lambda window: b.store(buffer, window, nothing))


def zero_scratch(block: Block) -> Block:
    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.Allocate) or not op.zeroed:
            return None
        b.emit(ops.Allocate(op.buffer, zeroed=False))
        zero(b, op.buffer)
        return ()

    return rewrite(block, rule)
