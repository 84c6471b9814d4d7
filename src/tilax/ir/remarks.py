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


# These are the work that the user asked for. Any other cause is time that another spelling could save.
_WORK = ("dot", "function", "operation", "arithmetic", "memory", "page faults")


class Cost(NamedTuple):
    """A remark on code that may be slow. `explain` makes a finding of it, with its line and the time that it took."""

    cause: str  # One of those that docs/explain.md lists.
    text: str  # What the compiler did, and why. It and `fix` are clauses.
    fix: str
    part: float = 1.0  # Of the code's time, how much is due to this cause.

    @property
    def is_waste(self) -> bool:
        return self.cause not in _WORK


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
