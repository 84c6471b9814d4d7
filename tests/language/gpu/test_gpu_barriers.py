"""Barriers, warps, and the scopes that threads share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, fetch, interpreted, ints, launch

import tilax as pl
from tilax import mosaic_gpu as plgpu

X = counting(4, 8)
ROW = plgpu.SMEM((8,), np.int32)


@compiled_too
def test_any_number_of_threads_wait_for_one_phase(backend):
    @launch(ints(2, 4, 8), ROW, plgpu.Barrier(), plgpu.Barrier(num_arrivals=2, num_barriers=(1, 2)), threads=3)
    def run(x_ref, out_ref, tile, full, empty):
        thread = lax.axis_index("thread")

        @pl.loop(0, 4)
        def _(row):
            @pl.when(thread == 2)
            def _():
                plgpu.copy_gmem_to_smem(x_ref.at[row], tile, full.at[0])
                plgpu.barrier_wait(empty.at[0, row % 2])

            @pl.when(thread < 2)
            def _():
                plgpu.barrier_wait(full)
                out_ref[thread, row] = tile[...] + thread
                plgpu.barrier_arrive(empty.at[0, row % 2])

    np.testing.assert_array_equal(run(X), [X, X + 1])


@interpreted
def test_warps_wait_for_each_other_in_every_spelling(backend):
    mesh = plgpu.WarpMesh(axis_name="warp")

    @launch(ints(8), plgpu.Barrier(num_barriers=5))
    def run(x_ref, out_ref, barriers):
        def in_turn(warp):
            """The last warp goes first."""
            pl.when(warp < 3)(lambda: plgpu.barrier_wait(barriers.at[warp + 1]))
            out_ref[...] = 2 * out_ref[...] + x_ref[warp]
            plgpu.barrier_arrive(barriers.at[warp], predicate=warp > 0)

        out_ref[...] = jnp.zeros(8, np.int32)
        assert plgpu.warp_map(in_turn) is None
        pl.core_map(mesh)(lambda: in_turn(lax.axis_index("warp")))
        pl.kernel(lambda ref: in_turn(lax.axis_index("warp")), mesh=mesh)(x_ref)

    expected = 0
    for row in list(X[::-1]) * 3:
        expected = 2 * expected + row
    np.testing.assert_array_equal(run(X), expected)


@interpreted
def test_a_test_that_succeeds_counts_as_a_wait(backend):
    @launch(ints(3), plgpu.Barrier(), threads=2)
    def run(out_ref, barrier):
        @pl.when(lax.axis_index("thread") == 0)
        def _():
            out_ref[0] = lax.while_loop(lambda _: ~plgpu.barrier_test(barrier), lambda x: x, 7)
            out_ref[1] = out_ref[2] + plgpu.barrier_test(barrier)

        @pl.when(lax.axis_index("thread") == 1)
        def _():
            out_ref[2] = 5
            plgpu.barrier_arrive(barrier)

    np.testing.assert_array_equal(run(), [7, 5, 5])


@interpreted
@pytest.mark.parametrize(("axes", "weights"), [(("x", "y"), [1, 1, 1, 0]), ((("x", "y"),), [1, 1, 1, 1])])
def test_a_cluster_barrier_orders_a_block_after_its_neighbours(backend, axes, weights):
    everyone = plgpu.ClusterBarrier(collective_axes=axes, num_barriers=2)

    @launch(ints(4, 8), ROW, everyone, cluster={"x": 2, "y": 2})
    def run(x_ref, out_ref, tile, barriers):
        x, y = lax.axis_index("x"), lax.axis_index("y")
        tile[...] = x_ref[2 * x + y]
        plgpu.barrier_arrive_and_wait(barriers.at[0])
        others = [{}, {"y": 1 - y}, {"x": 1 - x}, {"x": 1 - x, "y": 1 - y}][: sum(weights)]
        out_ref[2 * x + y] = sum(plgpu.cluster_ref(tile, other)[...] for other in others)
        plgpu.barrier_arrive_and_wait(barriers.at[1])

    np.testing.assert_array_equal(run(X), [sum(w * X[n ^ k] for k, w in enumerate(weights)) for n in range(4)])


@interpreted
def test_only_the_leader_gets_the_arrivals_of_a_leader_tracked_barrier(backend):
    @launch(ints(3), plgpu.ClusterBarrier(collective_axes=("x",), leader_tracked=True), cluster={"x": 3})
    def run(out_ref, barrier):
        block = lax.axis_index("x")
        out_ref[block] = block + 1
        plgpu.barrier_arrive(barrier)

        @pl.when(block == 0)
        def _():
            plgpu.barrier_wait(barrier)
            out_ref[0] = out_ref[...].sum()

    np.testing.assert_array_equal(run(), [6, 2, 3])


@compiled_too
def test_threads_meet_on_entry_of_a_scope_and_its_barriers_start_afresh(backend):
    @launch(ints(5, 8), threads=2)
    def run(x_ref, out_ref):
        thread = lax.axis_index("thread")
        pl.when(thread == 1)(lambda: out_ref.at[0].set(x_ref[3]))

        @pl.loop(0, 4)
        @pl.with_scoped(ROW, plgpu.Barrier(), collective_axes="thread")
        def _(row, tile, barrier):
            pl.when(thread != row % 2)(lambda: plgpu.copy_gmem_to_smem(x_ref.at[row], tile, barrier))

            @pl.when(thread == row % 2)
            def _():
                plgpu.barrier_wait(barrier)
                out_ref[row + 1] = out_ref[row] + tile[...]

    np.testing.assert_array_equal(run(X), np.cumsum([X[3], *X], 0))


@interpreted
def test_a_cluster_barrier_of_a_scope_in_a_loop_loses_no_early_arrival(backend):
    @launch(ints(2, 4, 8), cluster={"x": 2})
    def run(x_ref, out_ref):
        block = lax.axis_index("x")

        @pl.loop(0, 4)
        @pl.with_scoped(ROW, plgpu.Barrier(), plgpu.ClusterBarrier(collective_axes=("x",), num_barriers=2))
        def _(row, tile, barrier, pair):
            fetch(x_ref.at[(row + block) % 4], tile, barrier)
            plgpu.barrier_arrive_and_wait(pair.at[0])
            out_ref[block, row] = plgpu.cluster_ref(tile, {"x": 1 - block})[...]
            plgpu.barrier_arrive_and_wait(pair.at[1])

    np.testing.assert_array_equal(run(X), [np.roll(X, -1, 0), X])


@interpreted
def test_a_union_unpacks_and_indexes_like_its_groups(backend):
    @launch(ints(8), plgpu.RefUnion(ROW, {"a": ROW, "b": [ROW]}))
    def run(x_ref, out_ref, union):
        first, rest = union
        first[...] = x_ref[0]
        rest["a"][...], union[1]["b"][0][...] = union[0][...] + 1, x_ref[1]
        out_ref[...] = rest["a"][...] * rest["b"][0][...]

    np.testing.assert_array_equal(run(X), (X[0] + 1) * X[1])


def scoped(*types, **options):
    return pl.run_scoped(lambda *refs: None, *types, **options)


TENSOR = plgpu.TMEM((8, 8), np.float32)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda b, u: plgpu.barrier_wait(b), "takes one barrier"),
        (lambda b, u: [b[0], None][1], "not arrays"),
        (lambda b, u: u[0].set(jnp.zeros((8, 8))), "async_store_tmem"),
        (lambda b, u: u.__setitem__(0, 1), "cannot be assigned"),
        (lambda b, u: plgpu.Barrier(num_arrivals=0), "at least one arrival"),
        (lambda b, u: scoped(plgpu.ClusterBarrier(collective_axes=("x",)), collective_axes="thread"), "of the cluster"),
        (lambda b, u: plgpu.ClusterBarrier(collective_axes=("x", "y"), leader_tracked=True), "one collective axis"),
        (lambda b, u: scoped(ROW), "collective_axes='thread'"),
        (lambda b, u: scoped(ROW, collective_axes="i"), "cannot be collective"),
        (lambda b, u: scoped(plgpu.REGS((8, 8), np.float32), collective_axes="thread"), "registers of one thread"),
        (lambda b, u: plgpu.warp_map(lambda _: plgpu.warp_map(lambda _: None)), "does not nest"),
        (lambda b, u: plgpu.warp_map(lambda warp: warp), "must return None"),
        (lambda b, u: plgpu.TMEM((8, 8), np.float16), "packed=True"),
        (lambda b, u: plgpu.TMEM((8,), np.float32), "two axes"),
        (lambda b, u: plgpu.SMEM((8,), np.float32, packed=True), "are for TMEM"),
        (lambda b, u: plgpu.SwizzleTransform(48), "32, 64 or 128"),
    ],
)
def test_bad_input_is_reported_at_its_line(use, message):
    call = launch((), plgpu.Barrier(num_barriers=2), plgpu.RefUnion(TENSOR), grid={"i": 1}, threads=2)(use)
    with pytest.raises(ValueError, match=f"(?s)(?=.*test_gpu_barriers.py).*{message}"):
        call()


def test_a_union_is_as_large_as_its_largest_group():
    shared = plgpu.RefUnion(ROW, [plgpu.SMEM((3, 5), np.float32), plgpu.SMEM((7,), np.float16)])
    tensor = plgpu.RefUnion([plgpu.TMEM((128, 5), np.float32), plgpu.TMEM((128, 64), np.float16, packed=True)])
    assert [(x.shape, x.dtype) for x in (shared, tensor)] == [((1038,), np.int8), ((128, 40), np.int32)]


@interpreted
def test_a_ref_shows_its_transforms_until_jax_0_12(backend):
    tile = plgpu.SMEM(X.shape, X.dtype, transforms=(plgpu.TilingTransform((2, 8)), plgpu.SwizzleTransform(32)))

    @launch(X, plgpu.Barrier())
    def run(x_ref, out_ref, barrier):
        @pl.with_scoped(plgpu.RefUnion(tile))
        def copy(union):
            shown = [vars(step) for step in getattr(union[0], "transforms", ())]
            assert shown == [{"swizzle": 32}, {"tiling": (2, 8)}] * (jax.__version_info__ < (0, 12))
            fetch(x_ref, union[0], barrier)
            out_ref[...] = union[0][...]

        copy()

    np.testing.assert_array_equal(run(X), X)


def test_a_union_has_one_space():
    with pytest.raises(NotImplementedError, match="all in SMEM or all in TMEM"):
        plgpu.RefUnion(ROW, TENSOR)
