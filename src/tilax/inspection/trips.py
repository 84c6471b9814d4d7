"""Counting how often each loop and branch runs, in a build of the kernel that has a counter for each."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from tilax.analysis.work import is_fixed
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.launch.operands import launch
from tilax.launch.options import COMPILED
from tilax.launch.prepared import PreparedKernel


def count_runs(prepared: PreparedKernel, kernel: Kernel, operands: Sequence[np.ndarray]) -> dict[Block, int]:
    """How often each block runs in one call, but for those of fixed loops. `kernel` is a later stage of `prepared`."""
    blocks = [block for op in traverse.walk(kernel.body) if not is_fixed(op) for block in traverse.blocks(op)]
    numbers = {block: n for n, block in enumerate(dict.fromkeys(blocks))}
    counted = with_counters(kernel, numbers)
    launched = prepared.with_kernel(counted, result_types=tuple(x.dtype for x in counted.outputs), debug=False)
    with jax.enable_x64(True):
        zeros = [jnp.zeros(x.shape, x.dtype) for x in counted.inputs[len(operands) :]]
        *_, counts = jax.jit(lambda *given: launch(launched, COMPILED, given))(*operands, *zeros)
    return dict(zip(numbers, counts.tolist(), strict=True))


def with_counters(kernel: Kernel, numbers: dict[Block, int]) -> Kernel:
    """It has one more input, which is also its last output."""
    counts = Buffer("counts", (len(numbers),), dtypes.INT64, "operand")

    def add(b: Builder, block: Block, amount: Value) -> None:
        b.emit(ops.Atomic(None, "add", counts, Window((), (Affine.of(numbers[block]),)), amount))

    def visit(block: Block, *, counts_itself: bool) -> Block:
        b = Builder(kernel.loc)
        if counts_itself:
            add(b, block, b.constant(1, dtypes.INT64))
        for op in block.ops:
            if isinstance(op, ops.For) and op.body in numbers:
                add(b, op.body, b.apply("max", b.index(op.trips, dtype=dtypes.INT64), 0))
            b.ops.append(within(op))
        return replace(block, ops=tuple(b.ops))

    def within(op: Op) -> Op:
        return traverse.map_blocks(op, lambda block: visit(block, counts_itself=not isinstance(op, ops.For)))

    body = visit(kernel.body, counts_itself=False)
    return replace(kernel, inputs=(*kernel.inputs, counts), outputs=(*kernel.outputs, counts), body=body)
