"""Running a list of passes, and keeping what each one made for whoever asks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar

from tilax.ir import Block, Kernel

Subject = TypeVar("Subject", Kernel, Block)
Arguments = ParamSpec("Arguments")

# The name of a list of passes with what it was given, and then each pass that made something new, with its result.
History: TypeAlias = list[tuple[str, Any]]
_histories: ContextVar[list[History] | None] = ContextVar("histories", default=None)


@contextmanager
def recorded_passes() -> Iterator[list[History]]:
    """Collect the history of each list of passes that this thread starts."""
    histories: list[History] = []
    token = _histories.set(histories)
    try:
        yield histories
    finally:
        _histories.reset(token)


class PassManager(Generic[Subject]):
    """Holds a kernel, or the body of one, while passes rewrite it."""

    def __init__(self, name: str, subject: Subject, *, without: Collection[str] = ()) -> None:
        """It skips the passes that `without` names."""
        self._without = without
        self.result: Subject = subject
        self._history: History | None = None
        if (histories := _histories.get()) is not None:
            self._history = [(name, subject)]
            histories.append(self._history)

    def run(
        self,
        step: Callable[Concatenate[Subject, Arguments], Subject],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> bool:
        """Run a pass, and say whether it made a new object."""
        if step.__name__ in self._without:
            return False
        before = self.result
        self.result = step(before, *arguments, **options)
        if self.result is not before and self._history is not None:
            self._history.append((step.__name__, self.result))
        return self.result is not before
