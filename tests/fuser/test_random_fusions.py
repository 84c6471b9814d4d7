"""Random producers and consumers around a fusible: fused equals unfused."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.fusibles import array, matmul, row_cumsum
from jax import lax

from tilax import fuser
from tilax.launch.options import use_backend

# Each takes two 16 x 16 arrays and a traced index, and makes a third.
OPS = [
    lambda a, b, i: a + b,
    lambda a, b, i: jnp.tanh(a) * b,
    lambda a, b, i: -jax.nn.relu(a),
    lambda a, b, i: a.T,
    lambda a, b, i: a[::-1],
    lambda a, b, i: a - b.max(1, keepdims=True),
    lambda a, b, i: a + b.mean(0),
    lambda a, b, i: a * jnp.tanh(b[i]),
    lambda a, b, i: jnp.triu(a),
    lambda a, b, i: jnp.cumsum(a, axis=1) / 4,
    lambda a, b, i: jnp.concatenate([a[8:], b[:8]]),
    lambda a, b, i: jnp.concatenate([a, b], axis=1)[:, 5:21],
    lambda a, b, i: lax.dynamic_slice(jnp.concatenate([a, b]), (i, 0), (16, 16)),
    lambda a, b, i: jnp.tile(a[:4], (4, 1)),
    lambda a, b, i: jnp.stack([a, b], axis=1).sum(1),
    lambda a, b, i: jnp.concatenate(jnp.split(a, 2, axis=1)[::-1], axis=1),
    lambda a, b, i: a.reshape(2, 8, 16).transpose(1, 0, 2).reshape(16, 16),
    lambda a, b, i: jnp.sin(a.reshape(16, 4, 4)).reshape(16, 16),
    lambda a, b, i: jnp.sort(a),
]
KERNELS = [
    lambda a, b, i: row_cumsum(a),
    lambda a, b, i: matmul(a, b / 4),
    lambda a, b, i: matmul(a, b / 4, blocks=(4, 16, 16)),
    lambda a, b, i: matmul(a, b / 4, blocks=(6, 4, 12)),
]


def random_function(seed):
    def f(i, *values):
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.choice([1, 1, 2])):
            for choices in [OPS] * rng.randrange(4) + [KERNELS] + [OPS] * rng.randrange(4):
                values.append(rng.choice(choices)(values[-1], rng.choice(values), i))
        return values[-1], rng.choice(values)

    return f


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 150))])
def test_fused_equals_unfused(seed):
    f, args = random_function(seed), (seed % 16, *(array(16, 16, seed=n) for n in range(3)))
    with use_backend("compiled" if seed % 4 == 0 else "interpreter"):
        found = fuser.fuse(f)(*args)
    with use_backend("interpreter"):
        np.testing.assert_allclose(found, jax.jit(f)(*args), rtol=1e-4, atol=1e-4)
