"""Keeps whole compiled kernels in the disk cache, so that a new process need not import the compiler or run a pass."""

import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tilax import errors
from tilax.backends.compiled import Compiled
from tilax.runtime import cache


class Executable(NamedTuple):
    payload: bytes
    workspace_bytes: int


@functools.cache
def _own_code() -> bytes:
    """Stands for the version of the entries' format too, as any change to Tilax changes it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".h", ".c"):
            digest.update(path.read_bytes())
    return digest.digest()


def stored(key: Sequence[str | bytes], compile_kernel: Callable[[], Compiled]) -> Executable:
    """The result of `compile_kernel()`, with the warnings that it gave."""
    compiled_now = False

    def make() -> bytes:
        nonlocal compiled_now
        with errors.recorded_warnings() as reports:
            compiled, compiled_now = compile_kernel(), True
        header = {"workspace_bytes": compiled.workspace_bytes, "warnings": reports}
        return json.dumps(header).encode() + b"\n" + compiled.payload

    line, _, payload = cache.cached(["kernel", _own_code(), *key], make).partition(b"\n")
    header = json.loads(line)
    for report in () if compiled_now else header["warnings"]:
        warnings.warn(report, errors.TilaxWarning, stacklevel=2)
    return Executable(payload, header["workspace_bytes"])
