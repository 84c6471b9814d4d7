"""TMA lowering: matrices are loaded and stored through the copy engine of Hopper and later GPUs.

    %0 = load @x[%i + l0, %j + l1] if %i + l0 < rows        =>      %0 = box_load descriptor(@x), (%i, %j)

The engine moves a box of a strided array, and clips it at the array's edges. That is an access's meaning when its
window is a rectangle and each of its guards is one of those edges, or is the same in every lane.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from tilax.analysis.effects import effects
from tilax.backends.cuda.barriers import needs_order
from tilax.backends.cuda.dialect import BoxLoad, BoxStore, Descriptor, padded
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, dtypes, lane, linearize, ops, traverse
from tilax.ir.rewrite import Replacement, rewrite

_ALIGNMENT = 16  # Bytes, for each row of the array and of a box.
_LONGEST_SIDE = 256
_MOST_DESCRIPTORS = 16  # Each takes about 200 bytes of a launch's 4 KB of parameters.


def use_descriptors(block: Block, operands: Collection[Buffer], ranges: Ranges) -> Block:
    """Only a launch that feeds the tensor cores gains: the engine works through shared memory, as they do.
    A tile that is only copied would make that detour for nothing.

    It is not ordered with ordinary accesses, so it takes only operands that the launch never writes, or only
    writes and never twice.
    """
    every = list(traverse.walk(block))
    if not any(isinstance(op, ops.Dot) for op in every):
        return block
    done = effects(block.ops)
    ordered = done.reads | {x for x in done.writes - done.reads if x in operands and needs_order(block, x, ranges)}
    definitions = traverse.definitions(block)
    computed_with = {value for op in every if not isinstance(op, ops.Store) for value in traverse.operands(op)}
    copied = {op.result for op in every if isinstance(op, ops.Load)} - computed_with
    made: set[Descriptor] = set()

    def rule(b: Builder, op: Op) -> Replacement:
        if not isinstance(op, ops.Load | ops.Store) or op.buffer not in operands:
            return None
        if op.buffer in (done.writes if isinstance(op, ops.Load) else ordered):
            return None
        if (op.result if isinstance(op, ops.Load) else op.value) in copied:
            return None
        if isinstance(op, ops.Load) and (op.volatile or not _is_zero(op.other, definitions)):
            return None
        if (found := _match(op, ranges, definitions)) is None or len(made | {found[0]}) > _MOST_DESCRIPTORS:
            return None
        descriptor, start, axes = found
        made.add(descriptor)
        start = _coordinates(b, op.window, descriptor, start, ranges)
        shape = op.window.shape
        matrix = tuple(shape[axis] for axis in axes)
        if isinstance(op, ops.Load):
            box = Value(matrix, op.buffer.dtype)
            b.emit(BoxLoad(box, descriptor, start))
            return b.broadcast(box, shape, axes)
        value = b.broadcast(op.value, shape)
        if (shape, axes) != (matrix, (0, 1)):
            index = tuple(lane(axes.index(axis)) if axis in axes else Affine() for axis in range(len(shape)))
            value = b.reindex(value, Window(matrix, index))
        return BoxStore(descriptor, start, value)

    return rewrite(block, rule)


def is_aligned_box(load: ops.Load, ranges: Ranges, definitions: Mapping[Value, Op]) -> bool:
    """Whether it reads an aligned rectangle, which the engine or wide asynchronous copies can fetch."""
    return _is_zero(load.other, definitions) and _match(load, ranges, definitions) is not None


def rebase_descriptors(block: Block, offsets: Mapping[Buffer, int]) -> Block:
    """A tensor map starts where one of the call's buffers does. So the view of a buffer in the workspace becomes a
    taller stack of the same matrices, whose first ones are never read. An offset is a whole number of matrices.
    """

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, BoxLoad) or not offsets.get(op.descriptor.buffer):
            return None
        view = op.descriptor
        matrix = view.shape[-2:]
        skipped = offsets[view.buffer] // (math.prod(matrix) * view.buffer.dtype.itemsize)
        taller = Descriptor(view.buffer, (skipped + math.prod(view.shape[:-2]), *matrix), (1, *view.box[-2:]))
        layer = op.start[0] if len(op.start) > 2 else Affine()
        return replace(op, descriptor=taller, start=(layer + skipped, *op.start[-2:]))

    return rewrite(block, rule) if offsets else block


def _coordinates(
    b: Builder, window: Window, descriptor: Descriptor, start: tuple[Affine, ...], ranges: Ranges
) -> tuple[Affine, ...]:
    """`start` in 32 bits. A box that is far outside, or inactive as a whole, is put just past the edge."""
    uniform = Window((), (), tuple(guard for guard in window.guards if guard.is_scalar), window.mask)
    active = None if uniform.is_total else b.active(uniform)
    coordinates = []
    for position, size, side in zip(start, descriptor.shape, descriptor.box, strict=True):
        if window.guards and not fits(ranges.range(position), dtypes.INT32):
            position = Affine.of(b.apply("min", b.apply("max", b.index(position), -side), size))
        if active is not None:
            position = Affine.of(b.select(active, b.index(position, (), dtypes.INT32), b.constant(size, dtypes.INT32)))
        coordinates.append(position)
    return tuple(coordinates)


def _is_zero(value: Value | None, definitions: Mapping[Value, Op]) -> bool:
    op = definitions.get(value) if value else None
    return value is None or (isinstance(op, ops.Constant) and op.value == 0 and math.copysign(1, op.value) > 0)


def _match(
    op: ops.Load | ops.Store, ranges: Ranges, definitions: Mapping[Value, Op]
) -> tuple[Descriptor, tuple[Affine, ...], tuple[int, ...]] | None:
    """The view and the start of the box, and the window's axes that walk its rows and columns."""
    buffer, window = op.buffer, op.window
    walked = [axis for axis, index in enumerate(window.index) if not index.is_scalar]
    if len(walked) != 2 or walked[1] != len(buffer.shape) - 1 or sum(n > 1 for n in window.shape) != 2:
        return None
    if buffer.dtype == dtypes.BOOL or dtypes.bits(buffer.dtype) < 8 or (window.mask and window.mask.shape):
        return None

    # The view keeps the axis of the rows, and merges all those before it and all those after it.
    groups = [slice(0, walked[0]), slice(walked[0], walked[0] + 1), slice(walked[0] + 1, None)]
    groups = groups if math.prod(buffer.shape[groups[0]]) > 1 else groups[1:]
    shape = tuple(math.prod(buffer.shape[group]) for group in groups)
    index = [linearize(window.index[group], buffer.shape[group]) for group in groups]
    start = tuple(expression.without_lanes() for expression in index)
    if any(list(expression.lanes.values()) != [1] for expression in index[-2:]):
        return None
    axes = tuple(next(iter(expression.lanes)) for expression in index[-2:])
    rows, columns = padded(tuple(window.shape[axis] for axis in axes))
    if axes[0] == axes[1] or rows < 8 or max(rows, columns) > _LONGEST_SIDE or max(shape) >= 2**31:
        return None

    edges = {n - 1 - expression for n, expression in zip(shape, index, strict=True)}
    if isinstance(op, ops.Load):
        edges.update(index)
    if not all(guard.is_scalar or guard in edges for guard in window.guards):
        return None
    if not all(position.is_scalar and fits(ranges.range(position), dtypes.INT64) for position in start):
        return None
    if any(n * buffer.dtype.itemsize % _ALIGNMENT for n in (shape[-1], columns, _divisor(start[-1], definitions))):
        return None
    return Descriptor(buffer, shape, (*[1] * (len(shape) - 2), rows, columns)), start, axes


def _divisor(expression: Affine, definitions: Mapping[Value, Op], depth: int = 4) -> int:
    """A number that divides every value of a scalar expression."""

    def of(value: Value) -> int:
        match definitions.get(value) if depth else None:
            case ops.Constant(value=constant):
                return int(constant)
            case ops.Index(expression=inner):
                return _divisor(inner, definitions, depth - 1)
            case ops.Elementwise(function="mul", operands=factors):
                return math.prod(_divisor(Affine.of(x), definitions, depth - 1) for x in factors)
        return 1

    return math.gcd(expression.constant, *(expression.coefficient(x) * of(x) for x in expression.values))
