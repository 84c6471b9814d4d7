"""Derivatives that are easy to get wrong in silence, against those of plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_derivatives import as_kernel, assert_close, loss, on_interpreter
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.autodiff.backward import backward_kernels
from tilax.backends.interpreter import interpret
from tilax.launch.primitive import trace_kernels

pytestmark = [on_interpreter, pytest.mark.usefixtures("backend")]

X = np.float32([0.5, -1.5, 2, 3])
ROWS = np.random.default_rng(0).uniform(1, 2, (7, 4)).astype(np.float32)


def with_backward_rule(rule):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (rule(x, g),))
    return lambda x: function(x * x - 1) + x


LINEAR_RULES = {
    "nothing": lambda x, g: None,
    "zeros": lambda x, g: jnp.zeros_like(x),
    "masked": lambda x, g: jnp.where(x > 0, g / x, 0) + 0 * x,
    "moved": lambda x, g: jnp.zeros(4).at[1:].add(jnp.pad(g[::2], (0, 1))) * jnp.exp(x),
    "branched": lambda x, g: lax.cond(x[0] < 0, lambda: g, lambda: jnp.zeros(4)),
    "looped": lambda x, g: lax.fori_loop(0, 3, lambda _, total: total * x + g, jnp.zeros(4)),
}
OTHER_RULES = {
    "a penalty": lambda x, g: g + x / 2,
    "no cotangent": lambda x, g: x,
    "a constant": lambda x, g: jnp.ones(4),
    "selected": lambda x, g: jnp.where(x > 0, g, 1.0),
    "padded": lambda x, g: jnp.pad(g[1:], (0, 1), constant_values=2),
    "joined": lambda x, g: jnp.concatenate([g[:2], x[:2]]),
    "filled": lambda x, g: g.at[jnp.arange(4) + 1].get(mode="fill", fill_value=1),
    "branched": lambda x, g: lax.cond(x[0] < 0, lambda: x, lambda: g),
    "looped": lambda x, g: lax.fori_loop(0, 3, lambda _, total: total + g, x),
    "scaled after": lambda x, g: (g + 1) * x,
    "its sign": lambda x, g: jnp.where(g > 0, x, 0),
    "quantised": lambda x, g: g.astype(jnp.float8_e4m3fn).astype(np.float32),
}


@pytest.mark.parametrize("name", LINEAR_RULES)
def test_a_linear_backward_rule_is_honoured(name):
    function = with_backward_rule(LINEAR_RULES[name])
    assert_close(*(jax.jit(jax.grad(loss(f)))(X) for f in (as_kernel(function), function)))


@pytest.mark.parametrize("name", OTHER_RULES)
def test_any_other_backward_rule_is_refused(name):
    with pytest.raises(pl.UnsupportedError, match=r"(?s)custom_vjp.*not linear.*test_hard_cases.py"):
        jax.eval_shape(jax.grad(loss(as_kernel(with_backward_rule(OTHER_RULES[name])))), X)


@pytest.mark.parametrize(
    "term", [lambda x, w: jnp.log(x) * w, lambda x, w: w / x, lambda x, w: (1 / x) @ jnp.outer(w, w)]
)
@pytest.mark.parametrize("padded_by", ["the block", "a mask"])
def test_padding_that_is_masked_out_of_a_sum_passes_no_gradient(term, padded_by):
    def kernel(x_ref, w_ref, out_ref):
        step = pl.program_id(0)
        is_real = (4 * step + jnp.arange(4) < 7)[:, None]
        x = x_ref[...] if padded_by == "the block" else plgpu.load(x_ref.at[pl.ds(4 * step, 4)], mask=is_real, other=0)
        out_ref[...] = jnp.where(step == 0, 0, out_ref[...]) + jnp.where(is_real, term(x, w_ref[...]), 0).sum(0)

    spec = pl.BlockSpec((4, 4), lambda i: (i, 0)) if padded_by == "the block" else pl.no_block_spec
    call = pl.pallas_call(kernel, X, grid=2, in_specs=[spec, pl.no_block_spec])
    assert_close(*(jax.jit(jax.grad(loss(f), (0, 1)))(ROWS, X) for f in (call, lambda x, w: term(x, w).sum(0))))


@pytest.mark.parametrize(("kind", "places"), [("max", [1, 9, 1, 2]), ("min", [-9, 3, 3, 0]), ("max", [9])])
def test_scatter_of_an_extreme_with_ties_and_dropped_updates(kind, places):
    def scatter(x, updates, places):
        return getattr(x.at[places], kind)(updates)

    args = X, np.float32([1, 1, 1, 2])[: len(places)], np.int32(places)
    assert_close(*(jax.jit(jax.grad(loss(f), (0, 1)))(*args) for f in (as_kernel(scatter), scatter)))


def test_an_exchange_that_overwrites_a_tangent_is_refused_backwards():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        plgpu.atomic_xchg(out_ref, (0,), 1.0)

    assert_close(jax.jvp(pl.pallas_call(kernel, X), (X,), (X,))[1], X * [0, 1, 1, 1])
    with pytest.raises(pl.UnsupportedError, match="no derivative"):
        jax.grad(loss(pl.pallas_call(kernel, X)))(X)


def test_a_pipeline_within_a_bounded_block():
    def inner(x_ref, out_ref):
        out_ref[...] = x_ref[...] ** 2

    def step(x_ref, out_ref):
        row = pl.BlockSpec((None, 4), lambda i: (i, 0))
        pltpu.emit_pipeline(inner, grid=(4,), in_specs=row, out_specs=row)(x_ref, out_ref)
        out_ref[...] *= x_ref[...]

    def kernel(x_ref, out_ref):
        spec = pl.BlockSpec((pl.BoundedSlice(4), 4), lambda i: (pl.ds(4 * i, 4 - i), 0))
        pltpu.emit_pipeline(step, grid=(2,), in_specs=spec, out_specs=spec)(x_ref, out_ref)

    assert_close(*(jax.jit(jax.value_and_grad(loss(f)))(ROWS) for f in (pl.pallas_call(kernel, ROWS), lambda x: x**3)))


def test_the_checker_passes_the_tangent_of_a_copy():
    def kernel(x_ref, out_ref, sem):
        pltpu.async_copy(x_ref, out_ref, sem).wait()
        out_ref[...] *= 2

    with pl.checked():
        call = pl.pallas_call(kernel, X, scratch_shapes=[pltpu.SemaphoreType.DMA])
        assert_close(jax.jvp(call, (X,), (X,))[1], 2 * X)


INTEGER_MAPS = {
    "sums": lambda x: 4 * x - jnp.cumsum(x[::-1], dtype=x.dtype),
    "gathers": lambda x: x[jnp.arange(6) // 2] + x[1] * 3,
    "dots": lambda x: (x.reshape(2, 3) @ jnp.arange(9, dtype=x.dtype).reshape(3, 3)).reshape(6),
}


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
@pytest.mark.parametrize("name", INTEGER_MAPS)
def test_the_transpose_of_an_integer_kernel(name, dtype):
    seed, function = np.arange(90, 96, dtype=dtype), INTEGER_MAPS[name]
    matrix = np.stack([function(jnp.array(row)) for row in np.eye(6, dtype=dtype)])
    (backward,) = backward_kernels(*trace_kernels(as_kernel(function), seed), [0], [0], 1)
    np.testing.assert_array_equal(interpret(backward.kernel, [seed])[0].astype(dtype), matrix @ seed)


def test_integer_division_has_no_transpose():
    with pytest.raises(pl.UnsupportedError, match="not linear"):
        backward_kernels(*trace_kernels(as_kernel(lambda x: lax.div(x, 3)), np.int32([1, 2])), [0], [0], 1)


def _repeated_stores(x_ref, out_ref):
    out_ref[...] = x_ref[...]
    at = jnp.arange(4) // 2 * 3
    plgpu.store(out_ref.at[at], x_ref[3:] ** 2, mask=(jnp.arange(4) < 3)[:, None])


def _filler_with_a_tangent(x_ref, out_ref):
    out_ref[...] = plgpu.load(x_ref.at[jnp.arange(7) + 2], mask=(jnp.arange(7) < 5)[:, None], other=x_ref[0, 0] ** 2)


def _carries_that_swap(x_ref, out_ref):
    steps = (x_ref[0, 0] > 0).astype(np.int32) * 3
    a, b, c = lax.fori_loop(0, steps, lambda _, s: (s[1], s[0] * s[2], x_ref[2]), (x_ref[0], x_ref[1], jnp.ones(4)))
    unchanged = lax.fori_loop(steps, 1, lambda _, s: s * s, a)
    out_ref[...] = x_ref[...] * (unchanged + b * c)


def _input_that_is_overwritten(x_ref, out_ref):
    @pl.loop(0, 6)
    def _(i):
        pl.when(i % 3 > 0)(lambda: x_ref.at[i + 1].set(jnp.sin(x_ref[i] * x_ref[i + 1])))

    old = jax.ref.swap(x_ref, 2, jnp.ones(4))
    out_ref[...] = x_ref[...] * old


def _sums_at_repeated_places(x_ref, out_ref):
    out_ref[...] = x_ref[...] ** 2
    jax.ref.addupdate(out_ref, jnp.arange(7) % 3, out_ref[...] * x_ref[...])
    plgpu.atomic_add(out_ref, (jnp.arange(7) % 2, 1), x_ref[:, 0] ** 2, mask=jnp.arange(7) > 1)


def _stores_that_overlap(x_ref, out_ref):
    @pl.loop(0, 5)
    def _(i):
        out_ref[pl.ds(i, 3)] = x_ref[pl.ds(4 - i, 3)] ** 2


def _slices_of_values(x_ref, out_ref):
    x = x_ref[...] ** 2
    moved = lax.dynamic_update_slice(x, x[::-3, ::2].T, ((x[0, 0] * 9).astype(np.int32), np.int32(1)))
    out_ref[...] = lax.pad(moved[1:4, :1], x[0, 1], [(1, 1, 1), (0, 0, 0)]) * jnp.roll(moved, 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("aliases", [{}, {0: 0}])
@pytest.mark.parametrize(
    "kernel",
    [
        _repeated_stores,
        _filler_with_a_tangent,
        _carries_that_swap,
        _input_that_is_overwritten,
        _sums_at_repeated_places,
        _stores_that_overlap,
        _slices_of_values,
    ],
)
def test_both_modes_agree_with_finite_differences(kernel, aliases):
    with jax.enable_x64(True):
        x, step = ROWS.astype(np.float64), np.sin(np.arange(28.0)).reshape(7, 4)
        call = jax.jit(pl.pallas_call(kernel, x, input_output_aliases=aliases))
        slope = (call(x + 1e-6 * step) - call(x - 1e-6 * step)) / 2e-6
        np.testing.assert_allclose(jax.jvp(call, (x,), (step,))[1], slope, atol=1e-6)
        np.testing.assert_allclose(np.vdot(jax.vjp(call, x)[1](x)[0], step), np.vdot(x, slope), rtol=1e-6)
