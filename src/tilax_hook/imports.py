"""Installing Tilax at the last moment, from within the program's own imports."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilax_hook import devices

_REPLACED = ("jax.experimental.pallas", "jax.pallas", "jax.experimental.compute_on")
# Sorted imports put it first, and `from ... import` there must already give Tilax's names.
_PRIVATE = "jax._src.pallas"


def install_when_needed() -> None:
    """That is when the program imports Pallas. To stand in for a device, it is as soon as JAX could be asked."""
    if "jax" in sys.modules:
        _install()
    elif devices.is_requested():
        after_import(("jax", "tilax"), _install)  # Tilax imports JAX, and cannot be installed until it has loaded.
    else:
        sys.meta_path.insert(0, _InstallOnImport())


def after_import(names: Collection[str], action: Callable[[], object]) -> None:
    """Call `action` once the first of these modules that the program imports has loaded."""
    sys.meta_path.insert(0, _AfterImport(names, action))


def _install() -> bool:
    import tilax

    return tilax.install()


def _is_program_importing() -> bool:
    """Whether the import at hand is not JAX's own, in the midst of which Tilax could not load."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(None))
    return "jax" not in packages


class _AfterImport:
    """A finder, and the loader of what it finds. A program may look a module up without loading it."""

    def __init__(self, names: Collection[str], action: Callable[[], object]) -> None:
        self._names, self._action = names, action
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._names or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            spec.loader_state, spec.loader = (spec.loader, spec.loader_state), self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.meta_path.remove(self)
        spec = module.__spec__
        spec.loader, spec.loader_state = spec.loader_state
        module.__loader__ = spec.loader
        spec.loader.exec_module(module)
        self._action()


class _InstallOnImport:
    """A finder that installs Tilax, and then completes the import with the module that this put in place."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _REPLACED and not (name.startswith(_PRIVATE) and _is_program_importing()):
            return None
        sys.meta_path.remove(self)
        if not _install():
            return None
        self._module = importlib.import_module(name)
        del sys.modules[name]
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module
