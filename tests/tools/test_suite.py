"""The kernels of `tilax bench`."""

import re

import jax
import pytest

from tilax.backends import cpu
from tilax.backends.cpu.isa import native
from tilax.launch.primitive import trace_kernels
from tilax.timing import measure
from tilax.tools.suite import KERNELS, SIZES, Workload


def assert_correct(case):
    actual, expected = (jax.jit(function)(*case.inputs) for function in (case.kernel, case.reference))
    assert measure.relative_error(actual, expected) <= measure.tolerance(case, expected.dtype)


@pytest.mark.parametrize("name", KERNELS)
def test_agrees_with_its_reference(name):
    assert_correct(KERNELS[name](Workload("small")))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_agrees_in_bfloat16_at_another_scale(name, backend):
    assert_correct(KERNELS[name](Workload("small", scale=1.7, dtype="bfloat16")))


@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.parametrize("name", KERNELS)
def test_scale_multiplies_the_work(name, size):
    once, tenfold = (KERNELS[name](Workload(size, scale, abstract=True)).operations for scale in (1, 10))
    assert tenfold / once == pytest.approx(10, rel=0.1)


def memory_of(case):
    """The bytes of Tilax's scratch, and of XLA's buffers."""
    (kernel,) = trace_kernels(case.kernel, *case.inputs)
    source = cpu.generate(cpu.optimize(kernel, 2), native())
    arenas = re.search(r"tx_kernel = \{TX_ABI_VERSION, (\d+), (\d+)", source).groups()
    buffers = jax.jit(case.kernel).lower(*case.inputs).compile().memory_analysis()
    return sum(map(int, arenas)), buffers.temp_size_in_bytes + buffers.output_size_in_bytes


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", ["attention-tpu", "attention-triton"])
def test_the_memory_of_attention_is_linear_in_its_length(name, backend):
    short, long = (KERNELS[name](Workload("cpu", scale, abstract=True)) for scale in (1, 256))
    assert long.inputs[0].shape[1] == 16 * short.inputs[0].shape[1]
    for before, after in zip(memory_of(short), memory_of(long), strict=True):
        assert 0 < after <= 16 * before
