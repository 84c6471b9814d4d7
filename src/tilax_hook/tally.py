"""The closing line of pytest: how many kernels ran, and in how many tests."""

import os
import struct
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from tilax_hook import COUNTER_VARIABLE
from tilax_hook.devices import Device

_WORD = struct.Struct("=Q")


class Tally:
    """Each process that runs tests has a counter, which its children share. The counts travel in the tests' reports."""

    def __init__(self, device: Device | None, *, is_required: bool) -> None:
        self._device, self._is_required = device, is_required
        self._counter = tempfile.NamedTemporaryFile(buffering=0, prefix="tilax-calls-")  # noqa: SIM115
        self._counter.write(_WORD.pack(0))
        os.environ[COUNTER_VARIABLE] = self._counter.name
        self._at_start = self._reported = 0
        self._kernels = self._tests = self._tests_with_kernels = 0

    def _count(self) -> int:
        return _WORD.unpack(os.pread(self._counter.fileno(), _WORD.size, 0))[0]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        self._at_start = self._count()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "teardown":
            count = self._count()
            report.tilax_kernels = count - self._reported  # With those that ran as modules were imported.
            report.tilax_ran_kernels = count > self._at_start
            self._reported = count
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "tilax_kernels"):
            self._kernels += report.tilax_kernels
            self._tests += 1
            self._tests_with_kernels += report.tilax_ran_kernels

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")  # Of xdist, whose controller has the total.
        if self._is_failure(session.config) and not is_worker and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _is_failure(self, config: pytest.Config) -> bool:
        return self._is_required and not self._kernels and not config.option.collectonly

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        tests = _counted(self._tests, "test") + (f", standing in for {self._device.name}" if self._device else "")
        if self._kernels:
            kernels = _counted(self._kernels, "kernel")
            terminalreporter.write_line(f"tilax: {kernels} ran in {self._tests_with_kernels:,} of {tests}.")
            return
        level, colour = ("error", "red") if self._is_failure(config) else ("warning", "yellow")
        if self._device:
            other = "h100" if self._device.platform == "tpu" else "tpu-v6e"
            fix = f"Run with -rs to see why tests were skipped. They may need another device, as in --tilax-as {other}."
        else:
            fix = "Tests of accelerator code often skip or fall back on a CPU. Add --tilax-as tpu-v6e, or h100."
        terminalreporter.write_line(f"tilax: {level}: no kernel ran in {tests}.\nFix: {fix}", **{colour: True})

    def pytest_unconfigure(self) -> None:
        os.environ.pop(COUNTER_VARIABLE, None)
        self._counter.close()


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
