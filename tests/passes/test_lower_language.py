"""The IR that the frontend builds keeps copies, semaphores, spaces and teams, and lowering keeps its meaning."""

import jax
import numpy as np
import pytest
from support.passes import CPU, GPU, assert_same_results, build, checked, find, orders

import tilax as pl
from tilax import tpu as pltpu
from tilax.backends import checker
from tilax.backends.checks import Checks
from tilax.backends.interpreter import interpret
from tilax.errors import RaceError
from tilax.frontend import build_kernel
from tilax.ir import Affine, Window, lane, ops, to_text, verify
from tilax.ir.dtypes import INT32
from tilax.passes.lower_language import lower_language

X = np.arange(32, dtype=np.int32).reshape(4, 8)
LANGUAGE = (ops.Copy, ops.Team, ops.Undefined, ops.Promise, ops.GridStep)


def built(call):
    (equation,) = [eqn for eqn in jax.make_jaxpr(call)(X).eqns if eqn.primitive is pl.pallas_call_p]
    return build_kernel(equation.params["program"])


def doubled(x_ref, out_ref, buffer, sem):
    pltpu.async_copy(x_ref, buffer, sem).wait()
    buffer[pl.multiple_of(x_ref[0, 2], 2)] *= 2
    pltpu.sync_copy(buffer, out_ref)


def test_copies_semaphores_and_spaces_reach_the_ir():
    kernel = built(pl.pallas_call(doubled, X, scratch_shapes=[pltpu.VMEM(X.shape, X.dtype), pltpu.SemaphoreType.DMA]))
    assert [op.kind for op in find(kernel, ops.Copy)] == ["async", "sync"]
    assert [op.ends for op in find(kernel, ops.Signal)] == ["landed"] and len(find(kernel, ops.Wait)) == 1
    assert {op.buffer.name: op.buffer.space for op in find(kernel, ops.Allocate)} == {
        "buffer": "scratch",
        "sem": "semaphore",
    }
    assert "async copy" in to_text(kernel)

    lowered = lower_language(kernel)
    verify(lowered)
    assert not find(lowered, (*LANGUAGE, ops.Signal, ops.Wait)) and lower_language(lowered) is lowered
    assert_same_results(kernel, lowered, [X])
    np.testing.assert_array_equal(checker.check(kernel, [X], Checks())[0], X * [[1], [1], [2], [1]])


@pytest.mark.parametrize("talks", [False, True])
def test_only_the_semaphores_of_cores_that_talk_stay_ops(talks):
    def body(x_ref, out_ref, sem, barrier):
        core = jax.lax.axis_index("core")
        pltpu.async_copy(x_ref.at[core], out_ref.at[core], sem).wait()
        if talks:
            pltpu.core_barrier(barrier, core_axis_name="core")

    mesh = pltpu.create_tensorcore_mesh("core", num_cores=4)
    scratch = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR]
    kernel = built(pl.kernel(body, out_type=X, mesh=mesh, scratch_types=scratch))
    assert [(op.level, op.size, op.talks) for op in find(kernel, ops.Team)] == [
        ("device", 1, talks),
        ("core", 4, talks),
    ]
    lowered = lower_language(kernel)
    verify(lowered)
    assert lowered.team.cores == 4 and not find(lowered, LANGUAGE)
    assert bool(find(lowered, ops.Wait)) == talks
    assert {x.owners for x in lowered.operands if x.name == "sem"} == ({("core",)} if talks else set())


def teams_in_a_grid(stride, *, talks=False):
    """Each of two grid steps has two blocks of four threads, and each thread doubles a row by way of its scratch."""

    def body(b, x, out):
        def thread(step, block, index):
            row = Window((8,), (Affine.of(step) * 8 + Affine.of(block) * 4 + Affine.of(index) * stride, lane(0)))
            own = b.allocate("own", (8,), INT32)
            b.store(own, None, b.apply("add", b.load(own), b.load(x, row)))
            b.store(out, row, b.apply("mul", b.load(own), 2))

        def step(n):
            b.team("block", 2, lambda block: b.team("thread", 4, lambda index: thread(n, block, index), talks=talks))

        b.loop(0, 2, step, grid_axis=0)

    return build(body, (16, 8), (16, 8))


ROWS = [np.arange(128, dtype=np.int32).reshape(16, 8), np.zeros((16, 8), np.int32)]


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
def test_teams_within_a_grid_become_parallel_loops(target):
    kernel = teams_in_a_grid(1)
    verify(kernel)
    np.testing.assert_array_equal(interpret(kernel, ROWS)[0], 2 * ROWS[0])
    assert orders(checked(kernel, target, ROWS)) == ["parallel"] * 3


def test_the_checker_finds_a_race_between_members_within_a_grid():
    np.testing.assert_array_equal(checker.check(teams_in_a_grid(1), ROWS, Checks())[0], 2 * ROWS[0])
    with pytest.raises(RaceError):
        checker.check(teams_in_a_grid(0), ROWS, Checks())
