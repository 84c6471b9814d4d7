"""A kernel's source, with a share of the time beside each line."""

import ast
import linecache
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from tilax.errors import Location

_LEAST_WEIGHT = 0.02  # A function that has less, with all that it calls, is left out.
_LEAST_SHOWN = 0.005
_LONG = 40  # Lines. A longer listing is folded,
_CONTEXT = 2  # but for so many on either side of a line that matters.


@dataclass(frozen=True, slots=True)
class Line:
    file: str
    number: int
    text: str
    share: float  # Of the time, without that of the functions which it calls.
    with_calls: float

    @property
    def label(self) -> str:
        """A line whose time is mostly in its calls has that in brackets, as it counts again where it is spent."""
        if self.with_calls >= _LEAST_SHOWN and self.share < self.with_calls / 2:
            return f"({self.with_calls:.0%})"
        return f"{self.share:.0%}" if self.share >= _LEAST_SHOWN else ""


@dataclass(frozen=True, slots=True)
class Stretch:
    """Adjacent lines."""

    lines: Sequence[Line]
    is_folded: bool
    starts_file: bool
    follows_gap: bool


def chain(loc: Location | None) -> list[Location]:
    """The calls that lead to `loc`, outermost first, and then `loc`."""
    return [*chain(loc.caller), loc] if loc else []


def list_source(
    weights: Mapping[Location | None, float], marked: Collection[Location | None], call: Location | None, *, timed: bool
) -> list[Line]:
    """The functions that have weight or are `marked`. Of the one that makes the `call`, only that line is listed."""
    own: Counter[tuple[str, int]] = Counter()
    total: Counter[tuple[str, int]] = Counter()
    spans: Counter[tuple[str, int, int]] = Counter()
    sources = _Sources()
    for loc, weight in [*weights.items(), *((loc, 0.0) for loc in marked)]:
        frames = chain(loc)
        own.update({(frame.file, frame.line): weight for frame in frames[-1:]})
        total.update({(frame.file, frame.line): weight for frame in frames})
        around = [(frame.file, frame.line, frame.line) if frame == call else sources.span(frame) for frame in frames]
        spans.update(dict.fromkeys(around, weight + (loc in marked) * _LEAST_WEIGHT))
    # The heaviest is the kernel itself, and its file comes first.
    wanted = [span for span, weight in spans.most_common() if weight >= _LEAST_WEIGHT]
    files = list(dict.fromkeys(file for file, _, _ in wanted))
    places = sorted({(files.index(file), n) for file, first, last in wanted for n in range(first, last + 1)})
    return [
        Line(file, n, linecache.getline(file, n).rstrip(), own[file, n] * timed, total[file, n] * timed)
        for file, n in ((files[index], n) for index, n in places)
    ]


class _Sources:
    def __init__(self) -> None:
        self._functions: dict[str, list[tuple[str, int, int]]] = {}

    def span(self, loc: Location) -> tuple[str, int, int]:
        """The lines of the function that `loc` is in. Without its source, that is the one line."""
        if loc.file not in self._functions:
            self._functions[loc.file] = list(_functions(loc.file))
        found = [x[1:] for x in self._functions[loc.file] if x[0] == loc.function and x[1] <= loc.line <= x[2]]
        return loc.file, *max(found, default=(loc.line, loc.line))


def _functions(file: str) -> Iterator[tuple[str, int, int]]:
    with suppress(SyntaxError, ValueError):  # The file may have been edited since, or be a notebook's cell.
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                yield getattr(node, "name", "<lambda>"), node.lineno, node.end_lineno or node.lineno


def stretches(lines: Sequence[Line], marked: Collection[tuple[str, int]]) -> Iterator[Stretch]:
    hot = {(line.file, line.number) for line in lines if line.label} | set(marked)
    hot |= {(line.file, line.number) for line in lines[:1]}

    def key(entry: tuple[int, Line]) -> tuple[str, int, bool]:
        position, line = entry
        near = ((line.file, line.number + step) for step in range(-_CONTEXT, _CONTEXT + 1))
        return line.file, line.number - position, len(lines) <= _LONG or not hot.isdisjoint(near)

    last_file, last_offset = None, 0
    for (file, offset, is_shown), group in groupby(enumerate(lines), key):
        run = [line for _, line in group]
        is_folded = not is_shown and len(run) > _CONTEXT
        yield Stretch(run, is_folded, file != last_file, file == last_file and offset != last_offset)
        last_file, last_offset = file, offset
