"""The register of small Mosaic GPU kernels that have a fault if `bug` is true, and are otherwise right.

A kernel takes `x`, `out`, a `Case` and its scratch. The report must match the pattern and show each line that ends in
`# here`. A kernel gives its threads or blocks roles, which the tests deal out in both orders.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu

X = (np.arange(2 * 8 * 8).reshape(2, 8, 8) * 7 % 11 - 5).astype(np.float32)
SQUARES = X @ X
TILE, PAIR, TENSOR = plgpu.SMEM((8, 8), X.dtype), plgpu.SMEM((2, 8, 8), X.dtype), plgpu.TMEM((8, 8), X.dtype)
ONE, TWO = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2)
ORDERED = plgpu.Barrier(orders_tensor_core=True)
EVERYONE = plgpu.ClusterBarrier(collective_axes=("block",))
MISTAKES, TOLERATED = {}, {}


@dataclass(frozen=True)
class Case:
    bug: bool
    is_swapped: bool

    def index(self, axis="thread"):
        return lax.axis_size(axis) - 1 - lax.axis_index(axis) if self.is_swapped else lax.axis_index(axis)

    def role(self, n, axis="thread"):
        return pl.when(self.index(axis) == n)

    def mend(self, action, *args, **kwargs):
        """Do what the mistake leaves out."""
        if not self.bug:
            action(*args, **kwargs)


@dataclass(frozen=True)
class Kernel:
    body: Callable
    pattern: str
    expected: np.ndarray
    threads: int
    blocks: int
    grid: int
    scratch: dict

    @property
    def has_roles(self):
        is_dealt = re.search(r"case\.(role|index)", inspect.getsource(self.body))
        return bool(is_dealt) and max(self.threads, self.blocks, self.grid) > 1

    def __call__(self, bug, is_swapped=False, **options):
        return plgpu.kernel(
            lambda x, out, **scratch: self.body(x, out, Case(bug, is_swapped), **scratch),
            out_type=jax.ShapeDtypeStruct(self.expected.shape, self.expected.dtype),
            scratch_types=self.scratch,
            num_threads=self.threads,
            thread_name="thread",
            **({"cluster": (self.blocks,), "cluster_names": ("block",)} if self.blocks > 1 else {}),
            **({"grid": (self.grid,), "grid_names": ("point",)} if self.grid > 1 else {}),
            **options,
        )(X)


def mistake(pattern, expected, *, threads=1, blocks=1, grid=1, **scratch):
    def register(body):
        kernel = Kernel(body, pattern, np.asarray(expected), threads, blocks, grid, scratch)
        (MISTAKES if pattern else TOLERATED)[body.__name__] = kernel
        return kernel

    return register


def tolerated(expected, **options):
    return mistake("", expected, **options)


def fetch(source, tile, barrier, **options):
    plgpu.copy_gmem_to_smem(source, tile, barrier, **options)
    plgpu.barrier_wait(barrier)


def fill(tile, value):
    tile[...] = value
    plgpu.commit_smem()
