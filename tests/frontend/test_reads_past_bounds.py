"""Reads out of bounds give zero under `disable_bounds_checks` or TILAX_OUT_OF_BOUNDS_READS=zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu

SETTING = "TILAX_OUT_OF_BOUNDS_READS"
UNCHECKED = pltpu.CompilerParams(disable_bounds_checks=True)
SMEM, WHOLE = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()
X = np.arange(1, 33, dtype=np.float32).reshape(8, 4)


def rows(x, positions):
    """`x[positions]`, with zeros for the positions that it lacks."""
    positions = np.asarray(positions)
    inside = (positions >= 0) & (positions < len(x))
    return np.where(inside[:, None], x[np.where(inside, positions, 0)], 0)


def span(start, count=4, stride=1):
    return start + stride * np.arange(count)


def from_end(positions):
    return np.where(np.asarray(positions) < 0, np.add(positions, len(X)), positions)


def at(body, *arguments, shape=(4, 4), params=UNCHECKED, **options):
    """Run `body(n, x_ref, o_ref)` on X, where the compiler does not know `n`."""

    def kernel(n_ref, x_ref, o_ref):
        body(n_ref[0], x_ref, o_ref)

    out = jax.ShapeDtypeStruct(shape, np.float32)
    call = pl.pallas_call(kernel, out, in_specs=[SMEM, WHOLE], compiler_params=params, **options)
    return call(np.int32(arguments[:1]), *(arguments[1:] or [X]))


def _copied(source, add=False):
    def copy(buffer, semaphore):
        buffer[...] = jnp.full(buffer.shape, 0.0 if add else 9.0)
        pltpu.make_async_copy(source, buffer, semaphore).start(add=add)
        pltpu.make_async_copy(source, buffer, semaphore).wait()
        return buffer[...]

    return pl.run_scoped(copy, pltpu.VMEM((4, 4), np.float32), pltpu.SemaphoreType.DMA)


def _copied_rows(x_ref, start, count):
    def copy(buffer):
        buffer[...] = jnp.full(buffer.shape, 9.0)
        pltpu.sync_copy(x_ref.at[pl.ds(start, count)], buffer.at[pl.ds(0, count)])
        return buffer[...]

    return pl.run_scoped(copy, pltpu.VMEM((4, 4), np.float32))


EVEN = np.arange(4)[:, None] % 2 == 0
# Each reads four rows around `n`: in a kernel, and in NumPy.
READS = {
    "scalar": (lambda x, n: jnp.stack([x[n]] * 4), lambda n: rows(X, from_end([n] * 4))),
    "slice": (lambda x, n: x[pl.ds(n, 4)], lambda n: rows(X, span(n))),
    "stride": (lambda x, n: x[pl.ds(n, 4, 2)], lambda n: rows(X, span(n, 4, 2))),
    "last axis": (lambda x, n: x[:4, pl.ds(n, 4)], lambda n: rows(X[:4].T, span(n)).T),
    "index array": (lambda x, n: x[n + jnp.arange(4)], lambda n: rows(X, from_end(span(n)))),
    "past a view": (lambda x, n: x.at[1:7][pl.ds(n, 4)], lambda n: rows(X[1:7], span(n))),
    "view past the Ref": (lambda x, n: x.at[pl.ds(n, 6)][1:5], lambda n: rows(X, span(n + 1))),
    "both": (lambda x, n: x.at[pl.ds(n, 4)][pl.ds(n - 5, 4)], lambda n: rows(rows(X, span(n)), span(n - 5))),
    "reshaped": (
        lambda x, n: x.reshape(16, 2)[pl.ds(n * 2 + 1, 8)].reshape(4, 4),
        lambda n: rows(X.reshape(16, 2), span(n * 2 + 1, 8)).reshape(4, 4),
    ),
    "reshaped slice": (lambda x, n: x.at[pl.ds(n, 4)].reshape(2, 8)[...].reshape(4, 4), lambda n: rows(X, span(n))),
    "narrowed": (
        lambda x, n: x.bitcast(jnp.uint16)[pl.ds(2 * n + 1, 4, 2)].astype(np.float32),
        lambda n: rows(X.view(np.uint32) >> 16, span(n)),
    ),
    "masked": (
        lambda x, n: pl.load(x, pl.ds(n, 4), mask=jnp.arange(4)[:, None] % 2 == 0, other=-1.0),
        lambda n: np.where(EVEN, rows(X, span(n)), -1),
    ),
    "copy": (lambda x, n: _copied(x.at[pl.ds(n, 4)]), lambda n: rows(X, span(n))),
    "adding copy": (lambda x, n: _copied(x.at[pl.ds(n, 4)], add=True), lambda n: rows(X, span(n))),
    "copy of a traced size": (
        lambda x, n: _copied_rows(x, n, n % 2 + 3),
        lambda n: np.where(np.arange(4)[:, None] < n % 2 + 3, rows(X, span(n)), 9),
    ),
}
POSITIONS = np.int32([-(2**29), -10, -2, 0, 2, 6, 7, 8, 2**29])


def test_every_way_to_read_gives_zero_in_just_the_lanes_outside(backend):
    def kernel(n_ref, x_ref, o_ref):
        for k, (read, _) in enumerate(READS.values()):
            o_ref[k] = read(x_ref, n_ref[pl.program_id(0)])

    out = jax.ShapeDtypeStruct((len(POSITIONS), len(READS), 4, 4), np.float32)
    specs = {"in_specs": [SMEM, WHOLE], "out_specs": pl.BlockSpec((None, *out.shape[1:]), lambda i: (i, 0, 0, 0))}
    found = pl.pallas_call(kernel, out, grid=len(POSITIONS), compiler_params=UNCHECKED, **specs)(POSITIONS, X)
    for n, results in zip(POSITIONS.tolist(), np.asarray(found), strict=True):
        for (name, (_, model)), result in zip(READS.items(), results, strict=True):
            np.testing.assert_array_equal(result, model(n), err_msg=f"{name} at {n}")


def _slice(n, x_ref, o_ref):
    o_ref[...] = x_ref[pl.ds(n, 4)]


def test_the_setting_is_read_at_each_call(monkeypatch):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(x_ref[1, 1].astype(np.int32), 4)]

    call = pl.pallas_call(kernel, X[:4])
    monkeypatch.setenv(SETTING, "zero")
    np.testing.assert_array_equal(call(X), rows(X, span(6)))
    monkeypatch.setenv(SETTING, "raise")
    with pytest.raises(Exception, match=f"(?s)out of bounds.*Fix: .*{SETTING}=zero.*disable_bounds_checks"):
        jax.block_until_ready(call(X))
    monkeypatch.setenv(SETTING, "zeros")
    with pytest.raises(pl.TilaxError, match=f'(?s){SETTING} is \'zeros\'.*"raise" or "zero"'):
        call(X)


WRITES = {
    "store": lambda o, n: o.__setitem__(n, jnp.ones(4)),
    "swap": lambda o, n: o.__setitem__(0, pl.swap(o, n, jnp.ones(4))),
    "addupdate": lambda o, n: jax.ref.addupdate(o, n, jnp.ones(4)),
    "atomic": lambda o, n: pl.atomic_add(o, n, jnp.ones(4)),
    "narrowed": lambda o, n: o.at[pl.ds(n, 1)].bitcast(jnp.uint16).__setitem__(0, jnp.ones(4, jnp.uint16)),
    "copy": lambda o, n: pltpu.sync_copy(o.at[0], o.at[n]),
}


@pytest.mark.parametrize("params", [None, UNCHECKED], ids=["checked", "unchecked"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_an_error_that_does_not_offer_the_setting(name, params):
    def body(n, x_ref, o_ref):
        o_ref[...] = x_ref[:4]
        WRITES[name](o_ref, n)

    with pytest.raises(pl.BoundsError, match="o_ref is out of bounds") as caught, pl.checked():
        at(body, 4, params=params)
    assert SETTING not in str(caught.value)
