"""A TPU-style matrix product becomes the code that a GPU expert would write."""

import ast
import functools

import jax
import jax.numpy as jnp
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends.cuda.backend import build
from tilax.launch.primitive import trace_kernels

BLOCK, DEPTH = 512, 256


def accumulating(x, y, *, transposed=False, bias=None):
    n = len(x)

    def kernel(x_ref, y_ref, *refs):
        *bias_ref, out_ref, acc_ref = refs

        @pl.when(pl.program_id(2) == 0)
        def _():
            acc_ref[...] = jnp.zeros_like(acc_ref)

        acc_ref[...] += jnp.dot(
            x_ref[...], y_ref[...].T if transposed else y_ref[...], preferred_element_type="float32"
        )
        total = jax.nn.gelu(acc_ref[...] + bias_ref[0][...]) if bias_ref else acc_ref[...]
        out_ref[...] = total.astype(out_ref.dtype)

    specs = [
        pl.BlockSpec((BLOCK, DEPTH), lambda i, j, k: (i, k)),
        pl.BlockSpec((BLOCK, DEPTH), lambda i, j, k: (j, k))
        if transposed
        else pl.BlockSpec((DEPTH, BLOCK), lambda i, j, k: (k, j)),
    ]
    extras = [] if bias is None else [bias]
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((n, n), x.dtype),
        grid=(n // BLOCK, n // BLOCK, n // DEPTH),
        in_specs=specs + [pl.BlockSpec((1, BLOCK), lambda i, j, k: (0, j))] * len(extras),
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((BLOCK, BLOCK), jnp.float32)],
    )(x, y, *extras)


def looping(x, y):
    n = len(x)

    def kernel(x_ref, y_ref, out_ref):
        def step(k, total):
            span = pl.ds(k * DEPTH, DEPTH)
            return total + jnp.dot(x_ref[:, span], y_ref[span, :], preferred_element_type="float32")

        out_ref[...] = jax.lax.fori_loop(0, n // DEPTH, step, jnp.zeros((BLOCK, BLOCK))).astype(out_ref.dtype)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((n, n), x.dtype),
        grid=(n // BLOCK, n // BLOCK),
        in_specs=[pl.BlockSpec((BLOCK, n), lambda i, j: (i, 0)), pl.BlockSpec((n, BLOCK), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j)),
    )(x, y)


def shipped(x, y):
    """JAX's own kernel. Tilax's names stand in for those that its module imported."""
    from jax.experimental.pallas.ops.tpu import matmul

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "pl", pl)
        patch.setattr(matmul, "pltpu", pltpu)
        return matmul.matmul.__wrapped__(x, y, block_shape=(BLOCK, BLOCK), block_k=DEPTH)


FORMS = {
    "shipped": shipped,
    "transposed": functools.partial(accumulating, transposed=True),
    "bias and activation": lambda x, y: accumulating(x, y, bias=x[:1]),
    "loop in the body": looping,
}


def built(form, n, capability):
    operand = jax.ShapeDtypeStruct((n, n), jnp.bfloat16)
    (kernel,) = trace_kernels(FORMS[form], operand, operand)
    return build(kernel, capability)


def assert_clean_loop(result):
    (function,) = result.module.functions
    (loop,) = (node for node in ast.walk(ast.parse(function.source)) if isinstance(node, ast.For | ast.While))
    calls = {node.func.attr for node in ast.walk(loop) if isinstance(getattr(node, "func", None), ast.Attribute)}
    assert "dot" in calls and not calls & {"store", "debug_barrier", "where"}
    assert not any(isinstance(node, ast.If) for node in ast.walk(loop))
    assert (result.spilled_bytes, result.module.workspace.size) == (0, 0)
    assert result.tiling.num_stages > 1


@pytest.mark.parametrize(("form", "n"), [*((form, 4096) for form in FORMS), ("shipped", 8192)])
def test_hopper_code_has_wgmma_and_tma(form, n):
    result = built(form, n, 90)
    assert_clean_loop(result)
    ptx = result.binaries[0].ptx
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx
    assert "m64n256k16" in ptx and result.tiling.num_stages == 4
    assert sum(spelling.startswith("tensordesc") for spelling in result.module.functions[0].signature) == 3


def test_ampere_code_has_mma_and_wide_asynchronous_copies():
    result = built("shipped", 4096, 80)
    assert_clean_loop(result)
    ptx = result.binaries[0].ptx
    assert "mma.sync.aligned.m16n8k16" in ptx and "cp.async.cg.shared.global" in ptx
