"""Asking for the checker, as Mosaic GPU code does."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from tilax.language.tpu.interpret import InterpretParams, force_tpu_interpret_mode, set_tpu_interpret_mode


@dataclass(frozen=True, kw_only=True)
class InterpretGPUParams(InterpretParams):
    """Passed as `interpret=`, it runs the kernel in the checker. The two fields that it adds are hints.

    Asynchronous work, barriers and bounds are always checked. `detect_races` adds races between threads, and makes an
    undefined value in an output an error rather than a warning.
    """

    num_tma_threads_per_device: int = 5
    inline_mgpu: str = "error"


_DEFAULTS = InterpretGPUParams()


def force_gpu_interpret_mode(params: InterpretGPUParams = _DEFAULTS) -> AbstractContextManager[Any]:
    """Override `interpret=` for the calls that are traced in a `with` block."""
    return force_tpu_interpret_mode(params)


def set_gpu_interpret_mode(params: InterpretGPUParams | None = _DEFAULTS) -> None:
    """Override `interpret=` for all later calls. `None` ends the override."""
    set_tpu_interpret_mode(params)
