"""The pass manager skips idle reruns, verifies and keeps remarks, and the passes keep what they do not change."""

from dataclasses import replace

import pytest
from support.passes import CPU, block, build, grid, when

from tilax.errors import InternalError
from tilax.ir import Block
from tilax.ir.remarks import remark
from tilax.passes import optimize
from tilax.passes.accumulate_dots import accumulate_dots
from tilax.passes.confine_tiles import confine_tiles
from tilax.passes.find_parallel_loops import find_parallel_loops
from tilax.passes.forward_rows import forward_rows
from tilax.passes.hoist import hoist_loads, hoist_scalars
from tilax.passes.manager import PassManager, recorded_passes
from tilax.passes.peel_loops import peel_loops
from tilax.passes.privatise import privatise, privatise_outputs
from tilax.passes.promote_memory import promote_memory
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.passes.split_loops import split_loops


def row_sums(b, x, out):
    def step(i, k):
        when(b, "eq", k, 0, lambda: b.store(total, None, b.constant(0, total.dtype)))
        b.store(total, None, b.apply("add", b.load(total), b.load(x, block(x, (1, 4), i, k))))
        when(b, "eq", k, 2, lambda: b.store(out, block(out, (1, 4), i, 0), b.load(total)))

    total = b.allocate("total", (1, 4), x.dtype)
    grid(b, (2, 3), step)


KERNEL = build(row_sums, (2, 12), (2, 4))


def rename(kernel):
    return replace(kernel, name="other")


def drop_first(kernel):
    return replace(kernel, body=Block(ops=kernel.body.ops[1:]))


def test_an_idle_pass_reruns_only_on_new_ir_or_with_new_arguments():
    runs = []

    def look(kernel, how):
        runs.append((kernel.name, how))
        return kernel

    manager = PassManager("test", KERNEL)
    assert [manager.run(look, how) for how in (1, 2, 1, 2)] == [False] * 4
    assert manager.run(rename) and not manager.run(look, 1)
    assert runs == [("test", 1), ("test", 2), ("other", 1)]


def test_a_pass_that_changes_nothing_still_leaves_its_remarks():
    def hesitate(kernel):
        remark("missed", "Not now.")
        return kernel

    with recorded_passes() as histories:
        manager = PassManager("test", KERNEL, without=["drop_first"])
        assert [manager.run(step) for step in (hesitate, drop_first, rename)] == [False, False, True]
    [history] = histories
    assert [name for name, _ in history] == ["test", "rename"]
    assert [(name, found.text) for name, found in history.remarks] == [("hesitate", "Not now.")]


def test_broken_ir_is_found_at_the_end_or_on_request_at_once():
    manager = PassManager("test", KERNEL)
    manager.run(drop_first)
    with pytest.raises(InternalError, match="allocated before use"):
        manager.finish()
    with pytest.raises(InternalError, match="allocated before use"):
        PassManager("test", KERNEL, verify_each=True).run(drop_first)


@pytest.mark.parametrize(
    "step",
    [
        accumulate_dots,
        confine_tiles,
        find_parallel_loops,
        forward_rows,
        hoist_loads,
        hoist_scalars,
        peel_loops,
        privatise,
        privatise_outputs,
        promote_memory,
        remove_dead_code,
        split_loops,
    ],
)
def test_a_pass_with_nothing_to_do_returns_the_same_kernel(step):
    optimized = optimize(KERNEL, CPU)
    assert step(optimized) is optimized
