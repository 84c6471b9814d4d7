"""Making `import jax.experimental.pallas` give Tilax."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from tilax import _jax
from tilax.compat import stand_in
from tilax.compat.gpu_facts import answer_for_cpus
from tilax.compat.patches import edit_on_import, wrap
from tilax.compat.private_names import offer_private_names
from tilax.compat.tokamax import know_tokamax
from tilax.errors import JAX_FOLDER, SetupError, caller_location, warn
from tilax.language.tpu.random import KEY_IMPL
from tilax_hook import devices

_ROOTS = ("jax.experimental.pallas", "jax.pallas")
_COMPUTE_ON = "jax.experimental.compute_on"
_DIALECTS = ("tpu", "triton", "fuser", "mosaic_gpu", "tpu_sc")
_PLATFORMS = ("cpu", "cuda")
_TUNED_SIZES = f"{_ROOTS[0]}.ops.tpu.ragged_paged_attention.tuned_block_sizes"


class _Alias(ModuleType):
    """Tilax under another name. Its path is empty, so that no part of JAX's Pallas can load through it."""

    def __init__(self, name: str) -> None:
        package = sys.modules["tilax"]
        super().__init__(name, package.__doc__)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        self.__path__ = []
        # Under Pallas's name, `ops` are JAX's.
        names = [public for public in package.__all__ if public not in ("ops", "compute_on")]
        vars(self).update({public: getattr(package, public) for public in names}, __all__=names)


def install(device: str | None = None) -> bool:
    """Put Tilax in the place of JAX's Pallas and `compute_on`, for the rest of the process. Call it before they load.

    It does not start JAX's backends, and it may be called again. On a device that Tilax does not support,
    such as a TPU, it warns and changes nothing. Returns whether Tilax is in place.

    Args:
        device: An accelerator for the CPU to stand in for: "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x", "a100", "h100"
            or "b200". Code that asks JAX about its devices then gets that one's answers, here and in the processes
            that this one starts. The default is that of `TILAX_AS`, or none.
    """
    wanted = requested_device(device)
    if wanted:
        stand_in.require_cpu(wanted, _jax.expected_platform())
    is_in_place = isinstance(sys.modules.get(_ROOTS[0]), _Alias) or _replace_pallas()
    if wanted:
        stand_in.stand_in_for(wanted)
        devices.request(wanted)
    return is_in_place


def requested_device(name: str | None) -> devices.Device | None:
    try:
        return devices.requested(name)
    except devices.UnknownDeviceError as error:
        raise SetupError(str(error), caller_location(), fix=devices.CHOICES) from None


def _replace_pallas() -> bool:
    if (platform := _jax.expected_platform()) not in _PLATFORMS:
        warn(
            f"tilax.install() left JAX's own Pallas in place, because JAX runs on {platform!r} here.",
            cause="Tilax compiles for CPUs and NVIDIA GPUs only.",
            fix="To run kernels with Tilax on this machine's CPU, set JAX_PLATFORMS=cpu.",
        )
        return False
    if loaded := [root for root in _ROOTS if root in sys.modules]:
        raise SetupError(
            f"tilax.install() came too late: {loaded[0]} is already imported.",
            caller_location(),
            cause="Modules that have imported JAX's Pallas would go on using it.",
            fix="Call tilax.install() before importing anything that uses Pallas.",
        )
    for root in _ROOTS:
        _place(root, _Alias(root))
        for dialect in _DIALECTS:
            _place(f"{root}.{dialect}", importlib.import_module(f"tilax.{dialect}"))
        _place(f"{root}.tpu.core", sys.modules["tilax.tpu"])
    if _COMPUTE_ON in sys.modules:
        warn(
            f"Code that has already imported {_COMPUTE_ON} keeps JAX's own.",
            caller_location(),
            cause="In a GPU program, XLA ends the process if JAX's compute_on places a kernel on the host.",
            fix="Call tilax.install() before importing anything that uses compute_on.",
        )
    _place(_COMPUTE_ON, importlib.import_module("tilax.compute_on"))
    _name_key_impl(_jax.key_impl(KEY_IMPL))
    _keep_shipped_kernels()
    edit_on_import(_TUNED_SIZES, _assume_tpu_version)
    offer_private_names()
    answer_for_cpus()
    know_tokamax()
    return True


def _place(name: str, module: ModuleType) -> None:
    parent, _, leaf = name.rpartition(".")
    setattr(importlib.import_module(parent), leaf, module)
    sys.modules[name] = module


def _name_key_impl(impl: Any) -> None:
    """Let `jax.random.key(seed, impl=name)` find Tilax's generator.

    Private parts of JAX's Pallas register the same name when a library imports them, which JAX would refuse.
    """
    _jax.KEY_IMPLS.setdefault(impl.name, impl)
    wrap(*_jax.REGISTER_KEY_IMPL, lambda register, other: None if other.name == impl.name else register(other))


def _keep_shipped_kernels() -> None:
    """Leave `pallas.ops` pointing at JAX's files. They are ordinary kernels, and now import Tilax."""
    folder = os.path.join(JAX_FOLDER, "experimental", "pallas")
    spec = importlib.machinery.PathFinder.find_spec(f"{_ROOTS[0]}.ops", [folder])
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        _place(spec.name, module)
        spec.loader.exec_module(module)


def _assume_tpu_version(tuned_sizes: ModuleType) -> None:
    """JAX's ragged paged attention picks block sizes by the TPU's version, and raises on any other device."""
    wrap(tuned_sizes, "get_tpu_version", lambda ask: ask() if stand_in.current("tpu") else 6)
