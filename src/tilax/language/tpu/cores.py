"""Meshes of cores, and what their cores do together."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from jax import lax

from tilax.errors import SpecError
from tilax.language.control import loop, when
from tilax.language.memory import ANY, TpuMemorySpace
from tilax.language.params import CoreType, GridDimensionSemantics
from tilax.language.semaphores import semaphore_signal, semaphore_wait
from tilax.language.tpu.info import get_tpu_info

MOST_CORES = 1024


@dataclass(frozen=True)
class TensorCore:
    """One core of a mesh."""

    id: int


@dataclass(frozen=True, kw_only=True)
class TensorCoreMesh:
    """One axis of cores, for `core_map` and `kernel`. On a CPU each core is a thread.

    By default it has as many as `get_tpu_info` says. If that is one, the core is the whole device.
    """

    axis_name: Hashable
    num_cores: int = cast(int, None)
    _is_whole_device: bool = field(default=False, repr=False)  # Then its one core may use every processor.

    core_type = CoreType.TC
    default_memory_space = ANY

    def __post_init__(self) -> None:
        is_whole = self._is_whole_device or self.num_cores is None
        count = get_tpu_info().num_cores if self.num_cores is None else self.num_cores
        if not hasattr(count, "__index__") or not 0 < operator.index(count) <= MOST_CORES:
            raise SpecError.here(
                f"A mesh cannot have {count!r} cores.",
                cause=f"The count is a static integer from 1 to {MOST_CORES}.",
                fix="Give num_cores such a number. For more programs, use pallas_call with a parallel axis.",
            )
        object.__setattr__(self, "num_cores", count)
        object.__setattr__(self, "_is_whole_device", is_whole and count == 1)

    @property
    def shape(self) -> OrderedDict[Hashable, int]:
        return OrderedDict({self.axis_name: self.num_cores})

    @property
    def axis_names(self) -> tuple[Hashable, ...]:
        return (self.axis_name,)

    @property
    def devices(self) -> np.ndarray:
        """An array of the cores, each with an `id`."""
        return np.array([TensorCore(n) for n in range(self.num_cores)], object)

    @property
    def dimension_semantics(self) -> list[GridDimensionSemantics]:
        return [GridDimensionSemantics.PARALLEL]

    @property
    def supported_memory_spaces(self) -> list[TpuMemorySpace]:
        return [TpuMemorySpace.VMEM, TpuMemorySpace.SMEM, TpuMemorySpace.CMEM, TpuMemorySpace.SEMAPHORE]


def create_tensorcore_mesh(
    axis_name: Hashable, devices: Sequence[Any] | None = None, num_cores: int | None = None
) -> TensorCoreMesh:
    """A `TensorCoreMesh` of `num_cores` cores, or of as many as the first of `devices` has."""
    if devices is not None and num_cores is not None:
        cause = "Each of them gives the number of cores."
        raise SpecError.here("A mesh got both devices and num_cores.", cause=cause, fix="Give one.")
    if num_cores is not None:
        return TensorCoreMesh(axis_name=axis_name, num_cores=num_cores)
    count = getattr(devices[0], "num_cores", None) if devices is not None and len(devices) else None
    return TensorCoreMesh(axis_name=axis_name, num_cores=count or get_tpu_info().num_cores, _is_whole_device=True)


def run_on_first_core(core_axis_name: Hashable) -> Callable[[Callable[[], object]], None]:
    """Run the decorated function on the spot, on core 0 alone. The others do not wait for it."""
    return when(lax.axis_index(core_axis_name) == 0)


def core_barrier(sem: Any, *, core_axis_name: Hashable) -> None:
    """Return once every core has called this. `sem` is a regular or barrier semaphore, and ends at 0."""
    others, core = lax.axis_size(core_axis_name) - 1, lax.axis_index(core_axis_name)
    if not others:
        return

    # If all signalled all, a quick core's signal for the next barrier could stand in for a slow core's for this one.
    def lead() -> None:
        semaphore_wait(sem, others)
        loop(1, others + 1)(lambda other: semaphore_signal(sem, core_index=other))

    def follow() -> None:
        semaphore_signal(sem, core_index=0)
        semaphore_wait(sem)

    lax.cond(core == 0, lead, follow)
