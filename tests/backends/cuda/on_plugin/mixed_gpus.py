"""GPUs of capability 9.0 and 8.0. test_plugin.py runs this on the rig."""

import jax
import numpy as np
import pytest

import tilax as pl
from tilax.tools.cli import main

X = np.arange(256, dtype=np.float32)
double = jax.jit(pl.pallas_call(lambda x_ref, out_ref: out_ref.set(2 * x_ref[...]), X))

# Later versions compile XLA's own code for the first GPU, and refuse any other kind themselves.
XLA_RUNS_ON_BOTH = jax.__version_info__ < (0, 11)
XLA_REFUSAL = "Compute capability mismatch"


def test_each_default_device_gets_its_own_code():
    texts = []
    for device in *jax.devices(), jax.devices()[0]:
        with jax.default_device(device):
            texts.append(double.lower(X).as_text())
            if XLA_RUNS_ON_BOTH or device.id == 0:
                np.testing.assert_array_equal(double(X), 2 * X)
    assert [("sm_90" in text, "sm_80" in text) for text in texts] == [(True, False), (False, True), (True, False)]


def test_a_gpu_of_the_other_kind_is_refused():
    own = r"(?s)for compute capability 9\.0, and this GPU has 8\.0.*jax\.default_device"
    with pytest.raises(jax.errors.JaxRuntimeError, match=own if XLA_RUNS_ON_BOTH else XLA_REFUSAL):
        np.asarray(double(jax.device_put(X, jax.devices()[1])))


def test_the_doctor_says_that_they_differ(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "(compute capability 8.0), with a driver for CUDA 13.0" in report and "These differ" in report
