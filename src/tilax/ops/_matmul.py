"""Matrix multiplication."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import tilax as pl
from tilax import tpu as pltpu

_FLOATS = ("float32", "bfloat16", "float16")
_INTEGERS = ("int8", "uint8", "int4", "uint4")


def matmul(
    x: jax.Array,
    y: jax.Array,
    *,
    block_shape: Sequence[int] = (512, 512),
    block_k: int = 256,
    out_dtype: DTypeLike | None = None,
    debug: bool = False,
) -> jax.Array:
    """`x @ y` for two matrices of any size, whether or not the blocks divide them.

    Two integer matrices are summed in int32, and any other pair in float32.

    Args:
        x: An `[m, k]` matrix of float32, bfloat16, float16, int8, uint8, int4 or uint4.
        y: A `[k, n]` matrix of one of those types.
        block_shape: The rows and columns of the result that one program computes.
        block_k: How much of the summed axis a program takes at each step.
        out_dtype: What the sums are converted to. It defaults to the inputs' type, and is required if they differ.
        debug: Print the kernel's intermediate forms while it compiles.
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[0]:
        raise ValueError(f"matmul takes matrices of shapes [m, k] and [k, n], not {list(x.shape)} and {list(y.shape)}.")
    for dtype in (x.dtype, y.dtype):
        if dtype.name not in _FLOATS + _INTEGERS:
            raise TypeError(f"matmul does not take {dtype}. Convert to one of {', '.join(_FLOATS + _INTEGERS)}.")
    if out_dtype is None and x.dtype != y.dtype:
        raise TypeError(f"matmul cannot choose a result type for {x.dtype} and {y.dtype}. Pass out_dtype.")
    result_dtype = jax.dtypes.canonicalize_dtype(x.dtype if out_dtype is None else out_dtype)
    return _matmul(x, y, _block_sizes(block_shape, block_k), result_dtype, debug)


def _block_sizes(block_shape: Sequence[int], block_k: int) -> tuple[int, ...]:
    problem = f"block_shape must be two positive integers and block_k one, not {block_shape!r} and {block_k!r}."
    try:
        sizes = tuple(map(operator.index, (*block_shape, block_k)))
    except TypeError:
        raise TypeError(problem) from None
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(problem)
    return sizes


@partial(jax.jit, static_argnums=(2, 3, 4))
def _matmul(x: jax.Array, y: jax.Array, blocks: tuple[int, ...], out_dtype: np.dtype, debug: bool) -> jax.Array:
    (m, k), n = x.shape, y.shape[1]
    if 0 in (m, n, k):
        return jnp.zeros((m, n), out_dtype)
    block_m, block_n, block_k = map(min, blocks, (m, n, k))
    sum_dtype = jnp.int32 if x.dtype.name in _INTEGERS and y.dtype.name in _INTEGERS else jnp.float32
    return pl.pallas_call(
        _matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), out_dtype),
        grid=(pl.cdiv(m, block_m), pl.cdiv(n, block_n), pl.cdiv(k, block_k)),
        in_specs=[
            pl.BlockSpec((block_m, block_k), lambda i, j, step: (i, step)),
            pl.BlockSpec((block_k, block_n), lambda i, j, step: (step, j)),
        ],
        out_specs=pl.BlockSpec((block_m, block_n), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((block_m, block_n), sum_dtype)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        name="matmul",
        debug=debug,
    )(x, y)


def _matmul_kernel(x_ref: Any, y_ref: Any, out_ref: Any, sum_ref: Any) -> None:
    step = pl.program_id(2)

    @pl.when(step == 0)
    def _start() -> None:
        sum_ref[...] = jnp.zeros(sum_ref.shape, sum_ref.dtype)

    # In Tilax the part of a block that is beyond its array reads as zero, so the last step needs no mask.
    x, y = x_ref[...], y_ref[...]
    if x.dtype != y.dtype:
        x, y = x.astype(sum_ref.dtype), y.astype(sum_ref.dtype)
    sum_ref[...] += jax.lax.dot(x, y, preferred_element_type=sum_ref.dtype)

    @pl.when(step == pl.num_programs(2) - 1)
    def _finish() -> None:
        out_ref[...] = sum_ref[...].astype(out_ref.dtype)
