"""A search warns if the integers that it made up decide the work."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.tuning import search
from tilax.tuning.deciders import find_deciders

N, X = np.int32([1, 0, 3, 2]), np.ones((4, 4), np.float32)


def inside(value):
    return lambda n, x: pl.pallas_call(lambda n_ref, x_ref, o_ref: o_ref.set(value(n_ref, x_ref)), X[0])(n, x)


def copy(*refs):
    refs[-1][...] = refs[-2][...]


def prefetched(n, x):
    rows = pl.BlockSpec((None, 4), lambda i, n_ref: (n_ref[i], 0)), pl.BlockSpec((None, 4), lambda i, n_ref: (i, 0))
    return pl.pallas_call(copy, x, grid_spec=pltpu.PrefetchScalarGridSpec(1, 4, rows[:1], rows[1]))(n, x)


def copied(n, x):
    def kernel(n_ref, x_ref, o_ref):
        pltpu.sync_copy(x_ref.at[pl.ds(0, n_ref[0])], o_ref.at[pl.ds(0, n_ref[0])])

    return pl.pallas_call(kernel, x)(n, x)


def through_a_ref(n, x):
    ref = jax.new_ref(jnp.zeros(4, np.int32))
    ref[...] = n
    return looped(ref[...], x)


def late_in_a_scan(n, x):
    return lax.scan(lambda carry, _: ((n, carry[0]), looped(carry[1], x)), (N, N), length=3)[1]


looped = inside(lambda n, x: lax.fori_loop(0, n[0], lambda i, total: total + x[0], jnp.zeros(4)))
DECIDED = {
    "trip count": (looped, "how often a loop runs"),
    "while": (inside(lambda n, x: lax.while_loop(lambda y: y[0] < n[0], lambda y: y + 1, x[0])), "how often"),
    "branch": (inside(lambda n, x: lax.cond(n[0] > 0, jnp.exp, jnp.sin, x[0])), "which branch runs"),
    "grid": (lambda n, x: pl.pallas_call(copy, x, grid=n[0])(x), "the size of a grid"),
    "prefetched": (prefetched, "which part of"),
    "slice": (inside(lambda n, x: x[n[0]]), "which part of x_ref"),
    "large gather": (lambda n, x: inside(lambda n, x: x[n[...]])(n, jnp.zeros(2**15)), "which part of x_ref"),
    "length": (inside(lambda n, x: plgpu.load(x.at[0], mask=jnp.arange(4) < n[0], other=0)), "how much of x_ref"),
    "copy": (copied, "how often"),
    "computed": (lambda n, x: jax.jit(looped)(jnp.cumsum(n), x), "how often"),
    "from a kernel": (lambda n, x: looped(pl.pallas_call(copy, n)(n), x), "how often"),
    "vmap": (lambda n, x: jax.vmap(looped, (0, None))(n[None], x), "how often"),
    "ref": (through_a_ref, "how often"),
    "scan": (late_in_a_scan, "how often"),
    "outer loop": (lambda n, x: lax.fori_loop(0, n[0], lambda _, x: pl.pallas_call(copy, x)(x), x), "how often"),
    "outer branch": (lambda n, x: lax.cond(n[0] > 0, pl.pallas_call(copy, x), jnp.sin, x), "which branch"),
}
DATA = {
    "matmul": inside(lambda n, x: (n[...].astype(jnp.int8) @ x[...].astype(jnp.int8)).astype(jnp.float32)),
    "where": inside(lambda n, x: jnp.where(jnp.arange(4) < n[0], x[0], 0)),
    "small table": inside(lambda n, x: x[0, n[...]]),
    "mask of elements": inside(lambda n, x: plgpu.load(x.at[0], mask=n[...] > 0, other=0)),
    "sort": inside(lambda n, x: x[0] * jnp.sort(n[...]) * lax.top_k(n[...], 2)[0][1] * (n[...] // n[0]) ** n[1]),
    "beside a length": lambda n, x: jax.jit(lambda n, m: looped(m, x * n))(n, N),
}


@pytest.mark.parametrize("name", DECIDED)
def test_an_integer_that_decides_the_work_is_found(name):
    function, what = DECIDED[name]
    (decision,) = find_deciders(jax.make_jaxpr(function)(N, X), ["n", None]).values()
    assert decision.what.startswith(what) and decision.loc.file == __file__


@pytest.mark.parametrize("name", DATA)
def test_mere_data_decides_nothing(name):
    assert find_deciders(jax.make_jaxpr(DATA[name])(N, X), ["n", None]) == {}


def test_only_a_search_on_made_up_integers_warns(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_DUEL_SECONDS", 0)
    monkeypatch.setattr(search, "_FINAL_SHARE", 0)

    def tuned(file, **options):
        @pl.autotune({"scale": [1]}, file=tmp_path / file, compiler=False, progress=False, **options)
        def total(batch, x, scale=1):
            return looped(batch["lengths"], x * batch["data"]) * scale

        return total

    batch = {"data": N, "lengths": N}
    words = r"(?s)values of batch\['lengths'\], so.*decides how often a loop runs at test_deciders.py:\d+.*`inputs=`"
    with pytest.warns(pl.TilaxWarning, match=words):
        jax.eval_shape(tuned("first"), batch, X)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(tuned("first"), batch, X)
        jax.eval_shape(tuned("given", inputs=lambda *_: (batch, X)), batch, X)
        np.testing.assert_array_equal(tuned("concrete")(batch, X), N)
