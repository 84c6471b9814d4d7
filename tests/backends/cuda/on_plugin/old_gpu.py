"""A GPU of capability 7.5. test_plugin.py runs this on the rig."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import tilax as pl
from tilax.errors import SetupError
from tilax.tools.cli import main

X = np.arange(256, dtype=np.float32)
REFUSAL = r"(?s)compute capability 7\.5, is too old for Tilax.*Fix: Use one of capability 8\.0 \(Ampere\) or later"


def test_a_stored_export():
    exported = jax.export.deserialize(bytearray(Path(os.environ["STORED_EXPORT"]).read_bytes()))
    with pytest.raises(jax.errors.JaxRuntimeError, match=REFUSAL):
        np.asarray(exported.call(X))


def test_a_new_kernel():
    with pytest.raises(SetupError, match=REFUSAL):
        pl.pallas_call(lambda x_ref, out_ref: out_ref.set(2 * x_ref[...]), X)(X)


def test_the_doctor(capsys):
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "7.5, is too old for Tilax" in report and "Fix: Use one of capability 8.0" in report
