"""Kernels compile for sm_100 and sm_120, use their tensor cores, and fit them. Nothing runs."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import tilax as pl
from tilax import ops
from tilax.backends.cuda.backend import build
from tilax.backends.cuda.device import TENSOR_COLUMNS, describe
from tilax.launch.primitive import trace_kernels

BLOCK, SIZE = 256, 2048
CAPABILITIES = pytest.mark.parametrize("capability", [100, 120])


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def matmul(x, y, starts, *, precision=None):
    """With `starts`, each step reads `x` at an offset that only a check at run time can vouch for."""
    total_type = jnp.int32 if x.dtype == jnp.int8 else jnp.float32

    def kernel(x_ref, y_ref, starts_ref, out_ref):
        def step(k, total):
            start = k * BLOCK if starts is None else pl.multiple_of(starts_ref[k], BLOCK)
            left, right = x_ref[:, pl.ds(start, BLOCK)], y_ref[pl.ds(k * BLOCK, BLOCK), :]
            return total + jnp.dot(left, right, precision=precision, preferred_element_type=total_type)

        out_ref[...] = jax.lax.fori_loop(0, SIZE // BLOCK, step, jnp.zeros(out_ref.shape, total_type))

    specs = [pl.BlockSpec((BLOCK, SIZE), lambda i, j: (i, 0)), pl.BlockSpec((SIZE, BLOCK), lambda i, j: (0, j))]
    return pl.pallas_call(
        kernel,
        array(SIZE, SIZE, dtype=total_type),
        grid=(SIZE // BLOCK,) * 2,
        in_specs=[*specs, None if starts is None else pl.BlockSpec()],
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j)),
    )(x, y, starts)


def binaries_of(f, inputs, capability, *, checks=False):
    """The machine code of every kernel that `f` calls, each of which must fit the GPU."""
    found = [x for kernel in trace_kernels(f, *inputs) for x in build(kernel, capability, checks=checks).binaries]
    assert found
    for binary in found:
        assert f".target sm_{capability}" in binary.ptx
        assert binary.shared_bytes <= describe(capability).shared_bytes
        assert binary.tensor_columns <= (TENSOR_COLUMNS if capability == 100 else 0)
    return found


def uses_tensor_cores(binary):
    return "tcgen05.mma" in binary.ptx or "mma.sync" in binary.ptx


@CAPABILITIES
@pytest.mark.parametrize(
    "dtype", ["bfloat16", *map(slow, ["float16", "float32", "int8", "float8_e4m3fn", "float8_e5m2"])]
)
def test_dots_use_the_tensor_cores(dtype, capability):
    operand = array(SIZE, SIZE, dtype=dtype)
    binary = binaries_of(matmul, [operand, operand, None], capability)[-1]  # Earlier launches pack the operands.
    assert uses_tensor_cores(binary) and not binary.spilled_bytes
    if dtype != "int8":  # Triton 3.6 has only the older instructions for it.
        assert bool(binary.tensor_columns) == (capability == 100)


@pytest.mark.slow
@CAPABILITIES
def test_a_dot_at_the_highest_precision_does_not(capability):
    operand = array(SIZE, SIZE, dtype=jnp.float32)
    (binary,) = binaries_of(partial(matmul, precision="highest"), [operand, operand, None], capability)
    assert not uses_tensor_cores(binary)


@pytest.mark.parametrize("capability", [100, slow(120)])
def test_a_program_that_may_stop_holds_no_tensor_memory(capability):
    inputs = [array(SIZE, SIZE), array(SIZE, SIZE), array(SIZE // BLOCK, dtype=jnp.int32)]
    (binary,) = binaries_of(matmul, inputs, capability, checks=True)
    assert "exit;" in binary.ptx and uses_tensor_cores(binary)
    assert "tcgen05.alloc" not in binary.ptx and "DISABLE_MMA_V5" not in os.environ


def with_gradient(op):
    return jax.value_and_grad(lambda *inputs: op(*inputs).sum().astype(jnp.float32), 0)


@pytest.mark.slow
@CAPABILITIES
def test_attention_and_its_gradient(capability):
    inputs = [array(2, 2048, 8, 128)] * 3
    found = binaries_of(with_gradient(partial(ops.attention, is_causal=True)), inputs, capability)
    assert sum(map(uses_tensor_cores, found)) >= 2


@CAPABILITIES
@pytest.mark.parametrize("name", ["softmax", slow("layer_norm"), slow("rms_norm")])
def test_reductions(name, capability):
    weights = [array(3000)] * {"softmax": 0, "layer_norm": 2, "rms_norm": 1}[name]
    found = binaries_of(getattr(ops, name), [array(4000, 3000), *weights], capability)
    assert not any(binary.spilled_bytes for binary in found)
