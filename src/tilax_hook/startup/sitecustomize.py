"""Python runs this at start-up in each descendant of a process that stands in for a device."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if importlib.util.find_spec("tilax_hook"):  # This may be another Python, which has no Tilax.
        from tilax_hook import devices, imports

        if devices.is_requested():
            imports.install_when_needed()
    # This file hides any other of its name.
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules["sitecustomize"])


_start()
