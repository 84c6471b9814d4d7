"""Kernels in the Triton style that work out their own offsets: a table lookup, ragged rows and a flat grid."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import tilax as pl
from tilax import triton as plgpu
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload


def dequantise(work: Workload) -> Case:
    """Weights of four bits, as in NF4. Each is a place in a table of 16 values, and 64 of them share a scale."""
    count, block = work.pick((512, 128), (1 << 21, 1024), (1 << 28, 2048))
    count, group, dtype = work.scaled(count, block), 64, work.float_type()

    def kernel(codes_ref: Ref, scales_ref: Ref, table_ref: Ref, out_ref: Ref) -> None:
        offsets = pl.program_id(0) * block + jnp.arange(block)
        pairs = codes_ref[offsets // 2].astype(jnp.int32)
        codes = (pairs >> offsets % 2 * 4) & 15
        out_ref[offsets] = (table_ref[codes] * scales_ref[offsets // group]).astype(dtype)

    def reference(pairs: Array, scales: Array, table: Array) -> Array:
        codes = jnp.stack([pairs & 15, pairs >> 4], 1).reshape(-1, group)
        return (table.at[codes].get(mode="promise_in_bounds") * scales[:, None]).astype(dtype).ravel()

    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((count,), dtype), grid=(count // block,))
    inputs = [*work.random(jnp.uint8, (count // 2,)), *work.random(jnp.float32, (count // group,), (16,))]
    return Case(call, reference, inputs, count)


def ragged_softmax(work: Workload) -> Case:
    """Rows of any length up to a block lie end to end. A program loads where its row starts, and masks the rest."""
    rows, block = work.pick((9, 32), (8192, 512), (1 << 18, 1024))
    rows, dtype = work.scaled(rows), work.float_type()
    lengths = np.random.default_rng(0).integers(1, block, rows, endpoint=True)
    starts = np.append(0, lengths.cumsum())
    count = int(starts[-1])

    def kernel(x_ref: Ref, starts_ref: Ref, out_ref: Ref) -> None:
        row = pl.program_id(0)
        offsets = starts_ref[row] + jnp.arange(block)
        mask = offsets < starts_ref[row + 1]
        x = plgpu.load(x_ref.at[offsets], mask=mask, other=-jnp.inf)
        plgpu.store(out_ref.at[offsets], jax.nn.softmax(x.astype(jnp.float32)).astype(dtype), mask=mask)

    def reference(x: Array, _starts: Array, row_of: Array) -> Array:
        x, mode = x.astype(jnp.float32), "promise_in_bounds"
        highest = jax.ops.segment_max(x, row_of, rows, indices_are_sorted=True, mode=mode)
        weights = jnp.exp(x - highest.at[row_of].get(mode=mode))
        totals = jax.ops.segment_sum(weights, row_of, rows, indices_are_sorted=True, mode=mode)
        return (weights / totals.at[row_of].get(mode=mode)).astype(dtype)

    # Triton's parameters declare that programs are independent, which no compiler could prove of loaded starts.
    out, parameters = jax.ShapeDtypeStruct((count,), dtype), plgpu.CompilerParams(num_warps=4)
    call = pl.pallas_call(kernel, out_shape=out, grid=(rows,), compiler_params=parameters)
    if work.abstract:
        (row_of,) = work.random(jnp.int32, (count,))
    else:
        row_of = jnp.array(np.repeat(np.arange(rows, dtype=np.int32), lengths))
    inputs = [*work.random(dtype, (count,)), jnp.array(starts, jnp.int32), row_of]  # Only XLA needs the last.
    return Case(lambda x, starts, _: call(x, starts), reference, inputs, 5 * count, bytes=2 * count * dtype.itemsize)


def swiglu(work: Workload) -> Case:
    """A bias and a gate over flat arrays. `//` and `%` find the row and the column, and blocks straddle rows."""
    rows, width, block = work.pick((5, 44, 64), (1024, 2752, 1024), (16384, 11008, 1024))
    rows, dtype = work.scaled(rows), work.float_type()
    count = rows * width

    def kernel(x_ref: Ref, bias_ref: Ref, out_ref: Ref) -> None:
        offsets = pl.program_id(0) * block + jnp.arange(block)
        row, column, mask = offsets // width, offsets % width, offsets < count

        def biased(column: Array) -> Array:
            x = plgpu.load(x_ref.at[row * 2 * width + column], mask=mask, other=0)
            return x.astype(jnp.float32) + bias_ref[column]

        gated = jax.nn.silu(biased(column)) * biased(width + column)
        plgpu.store(out_ref.at[offsets], gated.astype(dtype), mask=mask)

    def reference(x: Array, bias: Array) -> Array:
        gate, value = jnp.split(x.reshape(rows, 2 * width).astype(jnp.float32) + bias, 2, axis=1)
        return (jax.nn.silu(gate) * value).astype(dtype).ravel()

    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((count,), dtype), grid=(pl.cdiv(count, block),))
    return Case(call, reference, work.random(dtype, (2 * count,), (2 * width,)), 7 * count)
