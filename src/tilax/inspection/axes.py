"""Which axes of a grid run in parallel, and why the others do not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tilax.analysis.dependence import dependence
from tilax.analysis.effects import accesses
from tilax.analysis.facts import Facts
from tilax.analysis.points import Points
from tilax.errors import Location
from tilax.ir import Block, Kernel, Order, ops, traverse
from tilax.passes.manager import History
from tilax.tracing.program import Program

_Path = tuple[tuple[ops.Op, Block], ...]  # The ops around a loop, outermost first, each with the block that holds it.
_Search = Callable[[Kernel], list[tuple[ops.For, _Path]]]


@dataclass(frozen=True, slots=True)
class AxisReport:
    name: str
    size: int | None  # None if it is only known when the kernel runs.
    parallel: bool
    reason: str = ""
    loc: Location | None = None


def report_axes(program: Program | None, history: History) -> list[AxisReport]:
    found = []
    if program is None:
        loops = [op for op in traverse.walk(history[0][1].body) if isinstance(op, ops.For)]
        sizes = {loop.grid_axis: _trips(loop) for loop in loops if loop.grid_axis is not None}
    else:
        sizes = {k: axis.size for k, axis in enumerate(program.grid)}
        for n, batch in enumerate(program.batches):
            earlier = sum(other.size == batch.size for other in program.batches[:n])
            found.append(_report(f"vmap {n}", batch.size, partial(_batch_loops, batch.size, earlier), history))
    return found + [_report(f"axis {k}", size, partial(_axis_loops, k), history) for k, size in sorted(sizes.items())]


def _report(name: str, size: int | None, search: _Search, history: History) -> AxisReport:
    if size is not None and size < 2:
        return AxisReport(name, size, False, "It has only one step." if size else "It has no steps.")
    final = search(history[-1][1])
    if final and all(loop.order is Order.PARALLEL for loop, _ in final):
        in_order = any(isinstance(op, ops.For) and op.order is not Order.PARALLEL for op, _ in final[0][1])
        return AxisReport(name, size, True, "Only within each step of the loop around it." if in_order else "")
    # Later passes turn memory into carried values or unroll the loop, and so lose the user's names.
    for _, kernel in reversed(history):
        ordered = [(loop, path) for loop, path in search(kernel) if loop.order is not Order.PARALLEL]
        if ordered and not any(loop.inits for loop, _ in ordered):
            if reason := next(filter(None, (_obstacle(kernel, *each) for each in ordered)), None):
                return AxisReport(name, size, False, *reason)
            if not any(loop.inits for loop, _ in final):
                break
    if not final:
        return AxisReport(name, size, False, "Its loop is gone: the steps were unrolled, merged or had no effect.")
    if any(loop.inits for loop, _ in final):
        return AxisReport(name, size, False, "Each step passes a value on to the next.")
    return AxisReport(name, size, False, "Its steps are independent, but share a program with other work around them.")


def _obstacle(kernel: Kernel, loop: ops.For, path: _Path) -> tuple[str, Location | None] | None:
    inside = list(traverse.walk(loop))
    if talk := next((op for op in inside if isinstance(op, ops.TEAMWORK)), None):
        return "Its steps signal, wait for or copy to other cores.", talk.loc
    facts = Facts.throughout(kernel.body)
    points = Points(facts.definitions)
    for op, block in path:
        points = points.enter(op, block)
    found, scratch = dependence(loop, facts, lambda: points), traverse.scratch(kernel.body)
    if (conflict := found.conflict) and conflict.buffer not in scratch:
        return f"One step writes a part of {conflict.buffer.name} that another reads or writes.", conflict.loc
    for buffer, group in accesses([loop]).items():
        if buffer in found.doubts:
            loc = next(op for op in reversed(group) if not isinstance(op, ops.Load)).loc
            if buffer in scratch:
                return f"{buffer.name} may carry values from one step to the next.", loc
            fix = 'If they do, declare the axis "parallel" in dimension_semantics.'
            return f"Its steps could not be proven to use separate parts of {buffer.name}. {fix}", loc
    for op in inside:
        if isinstance(op, ops.Print):
            return "Its steps print, and the lines keep their order.", op.loc
        if isinstance(op, ops.Load) and op.volatile:
            return f"Its steps make a volatile load of {op.buffer.name}.", op.loc
    return None


def _trips(loop: ops.For) -> int | None:
    trips = loop.upper - loop.lower
    return trips.constant if trips.is_constant else None


def _loops(block: Block, path: _Path = ()) -> Iterator[tuple[ops.For, _Path]]:
    for op in block.ops:
        if isinstance(op, ops.For):
            yield op, path
        for inner in traverse.blocks(op):
            yield from _loops(inner, (*path, (op, inner)))


def _axis_loops(axis: int, kernel: Kernel) -> list[tuple[ops.For, _Path]]:
    """A pipeline in the kernel's body numbers its axes too, so only the outermost loops count."""
    return [
        (loop, path)
        for loop, path in _loops(kernel.body)
        if loop.grid_axis == axis and not any(isinstance(op, ops.For) and op.grid_axis == axis for op, _ in path)
    ]


def _batch_loops(size: int, earlier: int, kernel: Kernel) -> list[tuple[ops.For, _Path]]:
    """The loop of a `vmap` has no mark. It is known by its size, and by how many of that size come before it."""
    alike = [each for each in _loops(kernel.body) if each[0].grid_axis is None and _trips(each[0]) == size]
    return alike[earlier : earlier + 1]
