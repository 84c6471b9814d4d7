"""What the text of a printed value is. `include/text.h` of the CPU backend does the same in C."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Piece = TypeVar("Piece")

LONGEST = 1000  # Width or precision.
_GRAMMAR = re.compile(
    r"(?:(?P<fill>.)?(?P<align>[<>=^]))?(?P<sign>[-+ ]?)(?P<z>z?)(?P<alternate>#?)(?P<zero>0?)(?P<width>\d*)"
    r"(?P<group>[,_]?)(?:\.(?P<precision>\d+))?(?P<kind>[bdoxXeEfFgG%]?)",
    re.ASCII | re.DOTALL,
)


class Spec(str):
    """In the text of a `Print`, a format spec of Python's for the value that follows. It equals no literal text."""

    def __repr__(self) -> str:
        return f"Spec({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(repr(self))


class Layout(NamedTuple):
    """The parts of a spec for a number, with the defaults filled in."""

    fill: str
    align: str
    sign: str
    drops_sign_of_zero: bool
    is_alternate: bool
    width: int
    group: str
    precision: int | None
    kind: str


def parse(spec: str) -> Layout | None:
    """None if no backend has the spec. Whether it suits a type is for Python to say."""
    found = _GRAMMAR.fullmatch(spec)
    if found is None or any(float(found[name] or 0) > LONGEST for name in ("width", "precision")):
        return None
    return Layout(
        found["fill"] or found["zero"] or " ",
        found["align"] or ("=" if found["zero"] else ">"),
        found["sign"].strip("-"),
        bool(found["z"]),
        bool(found["alternate"]),
        int(found["width"] or 0),
        found["group"],
        int(found["precision"]) if found["precision"] else None,
        found["kind"],
    )


def with_specs(text: Iterable[Piece]) -> Iterator[tuple[Piece, str]]:
    """The literal pieces and the values of a text, each with its spec, which may be empty."""
    spec = ""
    for piece in text:
        if not isinstance(piece, Spec):
            yield piece, spec
        spec = str(piece) if isinstance(piece, Spec) else ""


def render(x: NDArray[Any], spec: str = "") -> str:
    """Every element, in nested brackets. Without a spec, a float has the fewest digits that its type needs."""
    is_narrow_float = "float" in x.dtype.name and x.itemsize < 4
    return _nested(x.astype(np.float32) if is_narrow_float else x, spec, 1)


def _nested(x: NDArray[Any], spec: str, depth: int) -> str:
    if not x.ndim:
        return _single(x[()], spec) if x.dtype == np.float32 else format(x.item(), spec)
    gap = " " if x.ndim == 1 else "\n" * (x.ndim - 1) + " " * depth
    return f"[{gap.join(_nested(row, spec, depth + 1) for row in x)}]"


def _single(x: Any, spec: str) -> str:
    """A float32. XLA's threads take a subnormal one for zero, so its value comes from its bits."""
    sign, size = divmod(int(x.view(np.uint32)), 2**31)
    number = float(x) if size >= 2**23 else (-1.0) ** sign * math.ldexp(size, -149)
    if spec:
        return format(number, spec)
    if number == 0 or 1e-4 <= abs(number) < 1e6:  # Where `str` changes its notation depends on NumPy's version.
        return np.format_float_positional(x, trim="0")
    return np.format_float_scientific(x, trim="-")
