"""A loop that reads little of the memory that it changes logs its loads, and copies no buffer for each step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_derivatives import assert_close, loss, quickly
from jax import lax

import tilax as pl
from tilax.autodiff.backward import backward_kernels, reversal
from tilax.ir import traverse
from tilax.launch.primitive import trace_kernels

X = np.random.default_rng(0).uniform(0.5, 1.5, (3, 16)).astype(np.float32)


def sweeps(read):
    """Each step overwrites what it has read, and the second sweep what the first has left."""

    def row(x_ref, out_ref, s, cond):
        def first(i, state):
            out_ref[s, i] = state = jnp.sin(state * x_ref[s, i] + 1)
            return state

        def second(k, state):
            out_ref[s, 15 - k] = state = jnp.sin(read(out_ref, s, 15 - k, cond) * state)
            return state + out_ref[s, k] ** 2

        lax.fori_loop(0, 16, second, lax.fori_loop(0, 16, first, np.float32(1)))

    def select(condition, then, otherwise):
        """JAX cannot differentiate a `cond` on Refs."""
        return jnp.where(condition, then(), otherwise())

    def plain(x):
        x_ref, out_ref = jax.new_ref(x), jax.new_ref(jnp.zeros_like(x))
        lax.fori_loop(0, 3, lambda s, _: row(x_ref, out_ref, s, select), None)
        return out_ref[...]

    return pl.pallas_call(lambda *refs: row(*refs, pl.program_id(0), lax.cond), X, grid=3), plain


READS = {
    "direct": lambda ref, s, i, _: ref[s, i],
    "in a branch": lambda ref, s, i, cond: cond(ref[s, 0] > 0.9, lambda: ref[s, i] ** 2, lambda: np.float32(2)),
    "in a loop": lambda ref, s, i, _: lax.fori_loop(0, 2, lambda j, y: y * ref[s, (i + j) % 16], np.float32(1)),
}


@quickly
@pytest.mark.parametrize(("name", "room"), [*((name, 1 << 20) for name in READS), ("direct", 64)])
def test_the_gradient_is_right(backend, monkeypatch, name, room):
    monkeypatch.setattr(reversal, "_TAPE_BYTES", room)
    monkeypatch.setattr(reversal, "_LEAST_SLOTS", 4)
    assert_close(*(jax.jit(jax.grad(loss(f)))(X) for f in sweeps(READS[name])))


@pytest.mark.parametrize(("name", "is_logged"), [("direct", True), ("in a branch", False), ("in a loop", False)])
def test_only_loads_that_run_once_a_step_are_logged(name, is_logged):
    call, _ = sweeps(READS[name])
    _, tangent = trace_kernels(lambda x: jax.jvp(call, (x,), (x,)), X)
    (backward,) = backward_kernels(tangent, [1], [1], 2)
    assert (max(x.size for x in traverse.scratch(backward.kernel.body)) <= X.size) == is_logged
