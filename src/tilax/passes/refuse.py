"""Refusing, before launch, a kernel that is too long or is certain to index out of range."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilax.analysis.axes import space
from tilax.analysis.facts import Facts
from tilax.analysis.points import Points
from tilax.errors import BoundsError, LimitError
from tilax.ir import Block, Kernel, Op, Value, numerics, ops, traverse
from tilax.ir.ops import MOST_OPS
from tilax.ir.rewrite import expand


def refuse_long_kernel(kernel: Kernel) -> None:
    """Raise `LimitError`, at the line that made the most ops, if compiling would take many minutes."""
    if (total := traverse.count_ops(kernel.body)) > MOST_OPS:
        [(loc, count)] = Counter(op.loc for op in traverse.walk(kernel.body)).most_common(1)
        raise LimitError(
            f"Kernel {kernel.name!r} has {total:,} operations, and the limit is {MOST_OPS:,}.",
            loc or kernel.loc,
            cause=f"This line makes {count:,} of them. A Python loop repeats its body once for each step.",
            fix="Write long loops with pl.loop or lax.fori_loop, and do not unroll them.",
        )


def refuse_bad_accesses(kernel: Kernel) -> None:
    """Raise `BoundsError` if a bounds check fails whatever the operands hold. The cost is bounded on any grid."""
    body = _without_memory(kernel.body, set())
    facts = Facts(trust_asserts=False)
    facts.learn_all(body)

    def may_fail(op: Op) -> bool:
        return isinstance(op, ops.Assert) and op.kind == "bounds" and not facts.decide(op.condition)

    doubtful = set(filter(may_fail, traverse.walk(body)))

    def visit(block: Block, points: Points, grid: tuple[Value, ...]) -> None:
        for op in block.ops:
            if isinstance(op, ops.Assert) and op in doubtful:
                _check(op, points, grid)
            for inner in traverse.blocks(op):
                if doubtful.isdisjoint(traverse.walk(inner)):
                    continue
                if (reached := points.enter(op, inner)).certain and reached.count:
                    walks_grid = isinstance(op, ops.For) and op.grid_axis is not None
                    visit(inner, reached, (*grid, inner.params[0]) if walks_grid else grid)

    visit(body, Points(facts.definitions), ())


def _without_memory(block: Block, unknown: set[Value]) -> Block:
    """Only the ops that no load decides. Nothing is certain of the others, and in a long kernel they are most."""
    kept = []
    for op in block.ops:
        if isinstance(op, ops.For):
            deciding: Sequence[Value | None] = traverse.deciding(op)
        else:
            deciding = [op.condition, op.where] if isinstance(op, ops.Assert) else traverse.operands(op)
        if isinstance(op, (ops.Load, ops.Store, ops.Atomic, ops.While)) or not unknown.isdisjoint(deciding):
            unknown.update(traverse.results(op))
        else:
            kept.append(traverse.map_blocks(op, lambda inner: _without_memory(inner, unknown)))
    return replace(block, ops=tuple(kept))


def _check(op: ops.Assert, points: Points, grid: tuple[Value, ...]) -> None:
    shape = space(op)
    holds = points.stretched(op.condition, shape)
    where = np.array(True) if op.where is None else points.stretched(op.where, shape)
    if holds is None or where is None or not (failed := where & ~holds).any():
        return
    place = np.unravel_index(np.argmax(failed), failed.shape)

    def show(value: Value) -> str:
        found = points.stretched(value, shape)
        if found is None:
            return "?"
        return str(numerics.to_scalar(np.asarray(np.broadcast_to(found, (points.count, *shape))[place])))

    cause = "".join(show(piece) if isinstance(piece, Value) else str(piece) for piece in op.cause)
    if grid:
        cause = f"{cause} This happens at grid point ({', '.join(map(show, grid))}).".lstrip()
    raise BoundsError(op.summary, op.loc, cause=cause, fix=op.fix)


def drop_asserts(kernel: Kernel) -> Kernel:
    """Sound only if no mask has been dropped on the strength of an Assert."""
    return expand(kernel, lambda op: () if isinstance(op, ops.Assert) else None)
