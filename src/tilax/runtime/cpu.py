"""The Python side of the CPU handler: its address, its settings, and the payload that it runs."""

import ctypes
import hashlib
import struct
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from tilax.runtime import calls, host, settings, toolchain

_MAGIC = b"TILAXCPU"
_PAYLOAD_VERSION = 1
_HEADER = struct.Struct("<8sII32sQQ")  # `payload_header` in cpu_loader.h.
_HEAD_START_SECONDS = 0.005  # Enough to start the compiler. Beside a busy thread, each system call waits for the GIL.

_building = threading.Lock()


def payload(library: bytes, features: Iterable[str]) -> bytes:
    """All that a process needs to run `library`, which uses these CPU features and was built on this system."""
    needs = " ".join([host.system(), *sorted(features)]).encode()
    body = needs + library
    digest = hashlib.sha256(body).digest()
    return _HEADER.pack(_MAGIC, _PAYLOAD_VERSION, zlib.crc32(body), digest, len(needs), len(library)) + body


@cache
def start_building_handler() -> None:
    """Let the C compiler build the handler while this thread compiles the first kernel."""

    def build() -> None:
        with suppress(Exception):  # Whoever needs the handler tries again, and gets the error.
            _library()

    thread = threading.Thread(target=build, name="tilax-handler")
    with suppress(RuntimeError):  # There may be no thread to have, as when Python is exiting.
        thread.start()
        thread.join(_HEAD_START_SECONDS)


def _library() -> ctypes.CDLL:
    with _building:
        return toolchain.build_handler("cpu_handler.c")


def handler() -> int:
    """The address of the XLA FFI handler, which is built on first use."""
    configure()
    return ctypes.cast(_library().tx_cpu_handler, ctypes.c_void_p).value or 0


def instantiator() -> int:
    """The address of the handler's "instantiate" stage, by which it learns when XLA drops an executable."""
    return ctypes.cast(_library().tx_cpu_instantiate, ctypes.c_void_p).value or 0


def configure() -> None:
    """Tell the handler about this machine, and pass on the environment's settings as they are now."""
    threads = settings.integer("TILAX_NUM_THREADS", 2**31 - 1, lowest=1)
    huge_pages = settings.integer("TILAX_HUGE_PAGES", 1, highest=1)
    patience = settings.integer("TILAX_DEVICE_TIMEOUT", 40, lowest=1)
    offered = " ".join([host.system(), *host.cpu_features()]).encode()
    _library().tx_cpu_configure(offered, threads, huge_pages, patience)
    calls.count_calls_of(_library())
