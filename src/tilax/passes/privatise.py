"""Array privatisation: each iteration gets its own copy of memory that carries nothing from one to the next.

    allocate @tmp                           for %i
    for %i                          =>        allocate @tmp
      store @tmp, ...                         store @tmp, ...
      ... load @tmp ...                       ... load @tmp ...

Sound if every iteration writes what it reads, or leaves the zeros that it found. That takes a proof in a declared loop
too, since a TPU with one core keeps scratch from step to step.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilax.analysis.coverage import leaves_zeros, may_read_unwritten
from tilax.analysis.effects import accesses, buffer_users, defined_in, effects, facts_of, is_parallel
from tilax.analysis.facts import Facts
from tilax.analysis.simulation import writes_before_reading
from tilax.analysis.windows import injective, window_values
from tilax.ir import Affine, Block, Builder, Kernel, Op, Order, Value, Window, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Rewriter, replace_ops, update


def privatise(kernel: Kernel) -> Kernel:
    """Move each `Allocate` inward, and clear `zeroed` where the zeros are never read."""
    if not traverse.scratch(kernel.body):
        return kernel
    return update(kernel, body=_sink_allocations(kernel.body, (), facts_of(kernel.body)))


def _sink_allocations(block: Block, arriving: Sequence[ops.Allocate], facts: Facts) -> Block:
    body, users = [*arriving, *block.ops], buffer_users(block)
    entering: dict[Block, list[ops.Allocate]] = {}
    kept: list[Op] = []
    for op in body:
        if isinstance(op, ops.Allocate):
            mine = users.get(op.buffer, [])
            if len(mine) == 1 and (inner := _block_to_enter(mine[0], op, facts)):
                entering.setdefault(inner, []).append(op)
                continue
            op = update(op, zeroed=op.zeroed and may_read_unwritten(Block(ops=tuple(mine)), op.buffer, facts))
        kept.append(traverse.map_blocks(op, lambda inner: _sink_allocations(inner, entering.get(inner, ()), facts)))
    return update(block, ops=tuple(kept))


def _block_to_enter(user: Op, allocation: ops.Allocate, facts: Facts) -> Block | None:
    buffer = allocation.buffer
    blocks = [block for block in traverse.blocks(user) if buffer in buffer_users(block)]
    if len(blocks) != 1:
        return None
    [body] = blocks
    if isinstance(user, ops.If) or not may_read_unwritten(body, buffer, facts):
        return body
    if allocation.zeroed and leaves_zeros(body, buffer, facts):
        return body
    # This proof is dearer, and is worth it where the user has said that it should succeed.
    is_declared = isinstance(user, ops.For) and user.order is Order.DECLARED
    return body if is_declared and writes_before_reading(body, buffer, facts) else None


def privatise_outputs(kernel: Kernel) -> Kernel:
    """The same for a fixed window of an output, which the last step then copies out, as OpenMP's `lastprivate` does."""
    return _OutputPrivatiser(kernel).run(kernel)


class _OutputPrivatiser(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        if isinstance(op, ops.For) and op.grid_axis is not None and not is_parallel(op):
            for buffer, group in accesses([op]).items():
                if buffer in self._kernel.outputs and _is_workspace(op, group):
                    block = self._privatised([op], block, group[0]) or block
        return self.rewrite_block(block)

    def _privatised(self, nest: Sequence[ops.For], body: Block, access: ops.Access) -> Block | None:
        """Give a copy to the innermost loop within `body` that always runs, and whose steps overwrite the window."""
        buffer, window, facts = access.buffer, access.window, facts_of(self._kernel.body)
        match buffer_users(body)[buffer]:
            case [ops.For() as inner] if facts.proves(inner.trips - 1):
                if private := self._privatised([*nest, inner], inner.body, access):
                    changed = replace(inner, body=private)
                    return replace(body, ops=tuple(changed if op is inner else op for op in body.ops))
        copy_out = ops.Load(Value(window.shape, buffer.dtype), buffer, window)
        if may_read_unwritten(Block(ops=(*body.ops, copy_out)), buffer, facts):
            return None
        remark("done", f"Each step has its own copy of {buffer.name}, and the last writes it back.", access.loc)
        b = Builder(access.loc)
        copy = b.allocate(buffer.name, window.shape, buffer.dtype, zeroed=False)
        group, whole = accesses(body.ops)[buffer], Window.whole(copy.shape)
        b.ops += replace_ops(body, {op: [replace(op, buffer=copy, window=whole)] for op in group}).ops
        tests = [b.holds(Affine.of(loop.counter) + 1 - loop.upper) for loop in nest]
        b.branch(reduce(lambda x, y: b.apply("and", x, y), tests), lambda: b.store(buffer, window, b.load(copy)))
        return replace(body, ops=tuple(b.ops))


def _is_workspace(loop: ops.For, group: Sequence[ops.Access]) -> bool:
    window = group[0].window
    if {type(op) for op in group} != {ops.Load, ops.Store} or any(op.window != window for op in group):
        return False
    is_fixed = window.is_total and injective(window) and defined_in(loop).isdisjoint(window_values(window))
    return is_fixed and not effects([loop]).synchronises
