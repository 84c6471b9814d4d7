"""Runs commands in turn under one deadline, and keeps a report of them that is true whenever it is cut short."""

import contextlib
import enum
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_POLL_SECONDS = 0.25
_TAIL = 6000  # Characters.


class Status(enum.Enum):
    NOT_RUN = "NOT RUN"
    UNFINISHED = "UNFINISHED"  # It was running when the report was last written.
    TIMED_OUT = "TIMED OUT"
    FAILED = "FAILED"
    PASSED = "passed"


@dataclass(frozen=True)
class Reading:
    """What a command's output shows so far."""

    summary: str
    details: str = ""
    is_complete: bool = False  # Whether it shows that all the work was done. An exit status of 0 is not enough.
    has_fault: bool = False


@dataclass
class Step:
    name: str
    share: float  # Of the time, beside the shares of the steps still to come.
    command: Sequence[str]
    read: Callable[[str], Reading]
    environment: Mapping[str, str] = field(default_factory=dict)  # What it adds.
    obstacle: str = ""  # Why it cannot run, if that is so.
    status: Status = Status.NOT_RUN
    seconds: float = 0
    reading: Reading = Reading("")

    @property
    def has_fault(self) -> bool:
        return self.status is Status.FAILED or self.reading.has_fault


class Report:
    def __init__(self, path: Path, title: str, steps: Sequence[Step]) -> None:
        self.path, self.title, self.steps = path, title, list(steps)
        self.preface: list[str] = []

    @property
    def exit_status(self) -> int:
        """0 if every step passed, 1 if any found a fault, and otherwise 3."""
        if all(step.status is Status.PASSED for step in self.steps):
            return 0
        return 1 if any(step.has_fault for step in self.steps) else 3

    @property
    def verdict(self) -> str:
        passed = sum(step.status is Status.PASSED for step in self.steps)
        word = {0: "PASSED", 1: "FAILED", 3: "INCOMPLETE"}[self.exit_status]
        return f"{word}: {passed} of {len(self.steps)} steps passed."

    def write(self) -> None:
        """The file is replaced whole, so a kill at any moment leaves either this report or the one before."""
        lines = [f"# {self.title}", "", f"**{self.verdict}**", "", *self.preface, ""]
        lines += ["| Step | Status | Seconds | Result |", "|---|---|---|---|"]
        for step in self.steps:
            result = step.obstacle or step.reading.summary
            lines.append(f"| {step.name} | {step.status.value} | {step.seconds:.0f} | {result} |")
        for step in self.steps:
            if step.reading.details:
                lines += ["", f"## {step.name}", "", "````text", step.reading.details.strip("\n"), "````"]
        draft = self.path.with_name(f"{self.path.name}.new")
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
        draft.replace(self.path)


def run_step(step: Step, report: Report, deadline: float, folder: Path) -> None:
    """Give `step` its share of the time until `deadline`, on the monotonic clock. What it leaves goes to the rest."""
    waiting = [other for other in report.steps[report.steps.index(step) :] if not other.obstacle]
    left = deadline - time.monotonic()
    if left <= 0:
        step.obstacle = step.obstacle or "No time was left."
    try:
        if not step.obstacle:
            _watch(step, report, left * step.share / sum(other.share for other in waiting), folder)
    finally:
        report.write()


def _watch(step: Step, report: Report, seconds: float, folder: Path) -> None:
    # If this process is killed, the command must still not keep the GPU for long.
    backstop = ["timeout", "--signal=KILL", f"{seconds + 5:.1f}"] if shutil.which("timeout") else []
    start, code, output = time.monotonic(), None, ""
    with tempfile.NamedTemporaryFile(prefix="tilax-step-") as log:
        process = subprocess.Popen(
            [*backstop, *step.command],
            cwd=folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **step.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        step.status = Status.UNFINISHED
        try:
            while code is None and step.seconds < seconds:
                report.write()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    code = process.wait(min(_POLL_SECONDS, seconds - step.seconds))
                output = Path(log.name).read_text(encoding="utf-8", errors="replace")
                step.reading, step.seconds = step.read(output), time.monotonic() - start
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With any workers that it left.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # A process that is stuck in the driver may never end.
    _conclude(step, code, output)


def _conclude(step: Step, code: int | None, output: str) -> None:
    reading = step.reading
    if code == 0 and reading.is_complete and not reading.has_fault:
        step.status = Status.PASSED
        return
    step.status = Status.TIMED_OUT if code is None else Status.FAILED
    ending = "Stopped at its deadline." if code is None else f"Exit status {code}."
    if code == 0 and not reading.has_fault:
        ending = "It ended without doing all of its work."
    details = reading.details
    if output[-_TAIL:].strip() not in details:
        details += f"\n\nThe end of its output:\n{output[-_TAIL:]}"
    step.reading = Reading(f"{reading.summary} {ending}".strip(), details, has_fault=reading.has_fault)
