"""The part of a report that says which lines are slow, and why."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilax.analysis.work import is_fixed
from tilax.backends.cpu.c_sites import Site
from tilax.errors import Location
from tilax.inspection import findings
from tilax.inspection.axes import AxisReport
from tilax.inspection.build import Build
from tilax.inspection.findings import Finding, Shares, Tally
from tilax.inspection.listing import Line, list_source
from tilax.inspection.operations import costly_operations
from tilax.inspection.profile import Profile
from tilax.inspection.speed import Speed
from tilax.ir import Kernel, traverse
from tilax.ir.remarks import Cost
from tilax.runtime import host, settings
from tilax.runtime.sampling import can_sample
from tilax.tracing.program import Program

SHOWN = 3  # Of the findings.
_MANY_TASKS = 4  # For each thread.
_WORTH_THREADS_SECONDS = 100e-6  # A shorter kernel would not repay waking them.
_WORTH_THREADS_WORK = 300_000  # The same, as an estimate.


@dataclass(frozen=True, slots=True)
class Hotspots:
    lines: Sequence[Line] = ()
    findings: Sequence[Finding] = ()
    profile: Profile | None = None
    unsampled: str = ""  # Why a kernel that was timed has no profile.


def on_cpu(
    built: Build,
    program: Program | None,
    axes: Sequence[AxisReport],
    speed: Speed | None,
    operands: Sequence[np.ndarray],
) -> Hotspots:
    assert built.profiling
    estimates = built.profiling.writer.estimates
    total = estimates.total()
    guessed = {site: work / total for site, work in estimates.items() if work}
    if speed is None or not can_sample():
        tally = _tally(built.final, program, guessed, findings.ARITHMETIC)
        if total >= _WORTH_THREADS_WORK:
            tally.add_serial(guessed, axes, _threads(), built.final.team is not None)
        unsampled = "that needs Linux with glibc" if speed else ""
        return _listed(built.final, _by_place(guessed), tally.findings(is_measured=False), unsampled=unsampled)
    if (profile := built.profiling.profile(operands)) is None:
        return _listed(built.final, _by_place(guessed), [], unsampled="it is too small a part of its call")
    tally = _tally(built.final, program, profile.shares, findings.MEMORY if speed.waits else findings.ARITHMETIC)
    if speed.seconds * profile.own_share >= _WORTH_THREADS_SECONDS:
        tally.add_serial(profile.shares, axes, _threads(), built.final.team is not None)
        if not profile.is_disturbed and _may_be_uneven(built.final, profile.shares, _threads()):
            tally.add_imbalance(profile.shares, profile.imbalance)
    return _listed(built.final, _by_place(profile.shares), tally.findings(is_measured=True), profile)


def _tally(kernel: Kernel, program: Program | None, shares: Shares, plain: Cost) -> Tally:
    operations: dict[Location | None, Cost] = {}
    for loc, cost in costly_operations(program.body) if program else ():
        operations.setdefault(loc, cost)
    tally = Tally()
    tally.add_sites(shares, operations, dict(findings.recomputed(kernel)), plain)
    return tally


def _threads() -> int:
    return min(host.usable_cpus(), settings.integer("TILAX_NUM_THREADS", sys.maxsize, lowest=1))


def _by_place(shares: Shares) -> dict[Location | None, float]:
    found: dict[Location | None, float] = defaultdict(float)
    for site, share in shares.items():
        found[site.loc] += share
    return found


def _may_be_uneven(kernel: Kernel, sites: Iterable[Site], threads: int) -> bool:
    """Many equal programs finish together, unless the machine holds a thread back."""
    varies = any(traverse.blocks(op) and not is_fixed(op) for op in traverse.walk(kernel.body))
    return varies or any(threads < site.tasks < _MANY_TASKS * threads and site.tasks % threads for site in sites)


def on_gpu(built: Build, axes: Sequence[AxisReport]) -> Hotspots:
    found = findings.unmeasured(built.costs)
    if culprit := next((axis for axis in axes if axis.is_serial), None):
        found = [_blaming(finding, culprit) if finding.cause == "programs" else finding for finding in found]
    places = Counter(op.loc for op in traverse.walk(built.final.body))
    return _listed(built.final, {loc: count / places.total() for loc, count in places.items()}, found)


def _blaming(finding: Finding, axis: AxisReport) -> Finding:
    text = f"{finding.text}, and the steps of {axis.name} must keep their order ({axis.reason.rstrip('.')})"
    return replace(finding, text=text, loc=axis.loc or finding.loc)


def _listed(
    kernel: Kernel,
    weights: Mapping[Location | None, float],
    found: list[Finding],
    profile: Profile | None = None,
    unsampled: str = "",
) -> Hotspots:
    """Weights that are not from a `profile` only choose the functions to list."""
    weights = {loc: weight for loc, weight in weights.items() if profile or loc != kernel.loc}
    lines = list_source(weights, [finding.loc for finding in found[:SHOWN]], kernel.loc, timed=profile is not None)
    return Hotspots(lines, found, profile, unsampled)
