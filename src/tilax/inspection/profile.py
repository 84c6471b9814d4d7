"""Where a CPU kernel spends its time: samples of a profiling build, by the op that each thread was running."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax.backends.cpu import costs
from tilax.backends.cpu.c_program import is_long, print_program
from tilax.backends.cpu.c_sites import FIRST_LINE, Site, SiteWriter
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.library import split_into_units
from tilax.ir import Kernel
from tilax.launch.handlers import configure_cpu
from tilax.launch.operands import to_storage
from tilax.runtime import cpu, host, toolchain
from tilax.runtime.line_table import DEBUG_FLAGS, lines_at
from tilax.runtime.sampling import PERIOD_SECONDS, Samples, sampling

SECONDS = 0.8  # For how long a kernel is sampled, unless one call takes longer.
_TRIAL_SECONDS = 0.02
_SHORTEST_SECONDS = 3e-6  # A kernel that takes less is lost in its dispatch.
_FEWEST_SAMPLES = 25
_PATIENCE = 4  # So many times as long, if there were fewer.
_QUIET = 0.85  # Of the samples that were due. A thread that is not scheduled misses them.


@dataclass(frozen=True, slots=True)
class Profile:
    shares: Mapping[Site, float]  # Of the time for which the kernel's own code runs. They add up to 1.
    imbalance: float  # The share that is lost to threads which have finished while others have not.
    samples: int
    own_share: float  # The part of a call that is the kernel's own code.
    is_disturbed: bool  # Whether other work often had the threads' cores.


class ProfilingBuild:
    def __init__(self, lowered: Kernel, isa: Isa) -> None:
        self.kernel, self.isa = lowered, isa
        self.writer = SiteWriter(lowered, isa, compact=is_long(lowered))
        self.source = print_program(lowered, isa, self.writer)

    def load(self, operands: Sequence[np.ndarray]) -> tuple[Callable[[], Any], bytes, bytes]:
        """A function that runs it, its library and its payload."""
        units = split_into_units(self.source, self.isa, host.usable_cpus())
        library = toolchain.build_units([unit._replace(flags=(*unit.flags, *DEBUG_FLAGS)) for unit in units])
        payload = cpu.payload(library, self.isa.features)
        run = _runner(self.kernel, payload, operands)
        run()
        return run, library, payload

    def profile(self, operands: Sequence[np.ndarray]) -> Profile | None:
        """None if the kernel is too small a part of its call to be sampled."""
        run, library, payload = self.load(operands)
        for duration in (_TRIAL_SECONDS, SECONDS, _PATIENCE * SECONDS):
            samples, calls, seconds = _sample(run, payload, duration)
            if samples.seconds < calls * _SHORTEST_SECONDS:
                break
            if seconds >= SECONDS and len(samples.taken) >= _FEWEST_SAMPLES:
                return self._attribute(samples, seconds, library)
        return None

    def _attribute(self, samples: Samples, seconds: float, library: bytes) -> Profile:
        taken, sites = samples.taken, list(self.writer.numbers)
        lines = lines_at(library, "tx_kernel", taken["frames"] - 1, FIRST_LINE)  # The instruction before.
        innermost = lines[np.arange(len(lines)), (lines > 0).argmax(1)]
        # Threads that run side by side share their wall time.
        weights = 1 / taken["running"]
        is_disturbed = float(weights.sum()) * PERIOD_SECONDS < _QUIET * samples.seconds
        weights /= weights.sum()
        between_tasks = Site(self.kernel.loc, costs.SCHEDULING, np.inf)
        shares: Counter[Site] = Counter()
        for line, is_page_fault, weight in zip(innermost, taken["is_page_fault"], weights.tolist(), strict=True):
            site = sites[line - FIRST_LINE] if line else between_tasks
            shares[site._replace(cost=costs.PAGE_FAULTS) if is_page_fault else site] += weight
        imbalance = weights @ (1 - taken["running"] / np.maximum(taken["started"], taken["running"]))
        return Profile(shares, float(imbalance), len(taken), min(1, samples.seconds / seconds), is_disturbed)


def _runner(kernel: Kernel, payload: bytes, operands: Sequence[np.ndarray]) -> Callable[[], Any]:
    """The inputs that follow the user's are the rank of the only device, and memory that starts as zeros."""
    configure_cpu()
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in kernel.outputs]
    aliases = {n: kernel.outputs.index(x) for n, x in enumerate(kernel.inputs) if x in kernel.outputs}
    call = jax.ffi.ffi_call("tilax_cpu", results, input_output_aliases=aliases, has_side_effect=not results)
    jitted = jax.jit(partial(call, kernel=payload))
    with jax.enable_x64(True):
        held = [to_storage(jnp.asarray(x), buffer) for x, buffer in zip(operands, kernel.inputs, strict=False)]
        held += [jnp.zeros(x.shape, x.dtype) for x in kernel.inputs[len(held) :]]

    def run() -> Any:
        with jax.enable_x64(True):
            return jax.block_until_ready(jitted(*held))

    return run


def _sample(run: Callable[[], Any], payload: bytes, seconds: float) -> tuple[Samples, int, float]:
    """The samples of as many calls as take `seconds`, the number of those, and how long they took."""
    with sampling(payload) as samples:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            run()
            calls += 1
    return samples, calls, elapsed
