"""A kernel that was compiled before comes from the disk, with its warnings."""

import pytest

from tilax import errors
from tilax.backends.compiled import Compiled
from tilax.launch.stored import stored


def test_a_hit_skips_the_compiler_and_repeats_its_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("TILAX_CACHE_DIR", str(tmp_path))
    calls = []

    def compile_kernel():
        calls.append(None)
        errors.warn("Axis 0 runs in order.", errors.Location("kernel.py", 3))
        return Compiled(b"code\nand more", "", None, workspace_bytes=64)

    for key in ("one", "one", "two"):
        with pytest.warns(errors.TilaxWarning, match="runs in order") as caught:
            assert stored([key], compile_kernel) == (b"code\nand more", 64)
        assert len(caught) == 1
    assert len(calls) == 2
