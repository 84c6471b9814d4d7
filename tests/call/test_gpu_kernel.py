"""Launching a Mosaic GPU kernel: its spellings, its axes, its operands, and JAX's transformations of it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import compiled_too, counting, fetch, interpreted, ints, launch, program_of, send

import tilax as pl
from tilax import fuser
from tilax import mosaic_gpu as plgpu
from tilax.launch.program_digest import program_digest

X = counting(4, 8)
FLOATS = counting(4, 8, dtype=np.float32) / 8


def add_one(x_ref, out_ref, *scratch):
    out_ref[...] = x_ref[...] + 1


@compiled_too
def test_the_body_runs_in_each_thread_of_each_block_of_each_cluster(backend):
    @launch(ints(2, 3, 2, 2, 2), grid={"i": 2, "j": 3}, cluster={"x": 2, "y": 2}, threads=2)
    def number(out_ref):
        names = "i", "j", "x", "y", "thread"
        assert lax.axis_size(names) == 48 and pl.num_programs(1) == 3
        out_ref[*map(lax.axis_index, names)] = lax.axis_index(names) + 100 * pl.program_id(1)

    np.testing.assert_array_equal(number(), counting(2, 3, 2, 2, 2) - 1 + 100 * np.arange(3).reshape(3, 1, 1, 1))


@interpreted
def test_every_spelling_launches_the_same_kernel(backend):
    mesh, scratch = plgpu.Mesh(grid=[1], grid_names=["i"]), [plgpu.SMEM((2,), np.int32)]

    def with_core_map(x):
        x_ref, out_ref = jax.new_ref(x, memory_space=plgpu.GMEM), jax.new_ref(jnp.zeros_like(x))
        pl.core_map(mesh)(lambda: add_one(x_ref, out_ref))
        return out_ref[...]

    calls = [
        plgpu.kernel(add_one, X, scratch_shapes=scratch),
        plgpu.kernel(add_one, out_shape=X),
        plgpu.kernel(out_type=ints(4, 8), scratch_types=scratch, compiler_params=plgpu.CompilerParams())(add_one),
        pl.kernel(add_one, X, mesh=mesh),
        jax.jit(with_core_map),
    ]
    for call in calls:
        np.testing.assert_array_equal(call(X), X + 1)


@interpreted
def test_operands_are_pytrees_and_each_ref_knows_its_space(backend):
    def body(pair, nothing, first, rest, *, tile, tensor):
        assert nothing is None and rest["unused"] is None
        spaces = [jax.typeof(first).memory_space, tile.at[0].type.memory_space, jax.typeof(tensor).memory_space]
        assert spaces == [plgpu.GMEM, plgpu.SMEM, plgpu.TMEM]
        first[...], rest["sum"][...] = pair[0][...], pair[0][...] + pair[1][...]

    scratch = {"tile": plgpu.SMEM.like(X), "tensor": plgpu.TMEM((8, 8), np.float32)}
    first, rest = plgpu.kernel(body, out_type=[X, {"sum": X, "unused": None}], scratch_types=scratch)((X, 2 * X), None)
    np.testing.assert_array_equal([first, rest["sum"]], [X, 3 * X])


@compiled_too
def test_passed_and_captured_refs_are_updated_and_arrays_are_not(backend):
    passed, captured, array = jax.new_ref(jnp.asarray(X)), jax.new_ref(jnp.asarray(X)), jnp.asarray(X)
    step = jnp.int32(5)

    @launch((), grid={"row": 4})
    def update(passed_ref, array_ref):
        for ref in (passed_ref, captured, array_ref):
            ref[lax.axis_index("row")] += step

    update(passed, array)
    np.testing.assert_array_equal([passed[...], captured[...], array], [X + 5, X + 5, X])


def squares(threads):
    """The last thread squares the rows that the first fetches."""

    @launch(FLOATS, plgpu.SMEM((8,), np.float32), plgpu.Barrier(), grid={"row": 4}, threads=threads)
    def run(x_ref, out_ref, tile, barrier):
        row, thread = lax.axis_index("row"), lax.axis_index("thread")
        pl.when(thread == 0)(lambda: plgpu.copy_gmem_to_smem(x_ref.at[row], tile, barrier))

        @pl.when(thread == threads - 1)
        def _():
            plgpu.barrier_wait(barrier)
            plgpu.warp_map(lambda warp: tile.at[pl.ds(2 * warp, 2)].set(tile[pl.ds(2 * warp, 2)] ** 2))
            send(tile, out_ref.at[row])

    return run


@compiled_too
def test_vmap_adds_an_axis_around_the_grid(backend):
    batch = np.stack([FLOATS, -2 * FLOATS, FLOATS + 1], 1)
    np.testing.assert_array_equal(jax.vmap(squares(2), 1, 1)(batch), batch**2)


@interpreted
@pytest.mark.parametrize("threads", [1, 2])
def test_derivatives_pass_through_copies_scratch_and_warps(backend, threads):
    call = squares(threads)
    np.testing.assert_array_equal(jax.jvp(call, (FLOATS,), (FLOATS + 1,)), [FLOATS**2, 2 * FLOATS * (FLOATS + 1)])
    np.testing.assert_array_equal(jax.grad(lambda x: call(x).sum())(FLOATS), 2 * FLOATS)


@interpreted
def test_a_tangent_reaches_scoped_memory_of_another_block(backend):
    @launch(FLOATS[:2], plgpu.ClusterBarrier(collective_axes=("block",)), cluster={"block": 2})
    def swap(x_ref, out_ref, everyone):
        @pl.with_scoped(plgpu.SMEM((8,), np.float32), plgpu.Barrier())
        def run(tile, barrier):
            block = lax.axis_index("block")
            fetch(x_ref.at[block], tile, barrier)
            plgpu.barrier_arrive_and_wait(everyone)
            out_ref[block] = tile[...] * plgpu.cluster_ref(tile, {"block": 1 - block})[...]
            plgpu.barrier_arrive_and_wait(everyone)

        run()

    _, tangent = jax.jvp(swap, (FLOATS[:2],), (FLOATS[2:],))
    np.testing.assert_array_equal(tangent, [FLOATS[0] * FLOATS[3] + FLOATS[1] * FLOATS[2]] * 2)


@interpreted
def test_shard_map_gives_its_axes_and_needs_no_varying_types(backend):
    @launch(ints(2, 8))
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + lax.axis_index("device")

    mesh = jax.make_mesh((2,), ("device",), (jax.sharding.AxisType.Auto,))
    result = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P("device"), out_specs=jax.P("device")))(X)
    np.testing.assert_array_equal(result, X + np.arange(4)[:, None] // 2)


@interpreted
def test_the_fuser_leaves_the_kernel_as_it_is(backend):
    np.testing.assert_array_equal(fuser.fuse(lambda x: squares(1)(x + 1) * 2)(FLOATS), 2 * (FLOATS + 1) ** 2)


def test_the_digest_covers_all_that_shapes_the_kernel():
    def digest(arrivals=1, tiling=(8,), mode=None, threads=1, cluster=1):
        tile = plgpu.SMEM((8,), np.int32, transforms=(plgpu.TilingTransform(tiling),))
        scratch = plgpu.RefUnion(tile), plgpu.Barrier(num_arrivals=arrivals), plgpu.TMEM((8, 8), np.int32)

        @launch(X, *scratch, threads=threads, cluster={"block": cluster})
        def body(x_ref, _out_ref, union, barrier, tensor):
            plgpu.warp_map(lambda _: fetch(x_ref.at[0], plgpu.cluster_ref(union[0], {}), barrier, oob_mode=mode))

        return program_digest(program_of(body, X))

    changes = {"arrivals": 2, "tiling": (4,), "mode": plgpu.OOBFillMode.UNDEFINED, "threads": 2, "cluster": 2}
    digests = [digest(**options) for options in [{}, {}, *({name: x} for name, x in changes.items())]]
    assert None not in digests and digests[0] == digests[1] and len(set(digests)) == 1 + len(changes)


def test_meshes_and_parameters_are_frozen_values():
    mesh = plgpu.Mesh(grid=[2], grid_names=["i"], cluster=(3,), cluster_names=("c",), num_threads=4, thread_name="t")
    assert list(mesh.shape.items()) == [("i", 2), ("c", 3), ("t", 4)] and len({mesh, dataclasses.replace(mesh)}) == 1
    params = plgpu.CompilerParams(dimension_semantics=["parallel"]).replace(approx_math=True)
    assert {params} == {plgpu.CompilerParams(dimension_semantics=("parallel",), approx_math=True)}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: plgpu.Mesh(grid=(2,)), "a name for each axis"),
        (lambda: plgpu.Mesh(grid=(jnp.int32(2),), grid_names=("i",)), "static ints"),
        (lambda: plgpu.Mesh(cluster=(1,) * 4, cluster_names=tuple("abcd")), "at most 3"),
        (lambda: plgpu.Mesh(num_threads=17, thread_name="t"), "from 1 to 16"),
        (lambda: plgpu.Mesh(num_threads=2), "both or neither"),
        (lambda: plgpu.Mesh(grid=(1,), grid_names=("t",), num_threads=1, thread_name="t"), "one name"),
        (lambda: plgpu.CompilerParams(profile_space=4), "go together"),
        (lambda: plgpu.CompilerParams(collective_id=32), "0 to 31"),
        (lambda: plgpu.CompilerParams(dimension_semantics=["arbitrary"]), '"sequential"'),
        (lambda: plgpu.kernel(add_one, X, compiler_params=pl.tpu.CompilerParams()), "another dialect"),
        (lambda: plgpu.kernel(add_one, plgpu.SemaphoreType.REGULAR), "cannot be an output"),
        (lambda: plgpu.kernel(add_one, X, scratch_types=[pl.tpu.VMEM((2,), np.int32)])(X), "plgpu.SMEM"),
        (lambda: plgpu.commit_smem(), "outside a Mosaic GPU kernel"),
    ],
)
def test_bad_input_is_reported_at_its_line(use, message):
    with pytest.raises(ValueError, match=f"(?s)(?=.*test_gpu_kernel.py).*{message}"):
        use()


def test_both_names_of_an_argument_cannot_be_given():
    with pytest.raises(ValueError, match="both out_type and out_shape"):
        plgpu.kernel(add_one, out_type=X, out_shape=X)
