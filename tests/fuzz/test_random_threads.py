"""Random kernels with threads, barriers and pipelines give the same results everywhere, and their faults are reported.

pytest tests/fuzz/test_random_threads.py -s -n 0 --kernels 500 --kernel-seed 7
"""

from collections import Counter

import pytest
from fuzz.compilers import machines
from fuzz.search import search
from fuzz.stages import Coverage
from fuzz.thread_checks import ThreadTrial
from fuzz.thread_kernels import ThreadCase, thread_cases

ENOUGH_FOR_RATES = 500


def _search(config, check, count, batch):
    return search(config, check, count, thread_cases(), batch, ThreadTrial)


def test_the_scheduler_keeps_the_meaning(pytestconfig):
    coverage, drawn = Coverage(), Counter()

    def check(trial):
        trial.check("numpy")
        trial.check("schedule", coverage)
        drawn.update(trial.case.drawn)

    count = _search(pytestconfig, check, 4, batch=0)
    print(coverage, "", *(f"{name:24}{kernels:6}" for name, kernels in drawn.most_common()), sep="\n")
    assert count < ENOUGH_FOR_RATES or not coverage.below(0.01), "these passes are hardly tested"


def test_arrivals_that_nobody_awaits_outlive_their_threads():
    source = """
def kernel(out, ready):
    plgpu.barrier_arrive(ready)
    out[lax.axis_index("t")] = lax.axis_index("t") + 5

scratch = dict(ready=plgpu.Barrier(num_arrivals=2))
out = [jax.ShapeDtypeStruct((2,), i32)]
call, operands = plgpu.kernel(kernel, out_type=out, scratch_types=scratch, num_threads=2, thread_name="t"), []
"""
    trial, coverage = ThreadTrial(ThreadCase(source, x64=False, seed=0, may_warn=False)), Coverage()
    trial.check("schedule", coverage)
    assert coverage.fired["loop_over_members"]
    assert trial.case.run()[0].tolist() == [5, 6]


def test_later_passes_keep_the_meaning(pytestconfig):
    def check(trial):
        trial.check("numpy")
        trial.check("stages", Coverage())

    _search(pytestconfig, check, 1, batch=1)


def test_compiled_code_agrees(pytestconfig):
    _search(pytestconfig, lambda trial: trial.check("cpu"), 3, batch=2)


@pytest.mark.slow
def test_other_compilers_agree(pytestconfig):
    ways = list(machines().values())

    def check(trial):
        trial.check("numpy")
        trial.check("standalone", ways[trial.case.seed // 2 % len(ways)])

    _search(pytestconfig, check, 20, batch=8)


def test_triton_source_agrees(pytestconfig):
    pytest.importorskip("triton")
    _search(pytestconfig, lambda trial: trial.check("triton"), 2, batch=3)


@pytest.mark.ptx
def test_ptx_agrees(pytestconfig):
    pytest.importorskip("triton")
    count = 20 if pytestconfig.getoption("--slow") else 1
    _search(pytestconfig, lambda trial: trial.check("ptx", (80, 90)[trial.case.seed % 2]), count, batch=4)


@pytest.mark.gpu
def test_a_gpu_agrees(pytestconfig):
    _search(pytestconfig, lambda trial: trial.check("card"), 12, batch=5)


def test_the_checker_reports_nothing(pytestconfig):
    _search(pytestconfig, lambda trial: trial.check("checker"), 8, batch=6)


@pytest.mark.parametrize("fault", ["lost_arrival", "lost_wait"])
def test_a_fault_is_reported(pytestconfig, fault):
    """Some kernels have no line whose loss is such a fault."""
    faulty = []
    count = _search(pytestconfig, lambda trial: faulty.append(trial.check(fault)), 3, batch=7)
    print(f"{sum(faulty)} had such a fault.")
    assert count < 20 or any(faulty)
