"""Loop coalescing: a loop around a loop of dots becomes one loop, which a backend can pipeline from end to end.

    for %i in 0 .. 4                   for %n in 0 .. 32
      for %j in 0 .. 8         =>        %i = div %n, 8;  %j = %n - 8*%i
        %acc = dot ...                   %acc = dot ...

Sound when the outer loop does nothing but hand its carried values to the inner one and take them back. What else it
computes is pure, or is loaded from memory that the inner loop leaves alone, so it can be repeated at every step.
"""

from tilax.analysis.effects import effects
from tilax.ir import Affine, Block, Builder, Kernel, Op, Order, Value, ops, traverse
from tilax.ir.rewrite import expand


def merge_loops(kernel: Kernel) -> Kernel:
    return expand(kernel, _merged)


def _merged(outer: Op) -> list[Op] | None:
    if not (isinstance(outer, ops.For) and outer.body.ops):
        return None
    *setup, inner = outer.body.ops
    if not (isinstance(inner, ops.For) and _can_merge(outer, setup, inner)):
        return None
    steps = inner.trips.constant
    slots = [inner.inits.index(param) for param in outer.carried]
    b = Builder(outer.loc)

    def body(counter: Value, *_: Value) -> list[Value]:
        # Where addresses advance evenly from one outer step to the next, the quotient cancels out of them.
        quotient = Affine.of(b.apply("div", counter, steps))
        b.emit(ops.Index(outer.counter, outer.lower + quotient))
        b.emit(ops.Index(inner.counter, inner.lower + counter - quotient * steps))
        b.ops += (*setup, *inner.body.ops)
        return [inner.body.yields[slot] for slot in slots]

    block = b.block((Value((), outer.counter.dtype), *(inner.carried[slot] for slot in slots)), body)
    return [ops.For(outer.results, Affine(), outer.trips * steps, outer.inits, block, loc=outer.loc)]


def _can_merge(outer: ops.For, setup: list[Op], inner: ops.For) -> bool:
    steps = inner.trips
    if Order.PARALLEL in (outer.order, inner.order) or not (inner.lower.is_constant and steps.is_constant):
        return False
    if steps.constant < 1 or not any(isinstance(op, ops.Dot) for op in traverse.walk(inner)):
        return False
    handed = dict(zip(inner.inits, inner.results, strict=True))
    if len(inner.inits) != len(outer.inits) or tuple(handed.get(param) for param in outer.carried) != outer.body.yields:
        return False
    if not set(outer.carried).isdisjoint(traverse.free_values(Block((), (*setup, *inner.body.ops), inner.body.yields))):
        return False
    done = effects([inner])
    return not done.synchronises and all(
        isinstance(op, ops.Constant | ops.Index | ops.Elementwise | ops.Reindex)
        or (isinstance(op, ops.Load) and not op.volatile and op.buffer not in done.writes and not op.result.shape)
        for op in setup
    )
