"""Optimisation remarks: why a pass or an analysis decided as it did. `explain` prints them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilax.errors import Location

# A rewrite that was made, one that was not, or a proof that ran out of its budget.
RemarkKind: TypeAlias = Literal["done", "missed", "budget"]


@dataclass(frozen=True, slots=True)
class Remark:
    kind: RemarkKind
    text: str  # One sentence in the user's terms.
    loc: Location | None = None
    grid_axis: int | None = None  # The axis of the user's grid that it concerns.


_sink: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(kind: RemarkKind, text: str, loc: Location | None = None, *, grid_axis: int | None = None) -> None:
    if (remarks := _sink.get()) is not None:
        remarks.append(Remark(kind, text, loc, grid_axis))


@contextmanager
def collected_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _sink.set(remarks)
    try:
        yield remarks
    finally:
        _sink.reset(token)
