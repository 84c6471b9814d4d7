"""Kernels that pass over their data once: a scan, a stencil and a histogram."""

import jax
import jax.numpy as jnp
from jax import Array, lax

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload, on_cpu, semantics


def scan(work: Workload) -> Case:
    """`state = tanh(gate) * state + x` along time. The state crosses from block to block in scratch."""
    batch, length, width = work.pick((2, 24, 32), (4, 2048, 1024), (16, 4096, 2048))
    steps, band = work.pick((8, 16), (256, 512), (256, 512))
    length, dtype = work.scaled(length, steps), work.float_type()

    def terms(gate: Array, x: Array) -> tuple[Array, Array]:
        return jnp.tanh(gate.astype(jnp.float32)), x.astype(jnp.float32)

    def kernel(gate_ref: Ref, x_ref: Ref, out_ref: Ref, state_ref: Ref) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _start() -> None:
            state_ref[...] = jnp.zeros_like(state_ref)

        @pl.loop(0, steps)
        def _step(t: Array) -> None:
            decay, x = terms(gate_ref[t], x_ref[t])
            state_ref[...] = decay * state_ref[...] + x
            out_ref[t] = state_ref[...].astype(dtype)

    def in_order(gate: Array, x: Array) -> Array:
        def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            decay, x = terms(*row)
            state = decay * state + x
            return state, state.astype(dtype)

        return lax.map(lambda sequence: lax.scan(step, jnp.zeros(width, jnp.float32), sequence)[1], (gate, x))

    def as_tree(gate: Array, x: Array) -> Array:
        _, states = lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), terms(gate, x), axis=1)
        return states.astype(dtype)

    blocks, shape = pl.BlockSpec((None, steps, band), lambda b, j, t: (b, t, j)), (batch, length, width)
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(shape, dtype),
        grid=(batch, width // band, length // steps),
        in_specs=[blocks, blocks],
        out_specs=blocks,
        scratch_shapes=[pltpu.VMEM((band,), jnp.float32)],
        compiler_params=semantics(2, 1),
    )
    return Case(call, in_order if on_cpu() else as_tree, work.random(dtype, shape, shape), 3 * batch * length * width)


def stencil(work: Workload) -> Case:
    """A step of the heat equation on five points. The input's blocks overlap by their borders."""
    height, width, rows, columns = work.pick((16, 32, 8, 16), (4096, 4096, 128, 512), (16384, 16384, 128, 512))
    height, dtype = work.scaled(height, rows), work.float_type()

    def diffuse(field: Ref) -> Array:
        """Of an array or of a Ref."""
        before, middle, after = slice(None, -2), slice(1, -1), slice(2, None)
        around = [(before, middle), (after, middle), (middle, before), (middle, after)]
        neighbours = sum(field[place].astype(jnp.float32) for place in around)
        return (0.5 * field[middle, middle].astype(jnp.float32) + 0.125 * neighbours).astype(dtype)

    def kernel(field_ref: Ref, out_ref: Ref) -> None:
        out_ref[...] = diffuse(field_ref)

    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((height, width), dtype),
        grid=(height // rows, width // columns),
        in_specs=[pl.BlockSpec((pl.Element(rows + 2), pl.Element(columns + 2)), lambda i, j: (i * rows, j * columns))],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
    )
    return Case(call, diffuse, work.random(dtype, (height + 2, width + 2)), 6 * height * width)


def histogram(work: Workload) -> Case:
    """In the Triton style: every program adds to one table, atomically."""
    count, block = work.pick((1024, 256), (1 << 23, 4096), (1 << 26, 4096))
    count, bins = work.scaled(count, block), 256

    def bin_of(x: Array) -> Array:
        return jnp.clip((x.astype(jnp.float32) * 32).astype(jnp.int32) + bins // 2, 0, bins - 1)

    def kernel(x_ref: Ref, _zeros_ref: Ref, counts_ref: Ref) -> None:
        plgpu.atomic_add(counts_ref, (bin_of(x_ref[...]),), jnp.ones(block, jnp.int32))

    table = pl.BlockSpec((bins,), lambda i: (0,))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((bins,), jnp.int32),
        grid=(count // block,),
        in_specs=[pl.BlockSpec((block,), lambda i: (i,)), table],
        out_specs=table,
        input_output_aliases={1: 0},
    )
    return Case(
        lambda x: call(x, jnp.zeros(bins, jnp.int32)),
        lambda x: jnp.zeros(bins, jnp.int32).at[bin_of(x)].add(1, mode="promise_in_bounds"),
        work.random(work.float_type(), (count,)),
        2 * count,
    )
