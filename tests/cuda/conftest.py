"""Runs hand-built IR through the CUDA backend alone, with no pass to simplify it first."""

import numpy as np
import pytest

from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.ir import Block, Buffer, Builder, Kernel, dtypes, verify

pytest.importorskip("triton")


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


@pytest.fixture
def check(request, no_races):
    """Hold the generated Triton to the interpreter. With `compiles` or `--slow`, it must become a cubin too."""
    from tilax.backends.cuda import simulator
    from tilax.backends.cuda.assemble import assemble

    def check(body, *inputs, tolerance=0.0, capability=90, compiles=False):
        kernel = _kernel_of(body, inputs)
        module = lower(kernel, capability)
        for n, (got, want) in enumerate(
            zip(simulator.run(kernel, module, inputs), interpret(kernel, inputs), strict=True)
        ):
            assert got.dtype == want.dtype
            got, want = (x.astype(dtypes.widened(x.dtype)) for x in (got, want))
            if tolerance:
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=f"output {n}")
            else:
                np.testing.assert_array_equal(got, want, err_msg=f"output {n}")
                np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))
        if compiles or request.config.getoption("--slow"):
            for function in module.functions:
                assemble(function, capability, 4, 2)
        return module

    return check
