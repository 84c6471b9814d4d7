"""Source locations, and the errors that point at them."""

from __future__ import annotations

import linecache
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line of the user's source, and the call that led there."""

    file: str
    line: int
    function: str = ""
    columns: tuple[int, int] | None = None
    caller: Location | None = None

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def excerpt(self) -> str:
        """The chain of calls, outermost first, each with its source line and carets."""
        lines = [self.caller.excerpt()] if self.caller else []
        lines.append(f"  {self.file}:{self.line}" + (f", in {self.function}" if self.function else ""))
        source = linecache.getline(self.file, self.line).rstrip()
        if text := source.lstrip():
            lines.append(f"    {text}")
            if self.columns:
                # Python counts columns in UTF-8 bytes.
                start, end = (len(source.encode()[:n].decode(errors="ignore")) for n in self.columns)
                indent = len(source) - len(text)
                lines.append(" " * (4 + max(0, start - indent)) + "^" * max(1, end - start))
        return "\n".join(lines)


DEADLOCK_SUMMARY = "Deadlock: every core that has not finished is waiting."
DEADLOCK_CAUSE = "No one is left to send the signals or copies that these waits need."
DEADLOCK_FIX = "Match each wait with signals or copies of the same total, aimed at that core and started before it."


def report(summary: str, loc: Location | None = None, cause: str = "", fix: str = "") -> str:
    """Lay out what happened, where, why, and what to do about it."""
    parts = [summary, loc.excerpt() if loc else "", cause and f"Cause: {cause}", fix and f"Fix: {fix}"]
    return printable("\n".join(part for part in parts if part))


def report_around(summary: str, loc: Location | None, fix: str, *, has_cause: bool) -> tuple[str, str]:
    """The parts of a report before and after its cause, which compiled code fills in."""
    return report(summary, loc) + "\nCause: " * has_cause, printable(fix and f"\nFix: {fix}")


def printable(text: str) -> str:
    """`text` with escapes for what a UTF-8 C string cannot hold, such as the bytes of a Latin-1 path."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


class TilaxError(Exception):
    """A problem that the user can mend."""

    def __init__(self, summary: str, loc: Location | None = None, *, cause: str = "", fix: str = "") -> None:
        super().__init__(report(summary, loc, cause, fix))
        self.loc = loc


class SpecError(TilaxError, ValueError):
    """An argument, spec, shape or dtype that the language does not allow."""


class ArgumentTypeError(TilaxError, TypeError):
    """An argument of the wrong type."""


class LoweringException(TilaxError):
    """A kernel that cannot be compiled."""


class UnsupportedError(LoweringException, NotImplementedError):
    """A valid program that uses something which Tilax or the chosen backend lacks."""


def no_derivative(what: str, loc: Location | None, alternative: str = "") -> UnsupportedError:
    fix = "give the call its own derivative with jax.custom_vjp."
    return UnsupportedError(
        f"{what} has no derivative.",
        loc,
        cause="Tilax cannot work out how it passes a change from the kernel's inputs to its outputs.",
        fix=f"{alternative}, or {fix}" if alternative else fix.capitalize(),
    )


class LimitError(LoweringException, ValueError):
    """A kernel past a documented limit."""


class KernelError(TilaxError):
    """A fault in what a kernel does when it runs."""


class BoundsError(KernelError, IndexError, ValueError):
    """An access outside the Ref or view that it indexes."""


class RaceError(KernelError):
    """Two accesses to one element, at least one a write, that nothing orders."""


class SetupError(TilaxError, RuntimeError):
    """Something that Tilax needs from the machine is missing or broken."""


class InternalError(Exception):
    """A bug in Tilax. It is never the user's mistake."""


class TilaxWarning(UserWarning):
    """The kernel runs, but not as its author may expect."""


_recorded: ContextVar[list[str] | None] = ContextVar("recorded_warnings", default=None)


def warn(summary: str, loc: Location | None = None, *, cause: str = "", fix: str = "") -> None:
    text = report(summary, loc, cause, fix)
    if loc is not None and (reports := _recorded.get()) is not None:
        reports.append(text)
    warnings.warn(text, TilaxWarning, stacklevel=2)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Also collect the warnings about the user's code that this thread gives."""
    reports: list[str] = []
    token = _recorded.set(reports)
    try:
        yield reports
    finally:
        _recorded.reset(token)
