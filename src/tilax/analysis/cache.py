"""The analysis cache. IR is frozen, so what is found of an op or a block stays true. A pass manager owns the table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

Node = TypeVar("Node")
Result = TypeVar("Result")

_table: ContextVar[dict[Any, Any] | None] = ContextVar("analyses", default=None)


@contextmanager
def caching_in(table: dict[Any, Any]) -> Iterator[None]:
    token = _table.set(table)
    try:
        yield
    finally:
        _table.reset(token)


def cached(analysis: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Callers share the result, so none may change it. Outside a pass manager nothing is kept."""

    @wraps(analysis)
    def look_up(node: Node) -> Any:
        table = _table.get()
        if table is None:
            return analysis(node)
        if (analysis, node) not in table:
            table[analysis, node] = analysis(node)
        return table[analysis, node]

    return look_up
