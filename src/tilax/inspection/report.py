"""What `explain` returns, and how it reads in a terminal."""

import html
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tilax.analysis.work import Work
from tilax.errors import Location
from tilax.inspection.axes import AxisReport
from tilax.inspection.blocks import Walk
from tilax.inspection.findings import Finding
from tilax.inspection.hotspots import SHOWN, Hotspots
from tilax.inspection.listing import Line, Stretch, stretches
from tilax.inspection.sharding import ShardingLine
from tilax.inspection.speed import Speed
from tilax.ir.remarks import Remark

NO_KERNELS = "No kernel was called."
_BEATEN = {
    "arithmetic": "It beats the peak of arithmetic, which is left out: it skips masked work, or the machine is busy.",
    "memory": "It beats the peak of memory, which is left out: its operands fit in a cache, or the machine is busy.",
}
_MOSTLY_OWN = 0.7  # Of a call. If the kernel's code is less, the rest is worth a line.


@dataclass(frozen=True, slots=True)
class Check:
    kind: Literal["stops", "masks"]  # What it does about an index that is out of bounds.
    summary: str
    loc: Location | None


@dataclass(frozen=True, slots=True)
class KernelReport:
    name: str
    loc: Location | None
    axes: list[AxisReport]
    tiles: list[str]
    checks: list[Check]
    work: Work
    speed: Speed | None
    unmeasured: str  # Why there is no `speed`.
    passes: list[tuple[str, str]]  # Each pass that changed the IR, and the IR after it.
    code: str
    walk: Walk | None
    remarks: Sequence[Remark] = ()  # What the passes did, did not do, or gave up proving.
    sharding: Sequence[ShardingLine] = ()  # A backward kernel has none: it follows its forward kernel.
    hotspots: Hotspots = field(default_factory=Hotspots)

    @property
    def lines(self) -> Sequence[Line]:
        """The kernel's source, with each line's share of the time."""
        return self.hotspots.lines

    @property
    def findings(self) -> Sequence[Finding]:
        """What makes it slow, the costliest first."""
        return self.hotspots.findings

    @property
    def file(self) -> str | None:
        return self.lines[0].file if self.lines else None

    def source_stretches(self) -> list[Stretch]:
        return list(stretches(self.lines, [(x.loc.file, x.loc.line) for x in self.findings[:SHOWN] if x.loc]))

    def source_title(self) -> str:
        if profile := self.hotspots.profile:
            return f"Time by line, from {profile.samples:,} samples" + " on a busy machine" * profile.is_disturbed
        return f"Source (not sampled, as {self.hotspots.unsampled})" if self.hotspots.unsampled else "Source"

    def performance(self) -> list[str]:
        work, speed = self.work, self.speed
        lines = [f"{_scaled(work.flops, 'FLOP')} and {_scaled(work.bytes, 'B')}"]
        if work.bytes:
            lines[0] += f", {work.flops / work.bytes:.3g} FLOP a byte"
        if not work.exact:
            lines.append("These are estimates: some branches or loops depend on data, or the grid was sampled.")
        if speed is None:
            return [*lines, f"Not measured: {self.unmeasured.rstrip('.')}."]
        rates = f"{_scaled(work.flops / speed.seconds, 'FLOP/s')} and {_scaled(work.bytes / speed.seconds, 'B/s')}"
        lines.append(f"{speed.seconds * 1e3:.3f} ms a call: {rates}")
        if (profile := self.hotspots.profile) and profile.own_share < _MOSTLY_OWN:
            rest = "The rest is JAX's dispatch, and XLA's copies of aliased operands."
            lines.append(f"The kernel's own code takes {profile.own_share:.0%} of that. {rest}")
        if speed.is_near_peak:
            lines.append(f"{speed.of_roofline:.0%} of the roofline, which {speed.limit} sets")
        elif not speed.beaten:
            lines.append(f"{speed.of_roofline:.0%} of the roofline, so neither peak is what holds it back")
        lines += [_BEATEN[name] for name in speed.beaten]
        return [*lines, f"This machine's peaks: {speed.peaks}"] if speed.peaks else lines


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    target: str  # "cpu", or a GPU such as "sm_90".
    machine: str  # Empty if the target is not this machine.
    kernels: list[KernelReport]

    @property
    def language(self) -> str:
        return "C" if self.target == "cpu" else "Triton"

    def text(self, *, passes: bool = False, code: bool | None = None) -> str:
        """By default Triton code is shown, and C, which is long, is not."""
        code = self.target != "cpu" if code is None else code
        text = "\n\n".join(self._text(kernel, passes, code) for kernel in self.kernels) or NO_KERNELS
        # A name must not be able to drive the terminal.
        return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)

    def _text(self, kernel: KernelReport, passes: bool, code: bool) -> str:
        axes = [_located(f"{x.title}: {x.order}. {x.reason}".rstrip(), x.loc) for x in kernel.axes]
        checks = [_located(f"{x.kind}: {x.summary}", x.loc) for x in kernel.checks]
        sections = {"Speed": kernel.performance()}
        if kernel.code:
            found = {"Grid": axes or ["none"], "Tiles": kernel.tiles, "Bounds checks left": checks or ["none"]}
            sections = {kernel.source_title(): _source(kernel), "Findings": _findings(kernel)} | found | sections
        if kernel.sharding:
            sections["Sharding"] = [_located(f"{x.kind}: {x.text}", x.loc) for x in kernel.sharding]
        if kernel.remarks:
            sections["Remarks"] = [_located(f"{x.kind}: {x.text}", x.loc) for x in kernel.remarks]
        if passes:
            sections |= {f"IR after {name} ({n})": [ir] for n, (name, ir) in enumerate(kernel.passes)}
        else:
            names = ", ".join(name for name, _ in kernel.passes)
            sections["Passes that changed the IR"] = textwrap.wrap(names, 100)
            sections["IR after the last"] = [kernel.passes[-1][1]]
        if code and kernel.code:
            sections[self.language] = [kernel.code]
        lines = [f"{kernel.name}{f' ({kernel.loc})' if kernel.loc else ''}, for {self.machine or self.target}"]
        for title, body in sections.items():
            lines += ["", f"  {title}", textwrap.indent("\n".join(body).rstrip(), "    ")]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def html(self) -> str:
        """A whole page, which needs no other file."""
        from tilax.inspection.page import render

        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(self.html())

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        page, style = html.escape(self.html()), "width:100%;height:720px;border:0;resize:vertical"
        return f'<iframe title="Tilax" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _source(kernel: KernelReport) -> list[str]:
    rows: list[str] = []
    for stretch in kernel.source_stretches():
        rows += [stretch.lines[0].file] * stretch.starts_file + [""] * stretch.follows_gap
        shown = [f"{line.label:>6} {line.number:>5}  {line.text.expandtabs(4)}".rstrip() for line in stretch.lines]
        rows += [f"{'...':>12}"] if stretch.is_folded else shown
    return rows


def _findings(kernel: KernelReport) -> list[str]:
    return [f"{x.where(kernel.file)}: {'; '.join(x.clauses)}." for x in kernel.findings[:SHOWN]] or ["none"]


def _located(text: str, loc: Location | None) -> str:
    return f"{text}\n{loc.excerpt()}" if loc else text


def _scaled(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} P{unit}"
