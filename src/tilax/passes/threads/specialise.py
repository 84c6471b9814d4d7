"""Loop unswitching by member: a team becomes a loop if its members never wait for each other, and else a fork.

    team of 2 threads as %t                     fork
      if eq %t, 0: arrive @ready        =>      thread 0: arrive @ready
      if eq %t, 1: await @ready                 thread 1: await @ready

Each member of a fork has its index as a constant, so that `simplify` leaves only its own role. The teams of a grid are
too large to copy, and stay.
"""

from dataclasses import replace

from tilax.analysis.effects import effects, impure_ops
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.rewrite import Replacement, expand, rewrite
from tilax.passes.threads.members import blocks_until

_GRID_LEVELS = ("vmap", "grid")


def separate_blocks(kernel: Kernel) -> Kernel:
    """Array privatisation: each block of a cluster allocates its own part of a buffer that no other block reaches."""
    moved: dict[Buffer, Buffer] = {}
    homes: dict[Value, list[Op]] = {}
    everything = list(traverse.walk(kernel.body))
    for allocation in everything:
        if isinstance(allocation, ops.Allocate) and allocation.buffer.owners == ("block",):
            buffer = allocation.buffer
            users = [op for op in everything if getattr(op, "buffer", None) is buffer and op is not allocation]
            if (block := _only_owner(users, everything)) is not None:
                moved[buffer] = replace(buffer, shape=buffer.shape[1:], owners=())
                homes.setdefault(block, []).append(replace(allocation, buffer=moved[buffer]))

    def change(op: Op) -> list[Op] | None:
        if isinstance(op, ops.Team) and (allocations := homes.get(op.body.params[0])):
            return [replace(op, body=replace(op.body, ops=(*allocations, *op.body.ops)))]
        if isinstance(op, ops.Allocate) and op.buffer in moved:
            return []
        if isinstance(op, ops.WINDOWED) and op.buffer in moved:
            return [replace(op, buffer=moved[op.buffer], window=replace(op.window, index=op.window.index[1:]))]
        return None

    return expand(kernel, change) if moved else kernel


def _only_owner(users: list[Op], everything: list[Op]) -> Value | None:
    """The index of a team of blocks, if it is the first index of each of these ops."""
    firsts = {op.window.index[0] if isinstance(op, ops.WINDOWED) else None for op in users}
    blocks = (op.body.params[0] for op in everything if isinstance(op, ops.Team) and op.level == "block")
    return next((block for block in blocks if firsts == {Affine.of(block)}), None)


def loop_over_members(kernel: Kernel) -> Kernel:
    """Sound if a member waits only on what it allocates itself, since no other can then hold it up.

    Threads and warps that wait at all stay teams, as their waits are lowered by member.
    """

    def rule(b: Builder, team: Op) -> Replacement:
        if not isinstance(team, ops.Team) or team.size == 1:
            return None
        own = traverse.scratch(team)
        inner = [op for op in impure_ops([team]) if isinstance(op, ops.WINDOWED) and op.buffer not in own]
        if any(map(blocks_until, impure_ops([team]) if team.level in ("thread", "warp") else inner)):
            return None

        def member(counter: Value) -> None:
            b.emit(ops.Index(team.body.params[0], Affine.of(counter)))
            b.ops += team.body.ops

        is_apart = effects(inner).writes <= set(kernel.outputs) and not effects(inner).synchronises
        b.loop(0, team.size, member, order=Order.DECLARED if is_apart else Order.SEQUENTIAL)
        return ()

    return rewrite(kernel, rule)


def specialise_members(kernel: Kernel) -> Kernel:
    def rule(b: Builder, team: Op) -> Replacement:
        if not isinstance(team, ops.Team) or (team.level in _GRID_LEVELS and team.size > 1):
            return None
        return ops.Fork(team.level, tuple(_member(b, team, n) for n in range(team.size)))

    return rewrite(kernel, rule)


def _member(b: Builder, team: ops.Team, n: int) -> Block:
    return traverse.clone(team.body, {team.body.params[0]: b.constant(n, dtypes.INT32)})
