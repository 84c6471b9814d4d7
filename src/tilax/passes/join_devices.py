"""One kernel that plays every device of a team, for a backend that cannot reach another device's memory."""

from dataclasses import replace

from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, dtypes, ops, traverse


def join_devices(kernel: Kernel) -> Kernel:
    """Each operand gains a leading axis of devices. Two inputs follow: the rank, and the device whose prints count."""
    team = kernel.team
    assert team is not None
    b = Builder(kernel.loc)
    rank, speaker = Buffer("rank", (), dtypes.INT32), Buffer("speaker", (), dtypes.INT32)
    own = b.apply("div", b.load(rank), team.cores)
    speaks = b.apply("eq", own, b.load(speaker))
    stacked = {buffer: replace(buffer, shape=(team.devices, *buffer.shape)) for buffer in kernel.operands}
    homes = {buffer: (stack, Affine.of(own)) for buffer, stack in stacked.items()}

    def visit(block: Block) -> Block:
        new: list[Op] = []
        for op in block.ops:
            if isinstance(op, ops.Attach):
                homes[op.buffer] = stacked[op.source], Affine.of(op.device)
            elif isinstance(op, ops.Load) and op.buffer is team.rank:
                new.append(replace(op, buffer=rank))
            elif isinstance(op, ops.Access | ops.Signal | ops.Wait | ops.Note) and op.buffer in homes:
                new.append(traverse.within(op, *homes[op.buffer]))
            elif isinstance(op, ops.Print):
                new.append(ops.If((), speaks, Block(ops=(op,)), loc=op.loc))
            else:
                new.append(traverse.map_blocks(op, visit))
        return replace(block, ops=tuple(new))

    return replace(
        kernel,
        inputs=(*map(stacked.__getitem__, kernel.inputs), rank, speaker),
        outputs=tuple(map(stacked.__getitem__, kernel.outputs)),
        body=Block(ops=(*b.ops, *visit(kernel.body).ops)),
        team=replace(team, rank=rank, is_joined=True),
    )
