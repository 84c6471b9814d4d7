"""Guards have the sign that exact arithmetic gives them, whatever the user's integers hold."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import triton as plgpu
from tilax.backends.cuda import simulate, simulator
from tilax.backends.cuda.lower import lower
from tilax.ir import Affine, Window, lane
from tilax.launch.primitive import trace_kernels

WIDE = [np.int64, np.uint64, np.int32]
X = np.arange(1, 9, dtype=np.float32)


def extremes(dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    now = 1_760_000_000_000_000_000
    numbers = {lowest, lowest + 1, -1, 0, 1, 2**32, now, now + 1, 2**62, 2**62 + 1, 2**63, highest - 1, highest}
    return sorted(n for n in numbers if lowest <= n <= highest)


def compiled(call, *examples):
    with jax.enable_x64():
        (kernel,) = trace_kernels(call, *examples)
    return simulate(kernel)


@pytest.mark.parametrize("dtype", WIDE)
def test_a_guard_is_exact_though_its_terms_wrap(kernel_of, dtype):
    """The IR keeps a guard within 2**62 of 0, and says nothing of its terms."""
    pairs = [(x, y) for x, y in itertools.product(extremes(dtype), repeat=2) if abs(x - y) < 2**58]
    guards = [
        lambda x, y, position: y - x - 1,
        lambda x, y, position: 4 * x - 4 * y + position - 3,
        lambda x, y, position: 9 - position - 7 * x + 7 * y,
    ]

    def body(b, xs, ys, one):
        x, y = Affine.of(b.load(xs)), Affine.of(b.load(ys))
        first = Affine.of(b.load(xs, Window((), (Affine.of(len(pairs) - 1),))))
        near_top = Window(xs.shape, (), (3 * y - 3 * first + 3,), b.apply("le", pairs[-1][0] - 1, y.values[0]))
        windows = [Window(xs.shape, (), (guard(x, y, lane(0)),)) for guard in guards]
        return [b.load(one, window) for window in (*windows, near_top)]

    inputs = [*np.array(pairs, dtype).T.copy(), np.array(1, np.int32)]
    kernel = kernel_of(body, inputs)
    *results, near_top = simulator.run(kernel, lower(kernel, 90), inputs)
    for guard, got in zip(guards, results, strict=True):
        np.testing.assert_array_equal(got, [guard(x, y, position) >= 0 for position, (x, y) in enumerate(pairs)])
    np.testing.assert_array_equal(near_top, [y >= pairs[-1][0] - 1 for _, y in pairs])


@pytest.mark.parametrize("dtype", WIDE)
def test_masks_that_compare_extreme_integers(dtype):
    limit = extremes(dtype)[-3]
    tests = [jnp.less, jnp.greater_equal, lambda a, b: a + b > 0, lambda a, _: a >= dtype(limit)]

    def kernel(a_ref, b_ref, x_ref, *out_refs):
        for test, out_ref in zip(tests, out_refs, strict=True):
            out_ref[...] = plgpu.load(x_ref, mask=test(a_ref[...], b_ref[...]), other=0.0)

    a, b = np.array(list(itertools.product(extremes(dtype), repeat=2)), dtype).T.copy()
    x = np.ones(len(a), np.float32)
    results = compiled(pl.pallas_call(kernel, [x] * len(tests)), a, b, x)([a, b, x])
    for got, want in zip(results, [a < b, a >= b, a + b > 0, a >= limit], strict=True):
        np.testing.assert_array_equal(got, want)


def by_slice(at, x):
    def kernel(at_ref, _, out_ref):
        out_ref[pl.ds(at_ref[0], 4)] = jnp.zeros(4, np.float32)

    return pl.pallas_call(kernel, X, input_output_aliases={1: 0})(at, x)


def by_block(at, x):
    def kernel(at_ref, _, out_ref):
        out_ref[...] = jnp.zeros_like(out_ref)

    spec = pl.BlockSpec((4,), lambda i, at_ref: (at_ref[0],))
    grid = pl.tpu.PrefetchScalarGridSpec(1, (1,), [pl.no_block_spec], spec)
    return pl.pallas_call(kernel, X, grid_spec=grid, input_output_aliases={1: 0})(at, x)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("call", [by_slice, by_block])
def test_a_wild_position_never_wraps_into_range(call, dtype):
    run = compiled(call, np.zeros(1, dtype), X)
    np.testing.assert_array_equal(run([np.zeros(1, dtype), X])[0], [0, 0, 0, 0, 5, 6, 7, 8])
    for at in [n for n in (*extremes(dtype), -(2**62)) if abs(n) > 8 and n >= np.iinfo(dtype).min]:
        np.testing.assert_array_equal(run([np.array([at], dtype), X])[0], X, err_msg=str(at))
