"""Standing in for an accelerator: the user's code gets its answers, while JAX and Tilax go on seeing the CPU."""

import functools
import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
from jaxlib import xla_client

from tilax import _jax
from tilax.compat.patches import answer_users, wrap
from tilax.errors import SetupError, caller_location
from tilax_hook.devices import Device

_INSIDERS = ("jax", "jaxlib", "jax_plugins", "tilax")
_USERS_WITHIN_JAX = ("jax._src.test_util", "jax.experimental.pallas.ops")
_BACKEND_NAMES = {"tpu": ("tpu",), "gpu": ("gpu", "cuda")}

_current: Device | None = None


def current(platform: str) -> Device | None:
    """The device that the CPU stands in for, if it is of this platform."""
    return _current if _current and _current.platform == platform else None


def require_cpu(device: Device, platform: str) -> None:
    if platform != "cpu":
        raise SetupError(
            f"Tilax cannot stand in for {device.name}, because JAX runs on {platform!r} here.",
            caller_location(),
            cause="Only a CPU stands in for another device. The answers of a real accelerator never change.",
            fix="Set JAX_PLATFORMS=cpu, or ask for no device to use the real one.",
        )


def stand_in_for(device: Device) -> None:
    global _current
    if device != _current:
        _current = device
        _patch()
        jax.clear_caches()  # A traced function may have asked already.


@functools.cache
def _patch() -> None:
    of_gpus = "compute_capability", "shared_memory_per_block_optin"
    _answer(jax.Device, _device_answers, "num_cores", "core_count", "coords", "core_on_chip", *of_gpus)
    _answer(xla_client.Client, _client_answers, "platform_version")
    _answer(jax.sharding.AbstractDevice, _abstract_answers, "num_cores")
    wrap(*_jax.FIND_BACKEND, _find_backend)


def _answer(kind: type, answers: Callable[[Any, Device], dict[str, Any]], *questions: str) -> None:
    def answer(subject: Any, name: str) -> Any:
        return answers(subject, _current).get(name) if _current and subject.platform == "cpu" else None

    answer_users(kind, {"platform", "device_kind", *questions}, answer, _is_user)


def _is_user(frame: FrameType) -> bool:
    if frame.f_code is jax.default_backend.__code__ and frame.f_back:  # It asks on its caller's behalf.
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in _INSIDERS or module.startswith(_USERS_WITHIN_JAX)


def _device_answers(cpu: Any, device: Device) -> dict[str, Any]:
    answers = {"platform": device.platform, "device_kind": device.kind, "core_count": device.cores}
    if device.platform == "gpu":
        return answers | {
            "compute_capability": device.compute_capability,
            "shared_memory_per_block_optin": device.shared_bytes,
        }
    devices = cpu.client.devices()
    chip, core = divmod(devices.index(cpu), device.per_chip)
    return answers | {
        "num_cores": device.cores,
        "coords": _coordinates(chip, math.ceil(len(devices) / device.per_chip)),
        "core_on_chip": core,
    }


def _coordinates(chip: int, chips: int) -> list[int]:
    """The chips form the squarest rectangle that they can, as small slices do: 2x2, 2x4, 4x4."""
    width = max(n for n in range(1, math.isqrt(chips) + 1) if chips % n == 0)
    return [chip % width, chip // width, 0]


def _client_answers(cpu: Any, device: Device) -> dict[str, Any]:
    runtime = "cuda 13000" if device.platform == "gpu" else f"TFRT {device.kind}"  # JAX's tests look for "cuda".
    return {"platform": device.platform, "platform_version": f"PJRT C API\n{runtime}"}


def _abstract_answers(cpu: Any, device: Device) -> dict[str, Any]:
    return {"platform": device.platform, "device_kind": device.kind, "num_cores": device.cores}


def _find_backend(find: Callable[..., Any], platform: Any = None) -> Any:
    """`jax.devices("tpu")` and its kin give the CPU's devices."""
    assert _current
    backend = find("cpu" if platform in _BACKEND_NAMES[_current.platform] else platform)
    if platform is None:  # The program may have chosen its platforms since Tilax was installed.
        require_cpu(_current, backend.platform)
    return backend
