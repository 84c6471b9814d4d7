"""Drawing cases until one fails, and shrinking that one."""

import random
import time

from fuzz.checks import Trial
from fuzz.kernels import cases
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.database import InMemoryExampleDatabase


def search(config, check, default_count, strategy=None, batch=0, kind=Trial):
    """Run `check` on distinct cases, and return how many. Each `batch` has cases of its own.

    Each comes from fresh random bytes. Hypothesis's own search favours tiny cases and near copies, which suits tests
    that are far cheaper than a compile, so it only does the shrinking.
    """
    count = config.getoption("--kernels") or default_count
    rng = random.Random(config.getoption("--kernel-seed") + (batch << 32))
    passed, start = set(), time.monotonic()

    @settings(
        database=InMemoryExampleDatabase(),
        phases=[Phase.reuse] if config.getoption("--no-shrink") else [Phase.reuse, Phase.shrink],
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(case=cases() if strategy is None else strategy)
    def agrees(case):
        if case not in passed:
            check(kind(case))
            passed.add(case)

    while len(passed) < count:
        try:
            agrees.hypothesis.fuzz_one_input(rng.randbytes(8192))
        except Exception:
            print(f"\nKernel {len(passed) + 1} failed, after {time.monotonic() - start:.0f} s.")
            agrees()
            raise
    print(f"\n{count} kernels agreed.")
    return count
