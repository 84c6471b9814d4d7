"""Whether `explain` finds a planted cost, and what its sampling adds to a kernel's time.

python benchmarks/explain.py [--show] [name ...]

Each kernel does some sound work, and has one costly line, whose comment gives the cause. The status is 1 if the first
finding names another line or another cause, or if sampling adds 10% to a kernel of a millisecond or more.
"""

import linecache
import statistics
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.inspection.build import build_cpu
from tilax.launch.primitive import prepare
from tilax.runtime.sampling import sampling
from tilax.timing import measure

MOST_OVERHEAD = 0.1
ROWS, WIDTH = 2048, 1024


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape, np.int32)


def by_rows(kernel, x, *whole, rows=8, out=None, **options):
    """A call on blocks of the rows of `x` and on all of the other arrays, and its arguments."""
    out = jax.ShapeDtypeStruct(out or x.shape, x.dtype)
    x_spec, out_spec = (pl.BlockSpec((rows, array.shape[1]), lambda i: (i, 0)) for array in (x, out))
    specs = {"in_specs": [x_spec, *[pl.no_block_spec] * len(whole)], "out_specs": out_spec}
    return pl.pallas_call(kernel, out, grid=len(x) // rows, **specs, **options), (x, *whole)


def irregular_index():
    def kernel(x_ref, table_ref, out_ref):
        x = x_ref[...]
        bins = jnp.clip((x * 8192 + 32768).astype(jnp.int32), 0, 65535)
        curve = table_ref[bins]  # gather
        out_ref[...] = x * curve + 1

    return by_rows(kernel, normal(ROWS, WIDTH), normal(65536))


def distant_lanes():
    def kernel(x_ref, records_ref, out_ref):
        x = x_ref[...] * 0.5
        rows = pl.ds(pl.program_id(0) % 4 * 8, 8)
        weights = records_ref[rows, :, 5]  # gather
        out_ref[...] = jnp.maximum(x * weights, 0)

    return by_rows(kernel, normal(ROWS, WIDTH), normal(32, WIDTH, 24))


def needless_copy():
    def kernel(x_ref, history_ref, out_ref, work_ref):
        x = x_ref[...]
        work_ref[...] = history_ref[...]  # copy
        work_ref[pl.ds(pl.program_id(0) % 8 * 8, 8)] = x
        out_ref[...] = work_ref[pl.ds(pl.program_id(0) % 7 * 8, 8)] + x * x

    scratch = [pltpu.VMEM((128, WIDTH), jnp.float32)]
    return by_rows(kernel, normal(ROWS, WIDTH), normal(128, WIDTH), scratch_shapes=scratch)


def invariant_weights():
    def kernel(x_ref, logits_ref, out_ref):
        x = x_ref[...]
        weights = jnp.tanh(logits_ref[...]).sum(0)  # recomputation
        out_ref[...] = (x - x.mean(1, keepdims=True)) * weights

    return by_rows(kernel, normal(ROWS, WIDTH), normal(64, WIDTH))


def steps_in_order():
    def kernel(x_ref, out_ref, level_ref):
        x = x_ref[...] + level_ref[0]
        for _ in range(12):
            x = x * 0.5 + 0.25 * x * x
        out_ref[...] = x
        level_ref[0] = jnp.clip(x[0, 0], -1, 1)  # serial

    return by_rows(kernel, normal(4 * ROWS, WIDTH) / 8, scratch_shapes=[pltpu.SMEM((1,), jnp.float32)])


def loop_over_elements():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

        def step(i, level):
            level = jnp.maximum(level * 0.99 + 0.01, jnp.sqrt(jnp.abs(level + x_ref[0, i])))  # idle lanes
            return level

        out_ref[0, 0] = lax.fori_loop(0, x_ref.shape[1], step, 0.0)

    return by_rows(kernel, normal(16, 1 << 16), rows=2)


def debug_checks():
    def kernel(x_ref, starts_ref, out_ref):
        x, starts = x_ref[...], starts_ref[...]
        for k in range(8):
            pl.debug_check((x * k < starts * 64.0 + 1000) & (x + k != starts - 1000.0), "Out of range.")  # check
        out_ref[...] = x + starts

    call, args = by_rows(kernel, normal(ROWS, WIDTH), normal(8, WIDTH))

    def checked(*arrays):
        with pl.enable_debug_checks(True):
            return call(*arrays)

    return checked, args


def histogram():
    def kernel(x_ref, zeros_ref, counts_ref):
        x = x_ref[...]
        bins = jnp.clip((x * 32 + 128).astype(jnp.int32), 0, 255)
        pl.atomic_add(counts_ref, bins, jnp.ones_like(x))  # atomic

    x, zeros = normal(ROWS, WIDTH), np.zeros(256, np.float32)
    specs = [pl.BlockSpec((8, WIDTH), lambda i: (i, 0)), pl.no_block_spec]
    return pl.pallas_call(kernel, zeros, grid=ROWS // 8, in_specs=specs, input_output_aliases={1: 0}), (x, zeros)


def whole_sort():
    def kernel(x_ref, out_ref):
        x = x_ref[...]
        threshold = jnp.sort(x, axis=1)[:, -1:]  # operation
        out_ref[...] = jnp.exp(x - threshold)

    return by_rows(kernel, normal(ROWS // 4, WIDTH))


def narrow_blocks():
    def kernel(x_ref, out_ref):
        total = jnp.maximum(x_ref[...], 0).sum(0, keepdims=True)  # short runs
        out_ref[...] = jnp.sqrt(total)

    x = normal(2048, 4096)
    x_spec, out_spec = (pl.BlockSpec((rows, 16), lambda j: (0, j)) for rows in (len(x), 1))
    return pl.pallas_call(kernel, x[:1], grid=4096 // 16, in_specs=[x_spec], out_specs=out_spec), (x,)


def general_power():
    def kernel(x_ref, out_ref):
        x = jnp.abs(x_ref[...]) + 0.5
        bright = x**2.2  # function
        out_ref[...] = bright - bright.mean(1, keepdims=True)

    return by_rows(kernel, normal(ROWS, WIDTH))


CASES = {
    make.__name__: make
    for make in (
        irregular_index,
        distant_lanes,
        needless_copy,
        invariant_weights,
        steps_in_order,
        loop_over_elements,
        debug_checks,
        histogram,
        whole_sort,
        narrow_blocks,
        general_power,
    )
}


def is_planted(finding):
    return finding.loc and linecache.getline(finding.loc.file, finding.loc.line).endswith(f"# {finding.cause}\n")


def overhead(call, args):
    """The time of a plain call, and that of the profiling build as it is sampled, in turns."""
    [equation] = [x for x in jax.make_jaxpr(call)(*args).eqns if x.primitive is pl.pallas_call_p]
    prepared = prepare(equation.params["program"])
    profiled, _, payload = build_cpu(prepared.kernel, prepared.choices, ()).profiling.load(args)
    plain = partial(jax.jit(call), *map(jnp.asarray, args))
    repeats = max(1, round(0.02 / min(measure.time_call(plain) for _ in range(3))))

    def sampled():
        with sampling(payload):
            return measure.time_call(profiled, repeats)

    timers = [partial(measure.time_call, plain, repeats), sampled]
    times = measure.take_turns(timers, 4)
    return statistics.median(times[0]), statistics.median(b / a for a, b in zip(*times, strict=True)) - 1


def main():
    names, failed = [x for x in sys.argv[1:] if x != "--show"] or CASES, False
    print(f"{measure.machine()}\n{'kernel':<20}{'ms':>7}{'sampled':>9}  {'first finding':<16}{'share':>6}  planted")
    for name in names:
        call, args = CASES[name]()
        report = pl.explain(call, "cpu")(*args)
        first, (seconds, added) = report.kernels[0].findings[0], overhead(call, args)
        found = f"{first.cause:<16}{first.share:6.0%}  {'yes' if is_planted(first) else 'NO'}"
        print(f"{name:<20}{seconds * 1e3:7.2f}{added:+9.1%}  {found}")
        failed |= not is_planted(first) or (seconds >= 1e-3 and added >= MOST_OVERHEAD)
        if "--show" in sys.argv:
            print(report.text().partition("\n  Grid\n")[0])
    sys.exit(failed)


if __name__ == "__main__":
    main()
