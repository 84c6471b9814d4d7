"""The process behind `tilax run`: runs `script.py args...` or `-m module args...`, as Python would."""

import os
import runpy
import sys

from tilax_hook.imports import install_when_needed


def run_program() -> None:
    install_when_needed()
    del sys.argv[0]
    try:
        if sys.argv[0] == "-m":
            del sys.argv[0]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:  # Show a fault alone, as the checker found it, and not wrapped in XLA's traceback.
        if checking := sys.modules.get("tilax.launch.checking"):
            checking.exit_on_fault(sys.exception())


if __name__ == "__main__":
    run_program()
