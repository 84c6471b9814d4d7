"""The disk cache.

An entry is one file, named by the hash of its key, that holds a checksum and then the data. It appears by a rename,
so there are no locks to leave behind, and whatever a crash or a bad disk does to it reads as a miss. Entries are
code that will run, so they are only read from a folder that no other user can write.
"""

import hashlib
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import platformdirs

from tilax.errors import warn
from tilax.runtime import settings

_FORMAT_VERSION = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNFINISHED = ".part"
_OWN_NAME = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.part")
_ABANDONED_AFTER_SECONDS = 3600
_ENTRIES_PER_WRITE = 256  # Eviction looks at every entry, so a large cache gets it only every few writes.

_reported: set[Path] = set()
_writes_before_eviction: Counter[Path] = Counter()


def directory() -> Path:
    """The folder of this user's entries. Its parent may be shared with other users and other versions."""
    root = settings.cache_folder() or platformdirs.user_cache_dir("tilax")
    return Path(os.path.expanduser(root), f"v{_FORMAT_VERSION}-user{os.geteuid()}")


def entries() -> dict[Path, int]:
    """The size of each file that Tilax has put in this user's folder. Raises `OSError` if that cannot be used."""
    found = {}
    with suppress(FileNotFoundError), _private_folder(directory()) as folder:
        for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
            with suppress(FileNotFoundError):
                found[directory() / name] = os.stat(name, dir_fd=folder).st_size
    return found


def cached(key_parts: Sequence[str | bytes], make: Callable[[], bytes]) -> bytes:
    """What `make()` returns, from the disk if it has been made under this key before."""
    capacity = settings.cache_bytes()
    if not capacity:
        return make()
    path, name = directory(), _entry_name(key_parts)
    with suppress(OSError), _private_folder(path) as folder:
        if (data := _read(folder, name)) is not None:
            return data
    data = make()
    try:
        if _CHECKSUM_BYTES + len(data) <= capacity:
            path.mkdir(0o700, parents=True, exist_ok=True)
            with _private_folder(path) as folder:
                _write(folder, name, data)
                _writes_before_eviction[path] -= 1
                if _writes_before_eviction[path] <= 0:
                    _writes_before_eviction[path] = _evict(folder, capacity) // _ENTRIES_PER_WRITE
    except OSError as error:
        _report_once(path, error)
    return data


def _entry_name(key_parts: Sequence[str | bytes]) -> str:
    parts = (part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in key_parts)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@contextmanager
def _private_folder(path: Path) -> Iterator[int]:
    """A descriptor, so that the folder that was checked is the one that is used."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("other users can write to it")
        yield folder
    finally:
        os.close(folder)


def _read(folder: int, name: str) -> bytes | None:
    with open(name, "rb", opener=partial(os.open, dir_fd=folder)) as file:
        checksum, data = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _checksum(name, data):
        return None
    with suppress(OSError):
        os.utime(name, dir_fd=folder)
    return data


def _write(folder: int, name: str, data: bytes) -> None:
    unfinished = secrets.token_hex(16) + _UNFINISHED
    try:
        with open(unfinished, "xb", opener=partial(os.open, mode=0o600, dir_fd=folder)) as file:
            file.write(_checksum(name, data) + data)
        os.replace(unfinished, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(unfinished, dir_fd=folder)


def _evict(folder: int, capacity: int) -> int:
    """Drop what killed writers left, and the least recently used entries that do not fit. Returns how many it saw."""
    files = []
    for name in os.listdir(folder):
        with suppress(OSError):  # Another process may be evicting too.
            status = os.stat(name, dir_fd=folder)
            files.append((status.st_mtime, status.st_size, name))
    total = 0
    for used, size, name in sorted(files, reverse=True):
        if name.endswith(_UNFINISHED):
            drop = used < time.time() - _ABANDONED_AFTER_SECONDS
        else:
            total += size
            drop = total > capacity
        if drop:
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)
    return len(files)


def _report_once(path: Path, error: OSError) -> None:
    if path not in _reported:
        _reported.add(path)
        warn(
            f"Tilax cannot save to its cache in {path}, so each new process will compile again.",
            cause=f"{error.strerror or error}.",
            fix="set TILAX_CACHE_DIR to a folder of your own that has free space.",
        )
