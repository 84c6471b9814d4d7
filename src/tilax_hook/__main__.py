"""Installs Tilax when a program first imports Pallas or `compute_on`.

This is behind `tilax run` and `pytest --tilax`. It lives outside the package so that it loads without JAX, which reads
its environment variables on import: the program may still want to set them.
"""

import os
import runpy
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Installed(Loader):
    """Completes the import that set off the installation, with the module that it put in place."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


class _InstallOnImport:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("jax.experimental.pallas", "jax.pallas", "jax.experimental.compute_on"):
            return None
        sys.meta_path.remove(self)
        import tilax

        return ModuleSpec(name, _Installed(sys.modules.pop(name))) if tilax.install() else None


def _arm() -> None:
    if "jax" in sys.modules:
        import tilax

        tilax.install()
    else:
        sys.meta_path.insert(0, _InstallOnImport())


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--tilax", action="store_true", help="run Pallas kernels with Tilax")


def pytest_load_initial_conftests(early_config: Any) -> None:
    if early_config.known_args_namespace.tilax:
        _arm()


def _main() -> None:
    """Run `script.py args...` or `-m module args...`, as Python would."""
    _arm()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    try:
        _main()
    finally:  # Show a fault alone, as the checker found it, and not wrapped in XLA's traceback.
        if checking := sys.modules.get("tilax.launch.checking"):
            checking.exit_on_fault(sys.exception())
