"""How large a benchmark is, and what its kernels share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from tilax import tpu as pltpu
from tilax.timing.measure import random_array

SIZES = ("small", "cpu", "gpu")
Ref: TypeAlias = Any
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Workload:
    size: str = "cpu"
    scale: float = 1  # Multiplies the work.
    dtype: str | None = None  # Replaces the kernel's own floating-point type.
    abstract: bool = False  # Large inputs are only shapes: enough to compile, and free to make.

    def pick(self, small: _T, cpu: _T, gpu: _T) -> _T:
        return (small, cpu, gpu)[SIZES.index(self.size)]

    def scaled(self, length: int, multiple: int = 1, *, power: int = 1) -> int:
        """The length of an axis, where the work grows as its `power`."""
        return max(1, round(length * self.scale ** (1 / power) / multiple)) * multiple

    def float_type(self, usual: str = "float32") -> np.dtype:
        return jnp.dtype(self.dtype or self.pick(usual, usual, "bfloat16"))

    def random(self, dtype: DTypeLike, *shapes: Sequence[int]) -> list[Any]:
        if self.abstract:
            return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def semantics(parallel: int, arbitrary: int = 0) -> pltpu.CompilerParams:
    return pltpu.CompilerParams(dimension_semantics=("parallel",) * parallel + ("arbitrary",) * arbitrary)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def map_first_axis(function: Callable[..., Array], *arrays: Array) -> Array:
    """On a CPU, one slice at a time stays in the cache."""
    return lax.map(lambda slices: function(*slices), arrays) if on_cpu() else jax.vmap(function)(*arrays)


einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)
