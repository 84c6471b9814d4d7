"""Checking a kernel against XLA, and timing the two side by side."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tilax.runtime import host

_LEAST_ROUNDS = 3
_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    kernel: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]  # The same computation in plain JAX.
    inputs: Sequence[jax.Array]
    operations: int
    bytes: int = 0  # The least traffic to and from memory.
    tolerance: float = 0  # For a kernel that rounds more often than its result's type implies.


@dataclass(frozen=True, slots=True)
class Result:
    case: Case
    correct: bool
    error: float  # The largest difference from the reference, relative to the reference's largest value.
    kernel_seconds: float
    reference_seconds: float


HEADER = f"{'case':<30}{'Tilax ms':>10}{'GFLOP/s':>10}{'XLA ms':>10}{'GFLOP/s':>10}{'speed':>8}  check"


def row(result: Result) -> str:
    times = (result.kernel_seconds, result.reference_seconds)
    speeds = "".join(f"{seconds * 1e3:10.3f}{result.case.operations / seconds / 1e9:10.1f}" for seconds in times)
    check = f"{'ok' if result.correct else 'WRONG'} (error {result.error:.1g})"
    return f"{result.case.name:<30}{speeds}{result.reference_seconds / result.kernel_seconds:7.2f}x  {check}"


def machine() -> str:
    device = jax.local_devices()[0]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = f"{cores} {host.architecture()} cores" if device.platform == "cpu" else device.device_kind
    backend = os.environ.get("TILAX_BACKEND")
    return f"{hardware}, JAX {jax.__version__}" + (f", TILAX_BACKEND={backend}" if backend else "")


def random_array(shape: Sequence[int], dtype: DTypeLike, seed: int) -> jax.Array:
    generator = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.asarray(generator.standard_normal(shape, np.float32).astype(dtype))
    limits = jnp.iinfo(dtype)
    return jnp.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype))


def measure(case: Case, seconds: float) -> Result:
    kernel, reference = jax.jit(case.kernel), jax.jit(case.reference)
    actual, expected = kernel(*case.inputs), reference(*case.inputs)
    error = _relative_error(actual, expected)
    times = time_together([lambda: kernel(*case.inputs), lambda: reference(*case.inputs)], seconds)
    return Result(case, error <= max(case.tolerance, _tolerance(expected)), error, *times)


def time_together(functions: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """The median time of each function. They take turns, so that a change in the machine's load touches all alike."""
    repeats = [max(1, round(_SAMPLE_SECONDS / min(_time(f, 1), _time(f, 1)))) for f in functions]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        rounds.append(list(map(_time, functions, repeats)))
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _time(function: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / repeats


def _relative_error(actual: jax.Array, expected: jax.Array) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    ours, theirs = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    return float(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1))


def _tolerance(expected: jax.Array) -> float:
    """Allows sums in another order, one rounding of the result, and a GPU's shorter float32 products."""
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return 0
    return max(float(jnp.finfo(expected.dtype).eps), 1e-5 if jax.default_backend() == "cpu" else 2e-3)
