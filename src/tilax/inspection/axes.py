"""Which axes of a grid run in parallel, and why the others do not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tilax.analysis.effects import is_parallel
from tilax.errors import Location
from tilax.ir import Block, Kernel, ops, traverse
from tilax.passes.manager import History
from tilax.tracing.program import Program

_Path = tuple[ops.For, ...]  # A loop, after those around it.


@dataclass(frozen=True, slots=True)
class AxisReport:
    name: str
    size: int | None  # None if it is only known when the kernel runs.
    parallel: bool
    reason: str = ""
    loc: Location | None = None
    is_serial: bool = False  # Whether it is still a loop, whose steps could not run at once.

    @property
    def title(self) -> str:
        return f"{self.name} ({'dynamic' if self.size is None else self.size})"

    @property
    def order(self) -> str:
        return "parallel" if self.parallel else "in order"


def report_axes(program: Program | None, history: History) -> list[AxisReport]:
    found = []
    if program is None:
        sizes = {loop.grid_axis: _trips(loop) for *_, loop in _loops(history[0][1].body) if loop.grid_axis is not None}
    else:
        sizes = {k: axis.size for k, axis in enumerate(program.grid)}
        for n, batch in enumerate(program.batches):
            earlier = sum(other.size == batch.size for other in program.batches[:n])
            found.append(_report(f"vmap {n}", batch.size, partial(_batch_loops, batch.size, earlier), history))
    return found + [_report(f"axis {k}", size, partial(_axis_loops, k), history) for k, size in sorted(sizes.items())]


def _report(name: str, size: int | None, search: Callable[[Kernel], list[_Path]], history: History) -> AxisReport:
    if size is not None and size < 2:
        return AxisReport(name, size, False, "It has only one step." if size else "It has no steps.")
    if any(isinstance(op, ops.Team) and op.level == "grid" for op in traverse.walk(history[0][1].body)):
        return AxisReport(name, size, False, "Its blocks share semaphores, so from the first use they take turns.")
    final = search(history[-1][1])
    if not final:
        return AxisReport(name, size, False, "Its loop is gone: the steps were unrolled, merged or had no effect.")
    if all(is_parallel(path[-1]) for path in final):
        is_outermost = all(map(is_parallel, final[0]))
        return AxisReport(name, size, True, "" if is_outermost else "Only within each step of the loop around it.")
    # Once memory has become a carried value, a loop leaves no more remarks. So the last still has the user's names.
    counters = {path[-1].counter for _, kernel in history for path in search(kernel)}
    for _, remark in reversed(history.remarks):
        if remark.counter in counters:
            return AxisReport(name, size, False, remark.text, remark.loc, is_serial=True)
    carries = any(path[-1].inits for path in final)
    reason = "Each step passes a value on to the next." if carries else "It shares a program with other work around it."
    return AxisReport(name, size, False, reason, is_serial=True)


def _trips(loop: ops.For) -> int | None:
    return loop.trips.constant if loop.trips.is_constant else None


def _loops(block: Block, around: _Path = ()) -> Iterator[_Path]:
    for op in block.ops:
        path = (*around, op) if isinstance(op, ops.For) else around
        if path is not around:
            yield path
        for inner in traverse.blocks(op):
            yield from _loops(inner, path)


def _axis_loops(axis: int, kernel: Kernel) -> list[_Path]:
    """A pipeline in the kernel's body numbers its axes too, so only the outermost loops count."""
    walking = (path for path in _loops(kernel.body) if path[-1].grid_axis == axis)
    return [path for path in walking if all(loop.grid_axis != axis for loop in path[:-1])]


def _batch_loops(size: int, earlier: int, kernel: Kernel) -> list[_Path]:
    """The loop of a `vmap` has no mark. It is known by its size, and by how many of that size come before it."""
    alike = [path for path in _loops(kernel.body) if path[-1].grid_axis is None and _trips(path[-1]) == size]
    return alike[earlier : earlier + 1]
