"""How close `autotune` gets to an exhaustive search, on a matmul that starts from bad block sizes.

The search runs in a new process with an empty cache, and then a second process makes the same call. Times are compared
in turns, so that a busy machine slows every candidate alike.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends.choices import CANDIDATES
from tilax.timing.measure import time_call
from tilax.tuning.config import Config
from tilax.tuning.results import to_config
from tilax.tuning.trials import race

SIZES = (8, 32, 128, 512)
SPACE = {"bm": SIZES, "bn": SIZES, "bk": SIZES}


def kernel(x_ref, y_ref, out_ref, total_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total_ref[...] = jnp.zeros_like(total_ref)

    total_ref[...] += x_ref[...] @ y_ref[...]

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        out_ref[...] = total_ref[...]


def matmul(x, y, bm=8, bn=8, bk=8):
    (m, k), n = x.shape, y.shape[1]
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=(m // bm, n // bn, k // bk),
        in_specs=[pl.BlockSpec((bm, bk), lambda i, j, s: (i, s)), pl.BlockSpec((bk, bn), lambda i, j, s: (s, j))],
        out_specs=pl.BlockSpec((bm, bn), lambda i, j, s: (i, j)),
        scratch_shapes=[pltpu.VMEM((bm, bn), jnp.float32)],
    )(x, y)


def tune(file, x, y):
    calls = []

    def counted(x, y, bm=8, bn=8, bk=8):
        calls.append((bm, bn, bk))
        return matmul(x, y, bm, bn, bk)

    seconds = time_call(lambda: jax.jit(pl.autotune(SPACE, file=file)(counted))(x, y))
    print(f"{seconds:.1f} s to the first result, {len(calls) - 1} candidates traced")


def compare(tuned, x, y):
    runs = {}

    def timed(configs, seconds):
        configs = list(dict.fromkeys(configs))
        for config in configs:
            if config not in runs:
                function = jax.jit(partial(config.call, matmul, kwargs={}))
                runs[config] = lambda function=function: function((x, y)).block_until_ready()
                runs[config]()
        times = race([runs[config] for config in configs], seconds)
        return dict(sorted(zip(configs, times, strict=True), key=lambda pair: pair[1]))

    def grid(space):
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]

    blocks = list(timed([Config.of(arguments, {}) for arguments in grid(SPACE)], 15))
    blocks = list(timed(blocks[:12], 5))
    choices = grid(CANDIDATES[jax.default_backend()])
    both = list(timed([Config.of(dict(blocks[0].arguments), compiler) for compiler in choices], 10))
    start = Config.of(dict.fromkeys(SPACE, 8), {})
    times = timed([tuned, start, *blocks[:4], *both[:4]], 15)
    best = min((*blocks[:4], *both[:4]), key=times.get)
    print(f"Exhaustive: {len(grid(SPACE))} block sizes, then {len(choices)} compiler choices on the best")
    for label, config in (("Start", start), ("Tuned", tuned), ("Exhaustive", best)):
        print(f"{label:<11}{1e3 * times[config]:8.2f} ms {times[config] / times[best]:6.2f}x  {config}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the side of the matrices, a multiple of 512")
    parser.add_argument("--tune", metavar="FILE", help="only make one tuned call, with results in this file")
    options = parser.parse_args()
    x, y = jax.random.normal(jax.random.key(0), (2, options.size, options.size))
    if options.tune:
        tune(options.tune, x, y)
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tuning.json")
        for label in ("First", "Second"):
            print(f"{label} process:", flush=True)
            command = [sys.executable, __file__, f"--size={options.size}", f"--tune={file}"]
            subprocess.run(command, env=os.environ | {"TILAX_CACHE_DIR": folder}, check=True)
        compare(to_config(json.loads(file.read_text())["results"][0]), x, y)


if __name__ == "__main__":
    main()
