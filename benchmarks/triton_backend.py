"""The kernels of `tilax bench` on a GPU: compiled by Tilax, and by JAX's own Triton backend where that can.

python benchmarks/triton_backend.py [names] [--size gpu]
"""

import argparse
import os
import sys
from functools import partial

import jax
import numpy as np
from apart import process, time_apart

from tilax.timing import measure
from tilax.tools import bench, suite


def prepared(name, size):
    case = suite.KERNELS[name](suite.Workload(size))
    call = partial(jax.jit(case.kernel), *case.inputs)
    first = [np.asarray(call())]
    return lambda: first.pop() if first else call().block_until_ready()  # Only the first result leaves the GPU.


def under_pallas(name, size):
    """Point the suite's modules at JAX's Pallas."""
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu, triton

    for module in {sys.modules[f.__module__] for f in (*suite.KERNELS.values(), suite.Workload)}:
        vars(module).update(pl=pallas, pltpu=tpu, plgpu=triton)
    return prepared(name, size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", type=bench.kernels_named, help="names or their first words (all)")
    parser.add_argument("--size", choices=suite.SIZES, default="gpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each row")
    arguments = parser.parse_args()
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PALLAS_USE_MOSAIC_GPU="0"
    )  # Two processes share the GPU.
    print(f"{'kernel':<20}{'Tilax ms':>10}{'Pallas ms':>10}{'speed':>8}  difference")
    with process() as ours:
        for name in dict.fromkeys(name for family in arguments.kernels or [suite.KERNELS] for name in family):
            with process() as theirs:
                if problem := theirs.submit(why_not, name, arguments.size).result():
                    print(f"{name:<20}Pallas cannot run it: {problem}", flush=True)
                    continue
                jobs = [
                    (ours, partial(prepared, name, arguments.size)),
                    (theirs, partial(under_pallas, name, arguments.size)),
                ]
                results, (our_time, their_time) = time_apart(jobs, arguments.seconds)
            times = f"{our_time * 1e3:10.3f}{their_time * 1e3:10.3f}{their_time / our_time:7.2f}x"
            print(f"{name:<20}{times}  {measure.relative_error(*results):.1g}", flush=True)


def why_not(name, size):
    try:
        under_pallas(name, size)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
    return None


if __name__ == "__main__":
    sys.exit(main())
