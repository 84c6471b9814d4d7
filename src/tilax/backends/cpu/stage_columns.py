"""Staging with a transpose: a loop that reads or writes a column in each step works on rows of scratch instead.

    for %t in 0 .. 512                      for %c in 0 .. 8
      %x: [64] = load @x[l0, %t]              store @columns, transpose (load @x[l0, l1 + 64*%c])
      ...                           =>        for %t in 0 .. 64
                                                %x: [64] = load @columns[%t, l0]
                                                ...

Sound for an access that every step makes, whose window depends on the step through the counter alone, in a loop that
does not synchronise. A buffer that the loop writes must have one store, in which no two lanes or steps meet, and before
it only loads of the same elements. An early load cannot rely on the loop's checks, so guards then keep it in range.
"""

import math
from dataclasses import replace
from typing import TypeAlias

from tilax.analysis.effects import accesses, defined_in, effects, holds_parallel_loop, impure_ops
from tilax.analysis.windows import injective, range_guards, window_values
from tilax.backends.cpu.carry_stores import carry_stores
from tilax.backends.cpu.vector_costs import stride, vector_axis
from tilax.ir import Affine, Block, Buffer, Builder, Op, Value, Window, dtypes, lane, lanes, linearize, ops, traverse
from tilax.ir.builder import like
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, Root, rewrite

_Column: TypeAlias = ops.Load | ops.Store | ops.Reindex

_SHORTEST = 8  # Of a column and of a loop. Transposes work on squares of this side.
_STAGED_LANES = 4096
_STEPS = 16  # A chunk is a multiple of this, so that it takes whole lines of the cache.


def stage_columns(root: Root) -> Root:
    def rule(b: Builder, loop: Op) -> Replacement:
        if not isinstance(loop, ops.For) or not _is_long(loop):
            return None
        counter = loop.counter
        carrying = carry_stores(b, loop, lambda store: _is_column(store, counter))
        if not (columns := _columns(carrying)):
            return None if carrying is loop else carrying
        remark("done", "The columns that this loop walks are transposed, many steps at a time.", loop.loc)
        return _in_chunks(b, carrying, columns)

    return rewrite(root, rule)


def _source(op: _Column) -> Value | Buffer:
    return op.source if isinstance(op, ops.Reindex) else op.buffer


def _direction(op: _Column, counter: Value) -> int:
    return linearize(op.window.index, _source(op).shape).coefficient(counter)


def _is_column(op: _Column, counter: Value) -> bool:
    axis, source = vector_axis(op.window.shape), _source(op)
    if axis is None or op.window.shape[axis] < _SHORTEST or dtypes.bits(source.dtype) not in (8, 16, 32):
        return False
    return abs(_direction(op, counter)) == 1 and abs(stride(op.window, axis, source.shape) or 0) >= _SHORTEST


def _is_long(loop: ops.For) -> bool:
    """Bounds of 64 bits could make a guard overflow."""
    if loop.trips.is_constant and loop.trips.constant < _SHORTEST:
        return False
    return all(dtypes.bits(value.dtype) <= 32 for value in traverse.deciding(loop)) and not holds_parallel_loop(loop)


def _columns(loop: ops.For) -> list[_Column]:
    found = [op for op in loop.body.ops if isinstance(op, _Column) and _is_column(op, loop.counter)]
    if not found or (done := effects([loop])).synchronises:
        return []
    inner, touched = defined_in(loop) - {loop.counter}, accesses([loop])
    inner_scratch = traverse.scratch(loop)

    def is_alone(group: list[ops.Access]) -> bool:
        """Whether each step writes elements of its own, which at most it has read before."""
        *reads, store = group
        if not isinstance(store, ops.Store) or store not in found:
            return False
        steps = loop.trips.constant if loop.trips.is_constant else _STEPS
        are_own = all(isinstance(op, ops.Load) and op.window.index == store.window.index for op in reads)
        are_own &= all(op.window.shape == store.window.shape for op in reads)
        return are_own and injective(_for_steps(Builder(), store, loop.counter, Affine(), steps))

    def can_move(op: _Column) -> bool:
        if _source(op) in inner_scratch or not inner.isdisjoint(window_values(op.window)):
            return False
        fill = None if isinstance(op, ops.Store) else op.other
        if fill is not None and (fill.shape or fill in inner or fill is loop.counter):
            return False
        if isinstance(op, ops.Reindex):
            return op.source not in inner
        if isinstance(op, ops.Store) and any(isinstance(other, ops.Atomic) for other in impure_ops([loop])):
            return False  # It may tell another program that the column is there.
        return op.buffer not in done.writes or is_alone(touched[op.buffer])

    return list(filter(can_move, found))


def _for_steps(b: Builder, op: _Column, counter: Value, first: Affine, steps: int) -> Window:
    """The window of `steps` steps from `first` on, along a new last axis that ascends in memory."""
    step = _step_at(op, counter, lane(len(op.window.shape)), steps)

    def lifted(value: Value) -> Value:
        return b.reshape(value, (*value.shape, 1)) if value.shape else value

    def moved(expression: Affine) -> Affine:
        return expression.substitute(
            lambda x: first + step if x is counter else lifted(x) if isinstance(x, Value) else x
        )

    window = op.window.map_expressions(moved)
    return Window((*window.shape, steps), window.index, window.guards, window.mask and lifted(window.mask))


def _step_at(op: _Column, counter: Value, position: Affine, steps: int) -> Affine:
    """Which step of a chunk is at a position of the scratch, and also the other way round."""
    return position if _direction(op, counter) > 0 else steps - 1 - position


def _chunk_steps(loop: ops.For, columns: list[_Column]) -> int:
    steps = max(1, _STAGED_LANES // sum(math.prod(op.window.shape) for op in columns) // _STEPS) * _STEPS
    if not loop.trips.is_constant:
        return _STEPS
    trips = loop.trips.constant
    return trips if trips < 2 * steps else next((n for n in range(steps, 0, -_STEPS) if trips % n == 0), steps)


def _in_memory(b: Builder, source: Value | Buffer) -> Buffer:
    """A slice of a tile would fold into the transpose that follows it, and the two would make a gather."""
    if isinstance(source, Buffer):
        return source
    b.store(buffer := b.allocate("tile", source.shape, source.dtype, zeroed=False), None, source)
    return buffer


def _in_chunks(b: Builder, loop: ops.For, columns: list[_Column]) -> tuple[Value, ...]:
    steps, has_checks = _chunk_steps(loop, columns), effects([loop]).asserts
    is_ragged = not loop.trips.is_constant or loop.trips.constant % steps != 0
    buffers = {op: _in_memory(b, _source(op)) for op in columns}

    def chunk(number: Value, *carried: Value) -> tuple[Value, ...]:
        first, step_number = loop.lower + Affine.of(number) * steps, Value((), dtypes.INDEX)

        def window(op: _Column) -> Window:
            whole = _for_steps(b, op, loop.counter, first, steps)
            step = _step_at(op, loop.counter, lane(len(op.window.shape)), steps)
            guards = [*whole.guards, *[loop.upper - 1 - first - step] * is_ragged]
            guards += range_guards(whole, _source(op).shape) if has_checks else []
            return replace(whole, guards=tuple(guards))

        def on_scratch(op: Op) -> Op:
            if not isinstance(op, _Column) or op not in staged:
                return op
            position = _step_at(op, loop.counter, Affine.of(step_number), steps)
            row = Window(op.window.shape, (position, *lanes(op.window.shape)))
            if isinstance(op, ops.Store):
                return replace(op, buffer=staged[op], window=row)
            return ops.Load(op.result, staged[op], row, loc=op.loc)

        staged = {
            op: b.allocate("columns", (steps, *op.window.shape), _source(op).dtype, zeroed=False) for op in columns
        }
        for op in columns:
            if not isinstance(op, ops.Store):
                rank = len(op.window.shape)
                with b.at(op.loc):
                    block = b.load(buffers[op], window(op), op.other)
                    b.store(staged[op], None, b.transpose(block, [rank, *range(rank)]))
        count = b.apply("min", b.index(loop.upper - first), steps) if is_ragged else steps
        counting = ops.Index(loop.counter, first + step_number)
        body = Block((step_number, *loop.carried), (counting, *map(on_scratch, loop.body.ops)), loop.body.yields)
        results = like(carried)
        b.emit(replace(loop, results=results, lower=Affine(), upper=Affine.of(count), inits=carried, body=body))
        for op in columns:
            if isinstance(op, ops.Store):
                with b.at(op.loc):
                    block = b.transpose(b.load(staged[op]), [*range(1, len(staged[op].shape)), 0])
                    b.store(op.buffer, window(op), block)
        return results

    if loop.trips.is_constant:
        return b.loop(0, -(-loop.trips.constant // steps), chunk, loop.inits)
    return b.loop(0, b.apply("div", b.index(loop.trips + steps - 1), steps), chunk, loop.inits)
