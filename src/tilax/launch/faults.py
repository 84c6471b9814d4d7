"""Bringing errors back from the callbacks that XLA runs, which reach the caller only as text."""

import copy
import itertools
import threading
import traceback
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, TracebackType

import jax

from tilax import _jax
from tilax.errors import KernelError, printable

_XLA_ERRORS = (jax.errors.JaxRuntimeError, ValueError)  # The second comes from the fast path of `jit`.


@dataclass
class _Record:
    serial: int
    owner: Hashable
    fault: KernelError
    is_raised: bool = False


_records: deque[_Record] = deque(maxlen=256)
_serials = itertools.count()
_lock = threading.Lock()


def record(fault: KernelError, owner: Hashable) -> None:
    """Keep a fault for `waiting_for_faults`. The copy has no traceback, which would keep the kernel's memory alive."""
    with _lock:
        _records.append(_Record(next(_serials), owner, copy.copy(fault)))


def for_xla(error: BaseException) -> Exception:
    """What a callback raises in place of `error`.

    jaxlib crashes on text that is not UTF-8. It prints the message, and the file of the traceback's last frame and
    of each of its callers, among which are the user's. So that frame is one that nothing has called.
    """
    lines = (
        traceback.format_exception_only(error) if isinstance(error, KernelError) else traceback.format_exception(error)
    )
    uncalled = FunctionType(_kernel.__code__.replace(co_filename="<tilax>"), {})().gi_frame
    return RuntimeError(printable("".join(lines))).with_traceback(TracebackType(None, uncalled, 0, 1))


def _kernel() -> Iterator[None]:
    yield


@contextmanager
def waiting_for_faults(owner: Hashable, *, unread: bool) -> Iterator[None]:
    """Wait for the kernels that the block starts, and raise a fault of theirs as itself.

    JAX remembers only the last error of each device. With `unread`, the faults of `owner` that it forgot count too.
    """
    settle()
    began, fault = next(_serials), None
    try:
        yield
        jax.effects_barrier()
    except _XLA_ERRORS as error:
        if (fault := fault_in(error)) is None:
            raise
        settle()
    if unread:
        fault = take_unraised(owner, began) or fault
    elif fault:
        take_unraised(owner, began)
    if fault:
        raise copy.copy(fault) from None


def settle() -> None:
    """Wait for this thread's kernels. Their faults are on record, and must not be taken for those of later ones."""
    try:
        jax.effects_barrier()
    except _XLA_ERRORS:
        _jax.forget_failed_effects()


def fault_in(error: BaseException) -> KernelError | None:
    """The fault whose report an error of XLA's holds."""
    if isinstance(error, KernelError):
        return None
    with _lock:
        found = [x.fault for x in _records if printable(str(x.fault)) in str(error)]
    return max(found, key=lambda fault: len(str(fault)), default=None)


def take_unraised(owner: Hashable, since: int = 0) -> KernelError | None:
    """The first fault of `owner` that has not been raised. The others are then spent too."""
    with _lock:
        records = [x for x in _records if x.owner == owner and x.serial >= since and not x.is_raised]
        for each in records:
            each.is_raised = True
    return records[0].fault if records else None
