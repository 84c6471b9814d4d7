"""The process behind `tilax explain`: runs a program as `tilax run` does, and then reports on its kernels.

It is started by path, and imports neither Tilax nor JAX before the program does, which may first set JAX's variables.
"""

import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _WatchOnImport:
    calls: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "tilax":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_watch(module: ModuleType) -> None:
            load(module)
            from tilax.inspection.calls import watch_process

            self.calls = watch_process()

        spec.loader.exec_module = load_and_watch
        return spec


def _main() -> None:
    target, page, passes, code = sys.argv[1:5]
    del sys.argv[1:5]
    watcher, status = _WatchOnImport(), None
    sys.meta_path.insert(0, watcher)
    try:
        runpy.run_module("tilax_hook", run_name="__main__")
    except SystemExit as stop:
        status = stop.code
    from tilax.errors import TilaxError
    from tilax.inspection.study import study_calls

    try:
        report = study_calls(watcher.calls.finish(), target or None)
    except TilaxError as error:
        sys.exit(f"tilax: {error}")
    print(report.text(passes=bool(passes), code=bool(code) or None))
    if page:
        report.save(page)
    sys.exit(status)


if __name__ == "__main__":
    _main()
