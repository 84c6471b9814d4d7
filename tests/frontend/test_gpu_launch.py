"""The form of a GPU kernel's IR, on which the scheduler and the checker rely."""

import jax
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import counting, fetch, launch, ops_of, send

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.ir import ops

X = counting(4, 8)
ROW = plgpu.SMEM((8,), np.int32)


def kinds(found, *wanted):
    return [type(op) for op in found if isinstance(op, wanted)]


@pytest.mark.parametrize("is_global", [False, True])
def test_clusters_are_a_team_only_if_they_share_a_semaphore(is_global):
    @launch((), plgpu.SemaphoreType.REGULAR, grid={"i": 3}, cluster={"x": 2})
    def run(x_ref, own):
        pl.semaphore_wait(pl.get_global(plgpu.SemaphoreType.REGULAR) if is_global else own)

    found = ops_of(jax.vmap(run), X)
    teams = [(op.level, op.size) for op in found if isinstance(op, ops.Team)]
    loops = [(op.order, op.grid_axis) for op in found if isinstance(op, ops.For)]
    assert teams == [("vmap", 4), ("grid", 3)] * is_global + [("block", 2), ("thread", 1)]
    assert loops == [(ops.Order.DECLARED, None), (ops.Order.DECLARED, 0)] * (not is_global)


def test_a_blocks_memory_comes_before_its_team_with_the_users_names():
    union = plgpu.RefUnion(plgpu.SMEM((300,), np.int32), [plgpu.SMEM((300,), np.int32), ROW])

    @launch((), union, cluster={"x": 2, "y": 3}, threads=2)
    def run(both):
        pl.run_scoped(lambda ready: None, plgpu.Barrier(num_barriers=4), collective_axes="thread")

    found = ops_of(run)
    assert kinds(found, ops.Allocate, ops.Team) == [ops.Allocate] * 4 + [ops.Team] * 2
    buffers = [op.buffer for op in found if isinstance(op, ops.Allocate)]
    assert [(x.name, x.shape, x.space) for x in buffers[2:]] == [
        ("both[1][1]", (6, 8), "smem"),
        ("ready", (6, 4), "barrier"),
    ]
    (overlay,) = [op for op in found if isinstance(op, ops.Overlay)]
    assert [[span[1:] for span in group] for group in overlay.groups] == [[(0, 1199)], [(0, 1199), (2048, 2079)]]


@pytest.mark.parametrize(("before", "meetings"), [("nothing", 0), ("read", 0), ("write", 1), ("loop", 2)])
def test_threads_meet_at_a_scope_only_if_something_can_precede_it(before, meetings):
    @launch(X, threads=2)
    def run(x_ref, _out_ref):
        def enter(_=None):
            pl.run_scoped(lambda tile: None, ROW, collective_axes="thread")

        if before == "write":
            _out_ref[lax.axis_index("thread")] = x_ref[0]
        pl.when(x_ref[0, 0] > 0 if before == "read" else True)(
            lambda: pl.loop(0, 2)(enter) if meetings > 1 else enter()
        )

    meet = [ops.Arrive, ops.Await]
    expected = [[], meet, [*meet, ops.Renew, *meet]][meetings]
    assert kinds(ops_of(run, X), *ops.TEAMWORK, ops.Scope) == [*expected, ops.Scope, ops.Scope]


def test_copies_keep_their_kinds_arrivals_and_promises():
    tile = plgpu.SMEM((2, 8), np.int32, transforms=(plgpu.TilingTransform((2, 8)),))

    @launch(X, tile, plgpu.Barrier(), cluster={"x": 2})
    def run(x_ref, out_ref, tile, barrier):
        rows = pl.ds(lax.axis_index("x"), 2)
        fetch(x_ref.at[rows], tile, barrier, collective_axes="x", oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        send(tile, out_ref.at[2:])

    found = ops_of(run, X)
    assert [(op.kind, len(op.blocks)) for op in found if isinstance(op, ops.Copy)] == [("fetch", 2), ("send", 0)]
    assert [op.cause for op in found if isinstance(op, ops.Arrive)] == ["landed"]
    assert [op.kind for op in found if isinstance(op, ops.Fence)] == [
        "commit_smem",
        "commit_group",
        "wait_smem_to_gmem",
    ]
    assert [op.kind for op in found if isinstance(op, ops.Assert)] == ["rule", "rule"]
    assert all(op.loc.file.endswith(("gpu_kernels.py", "test_gpu_launch.py")) for op in found)
