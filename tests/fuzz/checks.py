"""The ways to run a case, all of which must agree exactly."""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import replace
from unittest import mock

import gpus
import jax
import numpy as np
from backends.checker.screening import outcome
from fuzz import judge, model
from fuzz.stages import Stages, assert_equal
from fuzz.thresholds import hardware_for
from hypothesis import note
from support.shards import planned, run_shards

from tilax import TilaxWarning, UnsupportedError, checked, pallas_call_p
from tilax.backends import cpu
from tilax.backends.checker.visits import Visits
from tilax.backends.cuda import backend as cuda
from tilax.backends.interpreter import interpret
from tilax.frontend import build_kernel
from tilax.ir.remarks import collected_remarks
from tilax.launch.options import use_backend
from tilax.partition.factors import Factoriser
from tilax.passes.lower_language import lower_language
from tilax.tiling.dimensions import op_costs
from tilax.tpu import InterpretParams, force_tpu_interpret_mode

STEP = 1e-7
_MOST_WORK = 24_000  # In lanes. Cut into tiny tiles, a larger kernel would take long to interpret.
_MOST_GPU_WORK = 150_000  # A GPU's tiles stay larger, and its stages are all on tiles.


def _unforgivingly(kernel, inputs):
    return judge.run(kernel, inputs, lambda machine: machine.run(kernel.body))


class Trial:
    """One case. The interpreter is held to the model, and everything else to the interpreter."""

    def __init__(self, case):
        self.case = case

    def check(self, name, *arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if self.case.may_warn else "error", TilaxWarning)
            return getattr(self, name)(*arguments)

    @functools.cached_property
    def _interpreted(self):
        """The results of the call, and the IR, inputs and outputs of its launch. XLA compiles nothing for it."""
        launches = []

        def run(*operands, program, **_):
            kernel = build_kernel(program)
            inputs = [np.asarray(x).astype(buffer.dtype) for x, buffer in zip(operands, kernel.inputs, strict=True)]
            launches.append((kernel, inputs, outputs := interpret(kernel, inputs)))
            return [x.astype(output.dtype) for x, output in zip(outputs, program.outputs, strict=True)]

        with mock.patch.object(pallas_call_p, "impl", run):
            results = self.case.run()
        (launch,) = launches
        return results, launch

    @functools.cached_property
    def _work(self):
        return sum(op_costs(self._interpreted[1][0].body).values())

    def _machine(self, most_work=_MOST_WORK):
        return hardware_for(random.Random(self.case.seed), is_shrunk=self._work <= most_work)

    def _without(self):
        """One optional pass to leave out, or mostly none."""
        turn = self.case.seed // 2 % (4 * len(cpu.OPTIONAL))
        return cpu.OPTIONAL[turn : turn + 1]

    def numpy(self):
        expected = self.case.run(model.modules(with_jax=False))
        assert_equal(self._interpreted[0], expected)

    def jax(self):
        assert_equal(self._interpreted[0], self.case.run(model.modules(with_jax=True)))

    def cpu(self):
        with use_backend("compiled"):
            assert_equal(self.case.run(), self._interpreted[0])

    def checker(self):
        with checked():
            results = self.case.run()
        assert_equal(results, self._interpreted[0])

    def screen(self):
        """Kernels that read padding or fresh scratch are reported. The screen must miss none."""
        expected, found = (outcome(self.case.run, screened=screened)[0] for screened in (False, True))
        assert isinstance(found, str) == isinstance(expected, str), (found, expected)
        if not isinstance(found, str):
            assert_equal(found, expected)

    def races(self):
        """With zeros for what Pallas leaves undefined, the checker looks only at the order of accesses.

        Random grids return to output blocks, which Tilax defines, and which `InterpretParams` alone would report.
        """
        params = InterpretParams(detect_races=True, uninitialized_memory="zero")
        with force_tpu_interpret_mode(params), mock.patch.object(Visits, "record"):
            results = self.case.run()
        assert_equal(results, self._interpreted[0])

    def stages(self, coverage):
        """After every pass of both backends, on a shrunk machine.

        A kernel of middling size takes one backend or the other. The largest are quick, as nothing is shrunk for them.
        """
        stages = Stages(*self._interpreted[1])
        takes_both = not _MOST_WORK // 3 < self._work <= _MOST_GPU_WORK
        takes_gpu = takes_both or self.case.seed % 2
        with self._machine(_MOST_GPU_WORK if takes_gpu else _MOST_WORK) as hardware, coverage.watching():
            if takes_gpu:
                stages.on_gpu(hardware, attempt=self.case.seed // 2 % 2)
            if takes_both or not self.case.seed % 2:
                stages.on_cpu(hardware, self._without())
        coverage.add(stages.fired)

    def shards(self, reached):
        """Along some of its axes, and then along two at once. The shards also go through the CPU's passes."""
        (kernel, inputs, outputs), rng = self._interpreted[1], random.Random(self.case.seed)
        whole = Factoriser.of(lower_language(kernel))
        axes = [axis for group in whole.groups if whole.extent(axis := rng.choice(group)) > 1]
        singles = [(*axis, str(axis), rng.choice([2, 2, 3, 4])) for axis in rng.sample(axes, min(len(axes), 5))]
        for shardings in [*([x] for x in singles), singles[:2], singles[2:4]]:
            with collected_remarks() as remarks:
                found, local = planned(whole, *shardings)
            reached.update({remark.text for remark in remarks})
            reached["summed"] += any(factor.summed for _, factor in found.steps)
            reached["gathered"] += any(obstacle.is_forced for _, obstacle in found.gathered)
            if found.steps:
                local = cpu.optimize(local, 2) if rng.random() < 0.3 else local
                note(f"Shardings: {shardings}")
                assert_equal(run_shards(kernel, found, local, inputs, _unforgivingly), outputs)

    def triton(self):
        """The printed source for a shrunk GPU, in Triton's interpreter."""
        kernel, inputs, outputs = self._interpreted[1]
        with self._machine() as hardware, mock.patch.object(cuda, "describe", lambda _: hardware.device):
            run = cuda.simulate(kernel)
        assert_equal(run(inputs), outputs)

    @property
    def shrinks_gpu(self):
        """Half of the kernels keep the product's own tiles, without which none would be large enough for `wgmma`."""
        return self.case.seed // 2 % 2 == 1 and self._work <= _MOST_GPU_WORK

    @contextlib.contextmanager
    def _gpu_tiles(self):
        """Only the choice of tiles sees the shrunk GPU. The machine code must fit the real one."""
        if not self.shrinks_gpu:
            yield
            return
        tilings = cuda.tilings

        def shrunk_tilings(kernel, target, device, *rest):
            small = replace(hardware.device, capability=device.capability)
            found = tilings(kernel, target, small, *rest)
            first = list(itertools.islice(found, 1 + self.case.seed // 4 % 2))  # The second is for kernels that spill.
            return itertools.chain(reversed(first), found)

        with self._machine(_MOST_GPU_WORK) as hardware, mock.patch.object(cuda, "tilings", shrunk_tilings):
            yield

    def ptx(self, capability):
        """Compiled as for a GPU, and run in the emulator. Returns the PTX."""
        from rig import launcher

        kernel, inputs, outputs = self._interpreted[1]
        with self._gpu_tiles():
            built = cuda.build(kernel, capability)
        assert_equal(launcher.run(built.tiling.kernel, built.module, built.binaries, inputs), outputs)
        return "\n".join(binary.ptx for binary in built.binaries)

    def card(self):
        """On a real GPU: as a user would call it, or with shrunk tiles, which no cache may then keep."""
        results, (kernel, inputs, outputs) = self._interpreted
        if self.shrinks_gpu:
            with self._gpu_tiles():
                assert_equal(gpus.run_on_card(kernel, inputs), outputs)
        else:
            with gpus.on_card(), use_backend("compiled"):
                assert_equal(self.case.run(), results)

    def derivatives(self, backend):
        """`jvp` against central differences, and `vjp` against `jvp`. Noise moves the inputs off every kink."""
        rng = np.random.default_rng(0)
        with jax.enable_x64(True), use_backend(backend), self._machine():
            call, operands = self.case.load()
            floats = {n: x + rng.uniform(0.1, 0.4, x.shape) for n, x in enumerate(operands) if x.dtype == np.float64}

            def function(floats):
                return [y for y in call(*(floats.get(n, x) for n, x in enumerate(operands))) if y.dtype == np.float64]

            direction = {n: rng.normal(size=x.shape) for n, x in floats.items()}
            try:
                values, slopes = jax.jvp(function, (floats,), (direction,))
            except UnsupportedError as error:
                assert "atomic" in str(error).partition("\n")[0]
                return
            ahead, behind = (
                function({n: x + step * direction[n] for n, x in floats.items()}) for step in (STEP, -STEP)
            )
            for value, slope, a, b in zip(values, slopes, ahead, behind, strict=True):
                np.testing.assert_allclose(
                    slope, (a - b) / (2 * STEP), rtol=1e-4, atol=1e-5 * (1 + np.abs(value).max())
                )
            weights = [rng.normal(size=value.shape) for value in values]
            (pulled,) = jax.vjp(function, floats)[1](weights)
            terms = [np.ravel(slope * weight) for slope, weight in zip(slopes, weights, strict=True)]
            total = sum(np.vdot(pulled[n], direction[n]) for n in floats)
            np.testing.assert_allclose(
                total, sum(map(np.sum, terms)), atol=1e-10 * (1 + sum(np.abs(x).sum() for x in terms))
            )

    def standalone(self, machine):
        """As a program for one instruction set and compiler, with its thresholds and registers shrunk."""
        kernel, inputs, outputs = self._interpreted[1]
        with self._machine(30 * _MOST_WORK) as hardware:
            machine = replace(machine, isa=replace(machine.isa, registers=hardware.isa.registers))
            assert_equal(machine.run(cpu.optimize(kernel, hardware.threads, self._without()), inputs), outputs)
