"""What a rule says about a mistake, and the error that carries it."""

import functools
from dataclasses import dataclass
from typing import Any

from tilax.errors import TilaxError, error_location, report


@dataclass(frozen=True)
class Advice:
    summary: str
    cause: str
    fix: str
    kind: type[TilaxError] = TilaxError


def restated(error: Exception, advice: Advice) -> TilaxError:
    """The report ends with the first line of `error`, which programs may match and users may search for."""
    loc = error_location(error)
    text = report(advice.summary, loc, advice.cause, advice.fix)
    first_line = str(error).partition("\n")[0]
    if first_line and first_line not in text:
        text += f"\nOriginal error: {first_line}"
    new = error_of_both(advice.kind, type(error), text)
    new.loc = loc
    for note in getattr(error, "__notes__", ()):
        new.add_note(note)
    return new


def error_of_both(ours: Any, theirs: Any, text: str) -> TilaxError:
    """An error that `except` catches as either class."""
    kind = _subclass(ours, theirs)
    error = kind.__new__(kind)
    BaseException.__init__(error, text)  # The constructors of JAX's errors take a tracer, and write their own text.
    return error


@functools.cache
def _subclass(ours: Any, theirs: Any) -> type[TilaxError]:
    if issubclass(ours, theirs):
        return ours

    def reduce(error: TilaxError) -> tuple[Any, ...]:
        """No module holds this class, so pickle could not find it by name."""
        return error_of_both, (ours, theirs, str(error)), vars(error)

    shown = {"__module__": ours.__module__, "__qualname__": f"{ours.__name__}[{theirs.__name__}]"}
    return type(theirs.__name__, (ours, theirs), {**shown, "__reduce__": reduce})
