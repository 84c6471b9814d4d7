"""Random kernels give the interpreter's results in eager mode.

pytest tests/stepping/test_random_bodies.py -s -n 0 --kernels 500 --kernel-seed 7
"""

from fuzz.checks import assert_equal
from fuzz.search import search

import tilax as pl


def test_eager_mode_agrees(pytestconfig, monkeypatch):
    """With a start past the grid, every point takes the faster way of those before a start."""
    monkeypatch.setattr("tilax.stepping.primitive._check_start", lambda *_: None)

    def check(trial):
        expected, _ = trial._interpreted
        for start in (None, 2**31):
            with pl.eager(start):
                assert_equal(trial.case.run(), expected)

    search(pytestconfig, check, 100 if pytestconfig.getoption("--slow") else 2)
