"""Optimisation remarks: why a pass or an analysis decided as it did. `explain` prints them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeAlias

from tilax.errors import Location
from tilax.ir.values import Value

# A rewrite that was made, one that was not, or a proof that ran out of its budget.
RemarkKind: TypeAlias = Literal["done", "missed", "budget"]


class Remark(NamedTuple):
    kind: RemarkKind
    text: str  # One sentence in the user's terms.
    loc: Location | None = None
    counter: Value | None = None  # That of the loop which it keeps in order.


_remarks: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def wants_remarks() -> bool:
    """Whether anyone is listening, so that an analysis which only serves a remark is worth its time."""
    return _remarks.get() is not None


def remark(kind: RemarkKind, text: str, loc: Location | None = None, *, counter: Value | None = None) -> None:
    if (remarks := _remarks.get()) is not None:
        remarks.append(Remark(kind, text, loc, counter))


@contextmanager
def collected_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _remarks.set(remarks)
    try:
        yield remarks
    finally:
        _remarks.reset(token)
