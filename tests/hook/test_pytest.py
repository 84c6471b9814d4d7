"""Tilax's options for pytest, and its closing line."""

import pytest
from support.processes import python

CONFTEST = 'import os; os.environ["JAX_ENABLE_X64"] = "1"'
KERNELS = """
import subprocess, sys
import jax, numpy as np, pytest
from jax.experimental import pallas as pl

X = np.float64([1, 2])
negate = jax.jit(pl.pallas_call(lambda x_ref, out_ref: out_ref.set(-x_ref[...]), X))
on_tpu = pytest.mark.skipif(jax.default_backend() != "tpu", reason="needs a TPU")

@on_tpu
@pytest.mark.parametrize("calls", [1, 2])  # The second test finds the kernel in JAX's cache.
def test_negation(calls):
    for _ in range(calls):
        assert negate(X).tolist() == [-1, -2] and negate.eval_shape(X).dtype == X.dtype

def test_lowering_alone():
    assert "tilax_cpu" in negate.lower(X).as_text()

@on_tpu
def test_child():
    subprocess.run([sys.executable, "-c", "import test_kernels; test_kernels.test_negation(4)"], check=True)
"""


@pytest.fixture
def run(tmp_path):
    def run_pytest(tests, *options, **variables):
        (tmp_path / "conftest.py").write_text(CONFTEST)
        (tmp_path / "test_kernels.py").write_text(tests)
        variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        return python("-m", "pytest", "-p", "tilax_hook", "-q", *options, cwd=tmp_path, **variables)

    return run_pytest


def test_workers_and_children_stand_in_and_are_counted(run):
    output = run(KERNELS, "-p", "xdist", "-n", "1", "--tilax-as", "tpu-v6e", "--tilax-require-kernels")
    assert "tilax: 7 kernels ran in 3 of 4 tests, standing in for tpu-v6e.\n4 passed" in output


@pytest.mark.slow
def test_interpreted_kernels_are_counted(run):
    tests = KERNELS.replace('"tilax_cpu"', '"callback"')
    assert "7 kernels ran in 3 of 4 tests" in run(tests, "--tilax-as", "7x", TILAX_CHECK="1")


def test_skipped_kernels_give_a_warning_with_the_fix(run):
    output = run(KERNELS, "--tilax")
    assert "tilax: warning: no kernel ran in 4 tests.\nFix: " in output and "--tilax-as tpu-v6e" in output
    assert "1 passed, 3 skipped" in output


def test_requiring_kernels_fails_a_run_that_has_none(run):
    output = run("def test_nothing(): pass", "--tilax-as", "h100", "--tilax-require-kernels", status=1)
    assert "tilax: error: no kernel ran in 1 test, standing in for h100." in output


def test_nothing_is_said_unless_tilax_is_asked_for(run):
    assert "tilax" not in run("def test_nothing(): pass")


def test_an_unknown_device_is_a_usage_error(run):
    assert "'v9'. Choose one of tpu-v5e, " in run("", "--tilax-as", "v9", status=4)
