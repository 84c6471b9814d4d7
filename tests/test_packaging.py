"""An installed Tilax runs JAX's own TPU matmul and the tutorial, away from this checkout. It needs a package index."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from test_docs import examples

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import sys
import numpy as np
import tilax

assert tilax.__file__.startswith(sys.prefix), tilax.__file__
tilax.install()
from jax.experimental.pallas.ops.tpu.matmul import matmul

x, y = np.random.default_rng(0).integers(-4, 5, (2, 1024, 1024)).astype(np.float32)
np.testing.assert_array_equal(matmul(x, y, block_shape=(512, 512)), x @ y)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job(tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TILAX_BACKEND")}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    pip, python = (sys.executable, "-m", "pip", "-q"), tmp_path / "env/bin/python"
    venv.create(tmp_path / "env", symlinks=True)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (requirement,) = tmp_path.glob("tilax-*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    run(*pip, "--python", python, "install", "--no-deps", requirement)

    # JAX is borrowed from the running environment, which saves a large download.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert (packages / "tilax/py.typed").exists()
    run(python, "-c", MAIN_JOB)
    run(python, "-c", "\n".join(examples("docs/tutorial.md")))
    quick = ("bench", "matmul", "--size", "small", "--dtype", "float32", "--seconds", "0.01")
    assert " ok " in run(tmp_path / "env/bin/tilax", *quick)
    assert " ok " in run(python, "-m", "tilax", *quick)
