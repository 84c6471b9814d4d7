"""Dots that many programs add to one gradient move to a nest of their own."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autodiff.test_backward_kernels import backward_kernels
from autodiff.test_derivatives import assert_close, loss
from jax import lax

import tilax as pl
from tilax.autodiff import residuals
from tilax.autodiff.backward import defer_sums, kernels
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, dtypes, ops, traverse, verify
from tilax.tiling.handover import slot


def count(kernel, kind):
    return sum(isinstance(op, kind) for op in traverse.walk(kernel.body))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_cross_entropy_takes_two_dots_and_no_atomic_whatever_the_processors(backend):
    for processors in 1, 64:
        (kernel,) = backward_kernels("cross-entropy", "cpu", processors)
        assert (count(kernel, ops.Dot), count(kernel, ops.Atomic)) == (2, 0)
        assert sum(x.size for x in traverse.scratch(kernel.body)) < 2**19


def shared_sum(twist):
    """Three programs each add a product to both halves of a gradient, and what enters it is carried."""
    x, total, other = (Buffer(name, (3, 4, 4), dtypes.FLOAT32, "operand") for name in ("x", "total", "other"))
    b = Builder()

    def program(i):
        def step(j, carried):
            here, there = (slot([Affine.of(n)], (4, 4)) for n in (i, j))
            factor = b.load(other if twist == "a written factor" else x, here)
            b.store(other, here, b.apply("add", b.load(other, here), 1.0))
            if twist == "a tie":
                factor = b.convert(b.apply("eq", b.apply("add", factor, carried), carried), dtypes.FLOAT32)
            product = b.apply("mul", factor, carried) if twist == "no dot" else b.dot(factor, carried, dtypes.FLOAT32)
            add = ops.Atomic(None, "add", total, here if twist == "no sharing" else there, product)
            b.branch(b.holds(Affine.of(j) - 2), lambda: b.emit(add)) if twist == "a branch" else b.emit(add)
            if twist == "a read":
                b.store(other, here, b.load(total, there))
            return [b.apply("add", carried, factor)]

        b.loop(1, i if twist == "a varying bound" else 3, step, [b.load(x, slot([Affine()], (4, 4)))])

    b.loop(0, 3, program, order=Order.PARALLEL)
    return Kernel("sum", (x, total, other), (total, other), Block(ops=tuple(b.ops))), total


@pytest.mark.parametrize(("twist", "passed"), [(None, 1), ("a written factor", 2), ("a tie", 2)])
def test_what_cannot_be_repeated_is_passed(monkeypatch, twist, passed):
    monkeypatch.setattr(defer_sums, "_BUDGET", 2)
    kernel, total = shared_sum(twist)
    deferred = defer_sums.defer_sums(kernel, [total])
    verify(deferred)
    assert count(deferred, ops.Allocate) == passed
    inputs = list(np.random.default_rng(0).integers(-2, 3, (3, 3, 4, 4)).astype(np.float32))
    np.testing.assert_array_equal(*(interpret(x, [y.copy() for y in inputs]) for x in (kernel, deferred)))


@pytest.mark.parametrize("twist", ["no dot", "no sharing", "a branch", "a read", "a varying bound", "a written factor"])
def test_other_sums_stay(twist):
    """Passing both factors takes more than the budget."""
    kernel, total = shared_sum(twist)
    assert defer_sums.defer_sums(kernel, [total]) is kernel


def random_layer(rng):
    """A kernel that runs a recurrence over blocks of `w`, for each block of `x`, and the same in plain JAX."""
    rows, blocks, depth = rng.choice([3, 4, 8]), rng.choice([2, 3]), rng.choice([4, 8])
    tokens, is_transposed = rows * rng.choice([2, 3]) - rng.randrange(2), rng.randrange(2)
    mix = rng.choice(
        [
            lambda y, z: jnp.tanh(y + z),
            lambda y, z: y * jnp.exp(z - z.max(1, keepdims=True)),
            lambda y, z: y + jnp.where(z > 0, z * z, 0),
            lambda y, z: jnp.sin(z) + jnp.cumsum(y, 1) / 4,
        ]
    )
    is_recurrent, last = rng.randrange(2), rng.choice([jnp.sin, lambda y: y])

    def function(x, w):
        def step(j, y):
            return mix(y, (y if is_recurrent else x) @ (w[j].T if is_transposed else w[j]))

        return last(lax.fori_loop(0, blocks, step, x))

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = function(x_ref[...], w_ref)

    spec, draw = pl.BlockSpec((rows, depth), lambda i: (i, 0)), np.random.default_rng(rng.randrange(99))
    x, w = (draw.uniform(-0.5, 0.5, shape).astype(np.float32) for shape in [(tokens, depth), (blocks, depth, depth)])
    call = pl.pallas_call(kernel, x, grid=pl.cdiv(tokens, rows), in_specs=[spec, pl.no_block_spec], out_specs=spec)
    return call, function, (x, w)


@pytest.mark.parametrize("backend", ["cpu", "ptx", "cuda"], indirect=True)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
def test_random_layers(backend, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(residuals, "_LEAST_DEPTH", rng.choice([1, 1, 99]))
    monkeypatch.setattr(residuals, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(defer_sums, "_BUDGET", 8)
    monkeypatch.setattr(kernels, "_MOST_ADDED_WORK", 0)
    ours, plain, args = random_layer(rng)
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(jax.grad(loss(f), (0, 1)))(*args) for f in (ours, plain)))
