"""Checking a kernel against XLA, and timing the two side by side."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tilax.runtime import host, settings

T = TypeVar("T")

_LEAST_ROUNDS = 3
_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class Case:
    kernel: Callable[..., jax.Array]
    reference: Callable[..., jax.Array]  # The same computation in plain JAX.
    inputs: Sequence[jax.Array]
    operations: int  # A multiply-add is two.
    bytes: int | None = None  # The least traffic with memory, if that is not the inputs and the result once each.
    tolerance: float = 0  # For a kernel that rounds more often than its result's type implies.
    peers: Mapping[str, Callable[..., jax.Array]] = field(default_factory=dict)  # Other JAX functions to time.


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    correct: bool
    error: float  # The largest difference from the reference, relative to the reference's largest value.
    operations: int
    bytes: int
    kernel_seconds: float
    reference_seconds: float
    peer_seconds: dict[str, float]
    compile_seconds: float  # The kernel's first call, less a later one.

    @property
    def speed(self) -> float:
        return self.reference_seconds / self.kernel_seconds


HEADER = f"{'case':<30}{'Tilax ms':>10}{'XLA ms':>10}{'speed':>8}{'GFLOP/s':>10}{'GB/s':>8}{'compile s':>11}  check"


def row(result: Result) -> str:
    seconds = result.kernel_seconds
    times = f"{seconds * 1e3:10.3f}{result.reference_seconds * 1e3:10.3f}{result.speed:7.2f}x"
    rates = f"{result.operations / seconds / 1e9:10.1f}{result.bytes / seconds / 1e9:8.1f}"
    check = f"{'ok' if result.correct else 'WRONG'} (error {result.error:.1g})"
    peers = "".join(f", {theirs / seconds:.2f}x {name}" for name, theirs in result.peer_seconds.items())
    return f"{result.name:<30}{times}{rates}{result.compile_seconds:11.2f}  {check}{peers}"


def machine() -> str:
    device = jax.local_devices()[0]
    hardware = f"{host.usable_cpus()} {host.architecture()} cores" if device.platform == "cpu" else device.device_kind
    backend = settings.backend()
    return f"{hardware}, JAX {jax.__version__}" + (f", TILAX_BACKEND={backend}" if backend else "")


def random_array(shape: Sequence[int], dtype: DTypeLike, seed: int) -> jax.Array:
    generator = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.asarray(generator.standard_normal(shape, np.float32).astype(dtype))
    limits = jnp.iinfo(dtype)
    return jnp.asarray(generator.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype))


def measure(name: str, case: Case, seconds: float) -> Result:
    calls = [partial(jax.jit(f), *case.inputs) for f in (case.kernel, case.reference, *case.peers.values())]
    expected = jax.block_until_ready(calls[1]())
    first_call = time_call(calls[0])
    ours, theirs, *peers = time_together(calls, seconds)
    error = relative_error(calls[0](), expected)  # By now, any scratch is stale.
    return Result(
        name=name,
        correct=error <= tolerance(case, expected.dtype),
        error=error,
        operations=case.operations,
        bytes=case.bytes or sum(x.nbytes for x in (*case.inputs, expected)),
        kernel_seconds=ours,
        reference_seconds=theirs,
        peer_seconds=dict(zip(case.peers, peers, strict=True)),
        compile_seconds=max(0, first_call - ours),
    )


def time_together(functions: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """The median time of each function, over samples of about 10 ms."""
    repeats = [max(1, round(_SAMPLE_SECONDS / min(time_call(f), time_call(f)))) for f in functions]
    timers = [partial(time_call, f, n) for f, n in zip(functions, repeats, strict=True)]
    return list(map(statistics.median, take_turns(timers, seconds, least=_LEAST_ROUNDS)))


def take_turns(
    timers: Sequence[Callable[[], T]], seconds: float, *, least: int = 1, most: float = math.inf
) -> list[list[T]]:
    """What each timer gives in each round, for `seconds`. In turns, they suffer alike from a busy machine."""
    samples: list[list[T]] = [[] for _ in timers]
    order, deadline = deque(zip(timers, samples, strict=True)), time.perf_counter() + seconds
    while len(samples[0]) < least or (time.perf_counter() < deadline and len(samples[0]) < most):
        for timer, taken in order:
            taken.append(timer())
        if len(order) > 2:  # So that none always runs first.
            order.rotate(-1)
    return samples


def time_call(function: Callable[[], Any], repeats: int = 1) -> float:
    """The mean time of a call, until its results are ready."""
    is_queued = jax.default_backend() != "cpu"  # Waiting for each call would leave a GPU idle between them.
    start = time.perf_counter()
    for remaining in reversed(range(repeats)):
        if is_queued and remaining:
            function()
        else:
            jax.block_until_ready(function())
    return (time.perf_counter() - start) / repeats


def relative_error(actual: jax.Array, expected: jax.Array) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    ours, theirs = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    return float(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1))


def tolerance(case: Case, dtype: DTypeLike) -> float:
    """Allows sums in another order, one rounding of the result, and a GPU's shorter float32 products."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return 0
    return max(case.tolerance, float(jnp.finfo(dtype).eps), 1e-5 if jax.default_backend() == "cpu" else 2e-3)
