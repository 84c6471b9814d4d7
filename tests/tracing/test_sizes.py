"""Grids and kernels past their limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu
from tilax.errors import LimitError
from tilax.frontend import converter
from tilax.launch.primitive import trace_kernels

ZERO = np.zeros(1, np.int32)


def count_programs(size):
    def kernel(_, count_ref):
        count_ref[0] += 1

    return np.asarray(pl.pallas_call(kernel, ZERO, grid=(size,), input_output_aliases={0: 0})(ZERO))[0]


def count_steps(size):
    def kernel(size_ref, _, count_ref):
        def step():
            count_ref[0] += 1

        tpu.emit_pipeline(step, grid=(size_ref[...],))()

    return np.asarray(pl.pallas_call(kernel, ZERO, input_output_aliases={1: 0})(size, ZERO))[0]


@pytest.mark.parametrize("grid", [-1, (2, -3), (("rows", -1),)])
def test_negative_static_size_is_refused(grid):
    with pytest.raises(ValueError, match=r"(?s)negative size.*test_sizes\.py"):
        pl.pallas_call(lambda out_ref: None, ZERO, grid=grid)


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "interpreter"], indirect=True)
@pytest.mark.parametrize("count", [count_programs, count_steps])
def test_traced_size_never_wraps(backend, count):
    with jax.enable_x64(True):
        for size in jnp.int64(2**32 + 3), jnp.int64(2**31), jnp.uint32(2**31 + 3), jnp.uint64(2**63 + 3):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Axis 0 of the grid is too long"):
                count(size)
        for size in jnp.int64(3 - 2**32), jnp.int64(-1), jnp.int8(-1):
            assert count(size) == 0
        for size in jnp.int64(3), jnp.uint32(3), jnp.uint8(3):
            assert count(size) == 3


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_size_that_outlives_its_x64_scope_does_not_wrap(backend):
    with jax.enable_x64(True):
        size = jnp.int64(3 - 2**32)
    assert count_programs(size) == 0


@pytest.mark.parametrize("place", ["plain", "branch"])
def test_long_kernel_is_refused_while_it_is_traced(monkeypatch, place):
    monkeypatch.setattr(converter, "MOST_OPS", 100)
    steps = []

    def kernel(out_ref):
        def body():
            for step in range(10**6):
                steps.append(step)
                out_ref[...] = out_ref[...] * out_ref[...]

        jax.lax.cond(out_ref[0] > 0, body, lambda: None) if place == "branch" else body()

    with pytest.raises(LimitError, match=r"(?s)limit is 100\..*test_sizes\.py.*out_ref\[...\] \*.*pl\.loop"):
        pl.pallas_call(kernel, ZERO)()
    assert len(steps) <= 100
    jax.make_jaxpr(lambda x: sum([x] * 200))(1.0)  # Other traces have no limit.


def test_kernel_that_grows_in_the_frontend_is_refused_there(monkeypatch):
    monkeypatch.setattr(converter, "MOST_OPS", 100)
    square = jax.jit(lambda x: x * x * x * x * x * x * x * x * x)

    def kernel(out_ref):
        for _ in range(20):
            out_ref[...] = square(out_ref[...])

    with pytest.raises(LimitError, match=r"(?s)limit is 100\..*test_sizes\.py"):
        trace_kernels(pl.pallas_call(kernel, ZERO))
