"""Asking for the checker, as TPU code does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax

from tilax.errors import SpecError

checks_promises = jax.make_user_context(default_value=False)  # On while a kernel is traced for the checker.

_CHOICES = {
    "on_race": ("raise", "warn"),
    "out_of_bounds_reads": ("raise", "uninitialized"),
    "uninitialized_memory": ("nan", "zero"),
    "dma_execution_mode": ("on_wait", "eager"),
}


@dataclass(frozen=True, kw_only=True)
class InterpretParams:
    """Passed as `interpret=`, it runs the kernel in the checker. The last five fields are hints."""

    detect_races: bool = False
    on_race: Literal["raise", "warn"] = "raise"
    out_of_bounds_reads: Literal["raise", "uninitialized"] = "raise"
    uninitialized_memory: Literal["nan", "zero"] = "nan"
    dma_execution_mode: Literal["on_wait", "eager"] = "on_wait"
    num_cores_or_threads: int = 1
    random_seed: int | None = None
    grid_point_recorder: Callable[..., Any] | None = None
    vector_clock_size: int | None = None
    logging_mode: Any = None
    skip_floating_point_ops: bool = False
    allow_hbm_allocation_in_run_scoped: bool = False
    buffer_bounds: Literal["logical", "padded"] = "logical"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise SpecError.here(
                    f"InterpretParams.{name} has an unknown value.",
                    cause=f"It is {value!r}.",
                    fix=f"Choose {choices[0]!r} or {choices[1]!r}.",
                )

    @property
    def num_cores_per_device(self) -> int:
        return self.num_cores_or_threads

    def get_vector_clock_size(self, num_devices: int) -> int:
        """`vector_clock_size`, or by default two entries for each core. The checker's own clocks grow as needed."""
        return self.vector_clock_size or 2 * num_devices * self.num_cores_or_threads


_DEFAULTS = InterpretParams()
_forced = jax.make_user_context(default_value=None)  # It is part of JAX's cache keys.


def force_tpu_interpret_mode(params: InterpretParams = _DEFAULTS) -> AbstractContextManager[Any]:
    """Override `interpret=` for the calls that are traced in a `with` block."""
    return _forced(params)


def set_tpu_interpret_mode(params: InterpretParams | None = _DEFAULTS) -> None:
    """Override `interpret=` for all later calls. `None` ends the override."""
    _forced.set_global(params)


def reset_tpu_interpret_mode_state() -> None:
    """A hint. The interpreter keeps nothing from one call to the next."""


def interpret_params(interpret: Any) -> InterpretParams | None:
    """What a call that is traced now, with this `interpret=`, asks of the checker."""
    params = _forced.value or interpret
    return params if isinstance(params, InterpretParams) else None
