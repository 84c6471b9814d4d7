"""A GPU of capability 9.0 with a driver for CUDA 12.4. test_plugin.py runs this on the rig.

Triton 3.6 assembles for that GPU with a later CUDA 12, whose code runs. Triton 3.9 does so with CUDA 13.
"""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from triton.backends.nvidia.compiler import get_ptxas

import tilax as pl
from tilax.tools.cli import main

X = np.arange(256, dtype=np.float32)
TOOLKIT = get_ptxas(90).version
IS_TOO_OLD = not TOOLKIT.startswith("12.")
CAUSE = f"The driver is for CUDA 12.4, and Triton built the kernel with CUDA {TOOLKIT}."
FIX = "Fix: Install a driver for CUDA 13 or later. Or install Triton 3.6"


def check(f, want):
    if IS_TOO_OLD:
        with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape(f"{CAUSE}\n{FIX}")):
            np.asarray(f(X))
    else:
        np.testing.assert_array_equal(f(X), want)


def test_a_stored_export():
    check(jax.export.deserialize(bytearray(Path(os.environ["STORED_EXPORT"]).read_bytes())).call, 2 * X + 1)


def test_a_new_kernel():
    check(pl.pallas_call(lambda x_ref, out_ref: out_ref.set(2 * x_ref[...]), X), 2 * X)


def test_the_doctor(capsys):
    assert main(["doctor"]) == IS_TOO_OLD
    report = capsys.readouterr().out
    assert "with a driver for CUDA 12.4" in report
    assert (CAUSE in report and FIX in report) if IS_TOO_OLD else "right result on gpu" in report
