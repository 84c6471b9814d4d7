"""How compile time grows with a kernel's length.

    python benchmarks/compile_time.py [--lengths 500 5000] [--stages trace passes cpu triton]

Each figure is CPU time, so a busy machine changes it little. "growth" is the time per equation of the longest kernel
over that of the shortest: 1 is linear.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends import cpu, cuda
from tilax.ir import Kernel
from tilax.launch.primitive import trace_kernels

ROWS, COLUMNS = 4096, 128


def chain(x_ref: Any, o_ref: Any, equations: int) -> None:
    x = y = x_ref[0:8]
    for step in range(equations // 3):
        y = jnp.maximum(y * x + step, x)
    o_ref[0:8] = y


def accesses(x_ref: Any, o_ref: Any, equations: int) -> None:
    for row in range(equations // 4):
        o_ref[row + 1] = x_ref[row] + o_ref[row]


def lookups(x_ref: Any, o_ref: Any, equations: int) -> None:
    for row in range(equations // 5):
        o_ref[row] = x_ref[x_ref[row, 0].astype(jnp.int32)] * 2


def loops(x_ref: Any, o_ref: Any, equations: int) -> None:
    total = x_ref[0]
    for step in range(equations // 8):
        total = lax.fori_loop(0, 3, lambda i, total, step=step: total * x_ref[i + step], total)
        o_ref[step] = total


def branches(x_ref: Any, o_ref: Any, equations: int) -> None:
    for step in range(equations // 9):

        @pl.when((pl.program_id(0) == step % 4) if step % 2 else (x_ref[step, 0] > 0))
        def _(step: int = step) -> None:
            o_ref[step] += x_ref[step]


def scratch(x_ref: Any, o_ref: Any, equations: int) -> None:
    kept = jax.new_ref(x_ref[0:1024])
    for step in range(equations // 12):
        row = jax.new_ref(x_ref[step])

        @pl.when(x_ref[step, 0] > 0)
        def _(step: int = step, row: Any = row) -> None:
            row[...] += kept[step % 1024]

        kept[(step + 1) % 1024] = o_ref[step] = row[...]


def copies(x_ref: Any, o_ref: Any, equations: int) -> None:
    """As serving kernels move pages: all copies start, with lengths that are read from memory, and then all end."""

    def move(buffer: Any, semaphore: Any) -> None:
        started = []
        for page in range(equations // 12):
            rows = pl.ds(8 * page % ROWS, jnp.minimum(x_ref[page, 0].astype(jnp.int32), 8))
            started.append(pltpu.async_copy(x_ref.at[rows], buffer.at[rows], semaphore))
        for copy in started:
            copy.wait()
        o_ref[...] = buffer[...]

    pl.run_scoped(move, pltpu.VMEM(x_ref.shape, x_ref.dtype), pltpu.SemaphoreType.DMA)


def scalars(x_ref: Any, o_ref: Any, equations: int) -> None:
    """The integer arithmetic of page tables, with no tile until the end."""
    row, length = (x_ref[0, column].astype(jnp.int32) for column in (0, 1))
    for step in range(equations // 6):
        row = lax.select(row < length, lax.rem(row * 3 + step, ROWS), row - length)
    o_ref[0] = x_ref[row]


KERNELS = (chain, accesses, lookups, loops, branches, scratch, copies, scalars)


def trace(body: Callable[..., None], equations: int) -> Kernel:
    array = jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.float32)
    call = pl.pallas_call(lambda x_ref, o_ref: body(x_ref, o_ref, equations), array, grid=4)
    return trace_kernels(call, array)[0]


def cpu_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main() -> None:
    stages: dict[str, Callable[[Callable[..., None], int, Kernel], object]] = {
        "trace": lambda body, equations, kernel: trace(body, equations),
        "passes": lambda body, equations, kernel: cpu.optimize(kernel, os.cpu_count() or 1),
        "cpu": lambda body, equations, kernel: cpu.compile_kernel(kernel),  # The passes, C and its compiler.
        "triton": lambda body, equations, kernel: cuda.simulate(kernel),  # The passes, tiling and Triton's source.
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--stages", choices=list(stages), nargs="+", default=list(stages))
    parser.add_argument("--kernels", choices=[body.__name__ for body in KERNELS], nargs="+")
    options = parser.parse_args()
    lengths = sorted(options.lengths)

    print(f"{'kernel':10}{'stage':8}{''.join(f'{n:>9}' for n in lengths)}{'growth':>9}")
    for body in KERNELS:
        if options.kernels and body.__name__ not in options.kernels:
            continue
        kernels = [trace(body, n) for n in lengths]
        for stage in options.stages:
            seconds = []
            for n, kernel in zip(lengths, kernels, strict=True):
                start = cpu_seconds()
                stages[stage](body, n, kernel)
                seconds.append(cpu_seconds() - start)
            growth = seconds[-1] / lengths[-1] / (seconds[0] / lengths[0])
            print(f"{body.__name__:10}{stage:8}{''.join(f'{x:8.2f}s' for x in seconds)}{growth:9.1f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILAX_CACHE_DIR"] = cache
        main()
