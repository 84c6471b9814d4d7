"""The process behind `tilax explain`: runs a program as `tilax run` does, and then reports on its kernels.

It is started by path, and imports neither Tilax nor JAX before the program does, which may first set JAX's variables.
"""

import sys
from typing import Any

from tilax_hook.__main__ import run_program
from tilax_hook.imports import after_import


def _main() -> None:
    target, page, passes, code = sys.argv[1:5]
    del sys.argv[1:5]
    calls: Any = None

    def watch() -> None:
        nonlocal calls
        from tilax.inspection.calls import watch_process

        calls = watch_process()

    after_import(("tilax",), watch)
    status = None
    try:
        run_program()
    except SystemExit as stop:
        status = stop.code
    from tilax.errors import TilaxError
    from tilax.inspection.study import study_calls

    try:
        report = study_calls(calls.finish(), target or None)
    except TilaxError as error:
        sys.exit(f"tilax: {error}")
    print(report.text(passes=bool(passes), code=bool(code) or None))
    if page:
        report.save(page)
    sys.exit(status)


if __name__ == "__main__":
    _main()
