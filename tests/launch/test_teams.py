"""Remote copies and signals between the CPU devices of one process."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import dispatch
from support.collectives import DMA, REGULAR, all_gather, all_reduce, over_devices, reduce_scatter, shift

import tilax as pl
from tilax import tpu as pltpu

on_cpu = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
with_reports = pytest.mark.parametrize("backend", ["cpu", "interpreter"], indirect=True)
on_cpu_devices = pytest.mark.parametrize("backend", ["cpu", "interpreter", "triton-interpreter"], indirect=True)

PAIRS = {
    "all_gather": (all_gather, lambda x: lax.all_gather(x, "x")),
    "all_reduce": (all_reduce, lambda x: lax.psum(x, "x")),
    "reduce_scatter": (reduce_scatter, lambda x: lax.psum_scatter(x, "x")),
}


def python(script, **settings):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "TILAX_BACKEND": ""} | settings
    command, tests = [sys.executable, "-c", script], Path(__file__).parents[1]
    return subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True, timeout=300)


def shards(count, seed=0):
    return np.random.default_rng(seed).integers(-99, 99, (count * count, 5, 33)).astype(np.float32)


@on_cpu
@pytest.mark.parametrize("runs", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("name", PAIRS)
def test_collectives_agree_with_lax(backend, name, count, runs):
    ours, theirs = (over_devices(count, function) for function in PAIRS[name])
    for run in range(runs):
        np.testing.assert_array_equal(ours(shards(count, run)), theirs(shards(count, run)))


@pytest.mark.parametrize("backend", ["interpreter", "triton-interpreter"], indirect=True)
@pytest.mark.parametrize("name", PAIRS)
def test_interpreters_play_every_device(backend, name):
    np.testing.assert_array_equal(*(over_devices(3, function)(shards(3)) for function in PAIRS[name]))


def swaps_in_scopes(signals):
    """Each step but the first trades shards through a buffer and semaphores that live in a branch of a loop."""

    def kernel(x_ref, out_ref):
        other = 1 - lax.axis_index("x")

        def trade(inbox, ready, sent, received):
            pl.semaphore_signal(ready, signals, device_id=other)
            pl.semaphore_wait(ready)
            pltpu.async_remote_copy(out_ref, inbox, sent, received, other).wait()
            out_ref[...] = 2 * inbox[...]

        scoped = pltpu.VMEM(x_ref.shape, x_ref.dtype), REGULAR, DMA, DMA
        lax.cond(pl.program_id(0) == 0, lambda: out_ref.set(x_ref[...]), lambda: pl.run_scoped(trade, *scoped))

    return over_devices(2, lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=4)(x))


@on_cpu
def test_a_peer_signals_a_semaphore_that_is_scoped_in_a_branch(backend):
    x = shards(2)[:2, 0]
    np.testing.assert_array_equal(swaps_in_scopes(1)(x), 8 * x[::-1])
    with pl.checked():
        np.testing.assert_array_equal(swaps_in_scopes(1)(x), 8 * x[::-1])


@on_cpu
def test_a_signal_left_in_a_scoped_semaphore_is_reported(backend):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)count of a local semaphore is not 0.*It is 3"):
        jax.block_until_ready(swaps_in_scopes(2)(shards(2)[:2, 0]))


@pytest.mark.parametrize("runs", [5, pytest.param(1000, marks=pytest.mark.slow)])
def test_the_all_gather_that_jax_ships(runs):
    script = f"""
import jax, numpy as np, tilax
tilax.install()
from jax.experimental.pallas.ops.tpu.all_gather import all_gather
for count in (2, 4, 8):
    mesh = jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:count])
    for run in range({runs}):
        x = np.arange(count * 600, dtype=np.float32).reshape(-1, 100) + run
        gathered = all_gather(jax.device_put(x, jax.NamedSharding(mesh, jax.P("x"))), mesh=mesh, axis_name="x")
        assert [np.array_equal(shard.data, x) for shard in gathered.addressable_shards] == [True] * count
"""
    done = python(script, JAX_NUM_CPU_DEVICES="8")
    assert done.returncode == 0, done.stderr


@on_cpu
def test_equal_calls_that_may_run_at_once_never_mix(backend):
    same = jax.jit(shift)
    run = over_devices(8, lambda x: [same(jnp.sin(x) * 0 + x + n) for n in range(6)])
    x = np.arange(8 * 2**15, dtype=np.float32).reshape(8, -1)
    for _ in range(30):
        np.testing.assert_array_equal(run(x), [np.roll(x, 1, 0) + n for n in range(6)])


@on_cpu_devices
def test_in_a_loop_and_under_vmap(backend):
    x = shards(4)
    np.testing.assert_array_equal(
        over_devices(4, lambda x: lax.fori_loop(0, 3, lambda _, x: shift(x), x))(x), np.roll(x, 12, 0)
    )
    np.testing.assert_array_equal(
        over_devices(4, jax.vmap(all_reduce))(x), np.tile(x.reshape(4, 4, 5, 33).sum(0), (4, 1, 1))
    )


@on_cpu
@pytest.mark.parametrize(
    ("target", "source"),
    [
        (lambda i, j: {"device_id": (1 - i, j)}, lambda x: x[::-1]),
        (lambda i, j: {"device_id": {"j": (j + 1) % 4}}, lambda x: np.roll(x, 1, 1)),
        (lambda i, j: {"device_id": {("j", "i"): 7 - (2 * j + i)}}, lambda x: x[::-1, ::-1]),
        (lambda i, j: {"device_id": 4 * i + j, "device_id_type": pl.DeviceIdType.LOGICAL}, lambda x: x),
    ],
)
def test_ways_to_name_a_device(backend, target, source):
    def kernel(x_ref, out_ref, sent, received):
        pltpu.async_remote_copy(
            x_ref, out_ref, sent, received, **target(lax.axis_index("i"), lax.axis_index("j"))
        ).wait()

    mesh = jax.make_mesh((2, 4), ("i", "j"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((1, 1), np.int32), scratch_shapes=[DMA, DMA])
    x = np.arange(8, dtype=np.int32).reshape(2, 4)
    run = jax.shard_map(call, mesh=mesh, in_specs=jax.P("i", "j"), out_specs=jax.P("i", "j"))
    np.testing.assert_array_equal(jax.jit(run)(x), source(x))


@on_cpu_devices
def test_cores_of_different_devices_meet(backend):
    @pl.kernel(
        out_type=jax.ShapeDtypeStruct((2, 8), np.int32),
        mesh=pltpu.create_tensorcore_mesh("core", num_cores=2),
        scratch_types=[pltpu.VMEM((8,), np.int32), DMA, DMA],
    )
    def swap(x_ref, out_ref, inbox, sent, received):
        core, device = lax.axis_index("core"), lax.axis_index("x")
        pltpu.async_remote_copy(x_ref.at[core], inbox, sent, received, {"x": 1 - device, "core": 1 - core}).wait()
        out_ref[core] = inbox[...]

    x = np.arange(32, dtype=np.int32).reshape(4, 8)
    np.testing.assert_array_equal(over_devices(2, swap)(x), x[::-1])


@pytest.fixture(autouse=True)
def _forget_failed_callbacks():
    """JAX would raise their errors again at the next `effects_barrier`."""
    yield
    dispatch.runtime_tokens.clear()


def run_on_four(body):
    call = pl.pallas_call(body, jax.ShapeDtypeStruct((1,), np.int32), scratch_shapes=[REGULAR])
    return jax.block_until_ready(over_devices(4, call)(np.arange(4, dtype=np.int32)))


@with_reports
def test_a_deadlock_names_each_waiting_device_and_the_next_call_works(backend):
    def kernel(x_ref, out_ref, sem):
        pl.semaphore_signal(sem, device_id=0)
        pl.when(x_ref[0] < 2)(lambda: pl.semaphore_wait(sem, 5))

    pattern = r"(?s)Deadlock.*device 0, a wait needs 5 and finds 4 on sem.*test_teams.py:\d+.*device 1, a wait needs 5"
    with pytest.raises(jax.errors.JaxRuntimeError, match=pattern) as error:
        run_on_four(kernel)
    assert "device 2" not in str(error.value)
    np.testing.assert_array_equal(over_devices(4, shift)(np.arange(4)), [3, 0, 1, 2])


@with_reports
def test_a_bad_device_id_ends_the_waits_of_the_others(backend):
    def kernel(x_ref, out_ref, sem):
        pl.semaphore_signal(sem, device_id=x_ref[0] + 1)
        pl.semaphore_wait(sem)

    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)device id along 'x' is out of range.*It is 4.*on device 3"
    ):
        run_on_four(kernel)


@with_reports
def test_a_signal_that_is_never_awaited_is_reported(backend):
    def kernel(x_ref, out_ref, sem):
        pl.when(x_ref[0] == 3)(lambda: pl.semaphore_signal(sem, 2, device_id=1))

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)count of sem is not 0.*It is 2.*on device 1"):
        run_on_four(kernel)


@on_cpu
def test_an_error_in_an_earlier_kernel_ends_the_wait_for_its_device(backend):
    def look_up(x):
        return pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[pl.ds(x_ref[0], 1)]), x)(x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="an earlier kernel failed|out of bounds"):  # noqa: RUF043
        jax.block_until_ready(over_devices(2, lambda x: shift(look_up(x)))(np.int32([0, 9])))


def test_a_device_that_never_comes_is_reported():
    script = """
import jax, numpy as np
from support.collectives import over_devices, shift
over_devices(2, lambda x: jax.lax.cond(x[0] == 0, shift, lambda x: x, x))(np.arange(2)).block_until_ready()
"""
    done = python(script, JAX_NUM_CPU_DEVICES="2", TILAX_DEVICE_TIMEOUT="1")
    assert done.returncode == 1 and "some device of the mesh has not reached it" in done.stderr


@pytest.mark.parametrize("device_id", [None, (0, 0, 0), {"y": 0}, 0.5])
def test_a_malformed_device_id_is_refused(device_id):
    def kernel(x_ref, out_ref, sem):
        pltpu.make_async_remote_copy(x_ref, out_ref, sem, sem, device_id)

    with pytest.raises(ValueError, match=r"(?s)remote copy.*test_teams.py"):
        run_on_four(kernel)


@on_cpu
def test_copies_between_gpus_or_hosts_are_refused(backend, monkeypatch):
    traced = over_devices(2, shift).trace(np.arange(2))
    with pytest.raises(pl.UnsupportedError, match="between GPUs"):
        traced.lower(lowering_platforms=("cuda",))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "local_device_count", lambda backend: 1)
    with pytest.raises(pl.UnsupportedError, match="between hosts"):
        over_devices(2, shift)(np.arange(6))
