"""Turning the checker on."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tilax.backends.checks import Checks, Response
from tilax.errors import KernelError, SetupError
from tilax.ir import Kernel
from tilax.language.gpu.interpret import InterpretGPUParams
from tilax.language.tpu.interpret import interpret_params
from tilax.launch import faults
from tilax.runtime import settings

SCREENED_FROM = 2**17  # Elements, in all operands.
_SETTINGS = {"0": None, "1": Checks(), "nans": Checks(nans=True)}
_strict = jax.make_user_context(default_value=None)  # It is part of JAX's cache keys.


@contextmanager
def checked(*, nans: bool = False) -> Iterator[None]:
    """Run the kernels of this block in the checker, which raises a `KernelError` at the first fault.

    With `nans`, a NaN in an output is a fault too, and is traced to the operation that made it. Under `jit`, an error
    may surface only when the block ends.
    """
    owner = threading.get_ident()
    with _strict(Checks(nans=nans, owner=owner)), faults.waiting_for_faults(owner, unread=True):
        yield


def raising_faults() -> AbstractContextManager[None]:
    """Wait for the one kernel that the block starts, and raise its fault as itself."""
    return faults.waiting_for_faults(_strict.value and _strict.value.owner, unread=False)


def exit_on_fault(error: BaseException | None) -> None:
    """Under TILAX_CHECK, end a program, which has raised `error` or none, with the report of its first fault."""
    if settings.check() == "0":
        return
    faults.settle()
    fault = faults.take_unraised(None) or (error and faults.fault_in(error)) or error
    if isinstance(fault, KernelError):
        raise SystemExit(f"tilax: {fault}") from None


def screened(kernel: Kernel, checks: Checks) -> Kernel | None:
    """The form of `kernel` that tells at compiled speed whether it may have a fault, if that is worth compiling."""
    from tilax.backends.checker.screen import can_screen, screen

    is_worth = sum(buffer.size for buffer in kernel.operands) >= SCREENED_FROM and jax.default_backend() == "cpu"
    return screen(kernel, checks) if is_worth and can_screen(kernel, checks) else None


def requested_checks(interpret: Any) -> Checks | None:
    """For a call that is traced now, with this `interpret=`."""
    setting = settings.check()
    if setting not in _SETTINGS:
        raise SetupError(f"TILAX_CHECK is {setting!r}.", fix='Set it to 1, to "nans" or to 0.')
    strict: Checks | None = _strict.value or _SETTINGS[setting]
    if (params := interpret_params(interpret)) is None:
        return strict
    races: Response = params.on_race if params.detect_races else "ignore"
    lenient = Checks(
        races=races,
        copies=races if params.detect_races or params.dma_execution_mode == "eager" else "raise",
        undefined="warn" if params.uninitialized_memory == "nan" else "ignore",
        reads_out_of_bounds=params.out_of_bounds_reads == "uninitialized",
        fills_with_nan=params.uninitialized_memory == "nan",
    )
    if isinstance(params, InterpretGPUParams):
        undefined = races if params.detect_races and lenient.fills_with_nan else lenient.undefined
        lenient = replace(lenient, undefined=undefined, allows_unwritten=True)
    asked = {
        "revisits": not isinstance(params, InterpretGPUParams),
        "seed": params.random_seed,
        "cores": params.num_cores_or_threads,
        "recorder": _recorder(params.grid_point_recorder),
    }
    return replace(strict or lenient, **asked)  # type: ignore[arg-type]


@functools.lru_cache(64)
def _recorder(given: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A function of the grid point and the core. Newer versions of JAX also pass a recorder a token, first."""
    takes_token = given is not None and len(inspect.signature(given).parameters) == 3
    return functools.partial(given, np.int32(0)) if given and takes_token else given
