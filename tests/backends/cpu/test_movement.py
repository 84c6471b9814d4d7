"""Rolls, halos, padding and rotating carries are not copied, and gathered rows are prefetched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.cpu.standalone import every_machine
from jax import lax
from support.statements import checked, find, optimized

import tilax as pl
from tilax.backends import cpu
from tilax.backends.cpu.isa import ISAS
from tilax.backends.cpu.statements import LoopNest, Prefetch, Swap

X = np.random.default_rng(0).integers(1, 99, (20, 140)).astype(np.float32)
MOVES = {
    "roll of lanes": (lambda x: jnp.roll(x, 3, 1) - jnp.roll(x, -1, 1), True),
    "roll of rows": (lambda x: jnp.roll(x, 1, 0) + x, True),
    "halo": (lambda x: (lambda y: y[:-2] + y[2:])(jnp.concatenate([-x[:1], x, x[7:8]])), True),
    "padding": (lambda x: (lambda y: y[:, :-2] - y[:, 2:])(jnp.pad(x, ((0, 0), (1, 1)), constant_values=5)), True),
    "halves": (lambda x: jnp.roll(x, 70, 1) + x, False),
    "costly padding": (lambda x: jnp.pad(jnp.floor(x / 7), ((1, 0), (0, 0)))[:-1] + x, False),
}


def applying(function, out=X):
    return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(function(x_ref[...])), out)


@pytest.mark.parametrize("name", MOVES)
def test_a_shifted_tile_is_read_where_it_lies(name):
    function, is_one_pass = MOVES[name]
    assert (len(find(optimized(applying(function), X), LoopNest)) == 1) == is_one_pass


@every_machine
def test_shifted_and_ragged_rows_are_right_at_their_edges(machine):
    def kernel(x_ref, ends_ref, out_ref, ragged_ref, rows_ref):
        is_on = jnp.broadcast_to(x_ref[:, :1] > 50, X.shape)
        rows_ref[...] = jnp.where(is_on, 1, 2) * pl.load(x_ref, ..., mask=is_on, other=3.0)
        for n, (function, _) in enumerate(MOVES.values()):
            out_ref[n] = function(x_ref[...])

        @pl.loop(0, len(ends))
        def _(n):
            at = jnp.arange(140) - ends_ref[n, 0]
            row = pl.load(x_ref.at[0, at], ..., mask=(at >= 0) & (at < ends_ref[n, 1]), other=-2.0)
            ragged_ref[n] = row - row.sum()

    ends = np.array([[0, 140], [0, 0], [0, 9], [64, 32], [67, 3], [139, 5], [200, 5], [-30, 100]], np.int32)
    call = pl.pallas_call(kernel, (np.zeros((len(MOVES), *X.shape), np.float32), X[: len(ends)], X))
    machine.agrees(optimized(call, X, ends), [X, ends])


def test_the_end_of_a_ragged_row_is_not_read_under_masks():
    def kernel(x_ref, end_ref, out_ref):
        out_ref[0] = pl.load(x_ref.at[0], ..., mask=jnp.arange(140) < end_ref[0], other=1.0).max()

    source = cpu.generate(optimized(pl.pallas_call(kernel, X[0, :1]), X, np.array([9], np.int32)), ISAS["avx2"])
    assert source.count("for (i64 last =") == 2


@pytest.mark.parametrize(
    ("step", "swaps"),
    [
        (lambda a, b: (b, a + jnp.roll(b, 1, 0)), 1),
        (lambda a, b: (b, jnp.roll(a, 1, 0) - b), 2),
        (lambda a, b: (jnp.roll(a, 1, 1), b + 1), 1),
        (lambda a, b: (jnp.roll(b - a, 1, 0),) * 2, 1),
        (lambda a, b: (a + 1, b * 2), 0),
    ],
)
def test_carried_tiles_trade_places_without_a_copy(step, swaps):
    def stepped(x):
        def outer(n, state):
            a, b = lax.fori_loop(0, n + 1, lambda _, pair: step(*pair), state)
            return a, b + jnp.flip(state[0] * 2, 1).sum(0)

        a, b = lax.fori_loop(0, 3, outer, (x, x[::-1]))
        return a - 2 * b

    assert len(find(checked(applying(stepped), X), Swap)) >= swaps
    inner = applying(lambda x: jnp.subtract(*lax.fori_loop(0, 5, lambda _, pair: step(*pair), (x, -x))))
    assert bool(find(optimized(inner, X), Swap)) == bool(swaps)


def _all_at_once(ids_ref, table_ref, out_ref):
    out_ref[...] = table_ref[ids_ref[...]].sum(0)


def _one_by_one(ids_ref, table_ref, out_ref):
    out_ref[...] = lax.fori_loop(0, len(ids_ref), lambda n, total: total + table_ref[ids_ref[n]], jnp.zeros(128))


@pytest.mark.parametrize("kernel", [_all_at_once, _one_by_one])
@pytest.mark.parametrize(("rows", "is_prefetched"), [(8192, True), (8191, False)])
def test_rows_of_a_large_table_are_prefetched_by_their_later_indices(kernel, rows, is_prefetched):
    ids, table = np.arange(20, dtype=np.int32) * 401, np.resize(X, (rows, 128))
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((128,), np.float32))
    assert bool(find(optimized(call, ids, table), Prefetch)) == is_prefetched
    np.testing.assert_array_equal(call(ids, table), table[ids].sum(0))


@pytest.mark.parametrize(("width", "is_prefetched"), [(1024, True), (64, False)])
def test_a_walk_down_some_columns_is_prefetched(width, is_prefetched):
    def kernel(x_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, len(x_ref), lambda n, h: h * 0.5 + x_ref[n, :64], jnp.zeros(64))

    x = np.zeros((2**20 // width, width), np.float32)
    assert bool(find(optimized(pl.pallas_call(kernel, x[0, :64]), x), Prefetch)) == is_prefetched


@pytest.mark.parametrize(("cut", "is_one_pass"), [(48, True), (16, False), (50, False)])
def test_two_long_halves_each_have_a_loop(cut, is_one_pass):
    call = applying(lambda x: x + jnp.concatenate([-x[:, cut:], x[:, :cut]], 1), X[:, :128])
    assert (len(find(checked(call, X[:, :128]), LoopNest)) == 1) == is_one_pass


def test_a_chain_of_rolls_has_code_in_proportion():
    def rolled(x):
        for shift in range(1, 13):
            x = jnp.roll(x, shift % 3 + 1, shift % 2)
        return x

    assert sum(len(nest.ops) for nest in find(checked(applying(rolled), X), LoopNest)) < 400


@pytest.mark.parametrize("channels", [2, 3])
def test_a_select_keeps_its_meaning_when_fields_are_unrolled(channels):
    def kernel(x_ref, end_ref, out_ref):
        row, field = (lax.broadcasted_iota(np.int32, x_ref.shape, axis) for axis in (0, 1))
        x = pl.load(x_ref, ..., mask=row < end_ref[0], other=-1.0)
        out_ref[...] = jnp.where(field < end_ref[0], x, 7) + jnp.where(row < end_ref[0], 100, 0)

    x = X.ravel()[: 96 * channels].reshape(96, channels)
    for end in (1, 40):
        checked(pl.pallas_call(kernel, x), x, np.array([end], np.int32))
