"""Findings: the passes' remarks on costly code, each with its line and its share of the time."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilax.analysis.repeats import Loop, repeats
from tilax.backends.cpu.c_sites import Site
from tilax.errors import Location
from tilax.inspection.axes import AxisReport
from tilax.ir import Kernel, ops, traverse
from tilax.ir.remarks import Cost

Shares: TypeAlias = Mapping[Site, float]
ByPlace: TypeAlias = Mapping[Location | None, Cost]

_LEAST_SHARE = 0.03  # Less is within the noise of sampling.
_GRAVE_SHARE = 0.1  # Waste that takes this much comes before any of the work that the user asked for.
_LEAST_IMBALANCE = 0.15  # Threads never finish quite together.
_OF_ONE_OP = ("gather", "atomic", "function", "library")
# Each line with one of these causes is a finding. Any other cause is one finding, however many lines it slows.
_BY_LINE = (*_OF_ONE_OP, "check", "copy", "operation", "dot", "arithmetic", "memory", "page faults")
_ARITHMETIC_OPS = (ops.Elementwise, ops.Reduce, ops.Cumulative, ops.Dot)

ARITHMETIC = Cost("arithmetic", "it loads, computes and stores whole vectors", "only less work will help")
MEMORY = Cost("memory", "it runs on whole vectors, and waits for memory", "move fewer bytes: narrow the types, or fuse")
_IMBALANCE = Cost(
    "imbalance",
    "threads stand idle while the longest programs finish",
    "give the programs equal work, or cut the long ones into several",
)


@dataclass(frozen=True, slots=True)
class Finding:
    cause: str
    text: str
    fix: str
    loc: Location | None  # Of the lines that it holds for, the one that takes longest or is to blame.
    share: float | None  # Of the kernel's time, or None if that was not measured.

    def where(self, file: str | None) -> str:
        """Its line, for a reader who is looking at `file`."""
        if self.loc is None:
            return "the kernel"
        return f"line {self.loc.line}" + (f" of {os.path.basename(self.loc.file)}" if self.loc.file != file else "")

    @property
    def clauses(self) -> list[str]:
        return [self.text, *([] if self.share is None else [f"{self.share:.0%} of the time"]), self.fix]


def unmeasured(costs: Iterable[tuple[Cost, Location | None]]) -> list[Finding]:
    return [Finding(cost.cause, cost.text, cost.fix, loc, None) for cost, loc in costs]


class Tally:
    """The time of each cause. One site may count for several, as a gather that runs on one thread does."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Cost, object], Counter[Location | None]] = defaultdict(Counter)
        self._places: dict[Location | None, Location | None] = {}  # For each line, a place on it with its callers.

    def add(self, cost: Cost, loc: Location | None, share: float) -> None:
        line = loc and Location(loc.file, loc.line)
        self._places.setdefault(line, loc)
        self._groups[cost._replace(part=1), line if cost.cause in _BY_LINE else None].update({line: share * cost.part})

    def add_sites(self, shares: Shares, operations: ByPlace, repeated: ByPlace, plain: Cost) -> None:
        """`operations` explain a line better than their pieces do. Time that is `repeated` counts only as that."""
        # What else a costly function or access needs, such as its index, goes with it.
        main = {x.loc: x.cost for x in sorted(shares, key=shares.__getitem__) if x.cost and x.cost.cause in _OF_ONE_OP}
        for site, share in shares.items():
            if repeat := repeated.get(site.loc):
                self.add(repeat, site.loc, share)
                share *= 1 - repeat.part
            self.add(operations.get(site.loc) or site.cost or main.get(site.loc) or plain, site.loc, share)

    def add_serial(self, shares: Shares, axes: Sequence[AxisReport], threads: int, has_cores: bool) -> None:
        culprit = next((axis for axis in axes if axis.is_serial), None)
        fix = "give the call a grid whose steps are independent"
        for site, share in shares.items():
            if (tasks := site.tasks) >= threads:
                continue
            text, loc = f"it runs serially, on {tasks:.0f} of {threads} threads, since ", site.loc
            if has_cores:
                cost = Cost("serial", f"{text}each core of the mesh is one thread", "give the mesh more cores")
            elif culprit:
                reason = f"the steps of {culprit.name} must keep their order ({culprit.reason.rstrip('.')})"
                cost, loc = Cost("serial", text + reason, "give each step memory of its own"), culprit.loc or loc
            else:
                cost = Cost("serial", f"{text}the compiler found too little independent work", fix)
            self.add(cost._replace(part=1 - tasks / threads), loc, share)

    def add_imbalance(self, shares: Shares, lost: float) -> None:
        if lost >= _LEAST_IMBALANCE:
            self.add(_IMBALANCE, max(shares, key=shares.__getitem__).loc, lost)

    def findings(self, *, is_measured: bool) -> list[Finding]:
        """The costliest first. Estimates are good enough to order the waste, but not to show."""
        found = [(cost, sum(lines.values()), lines.most_common(1)[0][0]) for (cost, _), lines in self._groups.items()]
        found.sort(key=lambda entry: (entry[0].is_waste and entry[1] >= _GRAVE_SHARE, entry[1]), reverse=True)
        return [
            Finding(cost.cause, cost.text, cost.fix, self._places[line], share if is_measured else None)
            for cost, share, line in found
            if share >= _LEAST_SHARE and (is_measured or cost.is_waste)
        ]


def recomputed(kernel: Kernel) -> Iterator[tuple[Location | None, Cost]]:
    """The places that do arithmetic, and all of whose ops are repeated."""
    computing = {op.loc for op in traverse.walk(kernel.body) if isinstance(op, _ARITHMETIC_OPS)}
    loops: dict[Location | None, list[tuple[Loop, ...]]] = defaultdict(list)
    for op, around in repeats(kernel):
        loops[op.loc].append(around)
    for loc, found in loops.items():
        if loc and loc in computing and all(found):
            known = [loop.trips.constant for loop in found[0] if isinstance(loop, ops.For) and loop.trips.is_constant]
            times, outermost = math.prod(known), found[0][0]
            if len(known) < len(found[0]):
                how_often, part = "at every step", 1.0
            else:
                how_often, part = f"{times:,} times", 1 - 1 / max(times, 1)
            axis = outermost.grid_axis if isinstance(outermost, ops.For) else None
            over = "the loop around it" if axis is None else f"grid axis {axis}"
            text = f"the same value is recomputed {how_often}, though it does not depend on {over}"
            fix = "compute it once, outside the kernel or the loop, and pass it in"
            yield loc, Cost("recomputation", text, fix, part)
