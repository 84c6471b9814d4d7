"""Compile a folder of kernels for NVIDIA GPUs, and print what the backend made of each. No GPU is needed.

Each file defines `make_args(size)`, and `run(*args)`, which calls Pallas. The arguments are never computed.
Machine code comes from Tilax's disk cache if it is there, so point TILAX_CACHE_DIR at an empty folder to time it.

    python tools/gpu_report.py FOLDER [NAME ...] --size gpu
"""

import argparse
import os
import runpy
import sys
from pathlib import Path

import jax

import tilax
from tilax.analysis.effects import is_parallel
from tilax.backends.cuda.backend import Built, build
from tilax.errors import TilaxError
from tilax.ir import Value, ops, traverse
from tilax.launch.primitive import trace_kernels

FEATURES = {"wgmma": "wgmma.mma_async", "mma": "mma.sync", "TMA": "cp.async.bulk.tensor"}


def processor_seconds() -> float:
    """With those of ptxas. Unlike the clock, they hardly depend on what else the machine is doing."""
    return sum(os.times()[:4])


def inner_branches(built: Built) -> str:
    """How many branches lie in the innermost loops that compute on tiles, and how many of those depend on data."""
    body = built.tiling.kernel.body
    from_data: set[Value] = set()
    for op in traverse.walk(body):
        if isinstance(op, ops.Load | ops.Atomic) or not from_data.isdisjoint(traverse.free_values(op)):
            from_data.update(traverse.results(op))
    loops = [op for op in traverse.walk(body) if isinstance(op, ops.For | ops.While) and not is_parallel(op)]
    innermost = [loop for loop in loops if set(loops).isdisjoint(traverse.walk(loop.body))]
    branches = [op for loop in innermost for op in traverse.walk(loop) if isinstance(op, ops.If)]
    return f"inner branches {len(branches)} ({sum(op.condition in from_data for op in branches)} on data)"


def describe(built: Built) -> str:
    everything = list(traverse.walk(built.tiling.kernel.body))
    dots = {(*op.result.shape, op.lhs.shape[-1]) for op in everything if isinstance(op, ops.Dot)}
    largest = max((x for op in everything for x in traverse.results(op)), key=lambda x: x.size, default=None)
    tiles = sorted(dots) or [largest.shape if largest else ()]
    features = [name for name, text in FEATURES.items() if any(text in binary.ptx for binary in built.binaries)]
    return (
        f"tiles {' '.join('x'.join(map(str, tile)) for tile in tiles)}, "
        f"programs {'+'.join(str(function.programs) for function in built.module.functions)}, "
        f"warps {built.tiling.num_warps}, stages {built.tiling.num_stages}, spilled {built.spilled_bytes} B, "
        f"{'serialised, ' * built.is_serialised}"
        f"workspace {built.module.workspace.size} B, {inner_branches(built)}  {' '.join(features)}"
    )


def report(path: Path, size: str, capabilities: list[int]) -> None:
    names = runpy.run_path(str(path))
    if "make_args" not in names:
        return
    for kernel in trace_kernels(names["run"], *jax.eval_shape(lambda: names["make_args"](size))):
        for capability in capabilities:
            start = processor_seconds()
            built = build(kernel, capability)
            seconds = processor_seconds() - start
            print(f"{path.stem:<24} sm_{capability} {seconds:5.1f} s  {describe(built)}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="files to compile (default: all)")
    parser.add_argument("--size", default="gpu", help="what to pass to make_args")
    parser.add_argument("--capability", type=int, action="append", help="default: 80 and 90")
    options = parser.parse_intermixed_args()
    tilax.install()
    failures = 0
    for path in [options.folder / f"{name}.py" for name in options.names] or sorted(options.folder.glob("*.py")):
        try:
            report(path, options.size, options.capability or [80, 90])
        except TilaxError as error:
            failures += 1
            print(f"{path.stem:<24} {type(error).__name__}: {str(error).splitlines()[0]}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
