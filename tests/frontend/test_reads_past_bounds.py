"""Reads out of bounds give zero under `disable_bounds_checks` or TILAX_OUT_OF_BOUNDS_READS=zero."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.checker.screening import outcome

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu
from tilax.launch.options import use_backend
from tilax.tracing.jaxprs import all_equations
from tilax.tracing.program import Fused

SETTING = "TILAX_OUT_OF_BOUNDS_READS"
UNCHECKED = pltpu.CompilerParams(disable_bounds_checks=True)
SMEM, WHOLE = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()
X = np.arange(1, 33, dtype=np.float32).reshape(8, 4)


@pytest.fixture
def interpreted():
    with use_backend("interpreter"):
        yield


def slow(*backends):
    return [pytest.param(name, marks=pytest.mark.slow) for name in backends]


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


@pytest.mark.parametrize("backend", ["cpu", "interpreter", *slow("triton-interpreter", "ptx", "cuda")], indirect=True)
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
    "staged block of a pipeline": lambda o, n: pltpu.emit_pipeline(
        lambda block: block.set(block[...] + 1), grid=1, out_specs=pl.BlockSpec((2, 4), lambda i: (i, 0))
    )(o.at[pl.ds(n, 1)]),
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


def _block_of(index_map, **options):
    """Copies blocks of two rows of X, for four steps. The index map also gets a table of three entries."""
    grid = pltpu.PrefetchScalarGridSpec(
        1, 4, [pl.BlockSpec((2, 4), index_map)], pl.BlockSpec((2, 4), lambda i, _: (i, 0))
    )
    call = pl.pallas_call(lambda _, x_ref, o_ref: o_ref.set(x_ref[...]), X, grid_spec=grid, **options)
    return call(np.int32([3, 4, -1]), X)


@pytest.mark.parametrize("backend", ["cpu", "triton-interpreter"], indirect=True)
def test_an_index_map_may_read_past_its_table_and_select_a_block_outside(backend):
    found = _block_of(lambda i, table: (table[i], 0), compiler_params=UNCHECKED)
    np.testing.assert_array_equal(found, rows(X, [6, 7, 8, 9, -2, -1, 0, 1]))


@pytest.mark.usefixtures("interpreted")
def test_only_the_error_for_an_input_block_offers_the_setting():
    with pytest.raises(pl.BoundsError, match=f"(?s)index_map of x_ref.*{SETTING}"):
        _block_of(lambda i, _: (i + 1, 0))

    def write(position):
        return lambda *refs: refs[position].set(jnp.ones((2, 4)))

    inside, outside = (pl.BlockSpec((2, 4), lambda i, n=n: (i + n, 0)) for n in (0, 1))
    options = {"grid": 4, "compiler_params": UNCHECKED, "input_output_aliases": {0: 0}}
    for position, specs in enumerate([(outside, inside), (inside, outside)]):
        with pytest.raises(pl.BoundsError, match="index_map") as caught:
            pl.pallas_call(write(position), X, in_specs=specs[:1], out_specs=specs[1], **options)(X)
        assert SETTING not in str(caught.value)


@pytest.mark.usefixtures("interpreted")
def test_static_indices_may_overrun_in_a_read_alone():
    def read(n, x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(6, 4)] + x_ref.at[pl.ds(9, 4)][...] + x_ref[8] + x_ref[-9]

    np.testing.assert_array_equal(at(read, 0), rows(X, span(6)))
    with pytest.raises(pl.BoundsError, match=SETTING):
        at(read, 0, params=None)
    for params in None, UNCHECKED:
        with pytest.raises(pl.BoundsError) as caught:
            at(lambda n, x_ref, o_ref: o_ref.set(x_ref[:4], pl.ds(1, 4)), 0, params=params)
        assert SETTING not in str(caught.value)
    with pytest.raises(ValueError, match="Out of bound"):  # Outside a kernel, JAX's own Refs are as they were.
        jax.new_ref(X)[pl.ds(6, 4)]


@pytest.mark.usefixtures("interpreted")
def test_a_pipeline_on_a_core_reads_blocks_and_slices_outside():
    @pl.kernel(out_type=X, mesh=pltpu.create_tensorcore_mesh("core", num_cores=1), compiler_params=UNCHECKED)
    def call(x_ref, o_ref):
        in_specs = [
            pl.BlockSpec((2, 4), lambda i: (i + 2, 0)),
            pl.BlockSpec((pl.BoundedSlice(2), 4), lambda i: (pl.ds(2 * i + 1, 2), 0)),
        ]
        out_specs = pl.BlockSpec((2, 4), lambda i: (i, 0))
        run = pltpu.emit_pipeline(
            lambda a, b, o: o.set(a[...] + 100 * b[...]), grid=4, in_specs=in_specs, out_specs=out_specs
        )
        run(x_ref, x_ref, o_ref)

    np.testing.assert_array_equal(call(X), rows(X, span(4, 8)) + 100 * rows(X, span(1, 8)))


@pytest.mark.parametrize("backend", ["interpreter", *slow("cpu", "triton-interpreter", "ptx", "cuda")], indirect=True)
def test_no_derivative_flows_through_a_lane_outside_even_in_a_batch(backend):
    def body(n, x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(n, 4)] * x_ref[pl.ds(5, 4)] + x_ref[n + jnp.arange(4) * 2]

    def model(x):
        padded = jnp.pad(x, ((0, 8), (0, 0)))
        return padded[6:10] * padded[5:9] + padded[6:14:2]

    def results(f):
        y, pull = jax.vjp(jax.vmap(f), batch)
        return y, *pull(y + 1), jax.jvp(jax.vmap(f), [batch], [batch + 1])[1]

    batch = np.stack([X, -2 * X])
    np.testing.assert_array_equal(*(np.concatenate(results(f), 1) for f in (lambda x: at(body, 6, x), model)))


@pytest.mark.usefixtures("interpreted")
def test_a_fused_producer_is_not_applied_to_the_zeros():
    f = fuser.fuse(lambda x: at(_slice, 6, x + 1) * 2)
    (program,) = [eqn.params["program"] for eqn in all_equations(jax.make_jaxpr(f)(X)) if "program" in eqn.params][:1]
    assert isinstance(program, Fused)
    np.testing.assert_array_equal(f(X), 2 * rows(X + 1, span(6)))


def _kept(n, x_ref, o_ref):
    late = x_ref[pl.ds(n, 4)]
    o_ref[...] = jnp.real(late)


def _discarded(n, x_ref, o_ref):
    inside = n + jnp.arange(4)[:, None] < 8
    o_ref[...] = jnp.where(inside, _copied(x_ref.at[pl.ds(n, 4)]), -1)
    pl.store(o_ref, ..., x_ref[n + jnp.arange(4)], mask=inside)


@pytest.mark.parametrize("screened", [False, True])
def test_the_checker_reports_a_read_only_if_it_reaches_an_output(screened):
    report, _ = outcome(lambda: at(_kept, 6), screened=screened)
    assert re.match(r"(?s)Memory out of bounds reaches o_ref\[2:4, 0:4\].*late = x_ref.*Cause.*edge of x_ref", report)
    found, was_interpreted = outcome(lambda: at(_discarded, 6), screened=screened)
    np.testing.assert_array_equal(found, np.concatenate([X[6:], np.full((2, 4), -1)]))
    assert was_interpreted != screened


def test_the_checker_follows_complex_reads_and_those_of_index_maps():
    with pytest.raises(pl.KernelError, match="Memory out of bounds reaches"), pl.checked():
        at(_kept, 6, X.astype(np.complex64))
    with pytest.raises(pl.KernelError, match=r"(?s)reaches o_ref\[6:8, 0:4\].*table\[i\] % 4"), pl.checked():
        _block_of(lambda i, table: (table[i] % 4, 0), compiler_params=UNCHECKED)


def test_interpret_params_warn_of_the_zeros():
    with pytest.warns(pl.TilaxWarning, match="Memory out of bounds"):
        np.testing.assert_array_equal(at(_slice, 6, interpret=pltpu.InterpretParams()), rows(X, span(6)))
