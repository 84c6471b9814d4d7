"""The progress bar."""

import shutil
import sys
import time

from tilax.tuning.search import Search

_WIDTH = 20


class Progress:
    """By default a terminal or a notebook gets a bar, and a log gets a line at each end of the search."""

    def __init__(self, name: str, budget: float, shown: bool | None) -> None:
        self._name, self._budget, self._start, self._length = name, budget, time.monotonic(), 0
        self._is_quiet = shown is False or sys.stderr is None
        self._has_bar = not self._is_quiet and (shown or sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._write(f"Tuning {name} for up to {budget:g} s", is_kept=not self._has_bar)

    def update(self, search: Search) -> None:
        if self._has_bar:
            filled = min(_WIDTH, int(_WIDTH * (time.monotonic() - self._start) / self._budget))
            best = f", best {1e3 * search.seconds:.3g} ms" if search.best else ""
            line = f"Tuning {self._name} [{'#' * filled:-<{_WIDTH}}] {self._counts(search)}{best}"
            self._write(line[: shutil.get_terminal_size().columns - 1], is_kept=False)

    def close(self, search: Search, is_finished: bool) -> None:
        verb = "Tuned" if is_finished and search.best else "Stopped tuning"
        best = f": {search.best} takes {1e3 * search.seconds:.3g} ms" if search.best else ""
        self._write(f"{verb} {self._name} ({self._counts(search)}){best}", is_kept=True)

    def _counts(self, search: Search) -> str:
        return f"{time.monotonic() - self._start:.0f} s, {len(search.tried)} tried, {len(search.dropped)} dropped"

    def _write(self, line: str, is_kept: bool) -> None:
        if not self._is_quiet:
            text = "\r" + line.ljust(self._length) if self._has_bar else line
            print(text, end="\n" if is_kept else "", file=sys.stderr, flush=True)
            self._length = len(line)
