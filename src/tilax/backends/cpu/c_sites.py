"""The profiling build's C: the same code, in which each line is numbered by the op that it came from.

    #line 1000007
    vf32 v12 = exp_vf32(v11);

The C compiler's debug information then leads from any instruction to site 7.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilax.analysis.effects import is_parallel
from tilax.backends.cpu import costs, statements
from tilax.backends.cpu.c_writer import Writer
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.statements import EndRun, LoopNest, Multiply, Strips, ThinMultiply, Transpose
from tilax.errors import Location
from tilax.ir import Buffer, Kernel, Op, ops
from tilax.ir.remarks import Cost
from tilax.tiling.nests import parallel_nest, rectangular

FIRST_LINE = 1_000_000  # Beyond those of the headers.
_NO_SITE = "#line 1"
_UNKNOWN_TRIPS = 64
_CYCLES_PER_THREAD = 150_000  # As in cpu_handler.c, which wakes no thread for less.


class Site(NamedTuple):
    loc: Location | None
    cost: Cost | None
    tasks: float  # How many threads may run it at once.


class SiteWriter(Writer):
    def __init__(self, kernel: Kernel, isa: Isa, *, compact: bool) -> None:
        super().__init__(kernel, isa, compact=compact)
        self.numbers: dict[Site, int] = {}
        self.estimates: Counter[Site] = Counter()  # Rough work, which orders the sites of a kernel that cannot be run.
        self._site: Site | None = Site(kernel.loc, None, kernel.team.cores if kernel.team else 1)
        self._nest: tuple[costs.NestCosts, Cost | None] | None = None
        self._call_loc, self._times = kernel.loc, 1

    @contextmanager
    def printing(self, op: Op) -> Iterator[None]:
        outer = self._site, self._nest, self._times
        if site := self._site:
            cost, tasks = self._cost(op), site.tasks
            if is_parallel(op) and tasks == 1:
                loops = rectangular(parallel_nest(op))
                cost, tasks = costs.SCHEDULING, math.prod(_trips(loop, math.inf) for loop in loops)
                if tasks < math.inf:
                    tasks = max(1, min(tasks, statements.cycles(op) // _CYCLES_PER_THREAD))
                self._times *= math.prod(int(_trips(loop, _UNKNOWN_TRIPS)) for loop in loops)
            else:
                self._times *= self._repeats(op)
            loc = op.loc or site.loc
            if cost and cost.cause == "copy" and loc == self._call_loc:  # It is not in the body, so it moves a block.
                cost = cost._replace(fix=costs.STAGING_FIX)
            self._site = Site(loc, cost, tasks)
        try:
            yield
        finally:
            self._site, self._nest, self._times = outer

    def _cost(self, op: Op) -> Cost | None:
        if self._nest:
            within, of_nest = self._nest
            own = within.of(op, self.constants)
            return own if own and (own.is_waste or not (of_nest and of_nest.is_waste)) else of_nest
        cost = None if isinstance(op, Strips) else costs.of_statement(op, self.isa)
        if isinstance(op, LoopNest | ThinMultiply):
            within = costs.NestCosts(op)
            cost = cost or within.whole
            self._nest = within, cost
        return cost

    def _repeats(self, op: Op) -> int:
        match op:
            case ops.For() | ops.While():
                return int(_trips(op, _UNKNOWN_TRIPS))
            case LoopNest() if op.shape:
                return math.prod(op.shape[:-1]) * -(-op.shape[-1] // (1 if op.scalar else self.isa.lanes))
            case Multiply() | ThinMultiply() | Transpose():
                return statements.cycles(op) // 8
        return int(not isinstance(op, EndRun))  # Its general loop is for rare runs.

    def note_lane_by_lane(self, buffer: Buffer, stride: int | None, *, writes: bool) -> None:
        if self._site:
            self._site = self._site._replace(cost=costs.lane_by_lane(buffer, stride, writes=writes))
            self.estimates[self._site] += self._times * self.isa.lanes

    def locate(self, loc: Location | None) -> None:
        """The lines are those of the sites, and not the user's."""

    def line(self, text: str) -> None:
        if self._lines:  # A function's first line is pasted after its name.
            self._lines.append(self._mark())
        super().line(text)

    def _mark(self) -> str:
        if self._site is None:
            return _NO_SITE
        self.estimates[self._site] += self._times
        return f"#line {FIRST_LINE + self.numbers.setdefault(self._site, len(self.numbers))}"

    @contextmanager
    def function(self, signature: str) -> Iterator[None]:
        with super().function(signature):
            yield
        self.functions[-1] += f"\n{_NO_SITE}"

    def routine(self, result: str, stem: str, parameters: Iterable[str], body: Callable[[], None]) -> str:
        """A micro-kernel or a function of numbers stays shared. Its time goes to its caller, which is on the stack."""
        outer = self._site
        self._site = outer if result == "int" else None
        name = super().routine(result, stem, parameters, body)
        self._site = outer
        return name

    def identity(self, code: str) -> str:
        return code


def _trips(loop: ops.For | ops.While, unknown: float) -> float:
    return max(0, loop.trips.constant) if isinstance(loop, ops.For) and loop.trips.is_constant else unknown
