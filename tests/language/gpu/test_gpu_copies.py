"""Copies between a GPU's spaces: their bounds, their reductions, and those that blocks share."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, fetch, interpreted, ints, launch, send

import tilax as pl
from tilax import mosaic_gpu as plgpu

X = counting(6, 8)
PADDED = np.pad(X, 8)


def fetched(select, shape, x=X, **options):
    """What a copy of `select(x_ref, traced zero)` brings."""

    @launch(np.zeros(shape, x.dtype), plgpu.SMEM(shape, x.dtype), plgpu.Barrier())
    def run(x_ref, zero_ref, out_ref, tile, barrier):
        fetch(select(x_ref, zero_ref[...]), tile, barrier, **options)
        send(tile, out_ref)

    return run(x, np.int32(0))


@interpreted
@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda x, z: x.at[pl.ds(z - 2, 4), pl.ds(z + 6, 4)], PADDED[6:10, 14:18]),
        (lambda x, z: x.at[1:3].at[pl.ds(z + 1, 6)], PADDED[10:16, 8:16]),
        (lambda x, z: x.at[pl.ds(z + 5, 4)].at[pl.ds(z - 3, 2)], X[2:4]),
        (lambda x, z: x.at[z - 1], 0 * X[0]),
        (lambda x, z: x.at[-1], 0 * X[0]),
        (lambda x, z: x.at[pl.ds(z + 4, 4)].T, PADDED[12:16, 8:16].T),
        (lambda x, z: x.reshape(12, 4).at[pl.ds(z + 11, 2), pl.ds(z + 2, 4)], [[47, 48, 0, 0], [0] * 4]),
        (lambda x, z: x.at[jnp.arange(4) * 3 - 1 + z], PADDED[[7, 10, 13, 16], 8:16]),
        (lambda x, z: x.at[jnp.arange(3, dtype=jnp.uint32) * 3, 2:4], PADDED[[8, 11, 14], 10:12]),
    ],
    ids=["corner", "past_view", "back_inside", "row", "static_row", "transposed", "reshaped", "gather", "unsigned"],
)
def test_a_fetch_reads_zeros_outside_the_whole_array(backend, select, expected):
    np.testing.assert_array_equal(fetched(select, np.shape(expected)), expected)


@compiled_too
def test_a_send_drops_what_lies_outside_and_obeys_its_predicate(backend):
    @launch((), plgpu.SMEM((4, 4), np.int32))
    def run(x_ref, at_ref, tile):
        tile[...] = jnp.full((4, 4), -1)
        send(tile, x_ref.at[pl.ds(at_ref[0], 4), pl.ds(at_ref[1], 4)])
        send(tile, x_ref.at[:4, :4], predicate=at_ref[0] < 0)
        send(tile.at[:2], x_ref.at[jnp.arange(2) * 9 + 1, 4:])

    ref, expected = jax.new_ref(jnp.asarray(X)), X.copy()
    run(ref, np.int32([4, -1]))
    expected[4:, :3] = expected[1, 4:] = -1
    np.testing.assert_array_equal(ref[...], expected)


@interpreted
def test_plain_indexing_has_no_such_protection(backend):
    call = launch(ints(4, 8))(lambda x_ref, out_ref: out_ref.set(x_ref[pl.ds(x_ref[0, 3], 4)]))
    with pytest.raises(Exception, match="out of bounds"):
        np.asarray(call(X))


@interpreted
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu])
def test_narrow_elements_are_copied(backend, dtype):
    x = (X % 2 + 1).astype(dtype)
    np.testing.assert_array_equal(fetched(lambda x, z: x.at[pl.ds(z + 1, 3), 1:6], (3, 5), x), x[1:4, 1:6])


@interpreted
def test_im2col_gives_a_row_for_each_position_of_the_window(backend):
    x = counting(2, 3, 4, 2)

    def select(x_ref, zero):
        view = plgpu.im2col_ref(x_ref, window_shape=(2, 3), padding=((1, 0), (1, 1)))
        assert view.shape == (24, 2, 3, 2)
        return view.at[pl.ds(zero + 5, 21), 0, zero + 2, pl.ds(zero, 3)]

    rows = np.pad(x, ((0, 0), (1, 0), (1, 1), (0, 0)))[:, :3, 2:].reshape(24, 2)
    np.testing.assert_array_equal(fetched(select, (21, 3), x), np.pad(rows[5:], ((0, 2), (0, 1))))


OLD, NEW = np.uint32([0, 1, 5, 7, 2**31, 3, 2**32 - 1]), np.uint32([3, 2**31 + 1, 5, 2, 1, 9, 0])
REDUCED = {
    "add": lambda a, b: a + b,
    "xor": lambda a, b: a ^ b,
    "umin": np.minimum,
    "smax": lambda a, b: np.maximum(a.view(np.int32), b.view(np.int32)).view(np.uint32),
    "inc": lambda a, b: np.where(a >= b, 0, a + 1),
    "dec": lambda a, b: np.where((a == 0) | (a > b), b, a - 1),
}


@compiled_too
def test_a_reducing_send_counts_once_for_each_block(backend):
    @launch((), plgpu.SMEM.like(NEW), grid={"i": 3})
    def run(new_ref, out_ref, tile):
        tile[...] = new_ref[...]
        for row, name in enumerate(REDUCED):
            send(tile, out_ref.at[row], reduction_op=name)

    ref = jax.new_ref(jnp.tile(OLD, (len(REDUCED), 1)))
    run(NEW, ref)
    np.testing.assert_array_equal(ref[...], [f(f(f(OLD, NEW), NEW), NEW) for f in REDUCED.values()])


@interpreted
def test_atomics_combine_the_threads_in_smem_and_gmem(backend):
    updates = [
        plgpu.atomic_add,
        plgpu.atomic_max,
        plgpu.atomic_min,
        plgpu.atomic_and,
        plgpu.atomic_or,
        plgpu.atomic_xor,
    ]

    @launch(ints(8), plgpu.SMEM((8,), np.int32), plgpu.Barrier(num_arrivals=2), threads=2)
    def run(x_ref, totals_ref, out_ref, tile, barrier):
        thread = lax.axis_index("thread")
        pl.when(thread == 0)(lambda: tile.set(x_ref[5]))
        plgpu.barrier_arrive_and_wait(barrier)
        for row, update in enumerate(updates):
            assert update(totals_ref.at[row], x_ref[thread + 2]) is None
        plgpu.atomic_add(tile, x_ref[thread])
        plgpu.barrier_arrive_and_wait(barrier)
        pl.when(thread == 1)(lambda: out_ref.set(tile[...]))

    ref = jax.new_ref(jnp.asarray(X))
    np.testing.assert_array_equal(run(X, ref), X[0] + X[1] + X[5])
    functions = np.add, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor
    np.testing.assert_array_equal(ref[...], [f(f(row, X[2]), X[3]) for f, row in zip(functions, X, strict=True)])


@interpreted
@pytest.mark.parametrize("partition", [None, plgpu.CopyPartition.REPLICATED, plgpu.CopyPartition.PARTITIONED(1)])
def test_a_collective_fetch_fills_each_block(backend, partition):
    halves = isinstance(partition, plgpu.CopyPartition.PARTITIONED)
    shape = (6, 4) if halves else (6, 8)
    scratch = plgpu.SMEM(shape, np.int32), plgpu.Barrier(), plgpu.ClusterBarrier(collective_axes=("x",))

    @launch(ints(2, 2, *shape), *scratch, cluster={"x": 2, "y": 2})
    def run(x_ref, out_ref, tile, barrier, pair):
        x, y = lax.axis_index("x"), lax.axis_index("y")
        plgpu.copy_gmem_to_smem(x_ref.at[y], tile, barrier, collective_axes="x", leader_tracked=partition)
        pl.when(partition is None or x == 0)(lambda: plgpu.barrier_wait(barrier))
        plgpu.barrier_arrive_and_wait(pair)
        out_ref[x, y] = tile[...]

    both = np.stack([X, -X])
    np.testing.assert_array_equal(run(both), np.split(both, 2, 2) if halves else [both, both])


@interpreted
def test_a_store_to_another_block_arrives_at_its_barrier(backend):
    @launch(ints(3, 8), plgpu.SMEM((8,), np.int32), plgpu.Barrier(), cluster={"x": 3})
    def run(x_ref, out_ref, tile, barrier):
        block = lax.axis_index("x")
        plgpu.async_store_smem(x_ref[block], tile, barrier, cluster_idx=(block + 1) % 3, cluster_dim="x")
        plgpu.barrier_wait(barrier)
        out_ref[block] = tile[...]

    np.testing.assert_array_equal(run(X), X[[2, 0, 1]])


@interpreted
def test_a_fetch_needs_no_barrier_and_may_be_skipped(backend):
    @launch(ints(8), plgpu.SMEM((8,), np.int32))
    def run(x_ref, out_ref, tile):
        for row in range(2):
            plgpu.copy_gmem_to_smem(x_ref.at[row], tile, predicate=x_ref[row, 0] == 1)
            plgpu.wait_gmem_to_smem(0)
        out_ref[...] = tile[...]

    np.testing.assert_array_equal(run(X), X[0])


HALVES = plgpu.CopyPartition.PARTITIONED(0)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x, t, b: fetch(t, x, b), ValueError, "needs a Ref in GMEM"),
        (lambda x, t, b: fetch(x.at[:2], t, b), ValueError, r"source is int32\[2, 8\]"),
        (lambda x, t, b: fetch(x[...], t, b), TypeError, "takes Refs"),
        (lambda x, t, b: fetch(x, t, t), ValueError, "takes a barrier"),
        (lambda x, t, b: fetch(x, t, b, collective_axes="i"), ValueError, "axes of the cluster"),
        (lambda x, t, b: fetch(x, t, b, leader_tracked=HALVES), ValueError, "one axis of size 2"),
        (lambda x, t, b: fetch(x, t, b, collective_axes="x", leader_tracked=HALVES), ValueError, "one static shape"),
        (lambda x, t, b: send(t, x, reduction_op="mul"), ValueError, "no such reduction"),
        (lambda x, t, b: send(t, x, reduction_op="inc"), ValueError, "uint32"),
        (lambda x, t, b: plgpu.wait_smem_to_gmem(x[0, 0]), ValueError, "static int"),
        (lambda x, t, b: plgpu.atomic_add(t, 1), ValueError, "neither broadcasts"),
        (lambda x, t, b: plgpu.async_store_smem(x[0], t, b, cluster_idx=0, cluster_dim="x"), TypeError, "not match"),
        (lambda x, t, b: plgpu.cluster_ref(x, {"x": 0}), ValueError, "needs a Ref in SMEM"),
        (lambda x, t, b: plgpu.im2col_ref(x, window_shape=()), ValueError, "spatial axes"),
    ],
)
def test_bad_input_is_reported_at_its_line(use, error, message):
    call = launch((), plgpu.SMEM.like(X), plgpu.Barrier(), grid={"i": 1}, cluster={"x": 2})(use)
    with pytest.raises(error, match=f"(?s)(?=.*(test_gpu_copies|gpu_kernels).py).*{message}"):
        call(X)
