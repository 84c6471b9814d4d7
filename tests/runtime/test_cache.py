"""The disk cache, in good times and bad."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from tilax.errors import SetupError, TilaxWarning
from tilax.runtime import cache

pytestmark = pytest.mark.filterwarnings("error::tilax.errors.TilaxWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILAX_CACHE_MB", raising=False)
    return cache.directory()


def get(key, otherwise=b"made"):
    return cache.cached([key], lambda: otherwise)


def start(code):
    return subprocess.Popen([sys.executable, "-c", f"import os\nfrom tilax.runtime.cache import cached\n{code}"])


def test_a_hit_needs_the_same_parts():
    assert cache.cached(["ab", b"c"], lambda: b"first") == b"first"
    assert cache.cached(["ab", b"c"], lambda: b"second") == b"first"
    assert cache.cached(["a", b"bc"], lambda: b"third") == b"third"
    assert get("empty", b"") == get("empty") == b""


def test_a_failure_to_make_is_passed_on_and_not_stored():
    def make():
        raise FileNotFoundError("from make")

    with pytest.raises(FileNotFoundError, match="from make"):
        cache.cached(["key"], make)
    assert get("key") == b"made"


@pytest.mark.skipif(sys.platform != "linux", reason="XDG")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TILAX_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory().parent == tmp_path / "tilax"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_corrupt_entry_is_made_again(folder, damage):
    get("key", b"old")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert get("key", b"new") == get("key") == b"new"


def test_an_entry_under_the_wrong_name_is_a_miss(folder):
    get("a", b"A"), get("b", b"B")
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert get("a") == get("b") == b"made"


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_MB", "1")
    large = bytes(300_000)
    for key in "abcad":
        get(key, large)
        for entry in folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert len(get("too large", bytes(2**21))) == 2**21
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
    assert [get(key) == large for key in "abcd"] == [True, False, True, True]


def test_a_large_cache_is_trimmed_every_few_writes(folder, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_MB", "1")
    folder.mkdir(0o700, parents=True)
    for n in range(3 * 256):
        (folder / f"{n:064x}").touch()
    fits = []
    for key in "abcd":
        get(key, bytes(600_000))
        fits.append(sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20)
    assert fits == [True, False, False, True]


def test_a_size_of_zero_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_MB", "0")
    assert get("key") == b"made" and not folder.exists()
    monkeypatch.setenv("TILAX_CACHE_MB", "1 GB")
    with pytest.raises(SetupError, match="TILAX_CACHE_MB"):
        get("key")


def test_it_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        get("key")
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_a_folder_that_others_can_write_is_not_read(folder):
    get("key", b"planted")
    folder.chmod(0o777)
    with pytest.warns(TilaxWarning, match="other users can write"):
        assert get("key") == b"made"


def test_a_folder_that_another_user_owns_is_not_read(folder, monkeypatch):
    get("key", b"planted")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    folder.rename(cache.directory())
    with pytest.warns(TilaxWarning, match="other users can write"):
        assert get("key") == b"made"


def test_a_read_only_disk_still_gives_hits_and_warns_once(monkeypatch):
    get("key", b"stored")
    real_open = os.open

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    # Permissions would not stop root, whom containers often run as.
    monkeypatch.setattr(os, "open", lambda p, flags, **k: (refuse if flags & os.O_CREAT else real_open)(p, flags, **k))
    monkeypatch.setattr(os, "utime", refuse)
    assert get("key") == b"stored"
    with pytest.warns(TilaxWarning, match="Read-only file system"):
        assert get("other") == b"made"
    assert get("third") == b"made"


def test_a_file_in_place_of_the_folder(folder):
    folder.parent.write_text("in the way")
    with pytest.warns(TilaxWarning, match="TILAX_CACHE_DIR"):
        assert get("key") == b"made"


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    writer = start("""
import resource, warnings
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with warnings.catch_warnings(record=True) as caught:
    assert cached(["key"], lambda: bytes(5000)) == bytes(5000)
assert "cannot save" in str(caught[0].message)
""")
    assert writer.wait() == 0
    assert not list(folder.iterdir())


def test_a_writer_that_is_killed_leaves_no_entry(folder):
    writer = start("os.replace = lambda *a, **k: os.kill(os.getpid(), 9)\ncached(['key'], lambda: b'lost')")
    assert writer.wait() == -signal.SIGKILL
    (leftover,) = folder.iterdir()
    assert get("key") == b"made" and leftover.exists()
    os.utime(leftover, (0, time.time() - 86400))
    get("other")
    assert not leftover.exists()


def test_concurrent_writers_that_evict_each_other(folder, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_MB", "1")
    code = """
import time, warnings
warnings.simplefilter("error")
os.makedirs(ready := os.environ["TILAX_CACHE_DIR"] + "/ready", exist_ok=True)
os.mkdir(f"{ready}/{os.getpid()}")
deadline = time.time() + 60
while len(os.listdir(ready)) < 3 and time.time() < deadline:
    time.sleep(0.001)
for n in range(300):
    data = bytes([n % 9]) * 200_000
    assert cached([str(n % 9)], lambda: data) == data
"""
    assert [writer.wait() for writer in [start(code) for _ in range(3)]] == [0, 0, 0]
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 2**20
