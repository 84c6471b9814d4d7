"""Source locations, and the errors that point at them."""

import functools
import importlib.resources
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any, Self, TypeAlias

Frame: TypeAlias = tuple[CodeType, int]  # The code, and the offset of the instruction that it is running.

JAX_FOLDER = str(importlib.resources.files("jax"))
_NUMPY_FOLDER = str(importlib.resources.files("numpy"))
_PYTHON_FOLDER = os.path.dirname(functools.__file__)
_TILAX_FOLDER = os.path.dirname(__file__)
_OWN_FOLDERS = tuple(folder + os.sep for folder in (JAX_FOLDER, _NUMPY_FOLDER, _TILAX_FOLDER, f"{_TILAX_FOLDER}_hook"))
_KERNEL_FOLDERS = (os.path.join(JAX_FOLDER, "experimental", "pallas", "ops"), os.path.join(_TILAX_FOLDER, "ops"))


@dataclass(frozen=True, slots=True)
class Location:
    """A span on one line of the user's source, and the call that led there."""

    file: str
    line: int
    function: str = ""
    columns: tuple[int, int] | None = None
    caller: "Location | None" = None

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


def is_user_code(code: CodeType) -> bool:
    is_generated = code.co_filename == "<string>" and code.co_name == "__init__"  # By `dataclasses`.
    return not is_generated and is_user_file(code.co_filename)


@functools.cache
def is_user_file(path: str) -> bool:
    if path.startswith(_KERNEL_FOLDERS):
        return True
    in_python = os.path.dirname(path) == _PYTHON_FOLDER or path.startswith("<frozen")
    return not (in_python or path.startswith(_OWN_FOLDERS))


@functools.lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


def locate(frame: Frame, caller: Location | None = None) -> Location:
    code, offset = frame
    line, last_line, start, end = _positions(code)[max(offset, 0) // 2]
    columns = (start, end) if line == last_line and start is not None else None
    return Location(code.co_filename, line or code.co_firstlineno, code.co_name, columns, caller)


def caller_location() -> Location | None:
    """The innermost line of the user's that is running now."""
    frame = sys._getframe().f_back
    while frame and not is_user_code(frame.f_code):
        frame = frame.f_back
    return locate((frame.f_code, frame.f_lasti)) if frame else None


def error_location(error: BaseException) -> Location | None:
    """The innermost line of the user's that `error` passed through."""
    found, entry = None, error.__traceback__
    while entry:
        if is_user_code(entry.tb_frame.f_code):
            found = locate((entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return found


def function_location(function: Any) -> Location | None:
    """Where the user defined `function`."""
    while not hasattr(function, "__code__") and hasattr(function, "func"):
        function = function.func
    code = getattr(function, "__code__", None)
    if code is None or not is_user_code(code):
        return None
    return Location(code.co_filename, code.co_firstlineno, code.co_name)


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


class _UsageError(TilaxError):
    """An error that a call of Tilax can raise about its own arguments."""

    @classmethod
    def here(cls, summary: str, *, cause: str = "", fix: str = "") -> Self:
        """The error, at the line of the user's that is running now."""
        return cls(summary, caller_location(), cause=cause, fix=fix)


class SpecError(_UsageError, ValueError):
    """An argument, spec, shape or dtype that the language does not allow."""


class ArgumentTypeError(_UsageError, TypeError):
    """An argument of the wrong type."""


class LoweringException(TilaxError):
    """A kernel that cannot be compiled."""


class UnsupportedError(LoweringException, _UsageError, NotImplementedError):
    """A valid program that uses something which Tilax or the chosen backend lacks."""


def no_derivative(what: str, loc: Location | None, alternative: str = "") -> UnsupportedError:
    fix = "give the call its own derivative with jax.custom_vjp."
    return UnsupportedError(
        f"{what} has no derivative.",
        loc,
        cause="Tilax cannot work out how it passes a change from the kernel's inputs to its outputs.",
        fix=f"{alternative}, or {fix}" if alternative else fix.capitalize(),
    )


class LimitError(LoweringException, _UsageError, ValueError):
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
