"""Unroll and jam: a vector loop runs over records, and its body has a copy of the nest's ops for each field.

    nest (c < 3, j): @y[j, c] = @x[j, 2 - c]      =>      nest (j): @y[j, 0] = @x[j, 2]; @y[j, 1] = @x[j, 1]; ...
    nest (j < 64): @y[j] = @x[j / 2]              =>      nest (j < 32): @y[2*j] = @x[j]; @y[2*j + 1] = @x[j]

The fields are a short loop around the vector loop, or the remainders of a small divisor of its index. They then share
their loads, and their stores make whole vectors. This reorders the points, which is sound if the nest accesses each
buffer that it writes as one region, in which only fields of the same record may meet.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from tilax.analysis.facts import Facts
from tilax.analysis.windows import clashing_axes
from tilax.backends.cpu.access_patterns import is_short
from tilax.backends.cpu.statements import LoopNest, Region, accesses, map_expressions
from tilax.ir import Affine, Atom, Builder, Indexable, Lane, Op, Shape, Value, Window, dtypes, lane, ops, traverse

_MOST_OPS = 160  # After unrolling.
_FEWEST_RECORDS = 16  # What splitting a row must leave: a vector of any width.
_DIVISIONS = ("div", "shr", "sar")


def unroll_fields(nest: Op, facts: Callable[[], Facts]) -> LoopNest | None:
    """`facts` gives what holds of the scalars around the nest."""
    if not isinstance(nest, LoopNest) or not nest.shape or nest.scalar:
        return None
    if not all(isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Load | ops.Store) for op in nest.ops):
        return None
    return _unroll_loop(nest) or _unroll_remainders(nest, facts)


def _unroll_loop(nest: LoopNest) -> LoopNest | None:
    if len(nest.shape) < 2:
        return None
    axis, fields = len(nest.shape) - 2, nest.shape[-2]
    if fields * len(nest.ops) > _MOST_OPS or any(axis in guard.lanes for guard in nest.guards):
        return None

    def is_records(region: Region) -> bool:
        field, record = abs(region.stride(axis)), abs(region.stride(axis + 1))
        return 0 < field * fields <= record and is_short(record, region.buffer.dtype.itemsize)

    def squeezed(shape: Shape) -> Shape:
        return shape[:axis] + shape[axis + 1 :]

    if not any(is_records(region) for region, _ in accesses(nest)) or not _may_reorder(nest, meeting={axis}):
        return None
    places: list[dict[Atom, Indexable]] = [{Lane(axis): n, Lane(axis + 1): Lane(axis)} for n in range(fields)]
    body = [op for place in places for op in _copy(nest, place, squeezed)]
    guards = tuple(_moved(guard, places[0]) for guard in nest.guards)
    return replace(nest, shape=squeezed(nest.shape), guards=guards, ops=tuple(body))


def _unroll_remainders(nest: LoopNest, get_facts: Callable[[], Facts]) -> LoopNest | None:
    axis = len(nest.shape) - 1
    counters = {op.result for op in nest.ops if isinstance(op, ops.Index) and op.expression.lanes.get(axis) == 1}
    divisions = (op for op in nest.ops if isinstance(op, ops.Elementwise) and op.function in _DIVISIONS)
    candidates = [op for op in divisions if op.operands[0] in counters]
    if not candidates or not _gathers(nest) or not _may_reorder(nest, meeting=()):
        return None
    facts = get_facts()
    with facts.scope():
        for op in nest.ops:
            facts.learn(op)
        divisors = sorted({facts.divisor(op) or 0 for op in candidates})
        for fields in (n for n in divisors if n > 1 and _can_split(nest, n)):
            if _gathers(split := _split(nest, fields, facts)) < _gathers(nest):
                return split
    return None


def _can_split(nest: LoopNest, fields: int) -> bool:
    axis, (records, rest) = len(nest.shape) - 1, divmod(nest.shape[-1], fields)
    if rest or records < _FEWEST_RECORDS or fields * len(nest.ops) > _MOST_OPS:
        return False
    # Each access takes on the guards along the row, and must not come to depend on another loop by that.
    if any(axis in guard.lanes and len(guard.lanes) > 1 for guard in nest.guards):
        return False
    strides = [(region.stride(axis) * fields, region.buffer.dtype) for region, _ in accesses(nest)]
    return all(is_short(stride, dtype.itemsize) and dtypes.bits(dtype) >= 8 for stride, dtype in strides if stride)


def _split(nest: LoopNest, fields: int, facts: Facts) -> LoopNest:
    """The loop runs wherever some field is within the nest's guards, and each access has those of its own field."""
    axis = len(nest.shape) - 1
    places: list[dict[Atom, Indexable]] = [{Lane(axis): lane(axis) * fields + n} for n in range(fields)]

    def shortened(shape: Shape) -> Shape:
        return (*shape[:-1], max(1, shape[-1] // fields)) if shape else ()

    shape, body = shortened(nest.shape), []
    for place in places:
        own = tuple(_moved(guard, place) for guard in nest.guards if axis in guard.lanes)
        for op in _copy(nest, place, shortened):
            body.append(_made_linear(op, facts, own))
            facts.learn(body[-1])
    guards = tuple(_moved(guard, places[-1 if guard.lanes.get(axis, 0) > 0 else 0]) for guard in nest.guards)
    return replace(nest, shape=shape, guards=guards, ops=tuple(body))


def _made_linear(op: Op, facts: Facts, guards: tuple[Affine, ...]) -> Op:
    if isinstance(op, ops.Elementwise) and op.result.shape and op.result.dtype in dtypes.INDEX_TYPES:
        form = facts.exact(op)
        if form is not None and max(map(abs, facts.range(form, op.result.shape))) < 2**62:
            return ops.Index(op.result, form, loc=op.loc)
    if isinstance(op, ops.Load | ops.Store) and op.window.shape and op.window.shape[-1] > 1:
        index = tuple(x.substitute(lambda atom: _form(atom, facts)) for x in op.window.index)
        return replace(op, window=replace(op.window, index=index, guards=op.window.guards + guards))
    return op


def _form(atom: Atom, facts: Facts) -> Indexable:
    return facts.form(atom) if isinstance(atom, Value) and atom.shape else atom


def _gathers(nest: LoopNest) -> int:
    """How many elements of a row are accessed with a vector in their index."""
    regions = (region for region, _ in accesses(nest))
    return nest.shape[-1] * sum(any(x.shape and x.shape[-1] > 1 for x in r.offset.values) for r in regions)


def _may_reorder(nest: LoopNest, meeting: Collection[int]) -> bool:
    """Whether only points that differ along the axes in `meeting` can touch an element that the nest writes."""
    touched = list(accesses(nest))
    for written in {region for region, writes in touched if writes}:
        if any(region.buffer is written.buffer and region != written for region, _ in touched):
            return False
        if not written.start.is_scalar or set(clashing_axes(Window(nest.shape, written.index))).difference(meeting):
            return False
    return True


def _moved(expression: Affine, place: Mapping[Atom, Indexable]) -> Affine:
    return expression.substitute(lambda atom: place.get(atom, atom))


def _copy(nest: LoopNest, place: Mapping[Atom, Indexable], reshaped: Callable[[Shape], Shape]) -> list[Op]:
    """The nest's ops for one field, with its lanes replaced as `place` says."""
    renamed: dict[Value, Value] = {}
    copies = []
    for original in nest.ops:
        op = map_expressions(traverse.rename(original, renamed), lambda expression: _moved(expression, place))
        if isinstance(op, ops.Load | ops.Store):
            op = replace(op, window=replace(op.window, shape=reshaped(op.window.shape)))
        for result in traverse.results(op):
            renamed[result] = Value(reshaped(result.shape), result.dtype)
            op = traverse.with_results(op, (renamed[result],))
        copies += _with_guards_decided(op) if isinstance(op, ops.Load | ops.Store) else [op]
    return copies


def _with_guards_decided(op: ops.Load | ops.Store) -> list[Op]:
    """A guard on the field alone, as in a concatenation, is a constant in each copy."""
    if all(guard.constant >= 0 for guard in op.window.guards if guard.is_constant):
        guards = tuple(guard for guard in op.window.guards if not guard.is_constant)
        return [replace(op, window=replace(op.window, guards=guards))]
    if isinstance(op, ops.Store):
        return []
    builder = Builder()
    fill = op.other or builder.constant(0, op.result.dtype)
    return [*builder.ops, ops.Elementwise(op.result, "convert", (fill,))]
