"""What `InterpretGPUParams` asks for, and the checker under vmap, on several devices and at size."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.checker.gpu import copying, ordering, products
from backends.checker.gpu.cases import ONE, X
from jax import lax

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.backends.checker.gpu import member
from tilax.errors import TilaxWarning
from tilax.launch.checking import SCREENED_FROM

Params = plgpu.InterpretGPUParams


def run(kernel, params):
    return jax.block_until_ready(kernel(True, interpret=params))


@pytest.mark.parametrize("kernel", [copying.target_is_read_early, ordering.producer_runs_ahead])
def test_work_and_barriers_are_checked_by_default(kernel):
    with pytest.raises(pl.RaceError):
        run(kernel, Params())


def test_races_between_threads_need_detect_races():
    np.testing.assert_array_equal(run(ordering.blocks_race, Params()), X[1])
    with pytest.raises(pl.RaceError):
        run(ordering.blocks_race, Params(detect_races=True))
    with pytest.warns(TilaxWarning, match="A race"):
        run(ordering.blocks_race, Params(detect_races=True, on_race="warn"))


def test_an_undefined_output_is_an_error_only_with_detect_races():
    kernel = products.first_product_accumulates
    with pytest.raises(pl.KernelError, match="Fresh TMEM"):
        run(kernel, Params(detect_races=True))
    with pytest.warns(TilaxWarning, match="Fresh TMEM"):
        assert np.isnan(run(kernel, Params())).all()
    np.testing.assert_array_equal(run(kernel, Params(detect_races=True, uninitialized_memory="zero")), kernel.expected)


def test_only_the_strict_checker_minds_an_output_that_is_partly_written():
    def first_half(**options):
        return plgpu.kernel(lambda x, out: out.at[0].set(x[0]), out_type=X, **options)(X)

    np.testing.assert_array_equal(first_half(interpret=Params(detect_races=True))[0], X[0])
    with pytest.raises(pl.KernelError, match="never writes"), pl.checked():
        first_half()


def test_the_switches_override_interpret():
    with pytest.raises(pl.RaceError), plgpu.force_gpu_interpret_mode():
        run(copying.write_is_not_committed, None)
    plgpu.set_gpu_interpret_mode()
    try:
        with pytest.raises(pl.RaceError):
            run(copying.write_is_not_committed, None)
    finally:
        plgpu.set_gpu_interpret_mode(None)


def test_a_second_run_does_not_print_again(capfd):
    def body(x, out, case, ready):
        pl.when(case.index() < 2)(lambda: pl.semaphore_signal(ready))

        @case.role(2)
        def _():
            pl.semaphore_wait(ready)
            pl.debug_print("awaited")
            out[...] = x[0]

    kernel = dataclasses.replace(ordering.either_signal_will_do, body=body, scratch={"ready": ordering.SEMAPHORE})
    run(kernel, Params(detect_races=True))
    jax.effects_barrier()
    assert capfd.readouterr().out == "awaited\n"


def test_a_poll_that_counts_its_tries_ends_in_a_deadlock(monkeypatch):
    def body(out, never):
        out[...] = lax.while_loop(lambda x: ~x[0], lambda x: (plgpu.barrier_test(never), x[1] + 1), (False, 0))[1]

    monkeypatch.setattr(member, "MOST_IDLE_POLLS", 100)
    with pytest.raises(pl.KernelError, match="thread 0 polls in a loop for phase 0 of never"), pl.checked():
        plgpu.kernel(body, out_type=jax.ShapeDtypeStruct((), jnp.int32), scratch_types=[ONE])()


def test_a_large_kernel_is_not_left_to_the_screen():
    x = np.ones(SCREENED_FROM, np.float32)

    def body(x, out, tile):
        tile[...] = x[...]
        plgpu.copy_smem_to_gmem(tile, out)

    with pytest.raises(pl.RaceError, match="commit_smem"), pl.checked():
        plgpu.kernel(body, out_type=x, scratch_types=[plgpu.SMEM.like(x)])(x)


@pytest.mark.parametrize("waits", [True, False])
def test_each_element_of_a_vmap_has_its_own_global_semaphore(waits):
    def body(x, out):
        stored = pl.get_global(ordering.SEMAPHORE)

        @pl.when(lax.axis_index("point") == 1)
        def _():
            out[...] = x[...]
            pl.semaphore_signal(stored)

        @pl.when(lax.axis_index("point") == 0)
        def _():
            pl.when(waits)(lambda: pl.semaphore_wait(stored))
            out[...] += 1

    call = jax.vmap(plgpu.kernel(body, out_type=X[0], grid=(2,), grid_names=("point",)))
    if waits:
        with pl.checked():
            np.testing.assert_array_equal(call(X), X + 1)
    else:
        with pytest.raises(pl.RaceError, match=r"thread 0 of grid point \(1,\), vmap element 0"), pl.checked():
            call(X)


def exchange(*, lands, signals):
    def body(x, out, tile, done):
        peer = 1 - lax.axis_index("d")
        tile[...] = x[...]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, plgpu.remote_ref(out, peer))
        plgpu.wait_smem_to_gmem(0, wait_read_only=not lands)
        pl.when(signals | (peer == 0))(lambda: pl.semaphore_signal(done, device_id=peer))
        pl.semaphore_wait(done)
        out[...] += 1

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    call = plgpu.kernel(body, out_type=X[:1], scratch_types=[plgpu.SMEM.like(X[:1]), ordering.SEMAPHORE])
    with pl.checked():
        return np.asarray(jax.shard_map(call, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)(X))


def test_devices_are_in_progress_together():
    np.testing.assert_array_equal(exchange(lands=True, signals=True), X[::-1] + 1)
    with pytest.raises(pl.RaceError, match=r"(?s)copy_smem_to_gmem of thread 0 of device \d.*wait_read_only"):
        exchange(lands=False, signals=True)
    with pytest.raises(pl.KernelError, match="thread 0 of device 1 waits for a count of 1 on done, which holds 0"):
        exchange(lands=True, signals=False)


def test_a_gradient_passes_the_checker():
    def body(x, out, tile, full):
        plgpu.copy_gmem_to_smem(x, tile, full)
        plgpu.barrier_wait(full)
        out[...] = tile[...] ** 2

    call = plgpu.kernel(body, out_type=X, scratch_types=[plgpu.SMEM.like(X), ONE])
    with pl.checked():
        np.testing.assert_array_equal(jax.grad(lambda x: call(x).sum())(X), 2 * X)
