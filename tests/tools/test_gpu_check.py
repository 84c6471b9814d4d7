"""tools/gpu_check.py keeps its deadline and its partial results, and calls nothing passed that was not."""

import contextlib
import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rig.driver import setup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are supported on Linux")

TESTS = Path(__file__).parents[1]
TOOLS = TESTS.parent / "tools"
ROW = "  9%  softmax float32  1.0  1.0  1.00x  {} (error 0)"
MEAN = "Geometric mean: 1.00x XLA"
FOREVER = "import time; time.sleep(600)"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module("gpu_check")


def printing(*lines, then="pass"):
    return [sys.executable, "-c", "".join(f"print({line!r}); " for line in lines) + then]


def run(tool, folder, steps, seconds=120):
    """The exit status, and the report."""
    report, deadline = tool.Report(folder / "report.md", "A test", steps), time.monotonic() + seconds
    for step in steps:
        tool.run_step(step, report, deadline, folder)
    return report.exit_status, report.path.read_text()


def statuses(report):
    return re.findall(r"^\| [^|]+ \| ([A-Za-z ]+) \| \d+ \|", report, re.MULTILINE)


def wait_until(is_done):
    for _ in range(2400):
        if is_done():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("command", "status", "code"),
    [
        (printing(ROW.format("ok"), MEAN), "passed", 0),
        (printing(ROW.format("ok"), MEAN, then="exit(2)"), "FAILED", 1),
        (printing(ROW.format("WRONG"), MEAN), "FAILED", 1),
        (printing(ROW.format("ok")), "FAILED", 1),
        (printing(MEAN, then="import os; os.kill(os.getpid(), 9)"), "FAILED", 1),
    ],
    ids=["whole", "exit status", "wrong", "stops early", "crash"],
)
def test_a_step_passes_only_if_it_did_all_and_found_nothing(tool, tmp_path, command, status, code):
    found, report = run(tool, tmp_path, [tool.Step("bench", 1, command, tool.read_bench)])
    assert (found, statuses(report), "PASSED" in report) == (code, [status], code == 0)


def test_a_step_that_hangs_leaves_the_others_their_time(tool, tmp_path):
    commands = printing(then=FOREVER), printing(MEAN)
    steps = [tool.Step("bench", share, x, tool.read_bench) for share, x in zip((1, 399), commands, strict=True)]
    code, report = run(tool, tmp_path, steps)
    assert (code, statuses(report)) == (3, ["TIMED OUT", "passed"])
    assert "INCOMPLETE: 1 of 2" in report


def test_steps_that_cannot_run_say_why(tool, tmp_path):
    steps = [tool.Step("bench", 1, printing(MEAN), tool.read_bench, obstacle=text) for text in ("It is missing.", "")]
    code, report = run(tool, tmp_path, steps, seconds=0)
    assert (code, statuses(report)) == (3, ["NOT RUN", "NOT RUN"])
    assert "It is missing." in report and "No time was left." in report


def test_what_a_step_started_ends_with_it(tool, tmp_path):
    starts_worker = (
        f"import subprocess, sys; print('worker', subprocess.Popen([sys.executable, '-c', {FOREVER!r}]).pid)"
    )
    _, report = run(tool, tmp_path, [tool.Step("bench", 1, printing(then=starts_worker), tool.read_bench)])
    wait_until(lambda: has_ended(re.search(r"worker (\d+)", report)[1]))


KILLED = """
import pathlib, sys, time
from gpu_check import Report, Step, read_bench, read_results, run_step
tests = [sys.executable, "-m", "pytest", "-p", "pytest_results", "test_cases.py"]
steps = [Step("tests", 1, tests, read_results), Step("bench", 1, ["true"], read_bench)]
run_step(steps[0], Report(pathlib.Path("report.md"), "A test", steps), time.monotonic() + 300, pathlib.Path())
"""
CASES = """
import os, pathlib, time
def test_right(): pathlib.Path("pid").write_text(str(os.getpid()))
def test_wrong(): assert 6 * 7 == 41
def test_endless(): time.sleep(600)
"""


def test_a_killed_run_keeps_its_results(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    path, environment = tmp_path / "report.md", {"PYTHONPATH": str(TOOLS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = os.environ | environment | {"PYTEST_ADDOPTS": ""}
    process = subprocess.Popen([sys.executable, "-c", KILLED], cwd=tmp_path, env=environment)
    try:
        wait_until(lambda: path.exists() and ("1 failed" in path.read_text() or process.poll() is not None))
    finally:
        process.kill()
        process.wait()
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    report = path.read_text()
    assert statuses(report) == ["UNFINISHED", "NOT RUN"] and "FAILED: 0 of 2" in report
    assert "Of 3 tests: 1 passed, 1 failed, 0 skipped, 1 not reached." in report
    assert "assert (6 * 7) == 41" in report


@pytest.mark.parametrize(
    ("outcome", "summary", "is_clean"),
    [
        ("passed", "========= ERROR SUMMARY: 0 errors", True),
        ("passed", "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", True),
        ("passed", "========= ERROR SUMMARY: 10 errors", False),
        ("passed", "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", False),
        ("passed", "", False),
        ("skipped", "========= ERROR SUMMARY: 0 errors", False),
    ],
)
def test_the_sanitizer_must_see_tests_run_and_say_that_it_found_nothing(tool, outcome, summary, is_clean):
    results = f'RESULT {{"planned": 1}}\nRESULT {{"test": "a", "outcome": "{outcome}", "why": ""}}\n'
    reading = tool.read_sanitizer(f"{results}{summary}\n")
    assert (reading.is_complete and not reading.has_fault) == is_clean


@pytest.fixture
def on_mock():
    """The environment of a process whose GPU is the mock."""
    pytest.importorskip("triton")
    if not setup.has_plugin():
        pytest.skip("JAX's CUDA plugin is missing: run `python -m rig --install`")
    return setup.environment()


@pytest.mark.slow
def test_a_rehearsal_on_the_mock_driver(tmp_path, on_mock):
    command = [sys.executable, TOOLS / "gpu_check.py", "--seconds", "3000", "--report", tmp_path / "report.md"]
    done = subprocess.run(command, env=on_mock, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert statuses(report) == ["passed"] * 3 + ["NOT RUN"] * 2 + ["passed"] * 2, report
    assert done.returncode == 3 and "INCOMPLETE" in report
    assert "its times mean nothing" in report and "Mock sm_90" in report and "triton 3." in report


@pytest.mark.slow
def test_the_tests_that_a_real_run_names_exist(tool, on_mock):
    for step in tool.plan(0, is_rehearsal=False):
        if "pytest" in step.command:
            command = [*step.command[step.command.index(sys.executable) :], "--collect-only"]
            environment = on_mock | {"PYTHONPATH": f"{TOOLS}:{on_mock['PYTHONPATH']}"}
            done = subprocess.run(command, cwd=tool.ROOT, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
