"""Primitives that JAX defines by an expansion: its own, those behind its flags, and a user's."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from support.calls import in_kernel

import tilax as pl
from tilax import tpu
from tilax.frontend.host import refusal
from tilax.launch.primitive import trace_kernels

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]
X = np.float32([0.25, 0.75, 1.5, 3, 7, 9])
Primitive = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive


class Unary(Primitive):
    def __init__(self, x):
        self.in_avals, self.out_aval, self.params = (jax.typeof(x),), jax.typeof(x), {}
        super().__init__()


class Round(Unary):
    """Its forward rule is not that of its expansion."""

    def expand(self, x):
        return jnp.round(x) if jnp.issubdtype(x.dtype, jnp.floating) else x ^ 1

    def jvp(self, primals, tangents):
        return self(*primals), 3 * tangents[0]


class Reverse(Unary):
    """It has a backward rule only."""

    def expand(self, x):
        return Round(x)(x)

    def vjp_fwd(self, nonzero, x):
        return self(x), x

    def vjp_bwd_retval(self, x, cotangent):
        return (-x * cotangent,)


def compiles(f, *args):
    return all(refusal(kernel) is None for kernel in trace_kernels(f, *args))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.searchsorted(x, x[::-1] - 1),
        lambda x: jnp.interp(x + 0.5, x, x * x),
        jnp.frexp,
        lambda x: jnp.ldexp(x, 3),
        lambda x: jnp.nonzero(x > 1, size=5),
        lambda x: jnp.einsum("i,j->ji", x, x + 1),
        lambda x: lax.cond(x[0] > 0, jax.jit(lambda v: Round(v)(v)), jnp.sin, x),
        lambda x: lax.fori_loop(0, 2, lambda _, v: Reverse(v)(v) * 1.25, x),
        lambda x: jax.vmap(lambda v: jnp.searchsorted(x, v))(x + 1),
    ],
    ids=["searchsorted", "interp", "frexp", "ldexp", "nonzero", "einsum", "branch", "loop", "vmap"],
)
def test_functions_compile(function):
    assert compiles(lambda x: in_kernel(function, x), X)
    for got, want in zip(*map(jax.tree.leaves, (in_kernel(function, X), jax.jit(function)(X))), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_in_index_maps_and_pipelines():
    swapped = pl.BlockSpec((1,), lambda i: (Round(i)(i),))

    def step(x_ref, out_ref):
        out_ref[...] = Round(x_ref[...])(x_ref[...])

    specs = {"grid": (6,), "in_specs": [swapped], "out_specs": pl.BlockSpec((1,), lambda i: (i,))}
    for call in pl.pallas_call(step, X, **specs), pl.pallas_call(tpu.emit_pipeline(step, **specs), X):
        assert compiles(call, X)
        np.testing.assert_array_equal(call(X), np.round(X)[np.arange(6) ^ 1])


def test_gradients_of_ldexp_and_frexp():
    def function(x):
        return jnp.ldexp(x, 3) * jnp.frexp(x)[0]

    got = jax.grad(lambda x: in_kernel(function, x).sum())(X)
    np.testing.assert_allclose(got, jax.grad(lambda x: function(x).sum())(X), rtol=1e-6)


def test_own_forward_rule_holds():
    _, tangent = jax.jvp(lambda x: in_kernel(lambda v: v * Round(v)(v), x), (X,), (np.ones_like(X),))
    np.testing.assert_allclose(tangent, np.round(X) + 3 * X)


def test_own_backward_rule_holds():
    np.testing.assert_allclose(jax.grad(lambda x: in_kernel(lambda v: Reverse(v)(v), x).sum())(X), -X)


def test_expansion_to_another_type_is_refused():
    class Wrong(Unary):
        def expand(self, x):
            return x[:1]

    with pytest.raises(pl.TilaxError, match=r"(?s)other types than it declares.*test_hijax\.py"):
        in_kernel(lambda v: Wrong(v)(v), X)


def test_undeclared_write_is_refused():
    class Clear(Primitive):
        def __init__(self, ref):
            self.in_avals, self.out_aval, self.params = (jax.typeof(ref),), (), {}
            super().__init__()

        def expand(self, ref):
            ref[...] = jnp.zeros(6)
            return ()

    def kernel(out_ref):
        Clear(out_ref)(out_ref)

    with pytest.raises(pl.UnsupportedError, match="without saying so"):
        pl.pallas_call(kernel, X)()


@contextmanager
def hijax_flags():
    names = {"jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3", "jax_scan3"} & config.config_states.keys()
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(config.config_states[name](True))
        yield


def test_custom_rules_checkpoints_and_loops_under_the_flags():
    def call(x):
        halve = jax.custom_vjp(lambda v: v)
        halve.defvjp(lambda v: (v, None), lambda _, cotangent: (cotangent / 2,))

        def kernel(x_ref, out_ref):
            @jax.checkpoint
            def start():
                out_ref[...] = checkpoint_name(jax.nn.relu(halve(x_ref[...]) - 1), "hidden")

            start()
            _, sums = lax.scan(lambda total, v: (total + v, total + v), 0.0, out_ref[...], reverse=True)
            out_ref[...] = sums

        return pl.pallas_call(kernel, X)(x)

    with hijax_flags():
        assert compiles(call, X)
        value, gradient = call(X), jax.grad(lambda x: call(x).sum())(X)
    np.testing.assert_allclose(value, np.maximum(X - 1, 0)[::-1].cumsum()[::-1])
    np.testing.assert_allclose(gradient, (X > 1) * np.arange(1, 7) / 2)


@dataclass(frozen=True)
class Split:
    whole: jax.Array
    fraction: jax.Array


@dataclass(frozen=True)
class SplitType(hijax.HiType):
    part: jax.core.ShapedArray

    def lo_ty(self):
        return [self.part] * 2

    def lower_val(self, value):
        return [value.whole, value.fraction]

    def raise_val(self, *parts):
        return Split(*parts)


hijax.register_hitype(Split, lambda value: SplitType(jax.typeof(value.whole)))


class Pack(Primitive):
    def __init__(self, x):
        self.in_avals, self.out_aval, self.params = (jax.typeof(x),), SplitType(jax.typeof(x)), {}
        super().__init__()

    def expand(self, x):
        return Split(jnp.floor(x), x % 1)


class Product(Primitive):
    def __init__(self, value):
        self.in_avals, self.out_aval, self.params = (jax.typeof(value),), jax.typeof(value).part, {}
        super().__init__()

    def expand(self, value):
        return value.whole * value.fraction


def test_value_of_a_hijax_type_compiles_and_has_no_derivative():
    def product(x):
        value = Pack(x)(x)
        return Product(value)(value)

    np.testing.assert_array_equal(in_kernel(product, X), np.floor(X) * (X % 1))
    with pytest.raises(pl.UnsupportedError, match="hijax type has no derivative"):
        jax.jvp(lambda x: in_kernel(product, x), (X,), (X,))
