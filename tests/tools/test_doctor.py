"""`tilax doctor` and `tilax cache`."""

import os
import subprocess
import sys

import jax

from tilax.runtime import cache
from tilax.tools.cli import main


def test_the_doctor_reports_each_part(capsys):
    assert main(["doctor"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(lines) == ["Versions", "Compiler", "CPU", "GPU", "Cache", "Kernel"]
    assert f"jax {jax.__version__}" in lines["Versions"]
    assert "right result" in lines["Kernel"]


def test_the_doctor_goes_on_past_a_fault_and_gives_its_fix():
    environment = os.environ | {"CC": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-m", "tilax", "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Compiler  FAILED" in done.stdout and "Fix: correct CC" in done.stdout and "usable cores" in done.stdout


def test_the_cache_is_shown_and_cleared_of_its_own_files_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path))
    assert main(["cache"]) == 0 and "0 entries" in capsys.readouterr().out
    for key in "ab":
        cache.cached([key], lambda: bytes(2**20))
    (cache.directory() / "notes.txt").write_text("mine")
    assert main(["cache", "show"]) == 0 and "2 entries, 2.0 MiB of at most 512" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and "removed 2 entries" in capsys.readouterr().out
    assert os.listdir(cache.directory()) == ["notes.txt"]


def test_a_cache_that_others_can_write_is_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path))
    cache.directory().mkdir()
    cache.directory().chmod(0o777)
    assert main(["cache", "clear"]) == 1 and "other users can write" in capsys.readouterr().err
