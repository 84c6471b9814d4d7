"""The loops that deal tiles to blocks."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import interpreted, ints, launch

import tilax as pl
from tilax import mosaic_gpu as plgpu


def snake(shape, minor_dim, width):
    minor, major = shape[minor_dim], shape[1 - minor_dim]
    for band, start in enumerate(range(0, minor, width)):
        for slow in range(major)[:: -1 if band % 2 else 1]:
            for fast in range(start, min(start + width, minor)):
                yield (fast, slow)[:: -1 if minor_dim else 1]


@pytest.mark.parametrize(
    ("shape", "minor_dim", "width", "is_traced"),
    [((3, 2), 0, 2, False), ((3, 6), 1, 2, False), ((7, 3), 0, 3, True), ((2, 3), 1, 8, False)],
)
def test_planar_snake(shape, minor_dim, width, is_traced):
    def point(number, sizes):
        return jnp.stack(plgpu.planar_snake(number, sizes if is_traced else shape, minor_dim, width))

    points = jax.jit(jax.vmap(point, (0, None)))(np.arange(np.prod(shape)), shape)
    np.testing.assert_array_equal(points, list(snake(shape, minor_dim, width)))


@interpreted
@pytest.mark.parametrize(
    ("grid", "tiling", "is_traced"),
    [((4, 3), None, False), ((2, 2), None, False), ((4, 4), (2, 2), False), ((2, 4), (1, 2), True)],
)
def test_nd_loop_deals_points_in_turn(grid, tiling, is_traced, backend):
    @launch((ints(*grid, 3), ints(6)), grid={"a": 3}, cluster={"b": 2})
    def run(sizes_ref, out_ref, counts_ref):
        member = lax.axis_index(("a", "b"))
        sizes = (sizes_ref[0], sizes_ref[1]) if is_traced else grid

        @plgpu.nd_loop(sizes, collective_axes=("a", "b"), tiling=tiling, init_carry=0)
        def count(info, *, carry):
            out_ref[info.index] = jnp.stack([member, info.local_index, info.num_local_steps])
            return carry + 1

        counts_ref[member] = count

    tile = tiling or (1, 1)
    order = sorted(itertools.product(*map(range, grid)), key=lambda x: (x[0] // tile[0], x[1] // tile[1], x))
    counts = [len(order[member::6]) for member in range(6)]
    expected = np.zeros((*grid, 3), np.int32)
    for number, point in enumerate(order):
        expected[point] = number % 6, number // 6, counts[number % 6]
    jax.tree.map(np.testing.assert_array_equal, run(np.int32(grid)), (expected, np.int32(counts)))


@interpreted
def test_nothing_is_stolen_and_threads_meet_on_entry(backend):
    scratch = plgpu.SMEM((), np.int32), plgpu.TryClusterCancelResult(2), plgpu.Barrier(num_arrivals=2)

    @launch(ints(2, 3, 2, 4), *scratch, grid={"i": 2, "j": 3}, threads=2)
    def run(out_ref, word, answers, barrier):
        thread = lax.axis_index("thread")
        pl.when(thread == 1)(lambda: word.set(jnp.int32(7)))

        @plgpu.dynamic_scheduling_loop(("i", "j"), thread_axis="thread", init_carry=10)
        def last(info, carry):
            assert info.num_local_steps is None
            out_ref[*info.index, thread, 0] = word[...] + info.local_index
            return carry + 1

        plgpu.try_cluster_cancel(answers.at[1], barrier)
        plgpu.barrier_wait(barrier)
        (i, j), is_stolen = plgpu.query_cluster_cancel(answers.at[1], ("i", "j"))
        out_ref[lax.axis_index("i"), lax.axis_index("j"), thread, 1:] = jnp.stack([last, i + j, is_stolen])

    np.testing.assert_array_equal(run(), np.broadcast_to([7, 11, 0, 0], (2, 3, 2, 4)))


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda: plgpu.nd_loop((4, 3), collective_axes="i", tiling=(2, 2)), "does not divide"),
        (lambda: plgpu.nd_loop((4, 3), collective_axes="i", tiling=(2,)), "does not divide"),
        (lambda: plgpu.nd_loop((2.5,), collective_axes="i"), "not an integer"),
        (lambda: plgpu.nd_loop((2,), collective_axes="i", init_carry=0)(lambda info, carry: None), "structure"),
        (lambda: plgpu.planar_snake(0, (2, 2, 2), 0, 1), "walks a plane"),
        (lambda: plgpu.planar_snake(0, (2, 2), 0, 0), "too small"),
    ],
)
def test_mistakes_name_their_line(use, text):
    with pytest.raises(ValueError, match=rf"(?s){text}.*test_gpu_scheduling.py.*Fix: "):
        launch(ints(2), grid={"i": 2})(lambda out_ref: use())()
