"""The ways in which random kernels are built: with GCC and with Clang, plain, with poisoned locals, or sanitized."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from backends.cpu.standalone import SANITIZERS, Machine

from tilax.backends.cpu.isa import ISAS, native

_MODES = {"plain": (), "poisoned": ("-ftrivial-auto-var-init=pattern",), "sanitized": SANITIZERS}


@functools.cache
def machines():
    """Those that work here, by name. The extra `dev` brings one Clang, inside Zig."""
    compilers = {
        "gcc": ("gcc",),
        "clang": ("clang",) if shutil.which("clang") else (sys.executable, "-m", "ziglang", "cc"),
    }
    found = {}
    for name, command in compilers.items():
        for mode, flags in _MODES.items():
            if shutil.which(command[0]) and _works([*command, *flags]):
                found[f"{name}, {mode}"] = Machine(native(), (*command, *flags))
        if f"{name}, plain" in found:
            found[f"{name}, portable"] = Machine(ISAS["portable"], command)
    return found


def _works(command):
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "empty.c"), Path(folder, "empty")
        source.write_text("int main(void) { return 0; }")
        steps = [*command, source, "-o", program], [program]
        return all(subprocess.run(step, capture_output=True, check=False).returncode == 0 for step in steps)
