"""A report as one HTML page. All that a user wrote goes through `escape`, and none of it into the script."""

import json
from dataclasses import asdict, replace
from html import escape
from importlib import resources

from tilax.errors import Location
from tilax.inspection.blocks import Walk
from tilax.inspection.findings import Finding
from tilax.inspection.hotspots import SHOWN
from tilax.inspection.listing import Line, chain
from tilax.inspection.report import NO_KERNELS, KernelReport, Report

_SHORT_CHAIN = 2  # Calls. Of a longer chain, only the last is shown until the reader asks.


def render(report: Report) -> str:
    style, script = (resources.files(__package__).joinpath(x).read_text("utf-8") for x in ("page.css", "page.js"))
    links = "".join(f'<a href="#kernel-{n}">{escape(x.name)}</a>' for n, x in enumerate(report.kernels))
    kernels = "".join(_kernel(n, kernel, report.language) for n, kernel in enumerate(report.kernels))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tilax: {escape(", ".join(kernel.name for kernel in report.kernels))}</title><style>{style}</style></head>
<body><header><b>tilax explain</b><nav>{links}</nav><span>{escape(report.machine or report.target)}</span></header>
<main>{kernels or NO_KERNELS}</main><script>{script}</script></body></html>
"""


def _kernel(number: int, kernel: KernelReport, language: str) -> str:
    axes = [
        _item(_badge(x.order, x.parallel), f"{x.title}. {x.reason}" if x.reason else x.title, x.loc)
        for x in kernel.axes
    ]
    checks = [_item(_badge(check.kind, False), check.summary, check.loc) for check in kernel.checks]
    speed = "".join(_item("", line) for line in kernel.performance())
    cards = [_card("Speed", f"{_gauge(kernel)}<ul>{speed}</ul>")]
    if kernel.code:
        cards = [
            _card("Grid", f"<ul>{''.join(axes) or '<li>none</li>'}</ul>"),
            *cards,
            _card("Tiles", f"<ul>{''.join(_item('', line) for line in kernel.tiles)}</ul>"),
            _card("Bounds checks left", f"<ul>{''.join(checks) or '<li>none</li>'}</ul>"),
        ]
    if kernel.sharding:
        lines = "".join(_item(_badge(x.kind, x.kind in ("rule", "sharded")), x.text, x.loc) for x in kernel.sharding)
        cards.append(_card("Sharding", f"<ul>{lines}</ul>", "wide"))
    if kernel.remarks:
        remarks = "".join(_item(_badge(x.kind, x.kind == "done"), x.text, x.loc) for x in kernel.remarks)
        cards.append(_card("Remarks", f"<ul>{remarks}</ul>", "wide"))
    if kernel.walk:
        cards.insert(0, _card("Blocks", _walk(kernel.walk), "wide"))
    if kernel.code:
        cards[:0] = [
            _card("Findings", _findings(kernel, number), "wide"),
            _card(escape(kernel.source_title()), _heat_map(kernel, number), "wide"),
        ]
    tabs = "".join(f"<button>{escape(name)}</button>" for name, _ in kernel.passes)
    stages = "".join(f"<pre>{escape(ir)}</pre>" for _, ir in kernel.passes)
    cards.append(_card("IR after each pass", f'<div class="tabs">{tabs}</div>{stages}', "wide passes"))
    if kernel.code:
        cards.append(_card(f"Generated {language}", f'<pre class="code">{escape(kernel.code)}</pre>', "wide"))
    title = f"<h1>{escape(kernel.name)}</h1><small>{escape(str(kernel.loc or ''))}</small>"
    return f'<article id="kernel-{number}">{title}<div class="cards">{"".join(cards)}</div></article>'


def _card(title: str, body: str, classes: str = "") -> str:
    return f'<section class="{classes}"><h2>{title}</h2>{body}</section>'


def _badge(text: str, is_good: bool) -> str:
    return f'<span class="badge {"good" if is_good else "warn"}">{text}</span>'


def _item(badge: str, text: str, loc: Location | None = None) -> str:
    return f"<li>{badge}{escape(text)}{_excerpt(loc) if loc else ''}</li>"


def _excerpt(loc: Location) -> str:
    if loc.caller is None or len(chain(loc)) <= _SHORT_CHAIN:
        return f"<pre>{escape(loc.excerpt())}</pre>"
    callers = f"<summary>{len(chain(loc.caller))} calls lead here</summary><pre>{escape(loc.caller.excerpt())}</pre>"
    return f'<details class="chain">{callers}</details><pre>{escape(replace(loc, caller=None).excerpt())}</pre>'


def _findings(kernel: KernelReport, number: int) -> str:
    rows = {(line.file, line.number): f"line-{number}-{row}" for row, line in enumerate(kernel.lines)}

    def item(finding: Finding) -> str:
        where = escape(finding.where(kernel.file))
        if row := finding.loc and rows.get((finding.loc.file, finding.loc.line)):
            where = f'<a href="#{row}">{where}</a>'
        share = "" if finding.share is None else f"{finding.share:.0%}"
        fix = f"<small>{escape(finding.fix[0].upper() + finding.fix[1:])}.</small>"
        return f"<li><b>{share}</b><p>{where}: {escape(finding.text)}.{fix}</p></li>"

    return f'<ol class="findings">{"".join(map(item, kernel.findings[:SHOWN]))}</ol>' if kernel.findings else "none"


def _heat_map(kernel: KernelReport, number: int) -> str:
    hottest = max((line.share for line in kernel.lines), default=0) or 1
    rows = {line: row for row, line in enumerate(kernel.lines)}

    def row(line: Line) -> str:
        cells = f"<b>{line.label}</b><i>{line.number}</i><code>{escape(line.text)}</code>"
        return (
            f'<div class="line" id="line-{number}-{rows[line]}" style="--heat:{line.share / hottest:.3f}">{cells}</div>'
        )

    parts = []
    for stretch in kernel.source_stretches():
        lines = "".join(map(row, stretch.lines))
        folded = f"<details><summary>{len(stretch.lines)} lines</summary>{lines}</details>"
        parts.append(f"<h3>{escape(stretch.lines[0].file)}</h3>" * stretch.starts_file + "<hr>" * stretch.follows_gap)
        parts.append(folded if stretch.is_folded else lines)
    return f'<div class="source"><div>{"".join(parts)}</div></div>'


def _gauge(kernel: KernelReport) -> str:
    if kernel.speed is None:
        return ""
    return "".join(
        f'<div class="gauge"><span>{name}</span><div><i style="width:{share:.1%}"></i></div>'
        f"<span>{share:.0%} of peak</span></div>"
        for name, share in kernel.speed.of_peaks.items()
    )


def _walk(walk: Walk) -> str:
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in walk.notes)
    data = escape(json.dumps(asdict(walk), separators=(",", ":")))
    return f'<div class="walk" tabindex="0" data-walk="{data}"></div>{notes}'
