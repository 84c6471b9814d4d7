"""Turning the checker on, and bringing its errors back from XLA's threads."""

import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tilax import _jax
from tilax.backends.checks import Checks, Response
from tilax.errors import KernelError, SetupError
from tilax.ir import Kernel
from tilax.language.interpret import interpret_params

SCREENED_FROM = 2**17  # Elements, in all operands.
_SETTINGS = {"0": None, "1": Checks(), "nans": Checks(nans=True)}
_strict = jax.make_user_context(default_value=None)  # It is part of JAX's cache keys.
faults: deque[KernelError] = deque(maxlen=64)  # Raised in callbacks, which reach the caller only as text.


@contextmanager
def checked(*, nans: bool = False) -> Iterator[None]:
    """Run the kernels of this block in the checker, which raises a `KernelError` at the first fault.

    With `nans`, a NaN in an output is a fault too, and is traced to the operation that made it. Under `jit`, an error
    may surface only when the block ends.
    """
    faults.clear()
    with _strict(Checks(nans=nans)), raising_faults():
        yield


@contextmanager
def raising_faults() -> Iterator[None]:
    """Wait for the kernels that the block starts, and raise a fault of theirs as itself."""
    try:
        yield
        jax.effects_barrier()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, KernelError) or not faults or "callback" not in str(error):
            raise
    if faults:
        with suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        _jax.forget_failed_effects()
        fault = faults[0]
        faults.clear()
        raise fault.with_traceback(None) from None


def exit_on_fault(error: BaseException | None) -> None:
    """End a program, which has raised `error` or none, with the report of its first fault if it has one."""
    try:
        with raising_faults():
            if isinstance(error, KernelError):
                raise error
    except KernelError as fault:
        raise SystemExit(f"tilax: {fault}") from None


def screened(kernel: Kernel, checks: Checks) -> Kernel | None:
    """The form of `kernel` that tells at compiled speed whether it may have a fault, if that is worth compiling."""
    from tilax.backends.checker.screen import can_screen, screen

    is_worth = sum(buffer.size for buffer in kernel.operands) >= SCREENED_FROM and jax.default_backend() == "cpu"
    return screen(kernel, checks) if is_worth and can_screen(kernel, checks) else None


def run_checked(kernel: Kernel, checks: Checks, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    from tilax.backends.checker import check

    try:
        return check(kernel, inputs, checks)
    except KernelError as fault:
        faults.append(fault)
        raise


def requested_checks(interpret: Any) -> Checks | None:
    """For a call that is traced now, with this `interpret=`."""
    setting = os.environ.get("TILAX_CHECK") or "0"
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
    order = {
        "seed": params.random_seed,
        "cores": params.num_cores_or_threads,
        "recorder": _recorder(params.grid_point_recorder),
    }
    return replace(strict or lenient, **order)  # type: ignore[arg-type]


@functools.lru_cache(64)
def _recorder(given: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """A function of the grid point and the core. Newer versions of JAX also pass a recorder a token, first."""
    takes_token = given is not None and len(inspect.signature(given).parameters) == 3
    return functools.partial(given, np.int32(0)) if given and takes_token else given
