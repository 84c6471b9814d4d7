"""Filling in the format of a print, but for the values that are known only when it runs."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from tilax import formats
from tilax.errors import Location, SpecError, TilaxError, UnsupportedError, printable

_EDGE = "\ud800"  # Around the mark of a field. No printable text holds a lone surrogate.
_MARK = re.compile(f"{_EDGE}([0-9]+):([^{_EDGE}]*){_EDGE}")


@dataclass(frozen=True)
class Field:
    """Stands for an array among the arguments of a print."""

    position: int
    dtype: Any
    constant: Any = None  # Its value, if it is a literal.

    def __repr__(self) -> str:
        return self.mark("")

    def mark(self, spec: str) -> str:
        return f"{_EDGE}{self.position}:{spec}{_EDGE}"


def count_marks(fmt: str, loc: Location | None) -> int:
    """How many values a format takes."""

    def names(text: str) -> list[str]:
        marks = [(name, spec or "") for _, name, spec, _ in string.Formatter().parse(text) if name is not None]
        return [found for name, spec in marks for found in (re.split(r"[.\[]", name)[0], *names(spec))]

    try:
        found = names(fmt)
    except ValueError as error:
        raise _malformed(fmt, error, loc) from None
    return len(found) if "" in found else len(set(found))


def split_line(
    fmt: str, args: Sequence[Any], kwargs: Mapping[str, Any], fields: Mapping[int, Field], loc: Location | None
) -> list[str | tuple[int, str]]:
    """Literal text, and between it the position and the spec of each field. Values that have no marks come last."""
    marked = fmt if count_marks(fmt, loc) else fmt + " {}" * len(args)
    try:
        line = _Formatter(fields, loc).vformat(printable(marked), args, kwargs)
    except TilaxError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _malformed(fmt, error, loc) from None
    first, *rest = _MARK.split(line)
    pieces: list[str | tuple[int, str]] = [first]
    for position, spec, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pieces += (int(position), spec), text
    return [piece for piece in pieces if piece != ""]


def _malformed(fmt: str, error: Exception, loc: Location | None) -> SpecError:
    return SpecError(
        f"The format {fmt!r} cannot be filled with its values.",
        loc,
        cause=f"{type(error).__name__}: {error}.",
        fix="Write {}, {0} or {:.3f} for each value, and {{ or }} for a brace. Index an array before passing it.",
    )


class _Formatter(string.Formatter):
    def __init__(self, fields: Mapping[int, Field], loc: Location | None) -> None:
        self._fields, self._loc = fields, loc

    def format_field(self, value: Any, format_spec: str) -> str:
        spec = _MARK.sub(self._literal, format_spec)
        if isinstance(value, Field):
            if spec:
                self._check(spec, value.dtype)
            return value.mark(spec)
        if spec and isinstance(value, str) and _MARK.search(value):
            raise self._unsupported(spec, "It follows a conversion such as !r.", "Leave out the conversion.")
        # Marks may lie within the text of a tuple or a dict.
        text = format(value, spec)
        return "".join(x if n % 2 else printable(x) for n, x in enumerate(re.split(f"({_EDGE}[0-9]+:{_EDGE})", text)))

    def _literal(self, mark: re.Match[str]) -> str:
        """A field within a spec, as in `{:{}}`."""
        if (constant := self._fields[int(mark[1])].constant) is None:
            cause = "A part of it is a value that is known only when the kernel runs."
            raise self._unsupported(_MARK.sub("{}", mark.string), cause, "Give a Python int.")
        return format(constant, mark[2])

    def _check(self, spec: str, dtype: Any) -> None:
        if not isinstance(dtype, np.dtype) or dtype.kind == "c":
            fix = "Print the real and imaginary parts of a complex number, or jax.random.key_data of a key."
            raise self._unsupported(spec, f"The value has dtype {dtype}.", fix)
        if formats.parse(spec) is None and re.search(r"[cn]\Z|\d{4}|\.\d*[,_]", spec):
            cause = "Tilax lacks the types c and n, and groups no digits after the point."
            fix = f"Use one of b, d, o, x, X, e, E, f, F, g, G and %, with sizes up to {formats.LONGEST}."
            raise self._unsupported(spec, cause, fix)
        try:
            format(0.0 if jnp.issubdtype(dtype, jnp.floating) else 0, spec)
        except ValueError as error:
            fix = "Use d, x, o or b for integers and f, e or g for floats, or convert the value with .astype."
            summary = f"The format spec {spec!r} does not suit a value of dtype {dtype}."
            raise SpecError(summary, self._loc, cause=f"{error}.", fix=fix) from None
        if formats.parse(spec) is None:
            raise self._unsupported(spec, "Tilax does not know this form.", "Write it as in {:>+8.3f}.")

    def _unsupported(self, spec: str, cause: str, fix: str) -> UnsupportedError:
        return UnsupportedError(f"The format spec {spec!r} is not supported.", self._loc, cause=cause, fix=fix)
