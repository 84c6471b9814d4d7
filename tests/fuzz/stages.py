"""Judging a kernel after each pass of a backend, and counting the passes that change it."""

import itertools
from collections import Counter
from unittest import mock

import numpy as np
from fuzz import judge
from fuzz.judge_cpu import StatementMachine
from fuzz.judge_gpu import LaunchMachine

from tilax.backends import cpu
from tilax.backends.cuda import backend as cuda
from tilax.ir import Kernel, dtypes, ops, to_text, traverse, verify
from tilax.passes.lower_language import lower_language
from tilax.passes.manager import PassManager, recorded_passes
from tilax.passes.threads.count_phases import count_phases
from tilax.passes.threads.specialise import specialise_members
from tilax.passes.threads.state_machine import take_turns


def assert_equal(results, expected):
    for n, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = (x.astype(dtypes.widened(want.dtype)) for x in (got, want))
        if not np.array_equal(got, want, equal_nan=True):
            np.testing.assert_array_equal(got, want, err_msg=f"output {n}")


def _runnable(kernel):
    """Threads that no pass has scheduled yet take turns, which is right for any kernel."""
    verify(kernel)
    unscheduled = ops.Team | ops.Fork | ops.Arrive | ops.Await | ops.Renew  # Barriers can outlive their team.
    if not any(isinstance(op, unscheduled) for op in traverse.walk(kernel.body)):
        return kernel
    return take_turns(count_phases(specialise_members(kernel)), may_deadlock=True)


class Coverage:
    """On how many kernels each pass changed something."""

    def __init__(self):
        self.kernels, self.fired = 0, Counter()

    def watching(self):
        """Passes that never change anything are in no history, and must count too."""
        run = PassManager.run

        def noting(manager, step, *arguments, **options):
            self.fired[step.__name__] += 0
            return run(manager, step, *arguments, **options)

        return mock.patch.object(PassManager, "run", noting)

    def add(self, names):
        self.kernels += 1
        self.fired.update(names)

    def below(self, share):
        return sorted(name for name, count in self.fired.items() if count < share * self.kernels)

    def __str__(self):
        return "\n".join(f"{name:24}{count:6}{count / self.kernels:8.1%}" for name, count in self.fired.most_common())


class Stages:
    """Holds each stage of one kernel to its known outputs."""

    def __init__(self, kernel, inputs, outputs):
        self.kernel, self.inputs, self.outputs = kernel, inputs, outputs
        self.fired, self._judged = set(), set()

    def of_threads(self):
        with recorded_passes() as histories:
            lower_language(self.kernel)
        self._judge_kernels(histories)

    def on_cpu(self, hardware, without=()):
        with recorded_passes() as histories:
            cpu.to_statements(cpu.optimize(self.kernel, hardware.threads, without), hardware.isa)
        *passes, statements = histories
        self._judge_kernels(passes)
        for name, body in self._changes(statements):
            self._judge(name, lambda machine, body=body: machine.run(body), StatementMachine)

    def on_gpu(self, hardware, attempt):
        """A later `attempt` is what the backend falls back on when registers spill."""
        with recorded_passes() as histories:
            for candidate in itertools.islice(
                cuda._candidates(self.kernel, hardware.device, checks=False), attempt + 1
            ):
                (tiling, module), made = candidate, list(histories)
        self._judge_kernels(history for history in made if history[0][0] != "launch")
        launches = made[len(made) - len(module.functions) :]
        bodies = [history[0][1] for history in launches]

        def run(machine):
            machine.launch(tiling.kernel, module, bodies)

        self._judge("schedule", run, LaunchMachine)
        for stages in itertools.zip_longest(*map(self._changes, launches)):
            bodies[:] = [stage[1] if stage else body for stage, body in zip(stages, bodies, strict=True)]
            self._judge(" or ".join(sorted({stage[0] for stage in stages if stage})), run, LaunchMachine)

    def _judge_kernels(self, histories):
        for history in histories:
            for name, kernel in self._changes(history):
                self._judge(name, lambda machine, kernel=kernel: machine.run(_runnable(kernel).body))

    def _changes(self, history):
        """Many passes return a new object whether or not they change anything."""
        texts = [to_text(stage) for _, stage in history]
        for (name, stage), (before, after) in zip(history[1:], itertools.pairwise(texts), strict=True):
            if before != after:
                self.fired.add(name)
                if not isinstance(stage, Kernel) or after not in self._judged:  # Both backends start alike.
                    self._judged.add(after)
                    yield name, stage

    def _judge(self, name, body, *kind):
        try:
            assert_equal(judge.run(self.kernel, self.inputs, body, *kind), self.outputs)
        except Exception as error:
            error.add_note(f"This is the first stage to fail: after {name}.")
            raise
