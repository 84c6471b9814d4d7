"""`tilax run`, which starts a program that never mentions Tilax."""

import pytest
from support.processes import python

from tilax.tools.cli import main

PROGRAM = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import numpy as np
{first_import}
from jax.experimental.pallas import tpu
from jax.experimental import pallas as pl
import jax

x = np.float64([1, 2])
result = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(-x_ref[...]), x)(x)
assert result.tolist() == [-1, -2] and result.dtype == x.dtype and tpu.__name__ == "tilax.tpu"
assert sync_copy is tpu.sync_copy
assert jax.default_backend() == "cpu" and not tpu.is_tpu_device() and "TILAX_AS" not in os.environ
print(sys.argv[1:])
sys.exit(3)
"""

# It sets one of JAX's variables, asks before it imports Pallas, and starts a program that imports Tilax first.
ASKING = """
import importlib.util, os, subprocess, sys
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
assert importlib.util.find_spec("jax") and "jax" not in sys.modules
import jax
print(jax.default_backend(), len(jax.devices("tpu")), sys.modules["sitecustomize"].MARK, flush=True)
subprocess.run([sys.executable, "-c", "import tilax, jax; print(jax.devices()[0].device_kind)"], check=True)
"""


PRIVATE = "from jax._src.pallas.mosaic.helpers import sync_copy"


@pytest.mark.parametrize(
    ("program", "first_import"),
    [
        (["program.py"], PRIVATE),
        pytest.param(["program.py"], f"import jax.extend; {PRIVATE}", marks=pytest.mark.slow),
        pytest.param(["program.py"], f"import tilax; {PRIVATE}", marks=pytest.mark.slow),
        pytest.param(["-m", "program"], "from jax.experimental.pallas.tpu import sync_copy", marks=pytest.mark.slow),
    ],
)
def test_tilax_run(tmp_path, program, first_import):
    (tmp_path / "program.py").write_text(PROGRAM.format(first_import=first_import))
    output = python("-m", "tilax", "run", *program, "-m", "--help", cwd=tmp_path, status=3)
    assert output == "['-m', '--help']\n"


@pytest.mark.parametrize("command", ["run", pytest.param("check", marks=pytest.mark.slow)])
def test_a_program_and_its_children_see_the_device(tmp_path, command, monkeypatch):
    (tmp_path / "program.py").write_text(ASKING)
    (tmp_path / "sitecustomize.py").write_text("MARK = 'kept'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert python("-m", "tilax", command, "--as", "v5e", "program.py", cwd=tmp_path) == "tpu 2 kept\nTPU v5 lite\n"


def test_an_unknown_device_lists_the_known_ones(capsys):
    assert main(["run", "--as", "tpu-v9", __file__]) == 1
    message = capsys.readouterr().err
    assert "'tpu-v9'" in message and "tpu-v5e, tpu-v5p, tpu-v6e, tpu-7x, a100, h100, b200" in message
