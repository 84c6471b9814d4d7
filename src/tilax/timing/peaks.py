"""What this machine can do at best: multiply-adds of each type, and bytes to or from memory."""

import ctypes
import itertools
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tilax.backends import cpu
from tilax.backends.cpu.c_program import prelude
from tilax.backends.cpu.isa import native
from tilax.runtime import host, toolchain
from tilax.timing import measure

_STEPS = 1 << 21
_CHAINS = 12  # As in EACH_CHAIN: enough sums to hide an instruction's latency, and few enough for 16 registers.
_BYTES_PER_CORE, _LEAST_BYTES, _MOST_BYTES = 32 << 20, 256 << 20, 2 << 30  # Several times any cache.
_GPU_MATRIX_SIDE, _GPU_VECTOR_LENGTH = 8192, 1 << 28
_GPU_SUMS = {"float32": "float32", "bfloat16": "bfloat16", "int8": "int32"}  # By the type of the factors.
# For a type: its sums, the products in one lane of a step, and each step with the feature that provides it.
_PRODUCTS: dict[str, tuple[str, int, dict[str | None, str]]] = {
    "float32": ("vf32", 1, {None: "dot_f32"}),
    "bfloat16": ("vf32", 2, {"avx512_bf16": "dot_bf16", "bf16": "dot_bf16"}),
    "int8": ("vi32", 4, {"avx512_vnni": "dot_u8_s8", "avx_vnni": "dot_u8_s8", "asimddp": "dot_u8"}),
}
_PROBES = r"""
#define EACH_CHAIN(f, x) EACH_OF_4(f, x, 0), EACH_OF_4(f, x, 4), EACH_OF_4(f, x, 8)
#define LOAD(c, T) (T)load_32(memory + 64 * (c))
#define ADVANCE(c, step) sums[c] = step(a, a, sums[c])
#define STORE(c, T) store_32(memory + 64 * (c), (T)sums[c])
#define MULTIPLY_ADD(name, T, step)            \
  void name(char *memory, i64 steps) {         \
    vu32 a = load_32(memory + 1024);           \
    T sums[] = {EACH_CHAIN(LOAD, T)};          \
    while (steps--) EACH_CHAIN(ADVANCE, step); \
    EACH_CHAIN(STORE, vu32);                   \
  }

void read_all(char *memory, i64 bytes) {
  vu32 bits = {0};
  for (i64 at = 0; at < bytes / 4; at += sizeof bits)
    for (int stream = 0; stream < 4; stream++) bits |= load_32(memory + stream * (bytes / 4) + at);
  store_32(memory, bits);
}

void copy_half(char *memory, i64 bytes) { __builtin_memcpy(memory, memory + bytes / 2, bytes / 2); }
"""


@dataclass(frozen=True, slots=True)
class Peaks:
    operations_per_second: dict[str, float]  # By the type of the factors. A multiply-add is two.
    bytes_per_second: float

    def least_seconds(self, operations: int, dtype: str, traffic: int) -> float:
        rate = self.operations_per_second.get(dtype, self.operations_per_second["float32"])
        return max(operations / rate, traffic / self.bytes_per_second)

    def describe(self, without: Collection[str] = ()) -> str:
        rates = [f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in self.operations_per_second.items()]
        parts = {"arithmetic": ", ".join(rates), "memory": f"{self.bytes_per_second / 1e9:.0f} GB/s"}
        return ", ".join(text for name, text in parts.items() if name not in without)

    def __str__(self) -> str:
        return self.describe()


def measure_peaks(seconds: float) -> Peaks:
    """Spends about `seconds` on each figure."""
    return _cpu_peaks(seconds) if jax.default_backend() == "cpu" else _gpu_peaks(seconds)


def _cpu_peaks(seconds: float) -> Peaks:
    """Each core runs a loop of multiply-adds on registers alone, and then reads or copies its part of an array."""
    isa, cores = native(), host.usable_cpus()
    source, products = f"{prelude(isa)}\n{_PROBES}", {}
    for dtype, (sums, per_lane, steps) in _PRODUCTS.items():
        if step := next((step for feature, step in steps.items() if feature in (None, *isa.features)), None):
            source += f"MULTIPLY_ADD(peak_{dtype}, {sums}, {step})\n"
            products[dtype] = cores * _STEPS * _CHAINS * isa.lanes * per_lane
    library = toolchain.load_library(toolchain.build_library(source, [*cpu.FLAGS, *isa.flags]))
    total = min(max(_LEAST_BYTES, cores * _BYTES_PER_CORE), _MOST_BYTES)
    memory = np.ones((cores, total // cores // 4096 * 1024), np.float32)

    with ThreadPoolExecutor(cores, initializer=_pin, initargs=(itertools.count(),)) as pool:

        def fastest(name: str, count: int) -> float:
            def on_one_core(part: np.ndarray) -> None:
                library[name](ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(count))

            timer = partial(measure.time_call, lambda: list(pool.map(on_one_core, memory)))
            return min(measure.take_turns([timer], seconds, least=2)[0])

        rates = {dtype: 2 * count / fastest(f"peak_{dtype}", _STEPS) for dtype, count in products.items()}
        return Peaks(rates, memory.nbytes / min(fastest(name, memory[0].nbytes) for name in ("read_all", "copy_half")))


def _pin(numbers: Iterator[int]) -> None:
    """Give this thread a core of its own. For runs so short, Linux would leave several on one core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[next(numbers)]})


def _gpu_peaks(seconds: float) -> Peaks:
    """XLA's own speed on a large matmul and on a large negation."""
    size, rates = _GPU_MATRIX_SIDE, {}
    for dtype, sums in _GPU_SUMS.items():
        x = measure.random_array((size, size), dtype, 0)
        multiply = jax.jit(partial(jnp.einsum, "mk,nk->mn", preferred_element_type=sums))
        rates[dtype] = 2 * size**3 / measure.time_together([partial(multiply, x, x)], seconds)[0]
    x = jnp.ones(_GPU_VECTOR_LENGTH, jnp.float32)
    return Peaks(rates, 2 * x.nbytes / measure.time_together([partial(jax.jit(jnp.negative), x)], seconds)[0])
