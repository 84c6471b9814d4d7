"""The view of a block that has a buffer of its own, and writes through to its array."""

from __future__ import annotations

from dataclasses import dataclass

from tilax.errors import Location, UnsupportedError
from tilax.frontend.converter import Converter, Item
from tilax.frontend.views import Derived, View
from tilax.ir import Buffer, Window


@dataclass(frozen=True)
class WriteThrough(Derived):
    """Reads come from `parent`, and writes go to `home` too. If nothing reads it, `parent` is dead code."""

    home: View
    loc: Location | None

    def on_parent(self, cx: Converter, window: Window) -> Window:
        return window

    def write(self, cx: Converter, window: Window, value: Item) -> None:
        self.parent.write(cx, window, value)
        self.home.write(cx, window, value)

    def locate(self, cx: Converter, window: Window) -> tuple[Buffer, Window]:
        raise self._refusal("An atomic update, or one with repeated indices,")

    def moved_to(self, buffer: Buffer) -> View:
        raise self._refusal("A remote copy")

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{what} cannot reach an output block that has a BoundedSlice or Indirect axis.",
            self.loc,
            cause="Such a block is kept in two places.",
            fix="Work in scratch, and then store that to the block.",
        )
