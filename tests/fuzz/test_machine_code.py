"""Random kernels give the interpreter's results as a GPU's machine code: in the emulator, and on a card.

pytest tests/fuzz/test_machine_code.py -s -n 0 -k ptx --kernels 500 --kernel-seed 7
"""

import re
from collections import Counter

import pytest
from fuzz.search import search

pytest.importorskip("triton")

ENOUGH_FOR_ALL = 300
# What Triton's interpreter cannot show, by its mark in the PTX.
FEATURES = {
    "mma": r"mma\.sync",
    "wgmma": r"wgmma\.mma_async",
    "TF32": r"mma\S*\.tf32",
    "TMA loads": r"cp\.async\.bulk\.tensor\.\dd\.shared",
    "TMA stores": r"cp\.async\.bulk\.tensor\.\dd\.global",
    "pipelined loads": r"cp\.async\.c[ag]",
    "loops": r"Loop Header",
    "barriers": r"bar\.sync",
    "shuffles": r"shfl\.sync",
    "atomics": r"\b(atom|red)\.",
}


@pytest.mark.ptx
def test_ptx_agrees(pytestconfig):
    """The kernel's own seed chooses between sm_80 and sm_90, so that a failure keeps its target as it shrinks."""
    reached = Counter(dict.fromkeys(["sm_80", "sm_90", "shrunk thresholds", *FEATURES], 0))

    def check(trial):
        capability = (80, 90)[trial.case.seed % 2]
        ptx = trial.check("ptx", capability)
        reached.update([f"sm_{capability}", *["shrunk thresholds"] * trial.shrinks_gpu])
        reached.update(name for name, mark in FEATURES.items() if re.search(mark, ptx))

    count = search(pytestconfig, check, 100 if pytestconfig.getoption("--slow") else 3)
    print(*(f"{name:24}{kernels:6}" for name, kernels in reached.items()), sep="\n")
    assert count < ENOUGH_FOR_ALL or all(reached.values()), "no kernel reaches some of these"


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 48))])
def test_a_gpu_agrees(pytestconfig, batch):
    """In batches, which workers can share."""
    search(pytestconfig, lambda trial: trial.check("card"), 6, batch=batch)
