"""JAX's settings, around a kernel and within it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import config
from support.calls import in_kernel

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]
X = np.float32([0.5, 1, 2, 3])
TINY = 2.0**-40  # Added to X, it survives in float64 alone.


def test_operands_of_a_local_x64_scope_keep_their_bits():
    def remainder(x):
        with jax.enable_x64(True):
            wide = x.astype(jnp.float64)
            return ((in_kernel(lambda v: v, wide + TINY) - wide) / TINY).astype(jnp.float32)

    np.testing.assert_array_equal(jax.jit(remainder)(X), 1)


def test_x64_scope_within_a_kernel_under_a_derivative():
    def square(x):
        with jax.enable_x64(True):
            wide = x.astype(jnp.float64)
            return (((wide + TINY) ** 2 - wide**2) / TINY).astype(jnp.float32)

    value, tangent = jax.jvp(lambda x: in_kernel(square, x), (X,), (np.ones_like(X),))
    np.testing.assert_allclose(value, 2 * X, rtol=1e-6)
    np.testing.assert_allclose(tangent, 2, rtol=1e-6)


def test_explicit_64_bit_dtypes_are_kept_where_jax_allows_them():
    with config.explicit_x64_dtypes("allow"):
        wide = jnp.asarray(X, jnp.float64) + jnp.asarray(np.float32(TINY), jnp.float64)
        got = in_kernel(lambda v: v + v, wide)
    np.testing.assert_array_equal(np.asarray(got), 2 * (X.astype(np.float64) + TINY))


@pytest.mark.parametrize(("around", "within"), [(False, True), (True, False)])
def test_random_stream_is_that_of_the_innermost_scope(around, within):
    def draw(key):
        with jax.threefry_partitionable(within):
            inner = jax.random.bits(jax.random.split(key)[1], (5,))
        return inner, jax.random.bits(key, (5,))

    def run(apply):
        with jax.threefry_partitionable(around):
            return apply(jax.random.key(3))

    got = jax.jit(lambda: run(lambda key: in_kernel(draw, key)))()
    np.testing.assert_array_equal(got, run(draw))


def test_eager_constant_folding_makes_no_captured_array():
    with config.eager_constant_folding(True):
        got = in_kernel(lambda v: v + jnp.arange(4.0), X)
    np.testing.assert_array_equal(got, X + np.arange(4))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("option", "function", "kind"),
    [(jax.debug_nans, lambda v: jnp.log(v - 1.5), "nan"), (jax.debug_infs, lambda v: 1 / (v - 1), "inf")],
)
def test_debugging_options_stop_at_the_kernel(option, function, kind, wrap):
    with option(True), pytest.raises(FloatingPointError, match=rf"(?s)\({kind}\) encountered in kernel.*calls\.py"):
        wrap(lambda x: in_kernel(function, x))(X)


def test_debug_nans_stops_at_a_backward_kernel():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="gradient of kernel"):
        jax.grad(lambda x: in_kernel(lambda v: jnp.sqrt(0 * v), x).sum())(X)


def test_debug_nans_lets_a_nan_pass_that_stays_in_the_kernel():
    with jax.debug_nans(True):
        got = in_kernel(lambda v: jnp.where(v > 1, jnp.sqrt(v - 2), 0), X)
    np.testing.assert_array_equal(got, [0, 0, 0, 1])


def draw(key):
    return jax.random.uniform(key, (4,))


@pytest.mark.parametrize(
    "program",
    [
        lambda apply, key: apply(draw, key),
        lambda apply, key: draw(apply(lambda k: jax.random.split(k)[0], key)),
        lambda apply, key: sum(apply(lambda k, n=n: draw(jax.random.fold_in(k, n)), key) for n in (1, 2)),
        lambda apply, key: jax.grad(lambda x: apply(lambda k, v: draw(k) * v * v, key, x).sum())(X),
    ],
    ids=["drawn", "returned", "folded", "differentiated"],
)
def test_key_reuse_checker_raises_no_false_alarm(program):
    want = program(lambda f, *args: f(*args), jax.random.key(1))
    with jax.debug_key_reuse(True):
        got = jax.jit(lambda key: program(in_kernel, key))(jax.random.key(1))
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_key_reuse_checker_knows_that_a_kernel_used_a_key():
    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(lambda key: in_kernel(draw, key) + draw(key))(jax.random.key(1))


def test_a_gradient_draws_from_the_stream_chosen_within_the_kernel():
    def draw(key, shape):
        with jax.threefry_partitionable(False):
            return jax.random.gamma(key, shape)

    key = jax.random.key(1)
    got = jax.grad(lambda shape: in_kernel(draw, key, shape).sum())(X)
    np.testing.assert_allclose(got, jax.grad(lambda shape: draw(key, shape).sum())(X), rtol=1e-3)
