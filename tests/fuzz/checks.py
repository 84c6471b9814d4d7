"""The ways to run a case, all of which must agree exactly."""

import functools
import warnings
from unittest import mock

import jax
import numpy as np
from checker.screening import outcome
from fuzz import model

from tilax import TilaxWarning, UnsupportedError, checked
from tilax.backends import cpu, interpreter
from tilax.backends.interpreter import interpret
from tilax.call import use_backend
from tilax.ir import dtypes
from tilax.passes import optimize
from tilax.passes.pipeline import OPTIONAL
from tilax.passes.target import Target
from tilax.tpu import InterpretParams, force_tpu_interpret_mode

MANY_THREADS = 64
STEP = 1e-7
_launches = []


def _recording(kernel, inputs, **options):
    outputs = interpret(kernel, inputs, **options)
    _launches.append((kernel, [np.array(x) for x in inputs], outputs))
    return outputs


def assert_equal(results, expected):
    for n, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        wide = dtypes.widened(want.dtype)
        np.testing.assert_array_equal(got.astype(wide), want.astype(wide), err_msg=f"output {n}")


class Trial:
    """One case. The interpreter is held to the model, and everything else to the interpreter."""

    def __init__(self, case):
        self.case = case

    def check(self, name, *arguments):
        with warnings.catch_warnings():
            warnings.simplefilter("error", TilaxWarning)  # The cases declare only what is true.
            getattr(self, name)(*arguments)

    @functools.cached_property
    def _interpreted(self):
        """The results of the call, and the IR, inputs and outputs of each launch that it made."""
        _launches.clear()
        with use_backend("interpreter"), mock.patch.object(interpreter, "interpret", _recording):
            results = self.case.run()
        assert _launches
        return results, list(_launches)

    def _assert_launches(self, run):
        for kernel, inputs, outputs in self._interpreted[1]:
            assert_equal(run(kernel, inputs), outputs)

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
        """With zeros for what Pallas leaves undefined, the checker looks only at the order of accesses."""
        with force_tpu_interpret_mode(InterpretParams(detect_races=True, uninitialized_memory="zero")):
            results = self.case.run()
        assert_equal(results, self._interpreted[0])

    def triton(self):
        from tilax.backends.cuda import simulate

        self._assert_launches(lambda kernel, inputs: simulate(kernel)(inputs))

    def tasks(self):
        """Cut for many threads, with the parallel loops run backwards to show up any that is not."""
        self._assert_launches(lambda kernel, x: interpret(cpu.optimize(kernel, MANY_THREADS), x, reverse_parallel=True))

    def without(self):
        """With one optional pass left out, for a target that can stop at a check or one that cannot."""
        turn, can_stop = divmod(len(self.case.source) % (2 * len(OPTIONAL)), 2)
        target, without = Target(can_stop=bool(can_stop)), OPTIONAL[turn : turn + 1]
        self._assert_launches(
            lambda kernel, x: interpret(
                optimize(kernel, target, without=without, verify_each=True), x, reverse_parallel=True
            )
        )

    def derivatives(self, backend):
        """`jvp` against central differences, and `vjp` against `jvp`. Noise moves the inputs off every kink."""
        rng = np.random.default_rng(0)
        with jax.enable_x64(True), use_backend(backend):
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
        """As a program for another instruction set or compiler, with one optional pass left out or none."""
        turn = len(self.case.source) % (2 * len(cpu.OPTIONAL))
        without = cpu.OPTIONAL[turn : turn + 1]
        self._assert_launches(lambda kernel, x: machine.run(cpu.optimize(kernel, MANY_THREADS, without), x))
