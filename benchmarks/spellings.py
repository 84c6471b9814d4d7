"""Two spellings of one computation, timed against each other.

python benchmarks/spellings.py [names]

Each row is a function below, which gives the spelling that is hard on a compiler, a plain one, and their inputs.
Speed is the plain one's time over the other's, so at 1 the spelling costs nothing. For `top-k` and `narrow-strides`
the plain one is XLA's.
"""

import argparse
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.timing import measure

TOLERANCE = 1e-5


def floats(*shapes, dtype=np.float32):
    return [measure.random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def by_rows(function, rows):
    """A kernel that applies `function` to each block of rows of its first operand, and the whole of any others."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    def blocks(shape):
        return pl.BlockSpec(shape, lambda i: (i,) + (0,) * (len(shape) - 1))

    def call(x, *others):
        block = jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)
        result, steps = jax.eval_shape(function, block, *others), len(x) // rows
        out = jax.ShapeDtypeStruct((steps * len(result), *result.shape[1:]), result.dtype)
        in_specs = [blocks(block.shape)] + [pl.no_block_spec] * len(others)
        return pl.pallas_call(kernel, out, grid=steps, in_specs=in_specs, out_specs=blocks(result.shape))(x, *others)

    return call


def one_each(function, count):
    """A kernel of `count` programs, each of which stores the scalar `function(program, *refs)`."""

    def kernel(*refs):
        refs[-1][pl.program_id(0)] = function(pl.program_id(0), *refs[:-1])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((count,), np.float32), grid=count)


def loaded_start():
    """`start + arange(n)`, and `ds(start, n)`."""
    starts = jnp.array(np.random.default_rng(0).integers(60_000, size=16384), np.int32)

    def peaks(span):
        return one_each(lambda i, starts_ref, x_ref: x_ref[span(starts_ref[i])].max(), len(starts))

    return peaks(lambda s: s + jnp.arange(512)), peaks(lambda s: pl.ds(s, 512)), [starts, *floats((61_000,))]


def masked_bounds():
    """A load at a loaded start under a mask, and an unmasked load with a `where`."""
    starts = jnp.array(np.random.default_rng(0).integers(1, 128, 32769).cumsum(), np.int32)

    def sums(load):
        def total(i, starts_ref, x_ref):
            start = starts_ref[i]
            return load(x_ref, start, start + jnp.arange(128) < starts_ref[i + 1]).sum()

        return one_each(total, len(starts) - 1)

    masked = sums(lambda ref, start, mask: plgpu.load(ref.at[start + jnp.arange(128)], mask=mask, other=0))
    selected = sums(lambda ref, start, mask: jnp.where(mask, ref[pl.ds(start, 128)], 0))
    return masked, selected, [starts, *floats((int(starts[-1]) + 128,))]


def descending():
    """A convolution that reads its taps backwards, and one whose taps were reversed beforehand."""

    def filtered(places):
        return one_each(lambda i, x_ref, taps_ref: (x_ref[pl.ds(i, 512)] * taps_ref[places()]).sum(), 16384)

    forwards = filtered(lambda: jnp.arange(512))
    return filtered(lambda: 511 - jnp.arange(512)), lambda x, taps: forwards(x, taps[::-1]), floats((17_000,), (512,))


def remainder():
    """`offsets % width`, and a slice at the remainder of the first offset."""

    def peaks(columns):
        return one_each(lambda i, x_ref, bias_ref: (x_ref[pl.ds(i, 256)] + bias_ref[columns(i * 256)]).max(), 32768)

    inputs = floats((33_024,), (1280,))
    return peaks(lambda s: (s + jnp.arange(256)) % 1280), peaks(lambda s: pl.ds(s % 1280, 256)), inputs


def quotient():
    """A scale for each 64 values by `offsets // 64`, and by a reshape."""

    def flat(i, x_ref, scale_ref):
        return (x_ref[pl.ds(i, 1024)] * scale_ref[(i * 1024 + jnp.arange(1024)) // 64]).max()

    def shaped(i, x_ref, scale_ref):
        return (x_ref[pl.ds(i, 1024)].reshape(16, 64) * scale_ref[pl.ds(i * 16, 16)][:, None]).max()

    return one_each(flat, 8192), one_each(shaped, 8192), floats((9216,), (8192 * 16,))


def narrow_strides():
    """The even and the odd channels of bfloat16."""

    def differences(x):
        return x[:, 0::2].astype(np.float32) - x[:, 1::2].astype(np.float32)

    return by_rows(differences, 16), differences, floats((4096, 512), dtype=jnp.bfloat16)


def small_table():
    """An index into a table of 16 values, and a tree of selections by the index's bits."""

    def selected(codes, table):
        choices = list(table)
        for bit in range(4):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [jnp.where(codes >> bit & 1, odd, even) for even, odd in pairs]
        return choices[0].sum(1)

    indexed = by_rows(lambda codes, table: table[codes.astype(np.int32) & 15].sum(1), 16)
    return indexed, by_rows(selected, 16), [measure.random_array((4096, 1024), np.uint8, 0), *floats((16,))]


def shared_gather():
    """A gather that every row uses, in the kernel and before it."""
    order = jnp.array(np.random.default_rng(0).permutation(1024), np.int32)
    inside = by_rows(lambda x, weights, order: (x * weights[order]).sum(1), 64)
    scaled = by_rows(lambda x, weights: (x * weights).sum(1), 64)
    return inside, lambda x, weights, order: scaled(x, weights[order]), [*floats((2048, 1024), (1024,)), order]


def small_programs():
    """A program for each element, and one for each 4096."""
    count = 1 << 20
    return one_each(lambda i, x_ref: jnp.tanh(x_ref[i]), count), by_rows(jnp.tanh, 4096), floats((count,))


def short_last_axis():
    """Distances between points of three coordinates, with those last and with them first."""
    last = by_rows(lambda x, y: ((x[:, None, :] - y[None, :, :]) ** 2).sum(2).min(1), 64)
    first = by_rows(lambda x, y: sum((x[:, k, None] - y[k]) ** 2 for k in range(3)).min(1), 64)
    return last, lambda x, y: first(x, y.T), floats((8192, 3), (512, 3))


def middle_axis():
    """A sum over a middle axis, and its terms written out."""
    reduced = by_rows(lambda x, w: (x[:, None, :] * w[None, :, :]).clip(0).sum(1), 16)
    written = by_rows(lambda x, w: sum((x * row).clip(0) for row in w), 16)
    return reduced, written, floats((4096, 256), (16, 256))


def concatenation():
    """Halves that swap by `concatenate`, and two stores."""

    def joined(x_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = 0.6 * x + 0.8 * jnp.concatenate([-x[:, 64:], x[:, :64]], 1)

    def apart(x_ref, out_ref):
        left, right = x_ref[:, :64], x_ref[:, 64:]
        out_ref[:, :64], out_ref[:, 64:] = 0.6 * left - 0.8 * right, 0.6 * right + 0.8 * left

    (x,), rows = floats((8192, 128)), pl.BlockSpec((64, 128), lambda i: (i, 0))
    return *(pl.pallas_call(f, x, grid=len(x) // 64, in_specs=[rows], out_specs=rows) for f in (joined, apart)), [x]


def roll():
    """Neighbours by `roll`, and by slices of rows that repeat their ends."""
    (x,) = floats((2048, 512))
    rolled = by_rows(lambda x: (jnp.roll(x, 1, 1) * jnp.roll(x, -1, 1)).sum(1), 16)
    sliced = by_rows(lambda wide: (wide[:, :-2] * wide[:, 2:]).sum(1), 16)
    return lambda x, _: rolled(x), lambda _, wide: sliced(wide), [x, jnp.pad(x, [(0, 0), (1, 1)], "wrap")]


def rotating_carry():
    """A recurrence whose two carries trade places, and one that takes two steps a trip."""

    def rotating(x):
        return lax.fori_loop(0, 64, lambda _, pair: (pair[1], 0.5 * pair[1] - pair[0]), (x, x))[1]

    def unrolled(x):
        def two_steps(_, pair):
            third = 0.5 * pair[1] - pair[0]
            return third, 0.5 * third - pair[1]

        return lax.fori_loop(0, 32, two_steps, (x, x))[1]

    return by_rows(rotating, 1024), by_rows(unrolled, 1024), floats((1 << 19,))


def while_mask():
    """A loop that runs while any lane is active, and one that is told how many trips that takes."""

    def halve(x):
        return jnp.where(x > 1, x / 2, x)

    def until_done(x):
        def step(state):
            x = jnp.where(state[1], state[0] / 2, state[0])
            return x, x > 1

        return lax.while_loop(lambda state: state[1].any(), step, (x, x > 1))[0]

    x = jnp.array(2 ** np.random.default_rng(0).uniform(0, 32, 1 << 19), np.float32)
    return by_rows(until_done, 512), by_rows(lambda x: lax.fori_loop(0, 32, lambda _, x: halve(x), x), 512), [x]


def elimination(line):
    """Each step takes a line of a small matrix, and subtracts its outer product."""

    def step(j, a):
        chosen = line(a, j) / 64
        return a - chosen[:, None] * chosen[None, :]

    return by_rows(lambda a: lax.fori_loop(0, 32, step, a), 32)


def indexed_column():
    """A column of a value by its index, and by a mask and a sum."""
    indexed = elimination(lambda a, j: lax.dynamic_index_in_dim(a, j, 1, keepdims=False))
    return indexed, elimination(lambda a, j: jnp.where(jnp.arange(32) == j, a, 0).sum(1)), floats((16384, 32))


def masked_row():
    """Rows read and written by masks, and by their index."""

    def by_masks(j, a):
        row = jnp.arange(64)[:, None]
        return jnp.where(row == j, a + jnp.where(row == j - 1, a, 0).sum(0), a)

    def by_index(j, a):
        return a.at[j].add(a[j - 1])

    return *(by_rows(partial(lax.fori_loop, 1, 64, f), 64) for f in (by_masks, by_index)), floats((16384, 64))


def top_k():
    """The 50 largest of a long row."""

    def largest(x):
        return lax.top_k(x, 50)[0]

    return by_rows(largest, 1), largest, floats((64, 16384))


def early_copy():
    """Scattered pages that are copied a step ahead into two buffers, and pages that are read where they lie."""
    count, page = 4096, (8, 128)
    order = jnp.array(np.random.default_rng(0).permutation(4 * count)[:count], np.int32)

    def ahead(order_ref, pages_ref, out_ref, buffers_ref, semaphores):
        first = pl.program_id(0) * 256

        def copy(i):
            source = pages_ref.at[order_ref[first + i]]
            return pltpu.make_async_copy(source, buffers_ref.at[i % 2], semaphores.at[i % 2])

        def step(i, total):
            pl.when(i < 255)(lambda: copy(i + 1).start())
            copy(i).wait()
            return total + jnp.tanh(buffers_ref[i % 2])

        copy(0).start()
        out_ref[pl.program_id(0)] = lax.fori_loop(0, 256, step, jnp.zeros(page))

    def in_place(order_ref, pages_ref, out_ref):
        def step(i, total):
            return total + jnp.tanh(pages_ref[order_ref[pl.program_id(0) * 256 + i]])

        out_ref[pl.program_id(0)] = lax.fori_loop(0, 256, step, jnp.zeros(page))

    call = partial(pl.pallas_call, out_shape=jax.ShapeDtypeStruct((count // 256, *page), np.float32), grid=count // 256)
    scratch = [pltpu.VMEM((2, *page), np.float32), pltpu.SemaphoreType.DMA((2,))]
    return call(ahead, scratch_shapes=scratch), call(in_place), [order, *floats((4 * count, *page))]


PAIRS = {
    pair.__name__.replace("_", "-"): pair
    for pair in (
        *(loaded_start, masked_bounds, descending, remainder, quotient, narrow_strides, small_table, shared_gather),
        *(small_programs, short_last_axis, middle_axis, concatenation, roll, rotating_carry, while_mask),
        *(indexed_column, masked_row, top_k, early_copy),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="*", default=list(PAIRS), help=f"any of {', '.join(PAIRS)}")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each row")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.pairs if name not in PAIRS]:
        parser.error(f"no pair is named {unknown[0]!r}: choose from {', '.join(PAIRS)}")
    print(f"{measure.machine()}\n{'spelling':<18}{'ms':>10}{'plain ms':>10}{'speed':>8}  check")
    all_agree = True
    for name in arguments.pairs:
        *spellings, inputs = PAIRS[name]()
        calls = [partial(jax.jit(f), *inputs) for f in spellings]
        error = measure.relative_error(*(call() for call in calls))
        all_agree &= (agrees := error <= TOLERANCE)
        hard, plain = measure.time_together(calls, arguments.seconds)
        check = f"{'ok' if agrees else 'WRONG'} (error {error:.1g})"
        print(f"{name:<18}{hard * 1e3:10.3f}{plain * 1e3:10.3f}{plain / hard:7.2f}x  {check}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
