"""Unroll and jam: a short loop over the fields of records, around a vector loop over the records, moves inside it.

    nest (c < 3, j): @y[j, c] = @x[j, 2 - c]      =>      nest (j): @y[j, 0] = @x[j, 2]; @y[j, 1] = @x[j, 1]; ...

The fields then share their loads, and their stores make whole vectors. This exchanges the two loops, which is sound if
the nest accesses each buffer that it writes as one region, in which only points of the same record meet.
"""

from dataclasses import replace

from tilax.analysis.windows import clashing_axes
from tilax.backends.cpu.access_patterns import is_short
from tilax.backends.cpu.statements import LoopNest, Region, accesses
from tilax.ir import Affine, Atom, Indexable, Lane, Op, Shape, Value, Window, ops, traverse

_MOST_OPS = 160  # After unrolling.


def unroll_fields(nest: Op) -> LoopNest | None:
    if not isinstance(nest, LoopNest) or len(nest.shape) < 2 or nest.scalar:
        return None
    axis, fields = len(nest.shape) - 2, nest.shape[-2]
    if fields * len(nest.ops) > _MOST_OPS or any(axis in guard.lanes for guard in nest.guards):
        return None
    touched = list(accesses(nest))

    def is_records(region: Region) -> bool:
        strides = abs(region.stride(axis)), abs(region.stride(axis + 1))
        return strides == (1, fields) and is_short(fields, region.buffer.dtype.itemsize)

    is_plain = all(isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Load | ops.Store) for op in nest.ops)
    if not is_plain or not any(is_records(region) for region, _ in touched):
        return None
    for written in {region for region, writes in touched if writes}:
        if any(region.buffer is written.buffer and region != written for region, _ in touched):
            return None
        if not written.start.is_scalar or set(clashing_axes(Window(nest.shape, written.index))) - {axis}:
            return None
    body = [op for field in range(fields) for op in _at_field(nest, axis, field)]
    guards = tuple(_fixed(guard, axis, 0) for guard in nest.guards)
    return replace(nest, shape=_without(nest.shape, axis), guards=guards, ops=tuple(body))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _fixed(expression: Affine, axis: int, field: int) -> Affine:
    moved: dict[Atom, Indexable] = {Lane(axis): field, Lane(axis + 1): Lane(axis)}
    return expression.substitute(lambda atom: moved.get(atom, atom))


def _at_field(nest: LoopNest, axis: int, field: int) -> list[Op]:
    """A copy of the nest's ops for one position along `axis`."""
    renamed: dict[Value, Value] = {}
    copies = []
    for original in nest.ops:
        op = traverse.rename(original, renamed)
        if isinstance(op, ops.Index):
            op = replace(op, expression=_fixed(op.expression, axis, field))
        elif isinstance(op, ops.Load | ops.Store):
            window = op.window.map_expressions(lambda expression: _fixed(expression, axis, field))
            op = replace(op, window=replace(window, shape=_without(window.shape, axis)))
        for result in traverse.results(op):
            renamed[result] = Value(_without(result.shape, axis), result.dtype)
            op = traverse.with_results(op, (renamed[result],))
        copies.append(op)
    return copies
