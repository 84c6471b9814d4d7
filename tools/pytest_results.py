"""A pytest plugin that prints each result as it comes, and the reader of what it prints.

pytest itself explains failures only at the end, which a run that is stopped never reaches.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from timed_steps import Reading

_PREFIX = "RESULT "
_MOST_EXPLAINED, _LONGEST_EXPLANATION = 25, 16_000


class _Printer:
    def __init__(self, config: Any) -> None:
        self.config = config

    def _print(self, **fields: object) -> None:
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        terminal.write(f"\n{_PREFIX}{json.dumps(fields)}\n", flush=True)

    def pytest_collection_finish(self, session: Any) -> None:
        self._print(planned=len(session.items))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            why = report.longreprtext[-_LONGEST_EXPLANATION:]
            self._print(test=report.nodeid, outcome=report.outcome, why=why)


class _PrinterForWorkers(_Printer):
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._print(planned=len(ids))


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):
        kind = _PrinterForWorkers if config.pluginmanager.has_plugin("xdist") else _Printer
        config.pluginmanager.register(kind(config))


def read_results(output: str) -> Reading:
    events = [json.loads(line) for line in re.findall(rf"^{_PREFIX}(\{{.*\}})\n", output, re.MULTILINE)]
    planned = max((event["planned"] for event in events if "planned" in event), default=0)
    latest = {event["test"]: event for event in events if "test" in event}  # A teardown may fail after a pass.
    counts = Counter(event["outcome"] for event in latest.values())
    failures, skips = ([x for x in latest.values() if x["outcome"] == kind] for kind in ("failed", "skipped"))
    lines = [f"{event['outcome'].upper()} {event['test']}" for event in failures + skips]
    lines += [f"\n=== {event['test']}\n{event['why']}" for event in failures[:_MOST_EXPLAINED]]
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    return Reading(
        f"Of {planned} tests: {tally}, {planned - len(latest)} not reached." if planned else "No test was collected.",
        "\n".join(lines),
        is_complete=counts["passed"] > 0 and len(latest) == planned,
        has_fault=bool(failures),
    )
