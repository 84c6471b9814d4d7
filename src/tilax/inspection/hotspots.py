"""The part of a report that says which lines are slow, and why."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilax.analysis.work import is_fixed
from tilax.backends.cpu.c_sites import Site
from tilax.errors import Location
from tilax.inspection import findings
from tilax.inspection.axes import AxisReport
from tilax.inspection.build import Build
from tilax.inspection.findings import ByPlace, Finding, Tally
from tilax.inspection.listing import Line, list_source
from tilax.inspection.operations import costly_operations
from tilax.inspection.profile import Profile
from tilax.inspection.speed import Speed
from tilax.ir import Kernel, traverse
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
    kernel, is_tried = built.final, speed is not None and can_sample()
    profile = built.profiling.profile(operands) if is_tried else None
    if speed and profile:
        shares, is_long = profile.shares, speed.seconds * profile.own_share >= _WORTH_THREADS_SECONDS
    else:
        estimates = built.profiling.writer.estimates
        total = estimates.total()
        shares, is_long = {site: work / total for site, work in estimates.items() if work}, total >= _WORTH_THREADS_WORK
    tally, waits = Tally(), speed and ("memory" in speed.beaten or (speed.is_near_peak and speed.limit == "memory"))
    operations: ByPlace = dict(reversed(list(costly_operations(program.body)))) if program else {}  # A line's first.
    tally.add_sites(
        shares, operations, dict(findings.recomputed(kernel)), findings.MEMORY if waits else findings.ARITHMETIC
    )
    if is_long:
        threads = min(host.usable_cpus(), settings.integer("TILAX_NUM_THREADS", sys.maxsize, lowest=1))
        tally.add_serial(shares, axes, threads, kernel.team is not None)
        if profile and not profile.is_disturbed and _may_be_uneven(kernel, shares, threads):
            tally.add_imbalance(shares, profile.imbalance)
    is_too_short = is_tried and not profile
    found = [] if is_too_short else tally.findings(is_measured=profile is not None)
    by_place: Counter[Location | None] = Counter()
    for site, share in shares.items():
        by_place.update({site.loc: share})
    why = "it is too small a part of its call" if is_too_short else "that needs Linux with glibc"
    listed = _listed(kernel, by_place, found, timed=profile is not None)
    return replace(listed, profile=profile, unsampled=why if speed and not profile else "")


def _may_be_uneven(kernel: Kernel, sites: Iterable[Site], threads: int) -> bool:
    """Many equal programs finish together, unless the machine holds a thread back."""
    varies = any(traverse.blocks(op) and not is_fixed(op) for op in traverse.walk(kernel.body))
    return varies or any(threads < site.tasks < _MANY_TASKS * threads and site.tasks % threads for site in sites)


def on_gpu(built: Build, axes: Sequence[AxisReport]) -> Hotspots:
    found = findings.unmeasured(built.costs)
    if culprit := next((axis for axis in axes if axis.is_serial), None):
        found = [_blaming(finding, culprit) if finding.cause == "programs" else finding for finding in found]
    places = Counter(op.loc for op in traverse.walk(built.final.body))
    return _listed(built.final, {loc: count / places.total() for loc, count in places.items()}, found, timed=False)


def _blaming(finding: Finding, axis: AxisReport) -> Finding:
    text = f"{finding.text}, and the steps of {axis.name} must keep their order ({axis.reason.rstrip('.')})"
    return replace(finding, text=text, loc=axis.loc or finding.loc)


def _listed(kernel: Kernel, weights: Mapping[Location | None, float], found: list[Finding], *, timed: bool) -> Hotspots:
    weights = {loc: weight for loc, weight in weights.items() if timed or loc != kernel.loc}
    return Hotspots(list_source(weights, [finding.loc for finding in found[:SHOWN]], kernel.loc, timed=timed), found)
