"""Undoing strip-mining: a loop along the contracted axis of some dots becomes long dots, for a backend to cut anew.

    %c = for %k in 0 .. 8, %acc = %c0
      %a: [64, 32] = load @a[l0, l1 + 32*%k]           %a: [64, 256] = load @a[l0, l1]
      %b: [32, 64] = load @b[l0 + 32*%k, l1]     =>    %b: [256, 64] = load @b[l0, l1]
      yield dot %a, %b, acc=%acc                       %c = dot %a, %b, acc=%c0

Sound when a trip only adds a dot to each carried tile, and its operands are the next stretch of one long axis: the
counter and the contracted lane appear only as `lane + counter * depth`. Sums may be reordered.
"""

from dataclasses import replace

from tilax.analysis.axes import space
from tilax.analysis.dataflow import Dataflow
from tilax.analysis.rematerialise import backward_slice
from tilax.ir import Affine, Block, Builder, Kernel, Lane, Op, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import expand
from tilax.tiling.chunks import Chunk, Cutter
from tilax.tiling.handover import is_constant
from tilax.tiling.roots import Total


def join_dot_steps(kernel: Kernel) -> Kernel:
    return expand(kernel, _joined)


def _joined(loop: Op) -> list[Op] | None:
    if not (isinstance(loop, ops.For) and loop.inits and loop.trips.is_constant and loop.trips.constant > 0):
        return None
    if not all(is_constant(op, written=()) for op in loop.body.ops):
        return None
    flow = Dataflow(loop.body)
    cutter = Cutter(b := Builder(), Chunk(1, 1, Affine()))
    for carry in loop.carries:
        dot = flow.definitions.get(carry.following)
        if not (isinstance(dot, ops.Dot) and dot.acc is carry.param and dot.lhs.shape[-1] > 1):
            return None
        total = Total(flow, dot, len(dot.result.shape), dot, None)
        length = dot.lhs.shape[-1] * loop.trips.constant
        cutter.chunk = Chunk(length, length, Affine())  # One that is wider than the tiles, and holds every trip.
        steps = [(first, axis) for op, axis in total.slice.steps if (first := _on_first_trip(op, axis, loop))]
        if total.slice.blocked or len(steps) < len(total.slice.steps):
            return None
        for op, axis in steps:
            cutter.cut(op, axis)
        lhs, rhs = (cutter.part(*term) for term in total.terms)
        b.emit(replace(dot, result=carry.result, lhs=lhs, rhs=rhs, acc=carry.init))
    joined = (*backward_slice(loop.body.ops, traverse.free_values(Block(ops=tuple(b.ops)))), *b.ops)
    if not set(loop.body.params).isdisjoint(traverse.free_values(Block(ops=joined))):
        return None
    remark("done", f"The {loop.trips.constant} steps along a contracted axis are joined into one.", loop.loc)
    return list(joined)


def _on_first_trip(op: Op, axis: int, loop: ops.For) -> Op | None:
    """`op` as the first trip runs it, if each later trip carries on along `axis` where the one before ended."""

    def carries_on(expression: Affine) -> bool:
        return expression.coefficient(loop.counter) == expression.coefficient(Lane(axis)) * space(op)[axis]

    def first(expression: Affine) -> Affine:
        return expression.substitute(lambda atom: loop.lower if atom is loop.counter else atom)

    match op:
        case ops.Index() if carries_on(op.expression):
            return replace(op, expression=first(op.expression))
        case ops.Load() if all(map(carries_on, op.window.index + op.window.guards)):
            return replace(op, window=op.window.map_expressions(first))
        case ops.Reindex() if op.window.is_total:
            return op
    return op if isinstance(op, ops.Elementwise) else None
