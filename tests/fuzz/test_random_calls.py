"""Random kernels give the same results everywhere.

    pytest tests/fuzz -s --kernels 2000 --kernel-seed 7

A failure is shrunk, and printed as a script.
"""

import importlib.util
import random
import textwrap

import pytest
from cpu.standalone import every_machine
from fuzz.checks import Trial
from fuzz.kernels import FEATURES, cases
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.database import InMemoryExampleDatabase

HAS_TRITON = importlib.util.find_spec("triton") is not None


def search(config, check, default_count, strategy=None):
    """Run `check` on distinct cases.

    Each comes from fresh random bytes. Hypothesis's own search favours tiny cases and near copies, which suits tests
    that are far cheaper than a compile, so it only does the shrinking.
    """
    count, rng = config.getoption("--kernels") or default_count, random.Random(config.getoption("--kernel-seed"))
    passed = set()

    @settings(
        database=InMemoryExampleDatabase(),
        phases=[Phase.reuse, Phase.shrink],
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(case=cases() if strategy is None else strategy)
    def agrees(case):
        if case not in passed:
            check(Trial(case))
            passed.add(case)

    while len(passed) < count:
        try:
            agrees.hypothesis.fuzz_one_input(rng.randbytes(8192))
        except Exception:
            agrees()
            raise
    print(f"\n{len(passed)} kernels agreed.")


def test_backends_agree_with_the_model(pytestconfig):
    def check(trial):
        for name in ["numpy", "cpu", "tasks", "without"] + ["triton"] * HAS_TRITON:
            trial.check(name)

    search(pytestconfig, check, 25)


@pytest.mark.parametrize(("name", "features"), [("checker", FEATURES - {"zeros"}), ("races", FEATURES)])
def test_the_checker_reports_nothing(pytestconfig, name, features):
    search(pytestconfig, lambda trial: trial.check(name), 12, cases(features=features))


def test_the_checkers_screen_misses_nothing(pytestconfig):
    search(pytestconfig, lambda trial: trial.check("screen"), 6, cases(features=FEATURES - {"atomics"}))


def test_interpreter_agrees_with_jax(pytestconfig):
    search(pytestconfig, lambda trial: trial.check("jax"), 6)


@pytest.mark.parametrize(("runner", "count"), [("interpreter", 10), ("compiled", 4)])
def test_derivatives_agree_with_differences_and_each_other(pytestconfig, runner, count):
    smooth = cases(dtypes=["f64"] * 7 + ["i32"], features=FEATURES - {"bitcasts", "while"})
    search(pytestconfig, lambda trial: trial.check("derivatives", runner), count, smooth)


@pytest.mark.slow
@every_machine
def test_instruction_sets_agree(pytestconfig, machine):
    search(pytestconfig, lambda trial: trial.check("standalone", machine), 25)


@pytest.mark.slow
def test_a_failure_shrinks_to_a_script(pytestconfig):
    def check(trial):
        assert "jnp.abs" not in trial.case.source

    with pytest.raises(AssertionError) as failure:
        search(pytestconfig, check, 1000, cases(dtypes=["i32"], features=set()))
    script = "\n".join(failure.value.__notes__).split("case=", 1)[1].rsplit(",", 1)[0]
    assert "jnp.abs" in script and script.count("\n") < 40
    exec(textwrap.dedent(script), {})
