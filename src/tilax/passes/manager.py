"""The pass manager: it runs passes, skips idle reruns, verifies, and keeps a history for whoever asks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tilax.analysis.cache import caching_in
from tilax.ir import Block, Kernel, verify
from tilax.ir.remarks import Remark, collected_remarks

Subject = TypeVar("Subject", Kernel, Block)
Arguments = ParamSpec("Arguments")


class History(list[tuple[str, Any]]):
    """The name of a list of passes with its input, then the name and result of each pass that changed the IR."""

    def __init__(self, name: str, subject: Kernel | Block) -> None:
        super().__init__([(name, subject)])
        self.remarks: list[tuple[str, Remark]] = []  # Each with its pass, which need not have changed anything.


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
    """Holds a kernel, or the body of one, while passes rewrite it.

    A pass is a pure function, which returns the same object if it changes nothing. Those that `without` names are
    skipped. `verifier` runs in `finish`, and with `verify_each` after each pass that changes something.
    """

    def __init__(
        self,
        name: str,
        subject: Subject,
        *,
        without: Collection[str] = (),
        verifier: Callable[[Any], None] = verify,
        verify_each: bool = False,
    ) -> None:
        self.result: Subject = subject
        self._without, self._verifier, self._verify_each = without, verifier, verify_each
        self._verified: Subject = subject
        self._idle: list[object] = []  # The runs that have left `result` as it is, with their arguments.
        self._analyses: dict[Any, Any] = {}
        self._history: History | None = None
        if (histories := _histories.get()) is not None:
            self._history = History(name, subject)
            histories.append(self._history)

    def run(
        self,
        step: Callable[Concatenate[Subject, Arguments], Subject],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> bool:
        """Run a pass, and say whether it changed anything."""
        name, before, call = step.__name__, self.result, (step, arguments, options)
        if name in self._without or call in self._idle:
            return False
        with caching_in(self._analyses), collected_remarks() if self._history else nullcontext(()) as remarks:
            self.result = step(before, *arguments, **options)
        if self._history:
            self._history.remarks += [(name, remark) for remark in remarks]
        if self.result is before:
            self._idle.append(call)
            return False
        self._idle, self._analyses = [], {}
        if self._history:
            self._history.append((name, self.result))
        if self._verify_each:
            self.finish()
        return True

    def finish(self) -> Subject:
        """The result, verified unless it is what the manager was given."""
        if self.result is not self._verified:
            self._verifier(self.result)
            self._verified = self.result
        return self.result
