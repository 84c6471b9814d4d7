"""The search on made-up times, and the test of an answer."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from tilax.tuning import search
from tilax.tuning.config import Config
from tilax.tuning.trials import Trials, WrongAnswer

SIZES = (8, 16, 32, 64, 128, 256)


@pytest.mark.parametrize("goal", [(8, 256), (128, 16), (256, 256), (32, 64)])
def test_it_finds_the_bottom_of_a_bowl(goal, monkeypatch):
    def build(config):
        (_, a), (_, b) = config.arguments
        assert (a, b) != (8, 8)
        return lambda: 2 + abs(math.log2(a / goal[0])) + abs(math.log2(b / goal[1])) - bool(config.compiler)

    monkeypatch.setattr(search, "race", lambda runs, _: [run() for run in runs])
    found = search.Search({"a": SIZES, "b": SIZES}, {"task_factor": (1, 4)}, build)
    list(found.steps([Config.of({"a": 8, "b": 8}, {})], [], 600))
    assert found.best == Config.of(dict(zip("ab", goal, strict=True)), {"task_factor": 4})
    assert len(found.tried) == len(set(found.tried)) < 2 * len(SIZES) ** 2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounding_passes_and_errors_do_not(dtype):
    x = jnp.array([np.nan, np.inf, -1e30, 0, 1, 2, 3, 4], dtype)
    changes = [x, x.at[4].add(jnp.finfo(dtype).eps), x.at[4].add(0.25), x.at[4].set(np.nan), x[1:]]
    trials = Trials(lambda n: np.asarray(changes[n]), ((), {}), None)
    assert trials.build(Config.of({"n": 0}, {})) and trials.build(Config.of({"n": 1}, {}))
    assert trials.build(Config.of({"n": 0}, {"task_factor": 4})) is None  # The same program.
    for n in (2, 3, 4):
        with pytest.raises(WrongAnswer):
            trials.build(Config.of({"n": n}, {}))
