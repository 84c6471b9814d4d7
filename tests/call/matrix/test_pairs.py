"""Kernels under each pair of JAX's transformations and settings, against plain JAX under the same pair.

By default each pair runs once, and the kernels take turns. `--slow` adds the other order, and every kernel.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from call.matrix.kernels import KERNELS
from call.matrix.transformations import (
    BEFORE_LOWERING,
    TRANSFORMATIONS,
    export,
    serialised,
    shard_map,
    surroundings,
    vmap,
)

X, W = np.random.default_rng(0).standard_normal((2, 8, 8)).astype(np.float32) / 2


def exists_in_jax(outer, inner):
    """An executable cannot be traced, and an export has no batching rule, nor before JAX 0.12 one for `shard_map`."""
    if jax.__version_info__ < (0, 12) and (outer, inner) == (shard_map, export):
        return False
    return inner is not serialised and (outer, inner) != (vmap, export)


def cases():
    default = set(zip(itertools.combinations(TRANSFORMATIONS, 2), itertools.cycle(KERNELS), strict=False))
    for pair, kernel in itertools.product(itertools.permutations(TRANSFORMATIONS, 2), KERNELS):
        if exists_in_jax(*pair):
            name = "-".join(f.__name__ for f in (*pair, kernel))
            is_default, is_quick = (pair, kernel) in default, BEFORE_LOWERING.issuperset(pair)
            if is_default and is_quick:
                yield pytest.param(*pair, kernel, "interpreter", id=f"{name}-interpreter")
            marks = () if is_default and not is_quick else pytest.mark.slow
            yield pytest.param(*pair, kernel, "cpu", marks=marks, id=f"{name}-cpu")


@pytest.mark.parametrize(("outer", "inner", "kernel", "backend"), list(cases()), indirect=["backend"])
def test_kernel_agrees_with_plain_jax(outer, inner, kernel, backend):
    with surroundings(outer, inner):
        got, want = (outer(inner(f))(jnp.asarray(X), jnp.asarray(W)) for f in (kernel, KERNELS[kernel]))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
