"""One kernel that plays every device of a team, for a backend that cannot reach another device's memory.

attach @peer, @x, %d
store @peer[l0], (load @x[l0])      ->      store @x[%d, l0], (load @x[%own, l0])
"""

from dataclasses import replace

from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, dtypes, ops, traverse
from tilax.ir.rewrite import expand


def join_devices(kernel: Kernel) -> Kernel:
    """Each operand gains a leading axis of devices. Two inputs follow: the rank, and the device whose prints count."""
    team = kernel.team
    assert team is not None
    b = Builder(kernel.loc)
    rank, speaker = Buffer("rank", (), dtypes.INT32), Buffer("speaker", (), dtypes.INT32)
    own = b.apply("div", b.load(rank), team.cores)
    speaks = b.apply("eq", own, b.load(speaker))
    stacked = {
        buffer: replace(buffer, shape=(team.devices, *buffer.shape), owners=("device", *buffer.owners))
        for buffer in kernel.operands
    }
    homes = {buffer: (stack, Affine.of(own)) for buffer, stack in stacked.items()}

    def joined(op: Op) -> list[Op] | None:
        if isinstance(op, ops.Attach) and op.device:
            homes[op.buffer] = stacked[op.source], Affine.of(op.device)
            return []
        if isinstance(op, ops.Load) and op.buffer is team.rank:
            return [replace(op, buffer=rank)]
        if isinstance(op, ops.WINDOWED) and op.buffer in homes:
            return [traverse.within(op, *homes[op.buffer])]
        return [ops.If((), speaks, Block(ops=(op,)), loc=op.loc)] if isinstance(op, ops.Print) else None

    return replace(
        kernel,
        inputs=(*map(stacked.__getitem__, kernel.inputs), rank, speaker),
        outputs=tuple(map(stacked.__getitem__, kernel.outputs)),
        body=Block(ops=(*b.ops, *expand(kernel.body, joined).ops)),
        team=replace(team, rank=rank, is_joined=True, signals=team.signals and stacked[team.signals]),
    )
