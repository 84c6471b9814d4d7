"""A long reduction with few results is shared among enough programs to fill a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.task_kernels import running, whole

from tilax.backends.cuda import backend as cuda
from tilax.launch.primitive import trace_kernels

launcher = pytest.importorskip("rig.launcher")
pytest.importorskip("triton")

SMS = 132


def total(x):
    return x.sum(keepdims=True)


def product(x, y):
    return jnp.dot(x, y, precision="highest")


def traced(run, shapes):
    (kernel,) = trace_kernels(run, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    return kernel


def programs(built):
    return [function.programs for function in built.module.functions]


@pytest.mark.parametrize(
    "case",
    [
        whole(total, (4096, 4096)),
        whole(jnp.dot, (64, 262144), (262144, 64)),
        running(total, jnp.add, 0, 8, (4096, 4096)),
    ],
    ids=["sum", "matmul", "sum over a grid"],
)
def test_the_parts_fill_the_gpu_and_meet_without_atomics(case):
    built = cuda.build(traced(*case[:2]), 90, sms=SMS)
    assert len(programs(built)) == 2 and programs(built)[0] >= SMS
    assert not built.spilled_bytes
    assert not any("atom." in binary.ptx or "red.global" in binary.ptx for binary in built.binaries)


@pytest.mark.parametrize(
    "case",
    [whole(total, (64, 64)), whole(lambda x: x.sum(1), (4096, 4096))],
    ids=["little work", "enough rows"],
)
def test_other_reductions_keep_one_launch(case):
    assert len(programs(cuda.build(traced(*case[:2]), 90, sms=SMS))) == 1


@pytest.mark.ptx
@pytest.mark.parametrize(
    "case",
    [
        whole(total, (100, 300)),
        whole(product, (16, 5000), (5000, 16)),
        whole(lambda x: x - x.max(), (64, 256)),
        running(total, jnp.add, 0, 4, (100, 128)),
    ],
    ids=["sum", "matmul", "centred", "sum over a grid"],
)
def test_the_parts_add_up_as_ptx(case, monkeypatch):
    monkeypatch.setattr("tilax.backends.cuda.tiling._LEAST_PART", 2**10)
    run, shapes, meaning = case
    built = cuda.build(traced(run, shapes), 90, sms=SMS)
    assert len(programs(built)) == 2 and programs(built)[0] >= 8
    inputs = [np.random.default_rng(n).integers(-4, 5, shape).astype(np.float32) for n, shape in enumerate(shapes)]
    (got,) = launcher.run(built.tiling.kernel, built.module, built.binaries, inputs)
    np.testing.assert_array_equal(got, meaning(*inputs))
