"""The ways to run a kernel that has threads, whole or with one of its lines dropped."""

import functools
import random
import re
from dataclasses import replace

import jax
from fuzz import thread_model
from fuzz.checks import Trial
from fuzz.stages import Stages, assert_equal

from tilax import KernelError, checked
from tilax.launch.options import use_backend

_SCHEDULES = 6


class ThreadTrial(Trial):
    """Everything is held to the model, since the interpreter runs the same schedule as compiled code."""

    @functools.cached_property
    def _answer(self):
        return self.case.run(thread_model.modules(self.case.seed))

    def numpy(self):
        assert_equal(self._interpreted[0], self._answer)

    def schedule(self, coverage):
        """After each pass of the scheduler."""
        stages = Stages(*self._interpreted[1])
        with self._machine(), coverage.watching():
            stages.of_threads()
        coverage.add(stages.fired)

    def cpu(self):
        with use_backend("compiled"):
            assert_equal(self.case.run(), self._answer)

    def checker(self):
        with checked():
            results = self.case.run()
        assert_equal(results, self._answer)

    def _dropping(self, pattern):
        """The case without each statement that matches, in a random order."""
        lines = self.case.source.split("\n")
        found = [n for n, line in enumerate(lines) if re.fullmatch(rf" *({pattern})\(.*\)", line)]
        random.Random(self.case.seed).shuffle(found)
        for n in found:
            dropped = re.sub(r"\S", lambda first: f"pass  # {first[0]}", lines[n], count=1)
            yield replace(self.case, source="\n".join([*lines[:n], dropped, *lines[n + 1 :]]))

    def lost_arrival(self):
        """Returns whether the loss of some arrival is a deadlock. Compiled code and the checker must report it."""
        for case in self._dropping("plgpu.barrier_arrive|plgpu.tcgen05_commit_arrive|pl.semaphore_signal"):
            if _modelled(case, None) is None:
                _assert_reported(case, checked(), "Deadlock")
                _assert_reported(case, use_backend("compiled"), "Deadlock")
                return True
        return False

    def lost_wait(self):
        """Returns whether the loss of some wait changes a result in some schedule. The checker must report it."""
        for case in self._dropping("plgpu.barrier_wait|pl.semaphore_wait"):
            runs = (_modelled(case, seed) for seed in range(_SCHEDULES))
            if any(x is None or any((a != b).any() for a, b in zip(x, self._answer, strict=True)) for x in runs):
                _assert_reported(case, checked(), "")
                return True
        return False


def _modelled(case, seed):
    """The results, or None after a deadlock."""
    try:
        return case.run(thread_model.modules(seed))
    except thread_model.Deadlock:
        return None


def _assert_reported(case, way, words):
    """Compiled code reports through XLA, which has its own type of error."""
    try:
        with way:
            case.run()
    except (KernelError, jax.errors.JaxRuntimeError) as error:
        assert words in str(error), f"{error}\nThat is the wrong report for:{case!r}"
    else:
        raise AssertionError(f"Nothing was reported for:{case!r}")
