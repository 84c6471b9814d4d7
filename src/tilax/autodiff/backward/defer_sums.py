"""Loop fission: a dot that many programs add to one gradient moves to a later nest, in which its sum is innermost.

    parallel for %i                                 parallel for %i
      for %j                                          for %j: store @passed[%i, %j], %g
        %g = ...                            =>      for %j
        atomic add @dw[%j], (dot %g, %x)              for %i
                                                        atomic add @dw[%j], (dot (load @passed[%i, %j]), %x)

Sound if the gradient is only added to, and the loops around have constant bounds and no branch between them. The later
nest repeats only pure ops and loads of memory that nothing writes, and gets all else through scratch.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tilax.analysis.effects import accesses, effects, is_parallel
from tilax.analysis.rematerialise import backward_slice
from tilax.analysis.windows import window_values
from tilax.ir import Affine, Block, Buffer, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.tiling.handover import is_constant, slot
from tilax.tiling.nests import nested

_BUDGET = 1  # The scratch takes at most this many times the bytes of the operands.
_EXACT = {"mul", "neg", "convert", "select", "max", "min", "eq", "ne", "lt", "le", "and", "or", "not"}


@dataclass(frozen=True)
class _Sum:
    """An atomic, and how to run it in a nest of its own."""

    atomic: ops.Atomic
    loops: Sequence[ops.For]  # Those around it.
    repeated: Sequence[Op]
    passed: dict[Value, int]  # With how many of the loops lie around each.

    @property
    def scratch(self) -> dict[Value, int]:
        """The bytes that each passed value takes."""
        trips = [loop.trips.constant for loop in self.loops]
        return {x: math.prod(trips[:depth]) * x.size * x.dtype.itemsize for x, depth in self.passed.items()}

    def shares(self, loop: ops.For) -> bool:
        """Whether all the steps of `loop` add to the same window."""
        position = set(window_values(self.atomic.window))
        position.update(x for op in backward_slice(self.repeated, position) for x in traverse.operands(op))
        return loop.counter not in position and position.isdisjoint(self.passed)


def defer_sums(kernel: Kernel, totals: Collection[Buffer]) -> Kernel:
    """`totals` are the gradients. The kernel itself comes back if there is nothing to move, or no room to."""
    groups, written = accesses(kernel.body.ops), effects(kernel.body.ops).writes | traverse.scratch(kernel.body)
    added_to = {x for x in totals if all(isinstance(op, ops.Atomic) and op.kind == "add" for op in groups.get(x, ()))}
    room, body = _BUDGET * sum(x.size * x.dtype.itemsize for x in kernel.operands), list[Op]()
    for root in kernel.body.ops:
        found = (_plan(op, loops, written) for op, loops in _atomics(root, ()) if op.buffer in added_to)
        sums = [x for x in found if x and any(is_parallel(loop) and x.shares(loop) for loop in x.loops)]
        room -= sum({value: size for x in sums for value, size in x.scratch.items()}.values())
        body += _fission(root, sums) if sums else [root]
    return kernel if room < 0 or tuple(body) == kernel.body.ops else replace(kernel, body=Block(ops=tuple(body)))


def _atomics(op: Op, loops: tuple[ops.For, ...]) -> Iterator[tuple[ops.Atomic, tuple[ops.For, ...]]]:
    if isinstance(op, ops.Atomic) and loops:
        yield op, loops
    elif isinstance(op, ops.For) and op.lower.is_constant and op.upper.is_constant and op.trips.constant > 0:
        for inner in op.body.ops:
            yield from _atomics(inner, (*loops, op))


def _plan(atomic: ops.Atomic, loops: Sequence[ops.For], written: Collection[Buffer]) -> _Sum | None:
    """None unless it adds a dot. The dot's operands are passed or computed again, whichever takes less scratch."""
    earlier = [op for loop in loops for op in loop.body.ops]
    definitions = {x: op for op in earlier for x in traverse.results(op)}
    depths = {x: depth for depth, loop in enumerate(loops, 1) for x in loop.carried}
    depths |= {x: depth for depth, loop in enumerate(loops, 1) for op in loop.body.ops for x in traverse.results(op)}
    dot = definitions.get(atomic.value)
    while isinstance(dot, ops.Reindex):
        dot = definitions.get(dot.source)
    if not isinstance(dot, ops.Dot):
        return None

    def plan(repeats: Callable[[Op], bool]) -> _Sum:
        repeatable = [op for op in earlier if op is dot or (is_constant(op, written) and repeats(op))]
        repeated = backward_slice(repeatable, traverse.operands(atomic))
        made = {x for op in repeated for x in traverse.results(op)}
        used = (x for op in (*repeated, atomic) for x in traverse.operands(op))
        return _Sum(atomic, loops, repeated, {x: depths[x] for x in used if x in depths and x not in made})

    plans = (x for x in map(plan, (_is_free, _is_cheap)) if _finds_the_same_ties(x.repeated))
    return min(plans, key=lambda x: sum(x.scratch.values()), default=None)


def _finds_the_same_ties(repeated: Sequence[Op]) -> bool:
    """The gradient of a maximum goes to the lanes that equal it. A GPU may round a sum otherwise in another launch."""
    tests = (op for op in repeated if isinstance(op, ops.Elementwise) and op.function in ("eq", "ne"))
    compared = (x for op in tests for x in op.operands if dtypes.is_float(x.dtype))
    return all(op.function in _EXACT for op in backward_slice(repeated, compared) if isinstance(op, ops.Elementwise))


def _is_free(op: Op) -> bool:
    is_scalar = isinstance(op, ops.Elementwise) and not op.result.shape
    return is_scalar or isinstance(op, ops.Constant | ops.Index | ops.Reindex | ops.Load)


def _is_cheap(op: Op) -> bool:
    return _is_free(op) or isinstance(op, ops.Elementwise | ops.Reshape)


def _fission(root: Op, sums: Sequence[_Sum]) -> list[Op]:
    stores: dict[Value, ops.Store] = {}
    ending: dict[Op, list[Op]] = {}  # The stores with which the body of each loop now ends.
    for each in sums:
        for value, depth in each.passed.items():
            if value not in stores:
                around = each.loops[:depth]
                buffer = Buffer("passed", (*(loop.trips.constant for loop in around), *value.shape), value.dtype)
                window = slot([Affine.of(loop.counter) - loop.lower for loop in around], value.shape)
                stores[value] = ops.Store(buffer, window, value, loc=each.atomic.loc)
                ending.setdefault(around[-1], []).append(stores[value])
    moved, changed = {x.atomic for x in sums}, {loop for x in sums for loop in x.loops}

    def earlier(op: Op) -> Op:
        if not (isinstance(op, ops.For) and op in changed):
            return op
        kept = (earlier(inner) for inner in op.body.ops if inner not in moved)
        return replace(op, body=replace(op.body, ops=(*kept, *ending.get(op, ()))))

    def later(each: _Sum) -> Op:
        loads = [ops.Load(x, stores[x].buffer, stores[x].window, loc=each.atomic.loc) for x in each.passed]
        loops = [
            ops.For((), x.lower, x.upper, (), Block((x.counter,)), Order.SEQUENTIAL, x.grid_axis or 0, loc=x.loc)
            for x in sorted(each.loops, key=each.shares)
        ]
        return traverse.clone(Block(ops=(nested(loops, [*loads, *each.repeated, each.atomic]),))).ops[0]

    return [*(ops.Allocate(x.buffer, zeroed=False) for x in stores.values()), earlier(root), *map(later, sums)]
