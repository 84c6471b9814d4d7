"""Kernels that reduce each row: softmax, RMS norm and cross-entropy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.timing.measure import Case
from tilax.tools.suite.workload import Ref, Workload, einsum, on_cpu, semantics


def softmax(work: Workload) -> Case:
    """In the Triton style: a program for each row, which is padded to a power of two under a mask."""
    rows, width = work.pick((9, 100), (4096, 3500), (32768, 7000))
    rows, padded, dtype = work.scaled(rows), pl.next_power_of_2(width), work.float_type()

    def normalise(x: Array) -> Array:
        return jax.nn.softmax(x.astype(jnp.float32)).astype(dtype)

    def kernel(x_ref: Ref, out_ref: Ref) -> None:
        mask = jnp.arange(padded) < width
        plgpu.store(out_ref, normalise(plgpu.load(x_ref, mask=mask, other=-jnp.inf)), mask=mask)

    row, out = pl.BlockSpec((None, padded), lambda i: (i, 0)), jax.ShapeDtypeStruct((rows, width), dtype)
    call = pl.pallas_call(kernel, out_shape=out, grid=(rows,), in_specs=[row], out_specs=row)
    return Case(call, normalise, work.random(dtype, out.shape), 5 * rows * width)


def rms_norm(work: Workload) -> Case:
    """In the TPU style: each block holds many whole rows."""
    rows, width, block = work.pick((20, 48, 8), (4096, 2048, 256), (32768, 4096, 256))
    rows, dtype = work.scaled(rows), work.float_type()

    def normalise(x: Array, gain: Array) -> Array:
        x = x.astype(jnp.float32)
        return (x * lax.rsqrt(jnp.mean(x * x, 1, keepdims=True) + 1e-6) * gain).astype(dtype)

    def kernel(x_ref: Ref, gain_ref: Ref, out_ref: Ref) -> None:
        out_ref[...] = normalise(x_ref[...], gain_ref[...])

    blocks = pl.BlockSpec((block, width), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, width), dtype),
        grid=(pl.cdiv(rows, block),),
        in_specs=[blocks, pl.BlockSpec((1, width), lambda i: (0, 0))],
        out_specs=blocks,
        compiler_params=semantics(1),
    )
    return Case(call, normalise, work.random(dtype, (rows, width), (1, width)), 4 * rows * width)


def cross_entropy(work: Workload) -> Case:
    """The loss of each token, from its features and the vocabulary's. Only a block of logits exists at a time."""
    tokens, depth, words = work.pick((32, 24, 96), (1024, 512, 16384), (8192, 2048, 32768))
    block, step = work.pick((16, 32), (256, 512), (256, 512))
    tokens = work.scaled(tokens, block)

    def logits_of(x: Array, vocabulary: Array) -> Array:
        return einsum("td,wd->tw", x, vocabulary) * depth**-0.5

    def kernel(label_ref: Ref, x_ref: Ref, vocabulary_ref: Ref, loss_ref: Ref, *state_refs: Ref) -> None:
        highest_ref, total_ref, chosen_ref = state_refs
        j = pl.program_id(1)

        @pl.when(j == 0)
        def _start() -> None:
            highest_ref[...] = jnp.full_like(highest_ref, -jnp.inf)
            total_ref[...] = chosen_ref[...] = jnp.zeros_like(total_ref)

        logits = logits_of(x_ref[...], vocabulary_ref[...])
        highest = jnp.maximum(highest_ref[...], logits.max(1, keepdims=True))
        decay = jnp.exp(highest_ref[...] - highest)
        total_ref[...] = total_ref[...] * decay + jnp.exp(logits - highest).sum(1, keepdims=True)
        highest_ref[...] = highest
        chosen_ref[...] += jnp.where(j * step + jnp.arange(step) == label_ref[...], logits, 0).sum(1, keepdims=True)

        @pl.when(j == words // step - 1)
        def _finish() -> None:
            loss_ref[...] = highest_ref[...] + jnp.log(total_ref[...]) - chosen_ref[...]

    def reference(labels: Array, x: Array, vocabulary: Array) -> Array:
        def loss(part: tuple[Array, Array]) -> Array:
            logits = logits_of(part[1], vocabulary)
            return jax.nn.logsumexp(logits, 1, keepdims=True) - jnp.take_along_axis(logits, part[0], 1)

        rows = block if on_cpu() else tokens  # A CPU would spend its time on page faults for all of the logits.
        return lax.map(loss, (labels.reshape(-1, rows, 1), x.reshape(-1, rows, depth))).reshape(tokens, 1)

    column = pl.BlockSpec((block, 1), lambda i, j: (i, 0))
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((tokens, 1), jnp.float32),
        grid=(tokens // block, words // step),
        in_specs=[
            column,
            pl.BlockSpec((block, depth), lambda i, j: (i, 0)),
            pl.BlockSpec((step, depth), lambda i, j: (j, 0)),
        ],
        out_specs=column,
        scratch_shapes=[pltpu.VMEM((block, 1), jnp.float32)] * 3,
        compiler_params=semantics(1, 1),
    )
    labels = jnp.array(np.random.default_rng(0).integers(words, size=(tokens, 1)), jnp.int32)
    inputs = [labels, *work.random(work.float_type(), (tokens, depth), (words, depth))]
    return Case(call, reference, inputs, 2 * tokens * depth * words)
