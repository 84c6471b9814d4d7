"""Making `import jax.experimental.pallas` give Tilax."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

from tilax import _jax
from tilax.errors import SetupError, warn

_ROOTS = ("jax.experimental.pallas", "jax.pallas")
_DIALECTS = ("tpu", "triton")
_PLATFORMS = ("cpu", "cuda")


class _Alias(ModuleType):
    """Tilax under another name. Its path is empty, so that no part of JAX's Pallas can load through it."""

    def __init__(self, name: str) -> None:
        package = sys.modules["tilax"]
        super().__init__(name, package.__doc__)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        self.__path__ = []
        names = [public for public in package.__all__ if public != "ops"]  # Under Pallas's name, those are JAX's.
        vars(self).update({public: getattr(package, public) for public in names}, __all__=names)


def install() -> bool:
    """Put Tilax in the place of JAX's Pallas, for the rest of the process. Call it before Pallas is imported.

    It does not start JAX's backends, and calling it again does nothing. On a device that Tilax does not support,
    such as a TPU, it warns and changes nothing. Returns whether Tilax is in place.
    """
    if isinstance(sys.modules.get(_ROOTS[0]), _Alias):
        return True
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
            _jax.caller_location(),
            cause="Modules that have imported JAX's Pallas would go on using it.",
            fix="Call tilax.install() before importing anything that uses Pallas.",
        )
    for root in _ROOTS:
        _place(root, _Alias(root))
        for dialect in _DIALECTS:
            _place(f"{root}.{dialect}", importlib.import_module(f"tilax.{dialect}"))
    _keep_shipped_kernels()
    return True


def _place(name: str, module: ModuleType) -> None:
    parent, _, leaf = name.rpartition(".")
    setattr(importlib.import_module(parent), leaf, module)
    sys.modules[name] = module


def _keep_shipped_kernels() -> None:
    """Leave `pallas.ops` pointing at JAX's files. They are ordinary kernels, and now import Tilax."""
    folder = os.path.join(_jax.JAX_FOLDER, "experimental", "pallas")
    spec = importlib.machinery.PathFinder.find_spec(f"{_ROOTS[0]}.ops", [folder])
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        _place(spec.name, module)
        spec.loader.exec_module(module)
