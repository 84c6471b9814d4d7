"""The tuning file and the exports that 0.1.0 wrote still work. They are never written again."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import tilax as pl
from tilax.runtime import host
from tilax.tuning import keys

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)

RELEASE = Path(__file__).parent / "0.1.0"
FAULTS = jax.errors.JaxRuntimeError, ValueError  # JAX's fast path for later calls raises the second.
RANDOM = np.random.default_rng(0)
SCORES = RANDOM.standard_normal((100, 200), np.float32)
ROWS, TABLE = RANDOM.integers(0, 40, 48, np.int32), RANDOM.integers(-5, 6, (40, 64)).astype(np.float32)
IS_THEIR_SYSTEM = host.system() == "linux-x86_64"  # The exports hold machine code, which needs no feature beyond that.


def call(name, *args):
    return np.asarray(jax.export.deserialize(bytearray((RELEASE / f"{name}.jaxexport").read_bytes())).call(*args))


@pytest.mark.parametrize(
    ("name", "args", "meaning"),
    [("softmax", [SCORES], jax.nn.softmax), ("gather_dot", [ROWS, TABLE], lambda rows, table: table[rows] @ table.T)],
)
def test_an_export_runs_or_names_what_this_machine_lacks(backend, name, args, meaning):
    if IS_THEIR_SYSTEM:
        np.testing.assert_allclose(call(name, *args), meaning(*args), rtol=1e-5)
    else:
        with pytest.raises(FAULTS, match="linux-x86_64, which this machine lacks"):
            call(name, *args)


def test_an_export_keeps_its_bounds_check(backend):
    with pytest.raises(FAULTS, match="out of bounds" if IS_THEIR_SYSTEM else "machine lacks"):
        call("gather_dot", ROWS + 1 + (39 - ROWS.max()), TABLE)


@pytest.mark.slow
def test_an_export_runs_in_a_process_that_has_compiled_no_kernel(backend):
    script = """
import sys, jax, numpy, tilax
jax.config.update("jax_platforms", "cpu")
print(jax.export.deserialize(bytearray(sys.stdin.buffer.read())).call(numpy.ones((100, 200), "float32")).max())"""
    export = (RELEASE / "softmax.jaxexport").read_bytes()
    done = subprocess.run([sys.executable, "-c", script], input=export, capture_output=True)
    assert done.stdout == b"0.005\n" if IS_THEIR_SYSTEM else b"machine lacks" in done.stderr


def test_a_tuning_result_is_used_and_its_file_left_alone(backend, tmp_path):
    stored = (RELEASE / "tuning.json").read_text()
    (entry,) = json.loads(stored)["results"]
    # A result is filed under its processor, so the copy names this one, which must be spelt in the same form.
    device = keys.describe_device(jax.devices("cpu")[0])
    assert all(re.fullmatch(r".+, \w+, \d+ threads", name) for name in (device, entry["device"]))
    file, text = tmp_path / "tuning.json", stored.replace(json.dumps(entry["device"]), json.dumps(device))
    file.write_text(text)
    # It is also filed under the names of the function and of its file.
    given, names = [], {}
    source = "def run(given):\n def matmul(x, y, bm=1, bn=8): given.append(dict(bm=bm, bn=bn))\n return matmul"
    exec(compile(source, "tuned.py", "exec"), names)
    matmul = names["run"](given)
    x = np.zeros((128, 128), np.float32)
    pl.autotune({"bm": [32, 64], "bn": [32, 64]}, file=file)(matmul)(x, x)
    assert given == [entry["arguments"]]
    assert file.read_text() == text
