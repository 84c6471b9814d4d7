"""Runs hand-built IR through the CUDA backend alone, with no pass to simplify it first."""

from unittest import mock

import gpus
import numpy as np
import pytest

from tilax.backends.cuda import backend
from tilax.backends.cuda.lower import lower
from tilax.backends.cuda.tiling import TiledKernel
from tilax.backends.interpreter import interpret
from tilax.ir import Block, Buffer, Builder, Kernel, dtypes, verify

pytest.importorskip("triton")

_WARPS, _STAGES = 4, 2


def _kernel_of(body, inputs):
    """`body(b, *input_buffers)` returns values to store whole, or output buffers that it has filled itself."""
    b = Builder()
    sources = tuple(Buffer(f"x{n}", x.shape, x.dtype) for n, x in enumerate(inputs))
    outputs = []
    for result in body(b, *sources):
        if not isinstance(result, Buffer):
            value = b.convert(result, dtypes.widened(result.dtype)) if dtypes.bits(result.dtype) < 8 else result
            result = Buffer("out", value.shape, value.dtype)
            b.store(result, None, value)
        outputs.append(result)
    kernel = Kernel("test", sources, tuple(outputs), Block(ops=tuple(b.ops)))
    verify(kernel)
    return kernel


@pytest.fixture
def kernel_of():
    return _kernel_of


@pytest.fixture
def no_races(monkeypatch):
    """The interpreter runs a program as one thread. This fails wherever a GPU's many threads could race."""
    from triton.runtime.interpreter import interpreter_builder as builder

    read, written = set(), set()

    def watch(name, observe):
        original = getattr(builder, name)
        monkeypatch.setattr(builder, name, lambda *args, **kwargs: (observe(*args), original(*args, **kwargs))[1])

    def load(pointers, mask, *_):
        touched = set(pointers.data[mask.data].tolist())
        assert written.isdisjoint(touched), "a load follows a store with no barrier"
        read.update(touched)

    def store(pointers, value, mask, *_):
        touched = set(pointers.data[mask.data].tolist())
        assert read.isdisjoint(touched) and written.isdisjoint(touched), "a store follows an access with no barrier"
        written.update(touched)

    watch("create_masked_load", load)
    watch("create_masked_store", store)
    for name in ("create_barrier", "set_grid_idx"):
        watch(name, lambda *_: (read.clear(), written.clear()))


def _assembled(module, capability):
    from tilax.backends.cuda.assemble import assemble

    stages = 1 if module.log else _STAGES  # As in the backend.
    return tuple(assemble(function, capability, _WARPS, stages) for function in module.functions)


def _run_on_card(kernel, capability, inputs):
    """Lowered as for `capability`, if the card has all that such a GPU has, and still with no pass."""

    def build(kernel, present, **_):
        module = lower(kernel, min(capability, present))
        return backend.Built(TiledKernel(kernel, _WARPS, _STAGES), module, _assembled(module, present))

    with mock.patch.object(backend, "build", build):
        return gpus.run_on_card(kernel, inputs)


def _assert_agree(results, expected, tolerance, where):
    for n, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert got.dtype == want.dtype
        got, want = (x.astype(dtypes.widened(x.dtype)) for x in (got, want))
        which = f"output {n}, {where}"
        if tolerance:
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=which)
        else:
            np.testing.assert_array_equal(got, want, err_msg=which)
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]), err_msg=which)


@pytest.fixture
def check(request, no_races):
    """Hold the generated Triton to the interpreter, and its machine code too.

    That runs on the GPU if there is one. Its PTX is emulated with `compiles`, and in the tests of `--ptx-share`.
    """
    from tilax.backends.cuda import simulator

    def check(body, *inputs, tolerance=0.0, capability=90, compiles=False):
        kernel = _kernel_of(body, inputs)
        module, expected = lower(kernel, capability), interpret(kernel, inputs)
        _assert_agree(simulator.run(kernel, module, inputs), expected, tolerance, "in Triton's interpreter")
        if gpus.card():
            _assert_agree(_run_on_card(kernel, capability, inputs), expected, tolerance, "on the GPU")
        if request.node.get_closest_marker("ptx") or (compiles and not gpus.card()):
            from rig import launcher

            results = launcher.run(kernel, module, _assembled(module, capability), inputs)
            _assert_agree(results, expected, tolerance, f"as PTX for sm_{capability}")
        return module

    return check
