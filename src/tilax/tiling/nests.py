"""Nests of parallel loops. The innermost body of one is what each program runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from tilax.analysis.effects import effects, is_parallel
from tilax.ir import Affine, Block, Builder, Kernel, Op, Value, ops, traverse
from tilax.ir.rewrite import Replacement, rewrite


def parallel_nest(op: Op) -> list[ops.For]:
    """The perfectly nested parallel loops that start at `op`."""
    if not (isinstance(op, ops.For) and is_parallel(op)):
        return []
    return [op, *(parallel_nest(op.body.ops[0]) if len(op.body.ops) == 1 else [])]


def rectangular(nest: list[ops.For]) -> list[ops.For]:
    """The outer loops of a nest, as far as no bound depends on a counter."""
    counters = {loop.counter for loop in nest}
    return list(takewhile(lambda loop: counters.isdisjoint(traverse.deciding(loop)), nest))


def nested(loops: Sequence[ops.For], body: Sequence[Op]) -> Op:
    """A nest of these loops around another body."""
    for loop in reversed(loops):
        body = [replace(loop, body=Block(loop.body.params, tuple(body)))]
    return body[0]


def map_nests(kernel: Kernel, change: Callable[[list[ops.For]], Sequence[Op] | None]) -> Kernel:
    """Replace each outermost parallel nest for which `change` gives ops. With none, the kernel itself comes back."""

    def rule(b: Builder, op: Op) -> Replacement:
        if not is_parallel(op) or (new := change(parallel_nest(op))) is None:
            return None
        b.ops += new
        return ()

    return rewrite(kernel, rule, enters=lambda op: not is_parallel(op))


def as_kernel(body: Sequence[Op]) -> Kernel:
    """Some ops on their own, for a pass to work on. The outputs are all that they write and do not allocate."""
    block = Block(ops=tuple(body))
    return Kernel("part", (), tuple(effects(body).writes - traverse.scratch(block)), block)


def unravel(b: Builder, number: Value, sizes: Sequence[Value]) -> list[Affine]:
    """Loop coalescing: how far along each loop of a nest its point `number` is. The innermost varies fastest."""
    offsets = []
    for size in reversed(sizes[1:]):
        offsets.append(b.apply("rem", number, size))
        number = b.apply("div", number, size)
    return [Affine.of(offset) for offset in (number, *reversed(offsets))]
