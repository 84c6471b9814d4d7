"""Reduction privatisation: groups of programs accumulate in tables of their own, without atomics.

    parallel for %i in 0 .. 1024             parallel for %g in 0 .. 16
      atomic 'add' @table[...], %x     =>      @own = 0;  for 64 of the %i: @own[...] += %x;  @partials[%g] = @own
                                             @table += the sum of @partials, in order

Sound for a buffer that a parallel nest only updates, with one commutative kind of atomic whose results are unused,
if its programs do not otherwise talk to each other. Sums are reordered, as atomics allow. A parallel loop within a
program was parallel only thanks to the atomics, so it then runs in order.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import cast

from tilax.analysis.axes import space
from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects, facts_of, is_parallel
from tilax.analysis.windows import injective
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.functions import Combiner
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, rewrite
from tilax.tiling.dimensions import run_counts, total_work, trip_count
from tilax.tiling.handover import slot
from tilax.tiling.nests import map_nests, nested, rectangular, unravel
from tilax.tiling.partials import MOST_PARTIAL_BYTES, combine_parts, even_share, neutral, power_of_two_within

_COMMUTATIVE = {"add", "max", "min", "and", "or", "xor"}
_MOST_GROUPS = 128
_ATOMIC_WORK = 64  # What a lane of an atomic on shared memory takes, in lanes of elementwise ops.
_UPDATES_PER_ELEMENT = 4  # A table repays clearing and merging once each element has this many, on average.


def privatise_atomics(kernel: Kernel, threads: int, *, least_updates: int = _UPDATES_PER_ELEMENT) -> Kernel:
    """Where tables would be too large, a nest runs in order if `threads` cannot make up for the cost of atomics."""
    zeros = {op.result for op in traverse.walk(kernel.body) if isinstance(op, ops.Constant) and op.value == 0}

    def privatise(nest: list[ops.For]) -> list[Op] | None:
        body = Block(ops=nest[-1].body.ops)
        if not (tables := _tables(body)) or effects(body.ops).synchronises:
            return None
        if _never_meet(kernel, nest, tables):
            return [nested(nest, without_atomics(body, {table: table for table in tables}, zeros).ops)]
        count = math.prod(map(trip_count, nest))
        atomics = ((op, runs) for op, runs in run_counts(body) if isinstance(op, ops.Atomic) and op.buffer in tables)
        updates = sum(runs * math.prod(space(op)) for op, runs in atomics)
        repaid = count * updates / max(1, least_updates * sum(table.size for table in tables))
        fitting = MOST_PARTIAL_BYTES / sum(table.size * table.dtype.itemsize for table in tables)
        groups = min(count, power_of_two_within(min(repaid, fitting, _MOST_GROUPS)))
        if not any(dtypes.is_float(table.dtype) for table in tables):
            groups = min(groups, 4 * threads)  # Integers give the same totals in any grouping.
        work = total_work(body.ops)
        shared_time = (work + _ATOMIC_WORK * updates) / max(1, min(threads, count))
        if groups > 1:
            remark("done", f"Atomics become plain updates of {groups} private tables, merged in order.", nest[0].loc)
            return _in_groups(nest, tables, groups, zeros)
        if work > shared_time:
            return None
        remark("done", "The programs run in order, which is faster than their atomics would be.", nest[0].loc)
        in_order = [replace(loop, order=Order.SEQUENTIAL) for loop in nest]
        return [nested(in_order, without_atomics(body, {table: table for table in tables}, zeros).ops)]

    return map_nests(kernel, privatise)


def _tables(body: Block) -> dict[Buffer, Combiner]:
    private = traverse.scratch(body)
    tables = {}
    for buffer, group in accesses(body.ops).items():
        kind, *others = {op.kind if isinstance(op, ops.Atomic) else None for op in group}
        has_identity = dtypes.bits(buffer.dtype) >= 16 or not dtypes.is_float(buffer.dtype)
        if kind in _COMMUTATIVE and not others and buffer not in private and buffer.size and has_identity:
            tables[buffer] = cast(Combiner, kind)
    return tables


def _never_meet(kernel: Kernel, nest: list[ops.For], tables: Mapping[Buffer, Combiner]) -> bool:
    """Whether each element of the tables is updated by one program, a lane at a time."""
    groups = [group for buffer, group in accesses(nest[:1]).items() if buffer in tables]
    if not all(injective(op.window) for group in groups for op in group):
        return False
    facts = facts_of(kernel.body)
    return all(is_partitioned(loop, group, defined_in(loop), facts) for loop in nest for group in groups)


def _in_groups(nest: list[ops.For], tables: Mapping[Buffer, Combiner], groups: int, zeros: set[Value]) -> list[Op]:
    nest = rectangular(nest)
    b = Builder(nest[0].loc)
    partials = {table: b.allocate("partials", (groups, *table.shape), table.dtype, zeroed=False) for table in tables}
    trips = [b.apply("max", b.index(loop.trips), 0) for loop in nest]
    count = trips[0]
    for factor in trips[1:]:
        count = b.apply("mul", count, factor)

    def group(number: Value) -> None:
        own = {table: b.allocate(table.name, table.shape, table.dtype, zeroed=False) for table in tables}

        def program(point: Value) -> None:
            for loop, offset in zip(nest, unravel(b, point, trips), strict=True):
                b.emit(ops.Index(loop.counter, loop.lower + offset))
            b.ops += without_atomics(nest[-1].body, own, zeros).ops

        for table, kind in tables.items():
            b.store(own[table], None, neutral(b, kind, table.shape, table.dtype))
        b.loop(*even_share(b, Affine.of(count), groups, number), program)
        for table in tables:
            b.store(partials[table], slot([Affine.of(number)], table.shape), b.load(own[table]))

    def merge(_: Value) -> None:
        for table, kind in tables.items():
            b.store(table, None, combine_parts(b, kind, b.load(table), partials[table]))

    b.loop(0, groups, group, order=Order.PARALLEL)
    b.loop(0, 1, merge, order=Order.PARALLEL)  # One program, which is cut into tasks like any other.
    return b.ops


def without_atomics(block: Block, own: Mapping[Buffer, Buffer], zeros: Collection[Value] = ()) -> Block:
    """Send the atomics to memory that no other program touches. Where lanes may meet, they stay atomics."""

    def rule(b: Builder, op: Op) -> Replacement:
        if isinstance(op, ops.For) and is_parallel(op) and op.counter in updating:
            b.emit(replace(op, order=Order.SEQUENTIAL))
        elif not (isinstance(op, ops.Atomic) and op.buffer in own):
            return None
        elif op.kind in ("add", "or", "xor") and op.value in zeros and not dtypes.is_float(op.buffer.dtype):
            pass
        elif injective(op.window):
            b.store(own[op.buffer], op.window, b.apply(op.kind, b.load(own[op.buffer], op.window), op.value))
        else:
            b.emit(replace(op, buffer=own[op.buffer]))
        return ()

    loops = (op for op in traverse.walk(block) if isinstance(op, ops.For) and is_parallel(op))
    updating = {loop.counter for loop in loops if not effects([loop]).writes.isdisjoint(own)}
    return rewrite(block, rule)
