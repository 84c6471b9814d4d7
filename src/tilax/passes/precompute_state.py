"""Inspector and executor: a declared loop's bookkeeping is worked out in order, so that its steps can run at once.

A hand-written pipeline keeps counts in semaphores, and `forward_copies` leaves it tables of positions. Whether one step
hands those to the next depends on the data, so no proof can make them private. They are cheap to compute, though:

    declared for i                  for i
      update(state)          =>       saved[i] = state
      work(state)                     update(state)
                                    declared for i
                                      own = saved[i]
                                      update(own)
                                      work(own)

State that only checks read, such as a semaphore, needs no copies. If all of it is such, the checks follow the work.

Sound when the state follows from itself and from memory that the loop does not write. Whichever loop runs first makes
the checks that accesses rely on. A loop that plainly hands state on is left alone: its declaration is a mistake.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tilax.analysis.dependence import is_partitioned
from tilax.analysis.effects import accesses, defined_in, effects, facts_of
from tilax.analysis.facts import Facts
from tilax.analysis.windows import covers
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, dtypes, lanes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, expand, rewrite
from tilax.passes.remove_dead_code import remove_dead_code

_LARGEST_TILE = 1024  # Elements, in the loop that runs in order.
_MOST_SAVED = 1 << 20  # Elements, over all steps.


def precompute_state(kernel: Kernel) -> Kernel:
    if not any(map(_is_declared, traverse.walk(kernel.body))):
        return kernel
    facts, scratch = facts_of(kernel.body), traverse.scratch(kernel.body)

    @functools.cache
    def split(op: Op) -> list[Op] | None:
        return _split(op, scratch, facts) if isinstance(op, ops.For) and _is_declared(op) else None

    def rule(b: Builder, op: Op) -> Replacement:
        if op not in unchanged or (loops := split(op)) is None:
            return None
        remark("done", "The integers that steps hand on are computed first, so that the steps can run at once.", op.loc)
        b.ops += loops
        return ()

    unchanged = set(traverse.walk(kernel.body))
    return rewrite(kernel, rule, enters=lambda op: split(op) is None)


def _is_declared(op: Op) -> bool:
    return isinstance(op, ops.For) and op.order is Order.DECLARED and not op.inits


def _split(loop: ops.For, scratch: set[Buffer], facts: Facts) -> list[Op] | None:
    done, groups, inner = effects([loop]), accesses([loop]), defined_in(loop)
    outer = done.writes - traverse.scratch(loop)
    state = [x for x, group in groups.items() if x in outer & scratch and not is_partitioned(loop, group, inner, facts)]
    if not state or done.synchronises or not all(_is_bookkeeping(x, groups[x]) for x in state):
        return None
    checks = _checks_of(state, loop)
    work = _slice(loop, outer - set(state), checks.__contains__)
    used = accesses(work.ops)
    kept = [x for x in state if x in used]

    def is_plainly_shared(around: ops.For) -> bool:
        return any(_hands_on(around, x, facts, is_count=x not in kept) for x in state)

    if is_plainly_shared(loop):
        return None
    nest = [loop]
    while kept:
        users = [op for op in nest[-1].body.ops if not accesses([op]).keys().isdisjoint(kept)]
        if len(users) > 1 or not isinstance(users[0], ops.For) or not _is_declared(users[0]):
            break
        if is_plainly_shared(users[0]):
            break
        nest.append(users[0])
    trips = tuple(max(facts.range(x.trips)[1], 1) for x in nest)
    if math.prod(trips) * sum(x.size for x in kept) > _MOST_SAVED:
        return None

    b = Builder(loop.loc)
    saved = {x: b.allocate(x.name, (*trips, *x.shape), x.dtype, zeroed=False) for x in kept}
    step = tuple(Affine.of(x.counter) - x.lower for x in nest)
    saving, restoring, own = Builder(loop.loc), Builder(loop.loc), {}
    for buffer, copies in saved.items():
        place = Window(buffer.shape, (*step, *lanes(buffer.shape)))
        saving.store(copies, place, saving.load(buffer))
        own[buffer] = restoring.allocate(buffer.name, buffer.shape, buffer.dtype, zeroed=False)
        restoring.store(own[buffer], None, restoring.load(copies, place))

    def is_left_to_executor(op: Op) -> bool:
        return isinstance(op, ops.Print) or (isinstance(op, ops.Assert) and not kept and op not in checks)

    # Asserts have no blocks, so they stay the same objects while the loops around them are rebuilt.
    [saves] = _starting_with(Block(ops=(loop,)), nest[-1], saving.ops, {}).ops
    inspector = _slice(saves, [*state, *saved.values()], is_left_to_executor)
    if effects(inspector.ops).writes & outer != set(state) or not all(map(_is_cheap, traverse.walk(inspector))):
        return None
    executor = _starting_with(work, nest[-1], restoring.ops, own)
    inspector = traverse.clone(rewrite(inspector, _in_order))
    return [*b.ops, *inspector.ops, *executor.ops] if kept else [*executor.ops, *inspector.ops]


def _is_bookkeeping(buffer: Buffer, group: Sequence[ops.Access]) -> bool:
    """Whether a buffer holds a few integers, which are written one at a time."""
    writes = (op for op in group if not isinstance(op, ops.Load))
    is_small = not dtypes.is_float(buffer.dtype) and buffer.size <= _LARGEST_TILE
    return is_small and all(isinstance(op, ops.Store) and math.prod(op.window.shape) == 1 for op in writes)


def _checks_of(state: Collection[Buffer], loop: ops.For) -> set[Op]:
    """The checks of numbers that are read from `state`. No access relies on them, as it does on a check of bounds."""
    derived: set[Value] = set()
    found: set[Op] = set()
    for op in traverse.walk(loop):
        if (isinstance(op, ops.Load) and op.buffer in state) or not derived.isdisjoint(traverse.operands(op)):
            derived.update(traverse.results(op))
            if isinstance(op, ops.Assert) and op.kind == "check":
                found.add(op)
    return found


def _slice(loop: Op, wanted: Collection[Buffer], is_dropped: Callable[[Op], bool]) -> Block:
    """What the `wanted` buffers need of a loop, and its checks and prints, apart from the ops that are dropped."""
    kept = expand(Block(ops=(loop,)), lambda op: () if is_dropped(op) else None)
    return remove_dead_code(Kernel("slice", (), tuple(wanted), kept)).body


def _starting_with(block: Block, loop: ops.For, prefix: Sequence[Op], moved: Mapping[Buffer, Buffer]) -> Block:
    """Put `prefix` at the start of the loop that has the counter of `loop`, and move accesses to other buffers."""

    def rule(_: Builder, op: Op) -> Op | None:
        if isinstance(op, ops.For) and op.counter is loop.counter:
            return replace(op, body=replace(op.body, ops=(*prefix, *op.body.ops)))
        return replace(op, buffer=moved[op.buffer]) if isinstance(op, ops.Access) and op.buffer in moved else None

    return rewrite(block, rule)


def _is_cheap(op: Op) -> bool:
    tiles = [value for value in traverse.results(op) if value.shape]
    return not isinstance(op, ops.Dot) and all(x.size <= _LARGEST_TILE and not dtypes.is_float(x.dtype) for x in tiles)


def _in_order(_: Builder, op: Op) -> Op | None:
    return replace(op, order=Order.SEQUENTIAL, grid_axis=None) if isinstance(op, ops.For) else None


def _hands_on(loop: ops.For, buffer: Buffer, facts: Facts, *, is_count: bool) -> bool:
    """Whether steps plainly pass `buffer` on. Nothing's soundness rests on the answer.

    The signs are a write that only the first step makes, or a read that every step makes of what it has not written,
    or has refreshed only under a condition. The second says nothing of a count, which is read in order to add to it.
    """
    is_written = is_count

    def search(block: Block, is_conditional: bool) -> bool:
        nonlocal is_written
        for op in block.ops:
            if isinstance(op, ops.Access) and op.buffer is buffer:
                if isinstance(op, ops.Store):
                    is_written |= not (is_conditional and covers(op.window, buffer))
                elif not is_conditional and not is_written:
                    return True
            known = facts.decide(op.condition) if isinstance(op, ops.If) else None
            for inner in traverse.blocks(op):
                if isinstance(op, ops.If) and known is (inner is not op.then):
                    if buffer in effects(inner.ops).writes:
                        return True
                elif search(inner, is_conditional or (isinstance(op, ops.If) and known is None)):
                    return True
        return False

    with facts.scope():
        facts.assume(Affine.of(loop.counter) - loop.lower - 1)
        return search(loop.body, False)
