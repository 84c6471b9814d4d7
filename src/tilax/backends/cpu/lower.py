"""Bufferisation: from tile ops to statements, after which every value is a scalar and each stored tile has a buffer.

    %e = exp (load @x)                        nest (i, j): @tile[i, j] = exp @x[i, j]
    %s = reduce 'add', %e, (1)        =>      nest (i, j): @tile2[i] = sum @tile[i, j]
    store @y, %e / %s                         nest (i, j): @y[i, j] = @tile[i, j] / @tile2[i]

Always sound, as `Scope` copies a tile before anything overwrites what it reads. Loops and branches pass destinations:
a carried tile has one buffer, its home, in which ops update it in place where they can.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilax.analysis.axes import space
from tilax.analysis.effects import effects
from tilax.backends.cpu.demand import Demand
from tilax.backends.cpu.expand import Flat
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.lower_dot import lower_dot
from tilax.backends.cpu.lower_records import load_records, store_records
from tilax.backends.cpu.lower_scans import lower_cumulative, lower_reduce
from tilax.backends.cpu.lower_transpose import lower_transpose, moved_axes
from tilax.backends.cpu.placement import Placement, is_expression
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Show, bounded, swapped_groups
from tilax.ir import Block, Buffer, Op, Value, ops, traverse
from tilax.ir.rewrite import expand
from tilax.tiling.spill_tiles import flattened, side_by_side


def lower(body: Block, isa: Isa) -> Block:
    scope = Scope(body, isa, Placement(body), Demand(body), {})
    return _allocate_swapped_together(_lower_block(scope, body, []))


def _allocate_swapped_together(body: Block) -> Block:
    """A buffer that is swapped into a loop's home outlasts the trip. The first to be allocated encloses the others."""
    groups = swapped_groups(body)
    allocated: set[Buffer] = set()

    def together(op: Op) -> list[Op] | None:
        if not isinstance(op, ops.Allocate) or op.buffer not in groups:
            return None
        fresh = [buffer for buffer in groups[op.buffer] if buffer not in allocated]
        allocated.update(fresh)
        return [replace(op, buffer=buffer) for buffer in fresh]

    return expand(body, together) if groups else body


def _scalars(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if not value.shape)


def _tiles(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.shape]


def _lower_block(scope: Scope, block: Block, homes: Sequence[Buffer]) -> Block:
    """Lower `block`, leaving the tiles that it yields in `homes`."""
    yields = _tiles(block.yields)
    scope.owned.update(homes)
    scope.hints = _hints(block, dict(zip(yields, homes, strict=True)))
    for op in block.ops:
        scope.begin(op)
        _lower_op(scope, op)
    for slot, (value, home) in enumerate(zip(yields, homes, strict=True)):
        if scope.sources[value] is not home:
            scope.live = dict.fromkeys(yields[slot + 1 :])
            scope.bring_home(value, home, settled=homes[:slot])
    return Block(_scalars(block.params), tuple(scope.ops), _scalars(block.yields))


def _hints(block: Block, hints: dict[Value, Buffer]) -> dict[Value, Buffer]:
    """Pass each wanted place back along the ops that can update a tile where it lies."""
    for op in reversed(block.ops):
        for result, donor in _donors(op):
            if result in hints and donor.shape == result.shape:
                hints.setdefault(donor, hints[result])
    return hints


def _donors(op: Op) -> list[tuple[Value, Value]]:
    """Each result that may take over the buffer of an operand, with that operand."""
    match op:
        case ops.Dot(acc=Value() as acc):
            return [(op.result, acc)]
        case ops.For() | ops.While():
            return list(zip(op.results, op.inits, strict=True))
        case ops.If():
            outer = set(traverse.free_values(op))
            pairs = (pair for block in traverse.blocks(op) for pair in zip(op.results, block.yields, strict=True))
            return [(result, value) for result, value in pairs if value in outer]
    return []


def _lower_op(scope: Scope, op: Op) -> None:
    if ops.synchronises(op):
        scope.release(scope.placement.changing)
    if isinstance(op, ops.Store | ops.Atomic):
        scope.release([op.buffer], traverse.operands(op) if isinstance(op, ops.Atomic) else ())
    if isinstance(op, ops.Reindex) and scope.placement.needs_stored_source(op):
        scope.materialize(op.source)
    match op:
        case ops.For() | ops.While():
            _lower_loop(scope, op)
        case ops.If():
            _lower_branch(scope, op)
        case ops.Allocate():
            scope.emit(replace(op, zeroed=False))
            if op.zeroed:
                scope.assign(op.buffer, scope.constant(0, op.buffer.dtype), op.buffer.shape)
        case ops.Store():
            if not store_records(scope, op):
                scope.write(op)
        case ops.Atomic() if op.window.shape:
            _lower_atomic(scope, op)
        case ops.Assert() if _tiles(traverse.operands(op)):
            nest = scope.expander(space(op))
            nest.emit(traverse.map_operands(op, nest.element))
            scope.emit(nest.finish())
        case ops.Print():
            scope.emit(Show(tuple(_shown(scope, part) for part in op.text)))
        case ops.Reduce() if not is_expression(op):
            lower_reduce(scope, op)
        case ops.Cumulative():
            lower_cumulative(scope, op)
        case ops.Dot():
            lower_dot(scope, op)
        case ops.Reshape():
            _lower_reshape(scope, op)
        case ops.Concatenate() if op.result in scope.placement.stored or not is_expression(op):
            buffer = scope.temporary(op.result.shape, op.result.dtype)
            for store in side_by_side(op, buffer):
                scope.write(store)
            scope.define(op.result, buffer)
        case ops.Reindex() if not op.result.shape:
            nest = scope.expander(())
            element = nest.view(op, ())
            scope.ops += [*nest.ops, ops.Elementwise(op.result, "convert", (element,), loc=op.loc)]
        case ops.Reindex() if op.result in scope.placement.read_by_lanes and load_records(scope, op):
            pass
        case ops.Reindex() if op.result in scope.placement.read_by_lanes and (axes := moved_axes(op)):
            lower_transpose(scope, op, *axes)
        case ops.Index() | ops.Elementwise() | ops.Reindex() | ops.Load() | ops.Concatenate() | ops.Reduce() if (
            op.result.shape
        ):
            if op.result in scope.placement.stored or not is_expression(op):
                scope.compute(op.result, op)
            else:
                scope.define(op.result, op)
        case _:
            scope.emit(op)


def _written(scope: Scope, op: Op) -> set[Buffer]:
    done = effects([op])
    return scope.placement.changing if done.synchronises else done.writes


def _lower_loop(scope: Scope, op: ops.For | ops.While) -> None:
    captured, inits, results = _tiles(traverse.free_values(op.body)), _tiles(op.inits), _tiles(op.results)
    scope.release(_written(scope, op), captured)
    homes: list[Buffer] = []
    for slot, (init, result) in enumerate(zip(inits, results, strict=True)):
        homes.append(scope.destination(result, [init], captured + inits[slot + 1 :], taken=homes))
        scope.assign(homes[-1], init, init.shape)
    body = _lower_block(scope.nested(op.body, dict(zip(_tiles(op.carried), homes, strict=True))), op.body, homes)
    scope.emit(replace(op, results=_scalars(op.results), inits=_scalars(op.inits), body=body))
    for result, home in zip(results, homes, strict=True):
        scope.define(result, home)


def _lower_branch(scope: Scope, op: ops.If) -> None:
    scope.release(_written(scope, op))
    results, donors = _tiles(op.results), _donors(op)
    homes: list[Buffer] = []
    for result in results:
        homes.append(scope.destination(result, [value for owner, value in donors if owner is result], taken=homes))
    then, otherwise = (_lower_block(scope.nested(block, {}), block, homes) for block in traverse.blocks(op))
    scope.emit(replace(op, results=_scalars(op.results), then=then, otherwise=otherwise))
    for result, home in zip(results, homes, strict=True):
        scope.define(result, home)


def _lower_atomic(scope: Scope, op: ops.Atomic) -> None:
    old = op.result and scope.temporary(op.result.shape, op.result.dtype)
    nest = scope.expander(op.window.shape)
    window = replace(nest.window(op.window), shape=nest.shape)
    element = op.result and Value(nest.shape, op.result.dtype)
    nest.emit(ops.Atomic(element, op.kind, op.buffer, window, nest.element(op.value), nest.optional(op.expected)))
    if op.result and old and element:
        nest.store(old, nest.target(nest.here), element)
        scope.define(op.result, old)
    scope.emit(bounded(nest.finish(), () if op.result else window.guards))


def _lower_reshape(scope: Scope, op: ops.Reshape) -> None:
    held = scope.sources.get(op.source)
    if op.result.shape and isinstance(held, Buffer) and held.shape == op.source.shape:
        scope.define(op.result, Flat(held))
        return
    flat = scope.allocate("flat", (op.source.size,), op.source.dtype, zeroed=False)
    scope.write(ops.Store(flat, flattened(op.source.shape), op.source))
    if op.result.shape:
        scope.define(op.result, Flat(flat))
    else:
        scope.emit(ops.Load(op.result, flat, flattened(())))


def _shown(scope: Scope, part: str | Value) -> str | Value | Buffer:
    if isinstance(part, str) or not part.shape:
        return part
    buffer = scope.allocate("shown", part.shape, part.dtype, zeroed=False)
    scope.assign(buffer, part, part.shape)
    return buffer
