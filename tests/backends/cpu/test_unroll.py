"""Unrolled vector loops give the bits of plain ones."""

import jax.numpy as jnp
import numpy as np
import pytest
from backends.cpu.standalone import every_machine
from support.statements import optimized

import tilax as pl
from tilax.backends import cpu
from tilax.backends.cpu import c_nest
from tilax.backends.cpu.isa import ISAS

X = np.random.default_rng(0).standard_normal((3, 9, 160), np.float32)


def source_of(function, x):
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(function(x_ref[...])), function(x))
    return cpu.generate(optimized(call, x), ISAS["avx2"])


@pytest.mark.parametrize(
    ("function", "is_interleaved"),
    [
        (jnp.exp, True),
        (jnp.abs, False),
        (lambda x: jnp.stack([jnp.sin(x), jnp.cos(x)], -1), False),
        (lambda x: jnp.exp(jnp.tanh(jnp.exp(jnp.tanh(x)))), False),
        (lambda x: jnp.cumsum(jnp.exp(x), 2), False),
    ],
)
def test_two_vectors_take_turns_in_a_long_chain(function, is_interleaved):
    assert ("SCHEDULED" in source_of(function, X)) == is_interleaved


@pytest.mark.parametrize(("terms", "width", "is_held"), [(9, 64, True), (9, 72, False), (9, 60, False), (7, 64, False)])
def test_a_short_row_of_totals_stays_in_registers(terms, width, is_held):
    assert ("const i64 i2 = 0" in source_of(lambda x: x.sum(1), X[:, :terms, :width])) == is_held


@every_machine
def test_unrolling_changes_no_bit(machine, monkeypatch):
    def kernel(x_ref, end_ref, totals_ref, weights_ref, sums_ref):
        totals_ref[...] = (x_ref[:, :, :32] * x_ref[:, :, :1] + jnp.arange(32.0)).sum(1)
        inside = jnp.broadcast_to(jnp.arange(160) < end_ref[0], X.shape)
        weights = jnp.exp(pl.load(x_ref, ..., mask=inside, other=-1.0) + jnp.arange(160.0) / 99)
        weights_ref[...] = weights
        sums_ref[...] = weights.sum(2) + jnp.tanh(x_ref[...] * 0.3 + 0.7).sum(2)

    args = [X, np.array([123], np.int32)]
    kernel = optimized(pl.pallas_call(kernel, (X[:, 0, :32], X, X[:, :, 0])), *args)
    unrolled = machine.run(kernel, args)
    monkeypatch.setattr(c_nest, "vectors_at_once", lambda *_: 1)
    monkeypatch.setattr(c_nest, "running_total", lambda *_: None)
    for got, want in zip(unrolled, machine.run(kernel, args), strict=True):
        np.testing.assert_array_equal(got, want)
