"""Random producers and consumers around several kernels: fused equals unfused. All numbers are small integers."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.kernels import KERNELS
from jax import lax

from tilax import fuser

ROWS, COLUMNS = 10, 20
OPS = (
    lambda x, y: x + y,
    lambda x, y: -x,
    lambda x, y: jnp.clip(x * y, -9, 9),
    lambda x, y: jnp.where(x > y, x, 3.0),
    lambda x, y: jax.nn.relu(x) + 1,
    lambda x, y: x + y[0],
    lambda x, y: x - y[:, 3:4],
    lambda x, y: (x.astype(jnp.int32) % 5).astype(x.dtype),
    lambda x, y: (x.T + 2).T,
    lambda x, y: x[::-1] + y[:, ::-1],
    lambda x, y: jnp.tile(x, (2, 2))[3 : 3 + ROWS, 5 : 5 + COLUMNS] + 1,
    lambda x, y: lax.dynamic_slice(jnp.pad(x, 2) * 2, (y[0, 0].astype(jnp.int32), 1), x.shape),
    lambda x, y: (x.reshape(2, 5, COLUMNS) + y.reshape(2, 5, COLUMNS)[:1]).reshape(x.shape),
    lambda x, y: (x.reshape(2, 5, COLUMNS).transpose(1, 0, 2) + 1).reshape(x.shape),
    lambda x, y: (x[None] * 2)[0],
    lambda x, y: x + lax.broadcasted_iota(x.dtype, x.shape, 1),
    lambda x, y: x - y.max(),
    lambda x, y: x + jax.random.randint(jax.random.key(1), x.shape, 0, 4),
)


def random_function(seed):
    def function(*values):
        rng, values = random.Random(seed), list(values)

        def recent():
            return values[-1] if rng.random() < 0.7 else rng.choice(values)

        for _ in range(rng.randint(1, 3)):
            values += [rng.choice(OPS)(recent(), rng.choice(values)) for _ in range(rng.randint(0, 1))]
            for step in (*rng.choices(OPS, k=rng.randint(0, 2)), None, *rng.choices(OPS, k=rng.randint(0, 3))):
                values.append(step(recent(), rng.choice(values)) if step else rng.choice(KERNELS)(values[-1] % 16))
        return values[-1], rng.choice(values)

    return function


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *(("interpreter", seed) for seed in range(24)),
        *(("cpu", seed) for seed in range(24, 32)),
        *(("triton-interpreter", seed) for seed in range(32, 36)),
        *(pytest.param(("cpu", "interpreter")[seed % 3 > 0], seed, marks=pytest.mark.slow) for seed in range(36, 240)),
    ],
    indirect=["backend"],
)
def test_fused_equals_unfused(backend, seed):
    function = random_function(seed)
    inputs = np.random.default_rng(seed).integers(-3, 4, (2, ROWS, COLUMNS)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(fuser.fuse(function))(*inputs), jax.jit(function)(*inputs))
