"""Options in `CC` that loosen the rules of floats are undone or refused."""

import shlex
import shutil
import subprocess

import numpy as np
import pytest

import tilax as pl
from tilax.backends import cpu
from tilax.errors import SetupError
from tilax.runtime import toolchain

COMPILERS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}"))
    for name in ("gcc", "clang")
]
LOOSE = ["-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations -ffp-contract=fast"]
SOURCE = """
void compute(const float *x, float *out) {
  out[0] = x[0] != x[0];
  out[1] = (x[1] + x[2]) - x[2];
  out[2] = x[3] * x[3] - x[4];
  out[3] = x[5] + 0.0f;
  out[4] = x[6] / 41.0f;
}
"""


def keeps_subnormals():
    return np.float32(1e-40) * np.float32(1e30) != 0


@pytest.mark.parametrize("option", LOOSE)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_option_changes_no_bit_here_or_in_numpy(compiler, option, monkeypatch):
    monkeypatch.setenv("CC", f"{compiler} {option}")
    library = toolchain.load_library(toolchain.build_library(SOURCE, [*cpu.FLAGS, *cpu.native().flags]))
    x, out = np.float32([np.nan, 1, 1e20, 1 + 2**-12, 1 + 2**-11, -0.0, 41]), np.ones(5, np.float32)
    library.compute(x.ctypes, out.ctypes)
    assert out.tobytes() == np.float32([1, 0, 0, 0, 1]).tobytes()
    assert keeps_subnormals()


@pytest.mark.parametrize("compiler", COMPILERS)
def test_an_option_that_comes_last_is_refused(compiler, tmp_path, monkeypatch):
    wrapper = tmp_path / "cc"
    wrapper.write_text(f'#!/bin/sh\nexec {compiler} "$@" -ffinite-math-only\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CC", str(wrapper))
    with pytest.raises(SetupError, match="IEEE 754"):
        toolchain.build_library(SOURCE)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_kernel_with_fast_math_start_up_code_leaves_the_thread_alone(backend, monkeypatch):
    start_up = subprocess.check_output(["gcc", "-print-file-name=crtfastmath.o"], text=True).strip()
    monkeypatch.setenv("CC", shlex.join(["gcc", "-Ofast", start_up]))
    assert toolchain.load_library(toolchain.build_library(SOURCE, ["-O1"])) and keeps_subnormals()
    x = np.float32([np.nan, 1, np.inf])
    found = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...] != x_ref[...]), x > 0)(x)
    np.testing.assert_array_equal(found, [True, False, False])
    assert keeps_subnormals()
