"""Many calls from many threads give right answers, in constant memory."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu

THREADS = 8
BODIES = [
    lambda xp, x, n: x * n + 1,
    lambda xp, x, n: x - x.sum(1, keepdims=True) + n,
    lambda xp, x, n: xp.cumsum(x, 1) + n,
    lambda xp, x, n: x @ xp.full((x.shape[1],) * 2, n, x.dtype),
    lambda xp, x, n: xp.maximum(x[:, ::-1], n),
]


def case(n):
    """A function, an argument for each thread, and their exact results. Some are large enough for the thread pool."""
    body, shape = BODIES[n % len(BODIES)], (1024 if n % 7 == 0 else 17 + n, 16 + 2 * n)

    def kernel(x_ref, o_ref, tmp):
        tmp[...] = body(jnp, x_ref[...], n)
        o_ref[...] = tmp[...]

    rows, tmp = pl.BlockSpec((16, shape[1]), lambda i: (i, 0)), pltpu.VMEM((16, shape[1]), jnp.float32)
    inputs = np.random.default_rng(n).integers(-9, 9, (THREADS, *shape)).astype(np.float32)
    call = pl.pallas_call(
        kernel, inputs[0], grid=pl.cdiv(shape[0], 16), in_specs=[rows], out_specs=rows, scratch_shapes=[tmp]
    )
    return call if n % 10 == 9 else jax.jit(call), inputs, [body(np, x, n) for x in inputs]


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="It reads Linux's count of resident pages")
@pytest.mark.parametrize(("kernels", "calls"), [(10, 8_000), pytest.param(50, 100_000, marks=pytest.mark.slow)])
def test_calls_from_many_threads(kernels, calls):
    cases = list(map(case, range(kernels)))

    def work(thread):
        for n in range(calls // THREADS // 10):
            f, inputs, expected = cases[(n + 3 * thread) % kernels]
            assert np.array_equal(f(inputs[thread]), expected[thread])

    resident = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(10):
            list(pool.map(work, range(THREADS)))
            resident.append(resident_megabytes())
    print("Resident MB after each tenth:", *map(round, resident))
    assert resident[-1] - resident[2] < 16
