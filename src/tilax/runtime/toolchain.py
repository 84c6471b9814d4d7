"""Finding a C compiler, building shared libraries with it, and loading them."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple, TypeAlias

import jax

from tilax.errors import InternalError, SetupError
from tilax.runtime import host
from tilax.runtime.cache import cached

Command: TypeAlias = tuple[str, ...]

_SOURCES = Path(__file__).parent
# These follow the options in $CC, so -fno-fast-math undoes whichever parts of -ffast-math those turn on.
_COMMON_FLAGS = ("-pipe", "-fPIC", "-Werror=implicit-function-declaration", "-fno-fast-math")
# For the options that it cannot undo, such as those that a wrapper adds last.
_FLOAT_GUARD = """
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) \\
    || defined(__NO_SIGNED_ZEROS__) || __FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0
#error "Tilax needs IEEE 754 arithmetic. Remove options such as -ffast-math from CC, or from the script that it names."
#endif
_Static_assert(sizeof 1.0 == 8, "Tilax needs IEEE 754 arithmetic. Remove -fsingle-precision-constant from CC.");
"""
_FLOAT_ENVIRONMENT_BYTES = 256  # More than any system's fenv_t.
# Left alone, Zig uses every feature of this CPU, and spends seconds building a support library that nothing here calls.
_ZIG_ARGUMENTS = ("cc", "-mcpu=baseline", "-rtlib=none", "-g0")
_ZIG_NAME = re.compile(r"(python-)?zig(lang|cc)?\b")  # As in `zig cc`, `python -m ziglang cc` or a script `zig-cc`.
_PROBE = "#include <math.h>\n#include <stdio.h>\nint probe(void) { return 0; }\n"
_INSTALL = (
    "install GCC or Clang (`apt install gcc`, `dnf install gcc` or `xcode-select --install`), "
    "or Tilax's extra `tilax[zig]`, which brings a compiler (`pip install ziglang` does the same)."
)


class Unit(NamedTuple):
    """A C file, which may include this folder's headers, and GCC's flags for it."""

    source: str
    flags: Sequence[str] = ()


def find_compilers() -> list[Command]:
    """The compilers to try, in order: `$CC` alone if it is set, or else `cc` and then the `ziglang` wheel's."""
    if setting := os.environ.get("CC", "").strip():
        return [_chosen_compiler(setting)]
    found: list[Command] = []
    if program := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        found.append((os.path.abspath(program),))
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        found.append((os.path.join(os.path.dirname(wheel.origin), "zig"), *_ZIG_ARGUMENTS))
    if not found:
        raise SetupError("Tilax needs a C compiler, and found none.", cause="there is no `cc` on PATH.", fix=_INSTALL)
    return found


def _chosen_compiler(setting: str) -> Command:
    with suppress(ValueError):
        name, *arguments = [setting] if shutil.which(setting) else shlex.split(setting)
        if program := shutil.which(name):
            return (os.path.abspath(program), *arguments)
    raise SetupError(
        "Tilax needs a C compiler, and found none.",
        cause=f"the environment variable CC is {setting!r}, which names no program.",
        fix=f"correct CC or unset it. If you have no compiler, {_INSTALL}",
    )


def describe() -> str:
    """Changes with the machine and its compilers."""
    return repr((host.system(), sorted(host.cpu_features()), list(map(_identity, find_compilers()))))


def build_library(source: str, flags: Sequence[str] = ()) -> bytes:
    return build_units([Unit(source, tuple(flags))])


def build_units(units: Sequence[Unit]) -> bytes:
    """Compile `units` at the same time, and link them with the first one's flags. A cache hit starts no process."""
    compilers = find_compilers()
    headers = [path.read_bytes() for path in sorted(_SOURCES.glob("*.h"))]
    key: list[str | bytes] = ["library", repr((units, _FLOAT_GUARD, _COMMON_FLAGS)), describe(), *headers]
    return cached(key, lambda: _build(compilers, units))


def spelled_for(compiler: Command, flags: Sequence[str]) -> list[str]:
    """GCC's flags as this compiler takes them. Zig reads `-march` as the name of a processor, and knows no Arm version
    by that name: for it, `-march=armv8.2-a+dotprod` is `-mcpu=baseline+v8_2a+dotprod`. Below `-O1` it adds a sanitizer.
    """
    if not any(_ZIG_NAME.match(Path(word).name) for word in compiler if not word.startswith("-")):
        return list(flags)
    flags = ["-O1" if flag in ("-O0", "-Og") else flag for flag in flags]
    return [re.sub(r"^-march=armv(\d)\.(\d)-a", r"-mcpu=baseline+v\1_\2a", flag) for flag in flags]


@cache
def build_handler(c_file_name: str) -> ctypes.CDLL:
    """Build one of this folder's XLA handlers for the installed jaxlib, and load it."""
    return load_library(handler_library(c_file_name))


def handler_library(c_file_name: str) -> bytes:
    include = jax.ffi.include_dir()
    interface = hashlib.sha256(Path(include, "xla/ffi/api/c_api.h").read_bytes()).hexdigest()
    source = f"{(_SOURCES / c_file_name).read_text(encoding='utf-8')}/* For the c_api.h with hash {interface}. */\n"
    # A handler has no hot loop, and optimising it takes longer than compiling most kernels.
    return build_library(source, ("-O0", "-std=gnu11", "-D_GNU_SOURCE", f"-I{include}", "-pthread", "-ldl"))


@contextmanager
def _same_float_mode() -> Iterator[None]:
    """A library that was linked with crtfastmath.o makes the thread that loads it flush subnormals, for good."""
    libm = ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)
    libm.fegetenv(saved := ctypes.create_string_buffer(_FLOAT_ENVIRONMENT_BYTES))
    try:
        yield
    finally:
        libm.fesetenv(saved)


@_same_float_mode()
def load_library(image: bytes) -> ctypes.CDLL:
    """Load a library from memory where the system allows that, and otherwise through a private file."""
    digest = hashlib.sha256(image).hexdigest()[:32]
    if hasattr(os, "memfd_create"):
        with suppress(OSError), open(os.memfd_create("tilax"), "wb") as file:
            file.write(image)
            file.flush()
            # The loader knows a library by its path, and descriptors are reused. So the path spells out the digest.
            detour = "".join("./" if bit == "1" else "//" for bit in f"{int(digest, 16):0128b}")
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}")
    try:
        with tempfile.NamedTemporaryFile(prefix=f"tilax-{digest}-") as named:
            named.write(image)
            named.flush()
            return ctypes.CDLL(named.name)
    except OSError as error:
        raise SetupError(
            "Tilax cannot load the code that it compiled.",
            cause=str(error),
            fix="set TMPDIR to a folder that allows programs, and check that CC builds for this machine.",
        ) from None


def _identity(compiler: Command) -> tuple[object, ...]:
    """Changes when the compiler is replaced or upgraded. Asking for its version would cost a process."""
    programs = [os.stat(path) for word in compiler if (path := shutil.which(word))]
    return *compiler, *((status.st_size, status.st_mtime_ns) for status in programs)


class _Failed(Exception):
    """Holds the compiler's output."""


def _build(compilers: Sequence[Command], units: Sequence[Unit]) -> bytes:
    """Use the first compiler that works. Only if it accepts a trivial program is a failure the fault of `units`."""
    problems = []
    for compiler in compilers:
        command = shlex.join([*compiler, *spelled_for(compiler, units[0].flags)])
        try:
            return _compile(compiler, units)
        except _Failed as failure:
            output = str(failure)
        try:
            _compile(compiler, [Unit(_PROBE, units[0].flags)])
        except _Failed as failure:
            problems.append(f"`{command}` fails on a trivial program:\n{failure}")
        else:
            raise InternalError(f"`{command}` rejected generated code:\n{output}")
    raise SetupError("Tilax found no C compiler that works.", cause="\n".join(problems), fix=_INSTALL)


def _compile(compiler: Command, units: Sequence[Unit]) -> bytes:
    def command(unit: Unit, *arguments: str) -> list[str]:
        return [*compiler, *_COMMON_FLAGS, f"-I{_SOURCES}", *arguments, *spelled_for(compiler, unit.flags)]

    files = {f"tilax{n}.c": unit for n, unit in enumerate(units)}
    try:
        with tempfile.TemporaryDirectory(prefix="tilax-") as folder:
            for name, unit in files.items():
                Path(folder, name).write_text(unit.source + _FLOAT_GUARD, encoding="utf-8", errors="replace")
            inputs = list(files)
            if len(units) > 1:
                _run([command(unit, "-c", name, "-o", f"{name}.o") for name, unit in files.items()], folder)
                inputs = [f"{name}.o" for name in files]
            _run([[*command(units[0], "-shared", *inputs, "-o", "tilax.so"), "-lm"]], folder)
            if not Path(folder, "tilax.so").exists():
                raise _Failed("It made no library.")
            return Path(folder, "tilax.so").read_bytes()
    except OSError as error:
        raise SetupError(
            "Tilax cannot build in the temporary folder.",
            cause=str(error),
            fix="set TMPDIR to a writable folder that has free space.",
        ) from None


def _run(commands: Sequence[list[str]], folder: str) -> None:
    """Run `commands` at the same time."""
    environment = os.environ | {"LC_ALL": "C", "ZIG_LOCAL_CACHE_DIR": folder}
    start = partial(subprocess.Popen, cwd=folder, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    with ExitStack() as running:
        try:
            processes = [running.enter_context(start(command, errors="replace")) for command in commands]
        except OSError as error:
            raise _Failed(str(error)) from None
        outputs = [process.communicate()[0].strip()[:8000] for process in processes]
    for process, output in zip(processes, outputs, strict=True):
        if process.returncode and "No space left on device" in output:
            raise OSError(output)
        if process.returncode:
            raise _Failed(output or f"Its exit status was {process.returncode}.")
