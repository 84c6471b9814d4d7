"""What kernels in the Mosaic GPU dialect ask about the card before they reach Pallas, answered for a CPU."""

from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import jax

from tilax.compat import stand_in
from tilax.compat.patches import edit_on_import, wrap
from tilax_hook.devices import KNOWN

_CARD = KNOWN["h100"]  # On every machine, so that no result depends on the machine.
_CUDA_VERSION = 13000
_SHIPPED = "jax.experimental.pallas.ops.gpu"


@dataclass(frozen=True)
class _CpuAttribute:
    """A descriptor. For any other device it raises, which leaves the answer to the class's own `__getattr__`."""

    name: str
    value: int | None

    def __get__(self, device: Any, owner: type | None = None) -> Any:
        if device is None:
            return self
        if device.platform != "cpu" or stand_in.current("tpu"):
            raise AttributeError(self.name)
        return self.value


def answer_for_cpus() -> None:
    """A device that the CPU stands in for answers first, with its own figures."""
    for name, value in (("core_count", _CARD.cores), ("shared_memory_per_block_optin", _CARD.shared_bytes)):
        if not hasattr(jax.Device, name):
            setattr(jax.Device, name, _CpuAttribute(name, value))
    edit_on_import(f"{_SHIPPED}.attention_mgpu", _supply_cuda_version)
    edit_on_import(f"{_SHIPPED}.hopper_matmul_mgpu", _count_cores_under_a_mesh)


def _supply_cuda_version(module: ModuleType) -> None:
    if getattr(module, "cuda_versions", True) is None:
        vars(module)["cuda_versions"] = SimpleNamespace(cuda_runtime_get_version=lambda: _CUDA_VERSION)


def _count_cores_under_a_mesh(module: ModuleType) -> None:
    """It asks the mesh first, and a mesh of CPUs says None."""
    if hasattr(module, "get_num_sms"):
        wrap(module, "get_num_sms", lambda ask: ask() or _CARD.cores)
